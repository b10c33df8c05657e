"""Loading the templates of the HTML pages."""

import jinja2


def html_template(folder: str, name: str) -> jinja2.Template:
    """Return a template that escapes users' text and raises an error for a variable that it was not given.

    Args:
        folder: The folder, relative to the package, where the template and those that it imports are looked up.
        name: The template's path, relative to `folder`.
    """
    loader = jinja2.PackageLoader("fewshot_gp", folder)
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(name)

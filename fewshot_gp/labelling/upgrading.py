"""Reading `<labels>.page.json`, which held the classes, the skipped photos and the curve before the journal did."""

from pathlib import Path

from fewshot_gp._util.files import read_versioned
from fewshot_gp.labelling.classes import with_added
from fewshot_gp.labelling.state import Record, Step, new_key

_PAGE_FILE_VERSION = 1


def page_file_of(label_file: Path) -> Path:
    """Return where the page file of a label file would lie."""
    return label_file.with_suffix(".page.json")


def classes_of_page_file(label_file: Path) -> list[str]:
    """Return the class names in a label file's page file, or none if there is no such file."""
    file = page_file_of(label_file)
    return read_versioned(file, _PAGE_FILE_VERSION).get("classes", []) if file.exists() else []


def step_from_page_file(label_file: Path) -> Step:
    """Return all that a label file's page file holds, as the first step of a journal."""
    content = read_versioned(page_file_of(label_file), _PAGE_FILE_VERSION)
    return Step(
        "classes",
        {new_key(): Record(path, is_skipped=True) for path in content.get("skipped", [])},
        classes=with_added({}, content.get("classes", [])),
        curve=content.get("curve", []),
    )

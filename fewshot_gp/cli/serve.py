"""`fewshot-gp serve MODEL [--port N]`: a page to drop images on, and `POST /predict` for image files."""

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_answer_options, add_model_options, parser_of, user_path
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("serve", "Its secret is new at each start, unless the variable FEWSHOT_GP_SECRET gives one.")
    add = parser.add_argument
    add("model", type=user_path, help="A run's folder, or the model/ in it.")
    add("--port", type=int, help="By default 8766, or any free one if that is taken.")
    add("--host", default="127.0.0.1", help="The address to listen on. With 0.0.0.0, other computers can reach it.")
    add_answer_options(parser)
    add_model_options(parser)
    options = parser.parse_args(args)
    options.no_cache = True

    with heavy_imports():
        from fewshot_gp.serving.command import serve

    with command(stopped="Stopped.", plugins=options.plugins):
        serve(options)

"""`fewshot-gp compare MODEL MODEL LABELLED`: what the second model fixed and broke, and whether that is chance."""

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_model_options, parser_of, user_path
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("compare", "Images that either model was trained on are left out.")
    add = parser.add_argument
    add("first", type=user_path, metavar="MODEL", help="The old model: a run's folder, or the model/ in it.")
    add("second", type=user_path, metavar="MODEL", help="The new model.")
    add("labelled", type=user_path, nargs="+", help="Class folders or label files.")
    add("--out", type=user_path, help="An .html page with pictures, or a .csv, .xlsx or .jsonl table of the changes.")
    add_model_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.cli.comparing import compare

    with command(stopped="Stopped before the end. No file was written.", plugins=options.plugins):
        compare(options)

"""`fewshot-gp label FOLDER [--classes a,b,c] [--labels FILE.csv]`: label a pile of images in the browser."""

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_encoding_options, encoding_options, parser_of, user_path
from fewshot_gp.cli.repeats import CommaSeparated
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("label")
    add = parser.add_argument
    add("folder", type=user_path, help="The images, at any depth. They are never moved or changed.")
    add("--classes", action=CommaSeparated, help="The names that you know, such as cat,sea gull. The page adds others.")
    add(
        "--labels",
        type=user_path,
        help="The CSV file to keep the labels in. By default, <its name>-labels.csv beside the folder.",
    )
    add("--out", type=user_path, help="For the model and the predictions. By default, a folder beside the labels.")
    add("--model", type=user_path, help="A saved model to start from, with its classes, images and encoders.")
    add("--port", type=int, help="On 127.0.0.1. By default 8765, or any free one if that is taken.")
    add_encoding_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.labelling.command import label

    with command(plugins=options.plugins):
        label(options, encoding_options(options))

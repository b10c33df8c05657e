"""`fewshot-gp count MODEL PATH...`: estimate each class's share of the images in each folder."""

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_model_options, parser_of, user_path
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("count")
    add = parser.add_argument
    add("model", type=user_path, help="A run's folder, or the model/ in it.")
    add("paths", type=user_path, nargs="+", metavar="PATH", help="Folders of images. Each is counted by itself.")
    add("--out", type=user_path, help="A .csv, .xlsx, .jsonl or .html file. Without it, a table is printed.")
    add("--labels", type=user_path, action="append", help="A label file with a random sample of the images.")
    add("--width", type=float, help="Say how many more labels would make every interval this wide, such as 0.1.")
    add("--draw", type=user_path, metavar="FILE", help="Write a random sample of each folder to this new .csv file.")
    add("--sample", type=int, help="The images to draw from each folder. By default 50, or what --width takes.")
    add("--seed", type=int, default=0, help="Decides that sample.")
    add_model_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.cli.counting import count

    with command(stopped="Stopped before the end. No file was written.", plugins=options.plugins):
        count(options)

"""`fewshot-gp predict RUN/model PATH... [--support FOLDER] [--out FILE.csv]`: label images."""

import os
import sys

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_model_options, parser_of, user_path
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("predict")
    add = parser.add_argument
    add("model", type=user_path, help="A run's folder, or the model/ in it.")
    add("paths", type=user_path, nargs="+", metavar="PATH", help="Images, or folders with images at any depth.")
    add("--out", type=user_path, help="A .csv, .xlsx, .jsonl or .html file. Without it, a table is printed.")
    add("--format", choices=("csv", "xlsx", "jsonl", "table", "html"), help="Whatever the name of --out.")
    add("--cards", type=int, default=50, help="The most answers that an .html page explains. It stops at 10 MB.")
    orders = "The best to label next, the most unfamiliar, the least sure, or a detector's strangest, first."
    add("--sort", choices=("suggest", "uncertainty", "confidence", "score"), help=orders)
    add("--together", action="store_true", help="Judge the images as one pile, each with the help of the others.")
    add("--top", type=int, default=3, help="How many of the likeliest classes to give.")
    add("--examples", type=int, default=3, help="How many of the labelled images that weighed most to give.")
    add("--coverage", type=float, help="The share of sets that should hold the class. By default, the run's.")
    add("--abstain_rate", type=float, help="The share of familiar images to abstain on. By default, the run's.")
    add("--max_error", type=float, help="Instead, abstain until at most this share of the answers is wrong.")
    add("--false_alarm_rate", type=float, help="The share of good images that a detector of defects may flag.")
    add("--shares", nargs="+", metavar="CLASS=SHARE", help="The classes' shares, if you know them: healthy=0.8")
    add_model_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.cli.predicting import predict

    with command(stopped="Stopped before the end. No file was written.", plugins=options.plugins):
        try:
            predict(options)
        except BrokenPipeError:  # A reader such as head has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None

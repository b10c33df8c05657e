"""`fewshot-gp predict RUN/model PATH... [--support FOLDER] [--out FILE.csv]`: label images."""

import os
import sys

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_answer_options, add_model_options, add_shard_options, parser_of, user_path
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("predict")
    add = parser.add_argument
    add("model", type=user_path, help="A run's folder, or the model/ in it.")
    add("paths", type=user_path, nargs="+", metavar="PATH", help="Images, folders of them, or .txt lists of them.")
    add("--out", type=user_path, help="A .csv, .xlsx, .jsonl, .parquet or .html file. Else a table is printed.")
    add("--format", choices=("csv", "xlsx", "jsonl", "parquet", "table", "html"), help="Whatever the name of --out.")
    add("--cards", type=int, default=50, help="The most answers that an .html page explains. It stops at 10 MB.")
    orders = "The best to label next, the most unfamiliar, the least sure, or a detector's strangest, first."
    add("--sort", choices=("suggest", "uncertainty", "confidence", "score"), help=orders)
    add("--together", action="store_true", help="Judge the images as one pile, each with the help of the others.")
    add_answer_options(parser)
    add_shard_options(parser)
    add_model_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.cli.predicting import predict

    ending = "The same command carries on." if options.shard or options.devices else "No file was written."
    with command(stopped=f"Stopped before the end. {ending}", plugins=options.plugins):
        try:
            predict(options)
        except BrokenPipeError:  # A reader such as head has had enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None

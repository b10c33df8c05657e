"""`fewshot-gp report RUNS... [--out FOLDER]`: write tables and figures that compare many runs."""

import sys
from pathlib import Path

from fewshot_gp.cli.options import parser_of
from fewshot_gp.experiments.report import write_report
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the report command with these arguments, or with those of the command line."""
    parser = parser_of("report")
    parser.add_argument("runs", nargs="+", type=Path, help="Run folders, or folders that hold them at any depth.")
    parser.add_argument("--out", type=Path, default=Path("report"), help="Where files go. By default, report/.")
    parser.add_argument(
        "--metrics", nargs="+", help="The columns, as metrics.json names them. By default, the main ones."
    )
    table = parser.add_argument_group("the table of methods by shots").add_argument
    table("--table_metric", metavar="METRIC", help="What it shows. By default, accuracy or its like.")
    table("--against", metavar="METHOD", help="Add each row's paired difference from this one, with its interval.")
    table("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="Give a row another name.")
    options = parser.parse_args(args)
    runs = [path.expanduser() for path in options.runs]
    out = options.out.expanduser()
    with command(plugins=options.plugins):
        print(write_report(runs, out, options.metrics, options.table_metric, options.against, dict(options.rename)))
    print(f"Markdown, CSV, LaTeX and figures are in {options.out}.", file=sys.stderr)

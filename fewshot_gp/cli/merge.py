"""`fewshot-gp merge FOLDER --out FILE`: join the parts that `predict` or `embed` wrote with `--shard`."""

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import parser_of, user_path
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("merge", "It names any shard that is not finished.")
    parser.add_argument("folder", type=user_path, help="The --out of the shards.")
    parser.add_argument("--out", type=user_path, required=True, help="A .csv or .parquet file.")
    options = parser.parse_args(args)

    with heavy_imports():
        from fewshot_gp.parts.folder import PartsFolder
        from fewshot_gp.parts.merging import merge, merged_output

    with command(stopped="Stopped before the end. No file was written.", plugins=options.plugins):
        merge(PartsFolder(options.folder), merged_output(options.out, "merge"))

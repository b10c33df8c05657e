"""`fewshot-gp embed PATH... --out FILE.npz`: write images' features to a file, to fit a model on them elsewhere."""

from pathlib import Path

from fewshot_gp._util.outputs import Output
from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_encoding_options, add_shard_options, encoding_options, parser_of, user_path
from fewshot_gp.cli.repeats import CommaSeparated
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("embed", "Class folders or a label file give a feature file, which train reads.")
    add = parser.add_argument
    add(
        "paths",
        type=user_path,
        nargs="+",
        metavar="PATH",
        help="Class folders, a label file, any images, or a .txt list.",
    )
    add("--out", type=user_path, required=True, help="An .npz file. For any number of images, .parquet or .csv.")
    add("--format", choices=("parquet", "csv"), help="Of the parts, with --shard or --devices. By default, parquet.")
    add("--test_path", type=user_path, action="append", help="Labelled test images. Without, train cross-validates.")
    add("--unlabelled", action="store_true", help="The folders in PATH are not classes.")
    add("--classes", action=CommaSeparated, help="For unlabelled images: names to score zero-shot, such as cat,dog.")
    add("--skip_unreadable", action="store_true", help="Leave out labelled images that cannot be read.")
    add_shard_options(parser)
    add_encoding_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.api import embedding
        from fewshot_gp.cli.embedding import class_names, work_of
        from fewshot_gp.cli.sharding import in_parts
        from fewshot_gp.parts.listing import is_list, named_paths

    with command(plugins=options.plugins):
        paths, settings = options.paths, encoding_options(options) | {"skip_unreadable": options.skip_unreadable}
        if absent := [path for path in paths if not path.exists()]:
            raise FewShotError(f"There is no file or folder {listing(absent)}.")
        if options.shard is not None or options.devices is not None or options.out.suffix in (".parquet", ".csv"):
            if options.test_path or any(x.suffix.lower() in embedding.TABLE_SUFFIXES and not is_list(x) for x in paths):
                raise FewShotError("Labelled images are embedded into one .npz file, without --shard and --devices.")
            in_parts("embed", options, work_of, "parquet")
            return
        if options.out.suffix != ".npz" or options.out.is_dir():
            raise FewShotError(f"--out must be a file that ends in .npz, .parquet or .csv, unlike {options.out}.")
        inputs = [*paths, *(options.test_path or ())]
        output = Output(options.out, "embed", embedding.is_feature_output, inputs)
        output.check()
        if embedding.looks_labelled(paths) and not (options.unlabelled or options.classes or is_list(paths[0])):
            arrays = embedding.of_labelled(paths[0], options.test_path, **settings)
        elif options.test_path:
            raise FewShotError("--test_path goes with labelled images: one folder of class folders, or a label file.")
        else:
            files = [Path(x) for path in paths for x in (named_paths([path]) if is_list(path) else [path])]
            arrays = embedding.of_unlabelled(files, class_names(options), **settings)
        embedding.write(arrays, output)

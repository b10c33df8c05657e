"""`fewshot-gp export MODEL --out FILE.onnx`: export a model that runs offline and without this package."""

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import parser_of, user_path
from fewshot_gp.errors import FewShotError
from fewshot_gp.runs.console import command


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("export")
    add = parser.add_argument
    add("model", type=user_path, help="A run's folder, or the model/ in it.")
    add("--out", type=user_path, required=True, help="An .onnx file; with --with_encoders, a new folder.")
    add("--int8", action="store_true", help="Keep the encoders' weights in 8 bits, in a quarter of the space.")
    add("--with_encoders", action="store_true", help="Instead of ONNX, a saved model with its encoders inside.")
    add("--support", type=user_path, action="append", help="An episodic model's class folders or label file.")
    add("--images", type=user_path, nargs="+", help="To check the file on. By default, the labelled images.")
    add("--coverage", type=float, help="The share of sets that should hold the class. By default, the run's.")
    add("--abstain_rate", type=float, help="The share of familiar images to abstain on. By default, the run's.")
    add("--max_error", type=float, help="Instead, abstain until at most this share of the answers is wrong.")
    add("--false_alarm_rate", type=float, help="The share of good images that a detector of defects may flag.")
    add("--encoders", nargs="+", metavar="NAME", help="Where the model's frozen encoders now lie, in their order.")
    add("--cache_dir", type=user_path, help="As train's data.cache_dir.")
    options = parser.parse_args(args)

    with heavy_imports():
        from fewshot_gp.api.classifier import ImageClassifier
        from fewshot_gp.api.command_models import (
            is_detector,
            is_multi_label,
            ready_detector,
            ready_model,
            ready_tagger,
            refuse_options,
        )
        from fewshot_gp.api.export.command import export
        from fewshot_gp.api.export.detectors import export_detector
        from fewshot_gp.api.export.folder import require_new_folder, save_as_new
        from fewshot_gp.api.export.onnx_file import as_output
        from fewshot_gp.api.export.taggers import export_tagger

    with command(stopped="Stopped before the end. Nothing was written.", plugins=options.plugins):
        if options.with_encoders:
            if options.int8 or options.support or options.images or options.coverage is not None:
                raise FewShotError(
                    "--int8, --support, --images and --coverage are for an ONNX file, and not for --with_encoders."
                )
            require_new_folder(options.out)
        elif options.out.suffix.lower() != ".onnx" or options.out.is_dir():
            raise FewShotError(f"--out must be a file that ends in .onnx, unlike {options.out}.")
        else:
            as_output(options.out).check()

        if is_detector(options.model):
            detector = ready_detector(options, device="cpu", cache_dir=options.cache_dir)
            if options.with_encoders:
                save_as_new(detector, options.out)
            else:
                export_detector(detector, options.out, options.int8, options.images)
            return
        if is_multi_label(options.model):
            tagger = ready_tagger(options, device="cpu", cache_dir=options.cache_dir)
            if options.with_encoders:
                save_as_new(tagger.model, options.out)
            else:
                export_tagger(tagger, options.out, options.int8, options.images)
            return
        refuse_options(options, ["false_alarm_rate"], "a classifier")
        if options.with_encoders:
            model = ImageClassifier.load(options.model, options.encoders, cache_dir=options.cache_dir).model
            save_as_new(model.with_policy(options.abstain_rate, options.max_error), options.out)
        else:
            model = ready_model(
                options.model, options.encoders, options.support, device="cpu", cache_dir=options.cache_dir
            )
            model = model.with_policy(options.abstain_rate, options.max_error)
            export(model, options.out, options.int8, options.images, options.coverage)

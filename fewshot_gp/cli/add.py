"""`fewshot-gp add MODEL LABELLED --out DIR`: make a new model from an old one and more labelled images."""

import logging

from fewshot_gp._util.startup import heavy_imports
from fewshot_gp.cli.options import add_reading_options, parser_of, user_path
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.runs.console import command

log = logging.getLogger(__name__)


def main(args: list[str] | None = None) -> None:
    """Run the command with `args`, or else with the arguments of the process."""
    parser = parser_of("add", "The old model is not changed, and its images are not needed.")
    add = parser.add_argument
    add("model", type=user_path, help="A run's folder, or the model/ in it.")
    add("labelled", type=user_path, nargs="+", help="Class folders, label files, or corrected predictions.")
    add("--out", type=user_path, required=True, help="A new folder for the new model.")
    add("--sentences", type=user_path, help="A JSON file for any new classes, if the model was fitted with sentences.")
    add_reading_options(parser)
    options = parser.parse_intermixed_args(args)

    with heavy_imports():
        from fewshot_gp.api.anomaly_detector import AnomalyDetector
        from fewshot_gp.api.classifier import ImageClassifier
        from fewshot_gp.api.command_models import encoder_names, is_detector, reading_options, refuse_options
        from fewshot_gp.api.export.folder import require_new_folder, save_as_new
        from fewshot_gp.encoders.bundle import bundled_names
        from fewshot_gp.saved import model_folder

    with command(stopped="Stopped before the end. Nothing was written.", plugins=options.plugins):
        require_new_folder(options.out)
        if absent := [path for path in options.labelled if not path.exists()]:
            raise FewShotError(f"There is no file or folder {listing(absent)}.")
        arguments = options.model, encoder_names(options.encoders)
        learner: AnomalyDetector | ImageClassifier
        if is_detector(options.model):
            refuse_options(options, ["sentences"], "a detector of defects")
            learner = AnomalyDetector.load(*arguments, **reading_options(options))
            before = learner.model.saved
            good_before = len(learner.model.detector.groups)
            learner.add(options.labelled)
            good = len(learner.model.detector.groups) - good_before
            bad = len(learner.model.saved.images) - len(before.images) - good
            log.info(f"It learnt {good:,} images as good, and {bad:,} as defective, which go in a folder called bad.")
        else:
            learner = ImageClassifier.load(*arguments, lazy=True, **reading_options(options))
            before = learner.model.saved
            if learner.is_episodic:
                raise FewShotError(
                    f"A model of {before.method} keeps no images. Give them all to predict as --support."
                )
            learner.add(options.labelled, options.sentences)
        after = learner.model.saved
        if after is before:
            raise FewShotError(f"{options.model} has all of these images already, so no new model was written.")
        has_encoders = bool(bundled_names(model_folder(options.model), [encoder.name for encoder in before.encoders]))
        save_as_new(learner.model, options.out, has_encoders)
        new_classes = [name for name in after.classes if name not in before.classes]
        log.info(
            f"The model in {options.out} has {len(after.images):,} images, and the old one {len(before.images):,}."
            + (f" Its new classes are {listing(new_classes)}." if new_classes else "")
            + f"\nTo see what has changed, run: fewshot-gp compare {options.model} {options.out} OTHER_LABELLED_IMAGES"
        )

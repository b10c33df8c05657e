"""Where the features of a k-shot task come from: images through frozen encoders, or a feature file."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp._util.download import ensure_present
from fewshot_gp._util.seeding import balanced_subset
from fewshot_gp.data.adaptation.layouts import paper_count, read_synthetic
from fewshot_gp.data.adaptation.sets import ADAPTATION_SETS, AdaptationSet
from fewshot_gp.data.image_set import ImageSet, k_shot_rows, require_files
from fewshot_gp.data.options import DataOptions
from fewshot_gp.data.outliers import UNKNOWN, read_outlier_folder, relabel
from fewshot_gp.data.own.duplicates import Finding
from fewshot_gp.data.own.images import OwnImages, Splits
from fewshot_gp.data.own.layouts import Classes
from fewshot_gp.data.screening import content_key
from fewshot_gp.encoders.presets import PHOTO
from fewshot_gp.encoders.registry import prior_encoder
from fewshot_gp.errors import FewShotError, require_at_least
from fewshot_gp.features import prompts
from fewshot_gp.features.extractor import FeatureExtractor
from fewshot_gp.features.feature_set import FeatureOrigin, FeatureSet, ZeroShot
from fewshot_gp.features.file import read_feature_file, read_outlier_file
from fewshot_gp.features.networks import Networks, require_same_encoders
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.records import EncoderRecord, Features
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """Which rows of a source are wanted.

    Attributes:
        shots: The number of training rows of each class, or None for all.
        validation_rows: The most validation rows.
        outliers: The path or data set of each set of outliers, under the name of its stage.
        encoders: The encoders to use in place of an `ImageSource`'s own, if any.
        model: A fitted model. If there is one, only its test rows and the outliers are wanted.
        admit: Is called with the job's size before any long work, and raises an error if it cannot fit in memory.
        views: Whether the training rows are to have the features of their images' views.
        each_crop: Whether training rows that are means over random crops are to keep each crop's features too.
    """

    shots: int | None = None
    validation_rows: int = 0
    outliers: Mapping[str, Path | str] = field(default_factory=dict)
    encoders: Sequence[str] | None = None
    model: SavedModel | None = None
    admit: Callable[[ProblemSize], None] = lambda size: None
    views: bool = False
    each_crop: bool = False

    def validation_subset(self, labels: Sequence[int], seed: int) -> list[int]:
        """Return the positions of the wanted validation rows, drawn evenly over their `labels` as `seed` decides."""
        if 0 < self.validation_rows < len(labels):
            log.warning(
                f"Using {self.validation_rows:,} of the {len(labels):,} validation images (data.max_val_images)."
            )
        return balanced_subset(labels, self.validation_rows, seed)


class LoadedTask(NamedTuple):
    """What a source has loaded.

    Attributes:
        sets: The features of `train`, `val`, `test` and each set of outliers. A stage without rows is left out.
        images: Each stage's images, in the order of its rows. Empty for a feature file.
        scored: For each stage that is scored over some of the classes only, those classes.
        duplicates: The copies among a user's own images, or None for any other data.
        whole: A feature file's stages before any row was left out.
    """

    sets: Mapping[str, FeatureSet]
    images: Mapping[str, Sequence[Path]]
    scored: Mapping[str, Tensor]
    duplicates: Sequence[Finding] | None = None
    whole: Sequence[Features] = ()


@dataclass(frozen=True)
class FileSource:
    """A feature file.

    Attributes:
        path: The `.npz` file.
        encoders: Which of its encoders to use, or None for all.
    """

    path: Path
    encoders: list[str] | None

    @property
    def title(self) -> str:
        """A short name for the data."""
        return self.path.name

    def content(self) -> str | None:
        """Return a digest of the file, or None if it cannot be opened, which loading then reports."""
        key = content_key(self.path)
        return None if key is None else key.hex()

    def fetch(self, options: DataOptions, request: Request) -> None:
        """Check the file. Nothing is downloaded, so neither `options` nor `request` matters."""
        read_feature_file(self.path, self.encoders)

    def load(self, options: DataOptions, request: Request, device: torch.device) -> LoadedTask:
        """Read the rows of `request`, drawn by the seed in `options`. They stay on the CPU, whatever the `device`."""
        stages, classes, names = read_feature_file(self.path, self.encoders)
        whole = [rows.features for rows in stages.values()]
        origin = FeatureOrigin([EncoderRecord(name, None) for name in names])
        outliers = {
            stage: read_outlier_file(entry, names, classes, stages["train"].features)
            for stage, entry in request.outliers.items()
        }
        if request.model is not None:
            if request.model.encoders:  # The estimator does not know where its features came from.
                require_same_encoders(request.model.encoders, origin.encoders)
            stages = {"test": stages.get("test", stages["train"])}
        else:
            shots = k_shot_rows(stages["train"].labels.tolist(), classes, request.shots, options.seed)
            stages["train"] = stages["train"].select(torch.tensor(shots))
        validation = stages.pop("val", None)
        if validation is not None and request.validation_rows:
            rows = request.validation_subset(validation.labels.tolist(), options.seed)
            if rows:
                stages["val"] = validation.select(torch.tensor(rows))
        sets = {stage: FeatureSet(rows, classes, origin) for stage, rows in (stages | outliers).items()}
        return LoadedTask(sets, {}, {}, whole=whole)


@dataclass(frozen=True)
class ImageSource:
    """A benchmark, or a user's own images, and the encoders that they go through.

    Attributes:
        dataset: The images.
        encoders: The encoders' names.
        templates: Prompts with `{}` for the class name. By default, the data set's usual ones.
        sentences: In place of templates: `paper`, `cupl`, or a JSON file with sentences for each class.
        synthetic_path: Class folders of extra training images, which are never held out.
        synthetic_shots: How many of those to take of each class.
        train_crops: If not 0, each training image's features are the mean over so many random crops.
        batch_size: The number of images that go through an encoder at once.
    """

    dataset: AdaptationSet | OwnImages
    encoders: Sequence[str]
    templates: list[str] | None = None
    sentences: str | None = None
    synthetic_path: str | None = None
    synthetic_shots: int | None = None
    train_crops: int = 0
    batch_size: int = 16

    def __post_init__(self) -> None:
        if not self.encoders:
            raise FewShotError('data.encoders is empty. Give at least one, as in --data.encoders "[clip_rn50]".')
        if (self.templates or self.sentences) and prior_encoder(self.encoders) is None:
            key = "templates" if self.templates else "sentences"
            raise FewShotError(f"The key {key} needs an open_clip encoder, which reads them. Add one, or unset it.")
        if self.templates is not None and self.sentences is not None:
            raise FewShotError("data.templates and data.sentences are both set. Set one of them to null.")
        if self.templates is not None:
            prompts.require_templates(self.templates, "data.templates")
        has_published = isinstance(self.dataset, AdaptationSet) and self.dataset.sentences is not None
        if self.sentences in prompts.PUBLISHED_SENTENCES and not has_published:
            raise FewShotError(
                f"There are no published sentences for {self.title}. Set data.sentences to a file, or to null."
            )
        if self.synthetic_shots is not None:
            require_at_least(1, "data", synthetic_shots=self.synthetic_shots)
            if self.synthetic_path is None:
                raise FewShotError("data.synthetic_shots needs data.synthetic_path, the folder of synthetic images.")

    @property
    def title(self) -> str:
        """A short name for the data."""
        return self.dataset.title

    def content(self) -> str | None:
        """Return a digest of a user's own images and labels, or None for a benchmark."""
        return self.dataset.content() if isinstance(self.dataset, OwnImages) else None

    def fetch(self, options: DataOptions, request: Request) -> None:
        """Download whatever `load` would for these `options` and this `request`, and encode no image."""
        classes = self._choose_images(options, replace(request, shots=1, validation_rows=0)).stages["train"].classes
        networks = self._networks(options, request)
        encoders = networks.load(text=True)
        scorer = prior_encoder(networks.names)
        if scorer is not None and (request.model is None or request.model.text_embeddings is None):
            sentences = self._prompts(options, classes)[0][:1]
            text_features = encoders[scorer].text_features
            if text_features is not None:
                text_features(sentences)  # Some tokenizers are downloads of their own.

    def load(self, options: DataOptions, request: Request, device: torch.device) -> LoadedTask:
        """Choose the images, and encode them.

        Args:
            options: Where the data lies, and how it is read.
            request: Which rows are wanted.
            device: Where the encoders run.
        """
        images, duplicates = self._choose_images(options, request)
        classes = images["train"].classes
        networks = self._networks(options, request)
        if not set(self.encoders) <= set(networks.names):
            log.info(f"Of the encoders, this method uses {networks.names[0]} alone.")
        rows = len(images["train"]) + len(images.get("synthetic", ()))
        request.admit(ProblemSize(rows, len(images["val"]), len(classes), [0] * len(networks.names)))

        settings = options.reading.resolve(
            device,
            None if request.model is None else request.model.encoding,
            is_benchmark=isinstance(self.dataset, AdaptationSet),
            training_range=images["train"].pixel_range(),
        )
        # Prompts and weights come first, so that a wrong name fails before any long work.
        scorer = prior_encoder(networks.names)
        class_prompts = self._prompts(options, classes) if _needs_prompts(scorer, request.model) else None
        extractor = FeatureExtractor.for_fitting(networks, settings, options, device, self.batch_size)
        sets = self._encode(extractor, {stage: own for stage, own in images.items() if len(own)}, request)
        zero_shot = None
        if scorer is not None and class_prompts is not None:
            zero_shot = ZeroShot(scorer, extractor.class_embeddings(scorer, class_prompts), self._templates())
        elif scorer is not None and request.model is not None and request.model.text_embeddings is not None:
            zero_shot = ZeroShot(scorer, request.model.text_embeddings.cpu(), request.model.templates)
        extractor.free_device()

        like = Features(next(iter(sets.values())).examples.features.encoded)
        for stage in request.outliers.keys() - images.keys():
            outliers = read_outlier_file(request.outliers[stage], list(networks.names), list(classes), like)
            features = Features(tuple(x.float() for x in outliers.features.encoded))
            sets[stage] = FeatureSet(outliers._replace(features=features), classes, extractor.origin)
        sets = {stage: own.with_zero_shot(zero_shot) for stage, own in sets.items()}
        files = {stage: own.images for stage, own in images.items()}
        if "synthetic" in sets:
            sets["train"] = sets["train"].with_synthetic(sets.pop("synthetic"))
            files["train"] = [*files["train"], *files.pop("synthetic")]
        return LoadedTask(sets, files, self._scored_classes(images, request), duplicates)

    def _networks(self, options: DataOptions, request: Request) -> Networks:
        networks = Networks(request.encoders or self.encoders, options.cache_dir, options.download)
        if request.model is None:
            return networks
        return replace(networks, expected=request.model.encoders, plain_gelu=request.model.encoding.plain_gelu)

    def _choose_images(self, options: DataOptions, request: Request) -> Splits:
        """Return the images of `train`, `val`, `test`, any `synthetic` ones, and the outliers that are images."""
        model = request.model
        screen = options.screen(None if model is None else model.encoding)
        if isinstance(self.dataset, AdaptationSet):
            found = Splits(self.dataset.load(options.root, options.download))
        elif model is None:
            found = self.dataset.for_training(screen, partial(self._admit_by_count, request))
        else:
            found = self.dataset.for_testing(screen, [str(name) for name in model.classes])
            _warn_of_learnt_images(found.stages["test"], model, screen.uncorrected_digest)
        sets = dict(found.stages)
        for stage, entry in request.outliers.items():
            if isinstance(entry, str):
                sets[stage] = relabel(
                    ADAPTATION_SETS[entry].load(options.root, options.download)["test"], sets["train"]
                )
            elif entry.suffix != ".npz":
                sets[stage] = relabel(read_outlier_folder(entry, screen), sets["train"])
        # All are checked, so that a run fails on every seed or on none. ImageNet's were listed from its folders.
        require_files([path for own in sets.values() if not own.listed_from_disk for path in own.images])
        sets["train"] = sets["train"].k_shot(request.shots, options.seed) if model is None else sets["train"].select([])
        sets["val"] = sets["val"].select(request.validation_subset(sets["val"].targets, options.seed))
        if self.synthetic_path is not None and model is None:
            count = self.synthetic_shots or paper_count(len(sets["train"]) // len(sets["train"].classes))
            sets["synthetic"] = read_synthetic(Path(self.synthetic_path).expanduser(), sets["train"], count)
        return found._replace(stages=sets)

    def _admit_by_count(self, request: Request, stages: Mapping[str, Classes]) -> None:
        """Refuse a job that cannot fit, from each stage's files by class, before they are decoded."""
        counts = [len(set(paths)) for paths in stages["train"].values()]
        rows = sum(min(count, request.shots or count) for count in counts)
        validation_rows = min(sum(map(len, stages.get("val", {}).values())), request.validation_rows)
        request.admit(ProblemSize(rows, validation_rows, len(counts), [0] * len(request.encoders or self.encoders)))

    def _encode(
        self, extractor: FeatureExtractor, images: Mapping[str, ImageSet], request: Request
    ) -> dict[str, FeatureSet]:
        training = {stage: own for stage, own in images.items() if stage in ("train", "synthetic")}
        cropped = training if self.train_crops else {}
        others = {stage: own for stage, own in images.items() if stage not in cropped}
        sets = {
            stage: extractor.transform_crops(own, self.train_crops, request.each_crop) for stage, own in cropped.items()
        }
        if others:
            sets |= extractor.transform_each(others)
        if request.views and not cropped:
            sets |= {stage: extractor.with_views(sets[stage], own.images) for stage, own in training.items()}
        extractor.report()
        return sets

    def _scored_classes(self, images: Mapping[str, ImageSet], request: Request) -> dict[str, Tensor]:
        """Return the classes of each stage that is a variant of ImageNet, which is scored over its own classes."""
        datasets = {
            stage: ADAPTATION_SETS[entry] for stage, entry in request.outliers.items() if isinstance(entry, str)
        }
        if isinstance(self.dataset, AdaptationSet):
            datasets["test"] = self.dataset
        return {
            stage: torch.tensor(sorted(set(images[stage].targets)))
            for stage, dataset in datasets.items()
            if dataset.shifted is not None and UNKNOWN not in images[stage].targets
        }

    def _templates(self) -> list[str] | None:
        if self.sentences is not None:
            return None
        return self.templates or self._usual_templates()

    def _usual_templates(self) -> list[str]:
        usual = PHOTO if isinstance(self.dataset, OwnImages) else self.dataset.template
        return [usual] if usual else prompts.imagenet_templates()

    def _prompts(self, options: DataOptions, classes: Sequence[str]) -> list[list[str]]:
        if self.sentences is None:
            return prompts.from_templates(self._templates() or [], classes)
        if self.sentences not in prompts.PUBLISHED_SENTENCES or isinstance(self.dataset, OwnImages):
            return prompts.from_file(Path(self.sentences).expanduser(), classes)
        source = prompts.published_sentences(self.sentences, str(self.dataset.sentences))
        ensure_present("The file of published sentences", [source], options.root, options.download)
        descriptions = prompts.from_file(options.root / source.target, classes)
        if self.sentences == "paper":
            return descriptions
        # APE's authors average CuPL's sentences together with the usual templates.
        usual = prompts.from_templates(self._usual_templates(), classes)
        return [first + second for first, second in zip(usual, descriptions, strict=True)]


def _needs_prompts(scorer: int | None, model: SavedModel | None) -> bool:
    """Return whether class embeddings must be made. A model of images has its own, or was fitted without any."""
    if scorer is None:
        return False
    return model is None or (model.text_embeddings is None and not model.images)


def _warn_of_learnt_images(tested: ImageSet, model: SavedModel, former_digest: Callable[[Path], str | None]) -> None:
    learnt = {image.pixels_sha256 for image in model.images if image.pixels_sha256}
    pairs = zip(tested.images, tested.hashes, strict=True)
    count = sum(found.digest in learnt or former_digest(path) in learnt for path, found in pairs)
    if count:
        log.warning(f"The model was fitted on {count:,} of the test images, so its figures are too good.")

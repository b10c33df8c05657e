"""Image files as a `Pile`."""

import copy
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewshot_gp._util.progress import progress
from fewshot_gp.api.classifier import ImageClassifier
from fewshot_gp.api.fitting import fit_ensemble
from fewshot_gp.api.learning import ClassPrompts
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.pile import Pile
from fewshot_gp.api.starting import StartingModel
from fewshot_gp.data.image_set import ImageSet
from fewshot_gp.data.own.given import read_labelled
from fewshot_gp.encoders.registry import middle_layers, prior_encoder, text_encoders
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.features.extractor import FeatureExtractor
from fewshot_gp.features.feature_set import FeatureSet
from fewshot_gp.features.prompts import from_templates
from fewshot_gp.images.reading import UnreadableImage, read_extent
from fewshot_gp.images.scans import range_of
from fewshot_gp.models.pile.state import admit
from fewshot_gp.records import Features
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

SCANS_SAMPLED = 200


class PileOfImages:
    """Image files and their features. Each file is encoded once, through the cache.

    Args:
        paths: The files.
        fewest: With fewer readable images than this, the pile is refused.
        start: A saved model, which then decides the options. Its labelled images are further rows of the `pile`, which
            come after those of the files.
        options: Those of `ImageClassifier`.

    Attributes:
        paths: The readable files, in the order of the rows.
        unreadable: The reason why each of the others cannot be read.
        scans: How images of more than 8 bits, or of many bands, are read.
        names: The encoders' names.
    """

    def __init__(
        self, paths: Sequence[Path], fewest: int = 2, start: StartingModel | None = None, **options: Any
    ) -> None:
        self.start = start
        self._options = chosen = ImageClassifier(**options).options if start is None else start.model.options
        admit(len(paths), 0, chosen.device)
        if start is None:
            networks = chosen.networks()
            settings = settings_for(chosen, paths[:: 1 + len(paths) // SCANS_SAMPLED])
        else:
            networks = start.model.networks
            settings = start.model.settings
        self._extractor = FeatureExtractor.for_fitting(
            networks, settings, chosen.data, chosen.device, chosen.batch_size
        )
        self.paths, self.unreadable, parts = self._encode(paths, lambda: True)
        if len(self.paths) < fewest:
            reasons = "".join(f"\n  {path}: {reason}" for path, reason in list(self.unreadable.items())[:5])
            need = "A pile needs two readable images" if fewest > 1 else "It takes a readable image"
            raise FewShotError(f"{need}, and this has {len(self.paths)}.{reasons}")
        self._encoded = [torch.cat(x) for x in zip(*parts, strict=True)]
        self.scans = settings.scans
        self.names = list(chosen.encoders)
        # Views are encoded while new files are, in another thread, so they have an extractor of their own.
        self._viewer = FeatureExtractor.for_fitting(networks, settings, chosen.data, chosen.device, 1)
        self._viewing = threading.Lock()
        self._seen_views: dict[Path, tuple[Tensor, ...]] = {}

    def updated(
        self, paths: Sequence[Path], unchanged: Collection[Path], is_wanted: Callable[[], bool] = lambda: True
    ) -> "PileOfImages":
        """Return a pile of other files, and leave this one as it is.

        Args:
            paths: All files of the new pile, in the order of its rows.
            unchanged: Those of them that this pile has too, with the same content. Only the others are encoded.
            is_wanted: Asked before each file. Once it is false, the files that are left are dropped.
        """
        admit(len(paths), 0, self._options.device)
        new_paths, unreadable, parts = self._encode([path for path in paths if path not in unchanged], is_wanted)
        rows = {path: row for row, path in enumerate(self.paths) if path in unchanged}
        rows |= {path: row for row, path in enumerate(new_paths, len(self.paths))}

        other = copy.copy(self)
        vars(other).pop("_blank", None)
        vars(other).pop("_all_rows", None)
        other._seen_views = {path: views for path, views in self._seen_views.copy().items() if path in unchanged}
        other.paths = [path for path in paths if path in rows]
        other.unreadable = {path: why for path, why in self.unreadable.items() if path in unchanged} | unreadable
        order = [rows[path] for path in other.paths]
        other._encoded = [torch.cat(x)[order] for x in zip(self._encoded, *parts, strict=True)]
        return other

    def features(self, classes: Sequence[str]) -> Features:
        """Return the features, with the zero-shot scores of these names as their prior if an encoder reads text."""
        scorer = prior_encoder(self.names)
        prompts = from_templates(self._options.templates, classes)
        texts = self._extractor.class_embeddings(scorer, prompts) if scorer is not None and classes else None
        return Features.with_prior(self._all_rows, scorer, texts)

    def pile(self, classes: Sequence[str]) -> Pile:
        """Return a `Pile` of the images with these classes, and no label yet."""
        return self._blank.with_classes(classes, self.features(classes).prior)

    def model(
        self, classes: Sequence[str], labels: Mapping[int, str], names: Mapping[str, str] | None = None
    ) -> SavedModel:
        """Fit the GP ensemble on the features of the labelled rows.

        Args:
            classes: All class names. One without a label is known by its name, if an encoder can read that.
            labels: The class of each labelled row.
            names: The present name of each class of the model that the pile starts from.
        """
        files: dict[str, list[Path]] = {}
        for row, label in labels.items():
            files.setdefault(label, []).append(self.paths[row])
        named = [name for name in classes if name not in files]
        images: ImageSet = ImageSet([], [], [])
        if files:  # A model knows its images by the digests of their pixels, which screening gives.
            images = read_labelled(files, self._options.data.screen(), named)
        row_of = {path: row for row, path in enumerate(self.paths)}
        rows = [row_of[path] for path in images.images]
        train = FeatureSet.of(images, [features[rows] for features in self._encoded], self._extractor.origin)
        with self._viewing:
            train = self._viewer.with_views(train, images.images)
        if self.start is not None:
            train = self.start.renamed(names or {}, {found.digest for found in images.hashes}).merged(train)
            named = [name for name in named if name not in train.classes]
        prompts = ClassPrompts(self.names, self._options.templates)
        train = prompts.scored(train.with_classes(named), prompts.of_new_classes(train.classes, named), self._extractor)
        if self.start is None:
            return fit_ensemble(train.with_near_copies(), {}, self._options.device)
        before = self.start.model.saved
        return replace(
            fit_ensemble(train.with_near_copies(), before.parameters, self._options.device), policy=before.policy
        )

    @cached_property
    def _all_rows(self) -> list[Tensor]:
        """Each encoder's features of the files, and then of the starting model's labelled images."""
        if self.start is None:
            return self._encoded
        pairs = zip(self._encoded, self.start.train.examples.features.encoded, strict=True)
        return [torch.cat([own, earlier.to(own)]) for own, earlier in pairs]

    @cached_property
    def _blank(self) -> Pile:
        """The pile without classes. All others share its neighbours, which take long to find."""
        earlier = [] if self.start is None else [record.name for record in self.start.train.records]
        return Pile(
            self._all_rows,
            middle_layers=middle_layers(self.names),
            text_encoders=text_encoders(self.names),
            device=str(self._options.device),
            row_names=[*(path.name for path in self.paths), *earlier],
            views=self._views,
        )

    def _views(self, rows: list[int]) -> list[Tensor | None] | None:
        """Return each encoder's features of the views of some rows' images, as `Pile` takes them."""
        paths = [self.paths[row] for row in rows if row < len(self.paths)]
        earlier = None if self.start is None else self.start.train.examples.views
        if len(paths) < len(rows) and earlier is None:
            return None
        with self._viewing:
            new = [path for path in paths if path not in self._seen_views]
            try:
                views = self._viewer.views(new, self._encoded)
            except (UnreadableImage, OSError) as error:
                log.warning(f"A labelled image has changed, so this fit does without views of them: {brief(error)}")
                return None
            if views is None and new:  # No encoder is shown views.
                return None
            self._seen_views.update(zip(new, zip(*views or (), strict=True), strict=True))
            of_rows = [
                self._seen_views[self.paths[row]]
                if row < len(self.paths)
                else tuple(x[row - len(self.paths)].cpu().float() for x in earlier or ())
                for row in rows
            ]
            each = [torch.stack(x) for x in zip(*of_rows, strict=True)]
        return [x if x.shape[1] else None for x in each]

    def _encode(
        self, paths: Sequence[Path], is_wanted: Callable[[], bool]
    ) -> tuple[list[Path], dict[Path, str], list[list[Tensor]]]:
        """Return the readable files, the reasons of the others, and for each batch one [N, D] tensor an encoder."""
        readable: list[Path] = []
        unreadable: dict[Path, str] = {}
        parts: list[list[Tensor]] = []
        if not paths:
            return readable, unreadable, parts
        wanted = takewhile(lambda _: is_wanted(), paths)
        with progress("Encoding", "image", total=len(paths)) as bar:
            for batch in self._extractor.stream(wanted):
                for path, error in zip(batch.items, batch.errors, strict=True):
                    if error is None:
                        readable.append(path)
                    else:
                        unreadable[path] = error
                if batch.encoded:
                    parts.append(batch.encoded)
                bar.update(len(batch.items))
        return readable, unreadable, parts


def settings_for(options: ImageOptions, sample: Iterable[Path]) -> EncodingSettings:
    """Return how to read images under these `options`. Unless they give a pixel range, it is that of the `sample`."""
    settings = options.data.reading.resolve(options.device)
    if settings.pixel_range is not None:
        return settings
    return replace(settings, pixel_range=range_of(filter(None, (_extent(path, settings.scans) for path in sample))))


def _extent(path: Path, scans: Any) -> Any:
    try:
        return read_extent(path, scans)
    except UnreadableImage:  # Encoding lists it.
        return None

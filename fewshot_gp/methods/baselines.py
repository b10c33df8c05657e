"""A LightningModule for each baseline."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from typing_extensions import override

from fewshot_gp.encoders.backbones import InputFormat
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.registry import load_encoder, prior_encoder
from fewshot_gp.errors import FewShotError
from fewshot_gp.features.prompts import in_words
from fewshot_gp.features.sources import FileSource
from fewshot_gp.features.text import recovered_embeddings
from fewshot_gp.methods.base import Method
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.methods.feature_data import FeatureDataModule, FeatureNeeds
from fewshot_gp.methods.frozen import FrozenFeatureMethod
from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, MinibatchBaseline
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Text
from fewshot_gp.models.baselines.frozen.search import Search
from fewshot_gp.models.ensemble.paper_tuner import LARGEST_COSINE
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.records import Examples, Tasks

_NOT_IN_FILES = {"text": "text tower", "patches": "patches"}


def clip_among(method: str, encoders: Sequence[str]) -> str:
    """Return the one of `encoders` that gives the prior, or raise an error that says that `method` needs one."""
    position = prior_encoder(encoders)
    if position is None:
        raise FewShotError(f"{method} needs CLIP. Add an open_clip encoder, such as clip_rn50, to data.encoders.")
    return encoders[position]


class FrozenBaselineMethod(FrozenFeatureMethod):
    """The LightningModule of a `FrozenBaseline`, whose keys are its arguments."""

    baseline_class: ClassVar[type[FrozenBaseline]]

    def __init__(self, **keys: Any) -> None:
        super().__init__()
        self.baseline = self.baseline_class(**keys)

    @classmethod
    @override
    def keys_from(cls) -> type:
        return cls.baseline_class.keys_from()

    @override
    def needs(self, data: FeatureDataModule, fits: bool) -> FeatureNeeds:
        wanted = self.baseline.needs
        # The patches of every single crop would take too much memory.
        needs = replace(super().needs(data, fits), each_crop=fits and wanted != "patches")
        if isinstance(data.source, FileSource):
            if wanted in _NOT_IN_FILES and fits:
                raise FewShotError(
                    f"{self.name} needs CLIP's {_NOT_IN_FILES[wanted]}, which a feature file lacks. Use images."
                )
            return needs
        if wanted == "nothing":
            return needs
        clip = clip_among(self.name, data.source.encoders)
        encoders = [clip] if self.baseline.clip_alone else list(data.source.encoders)
        if wanted == "patches":
            encoders.append(f"patches:{encoders[0]}")
        return replace(needs, encoders=tuple(encoders))

    @override
    def bytes_needed(self, size: ProblemSize) -> int:
        if self.baseline.needs != "patches":
            return super().bytes_needed(size)
        return 4 * size.itemsize * (size.rows + size.validation_rows) * sum(size.widths)

    @override
    def build_tuner(self, train: Examples, validation: Examples | None, seed: int) -> Search:
        prior = train.features.prior
        if self.baseline.needs != "nothing" and (prior is None or prior.abs().max() > LARGEST_COSINE):
            raise FewShotError(
                f"{self.name} needs CLIP's zero-shot cosines, from -1 to 1, as train_prior and test_prior."
            )
        text = None if self.baseline.needs in ("nothing", "scores") else self._text(train)
        return Search(self.baseline, train, validation, seed, text)

    def _text(self, train: Examples) -> Text:
        data = self.data
        zero_shot = data.training_set.zero_shot
        if zero_shot is not None:
            position, embeddings, _ = zero_shot
        elif len(train.features.encoded) > 1:
            raise FewShotError(f"{self.name} takes CLIP's features alone. Name them with --data.encoders.")
        else:
            position = 0
            embeddings = recovered_embeddings(data.loaded.whole, self.name)

        @functools.cache
        def encoder() -> FrozenEncoder:
            name = data.training_set.origin.encoders[position].name
            clip = load_encoder(name, data.options.cache_dir, data.options.download)
            clip.network.to(train.labels.device)
            return clip

        return Text([in_words(name) for name in data.classes], embeddings, encoder)


class EpisodicBaselineMethod(EpisodicMethod[EpisodicBaseline]):
    """The LightningModule of an `EpisodicBaseline`. Its arguments are `backbone` and the baseline's keys."""

    baseline_class: ClassVar[type[EpisodicBaseline]]

    def __init__(self, backbone: str = "conv4", **keys: Any) -> None:
        own = self.baseline_class.keys_class(**keys)
        super().__init__(backbone, own.lr, own.weight_decay, own.average_steps, muon_lr=own.muon_lr)
        self.own_keys = keys
        self.capturable = self.baseline_class.capturable
        self.minibatches = issubclass(self.baseline_class, MinibatchBaseline)

    @classmethod
    @override
    def keys_from(cls) -> type:
        return cls.baseline_class.keys_class

    @override
    def build_predictor(self, inputs: InputFormat) -> EpisodicBaseline:
        baseline = self.baseline_class(self.backbone, inputs, **self.own_keys)
        if isinstance(baseline, MinibatchBaseline):
            baseline.add_classifier(self.training_classes)
        return baseline

    @override
    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        # One at a time, so that a baseline's batch norm sees the same however episodes are grouped into steps.
        episodes = zip(tasks.split(1), query_labels.split(1), strict=True)
        return torch.stack([self.predictor.loss(*episode) for episode in episodes]).mean()

    @override
    def plain_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        logits = cast(MinibatchBaseline, self.predictor).training_logits(features.flatten(0, 1))
        return cross_entropy(logits, labels.flatten())


def method_of(baseline: type[FrozenBaseline] | type[EpisodicBaseline]) -> type[Method]:
    """Return a new LightningModule class that trains and tests `baseline`."""
    base = FrozenBaselineMethod if issubclass(baseline, FrozenBaseline) else EpisodicBaselineMethod
    return type(baseline.__name__, (base,), {"name": baseline.name, "baseline_class": baseline})

"""A LightningModule for each rival."""

import functools
import logging
from typing import Any, ClassVar, cast

import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewshot_gp.data.base import FewShotData
from fewshot_gp.data.episodic_data import EpisodicData
from fewshot_gp.data.feature_data import FeatureData
from fewshot_gp.data.feature_sources import ImageSource
from fewshot_gp.data.prompts import in_words
from fewshot_gp.encoders.backbones import InputFormat
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.examples import Examples
from fewshot_gp.methods.base import Method
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.methods.frozen import FrozenFeatureMethod
from fewshot_gp.predictors.episodic import Tasks
from fewshot_gp.predictors.paper_tuner import LARGEST_COSINE
from fewshot_gp.rivals.episodic import EpisodicRival, MinibatchRival
from fewshot_gp.rivals.frozen import FrozenRival, Text
from fewshot_gp.rivals.search import Search
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)


class FrozenRivalMethod(FrozenFeatureMethod):
    """Takes the keys of its `rival_class`."""

    rival_class: ClassVar[type[FrozenRival]]

    def __init__(self, **keys: Any) -> None:
        super().__init__()
        self.rival = self.rival_class(**keys)

    @classmethod
    def keys_from(cls) -> type:
        return cls.rival_class

    def declare_needs(self, data: FewShotData, trainer: Trainer | None = None, saved: SavedModel | None = None) -> None:
        super().declare_needs(data, trainer, saved)
        assert isinstance(data, FeatureData)
        source = data.source
        if not isinstance(source, ImageSource):
            if self.rival.needs == "text" and saved is None:
                raise FewShotError(f"{self.name} needs CLIP's text tower, which a feature file lacks. Use images.")
        elif self.rival.needs != "nothing":
            if source.prior_encoder is None:
                raise FewShotError(
                    f"{self.name} needs CLIP. Add an open_clip encoder, such as clip_rn50, to data.encoders."
                )
            if self.rival.clip_alone and len(source.encoder_names) > 1:
                source.encoder_names, source.prior_encoder = [source.encoder_names[source.prior_encoder]], 0
                log.info(f"Of the encoders, {self.name} uses {source.encoder_names[0]} alone.")

    def build_tuner(self, train: Examples, validation: Examples | None, seed: int) -> Search:
        prior, text = train.features.prior, None
        if self.rival.needs != "nothing" and (prior is None or prior.abs().max() > LARGEST_COSINE):
            raise FewShotError(
                f"{self.name} needs CLIP's zero-shot cosines, from -1 to 1, as train_prior and test_prior."
            )
        if self.rival.needs == "text":
            source = self.data.source
            assert source.text_embeddings is not None

            @functools.cache
            def encoder() -> FrozenEncoder:
                name = source.encoders[source.prior_encoder or 0].name
                clip = load_encoder(name, self.data.cache_dir, self.data.download)
                clip.network.to(train.labels.device)
                return clip

            text = Text([*map(in_words, source.classes)], source.text_embeddings, encoder)
        return Search(self.rival, train, validation, seed, text)


class EpisodicRivalMethod(EpisodicMethod[EpisodicRival]):
    """Takes the keys of its `rival_class`."""

    rival_class: ClassVar[type[EpisodicRival]]

    def __init__(self, backbone: str = "conv4", **keys: Any) -> None:
        own = self.rival_class.keys_class(**keys)
        super().__init__(backbone, own.lr, own.weight_decay, own.average_steps)
        self.own_keys, self.capturable = keys, self.rival_class.capturable

    @classmethod
    def keys_from(cls) -> type:
        return cls.rival_class.keys_class

    def declare_needs(self, data: FewShotData, trainer: Trainer | None = None, saved: SavedModel | None = None) -> None:
        super().declare_needs(data, trainer, saved)
        cast(EpisodicData, data).minibatches = issubclass(self.rival_class, MinibatchRival)

    def build_predictor(self, inputs: InputFormat) -> EpisodicRival:
        rival = self.rival_class(self.backbone, inputs, **self.own_keys)
        if isinstance(rival, MinibatchRival):
            rival.add_classifier(len(self.data.samplers["train"].members))
        return rival

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        # One at a time, so that a rival's batch norm sees the same however episodes are grouped into steps.
        episodes = zip(tasks.split(1), query_labels.split(1), strict=True)
        return torch.stack([self.predictor.loss(*episode) for episode in episodes]).mean()

    def plain_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        logits = cast(MinibatchRival, self.predictor).training_logits(features.flatten(0, 1))
        return cross_entropy(logits, labels.flatten())


def method_of(rival: type[FrozenRival] | type[EpisodicRival]) -> type[Method]:
    """What `METHODS` holds for it."""
    base = FrozenRivalMethod if issubclass(rival, FrozenRival) else EpisodicRivalMethod
    return type(rival.__name__, (base,), {"name": rival.name, "rival_class": rival})

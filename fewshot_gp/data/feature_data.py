"""The DataModule of methods on frozen encoders."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.data.adaptation_sets import ADAPTATION_SETS
from fewshot_gp.data.base import Batches, FewShotData
from fewshot_gp.data.encoding import CachedEncoder, digest_files
from fewshot_gp.encoders.registry import load_encoder, parse_name
from fewshot_gp.errors import FewShotError, choose, require_at_least
from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.gp.kernels import unit
from fewshot_gp.predictors.saved import EncoderRecord

log = logging.getLogger(__name__)

_TEST_ROWS = 1024


class FeatureBatch(NamedTuple):
    """M test images: their features, labels [M] and numbers [M]."""

    features: Features
    labels: Tensor
    items: Tensor


class FeatureData(FewShotData):
    """A seeded k-shot training set and the whole test set, as the features of frozen encoders.

    Args:
        dataset: The data set's name.
        encoders: Such as `[open_clip:RN50-quickgelu:openai, timm:resnet18.a1_in1k, hf:facebook/dinov2-small]`.
            The first open_clip entry also gives the prior mean.
        shots: Training images a class.
        templates: Prompts with `{}` for the class name. By default, the data set's usual one.
        batch_size: Images that go through an encoder at once.
    """

    train: Examples
    test: Examples
    classes: list[str]

    def __init__(
        self,
        dataset: str,
        encoders: list[str],
        shots: int = 16,
        templates: list[str] | None = None,
        batch_size: int = 16,
        root: str = "data",
        cache_dir: str | None = None,
        download: bool = True,
        num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(root, cache_dir, download, num_workers, seed)
        require_at_least(1, "data", shots=shots, batch_size=batch_size)
        self.dataset = choose("data set for a method on frozen encoders", dataset, ADAPTATION_SETS)
        if not encoders:
            raise FewShotError(
                'data.encoders is empty. Give at least one, as in --data.encoders "[timm:resnet18.a1_in1k]".'
            )
        libraries = [parse_name(name)[0] for name in encoders]
        self.prior_encoder = libraries.index("open_clip") if "open_clip" in libraries else None
        if templates is not None and self.prior_encoder is None:
            raise FewShotError(
                "data.templates needs an open_clip encoder, which reads them. Add one, or remove the key."
            )
        if templates is not None and not (templates and all("{}" in template for template in templates)):
            raise FewShotError("data.templates must list prompts that each hold {} where the class name goes.")
        self.templates = templates or [self.dataset.template]
        self.encoder_names, self.shots, self.batch_size = encoders, shots, batch_size
        self.encoders: list[EncoderRecord] = []
        self.text_embeddings: Tensor | None = None
        self.tuning_steps = 1  # The method sets this.

    def _load(self, device: torch.device) -> None:
        splits = self.dataset.load(self.root, self.download)
        train, test = splits["train"].k_shot(self.shots, self.seed), splits["test"]
        train.require_files()
        test.require_files()
        self.classes = list(train.classes)
        features = self._encode([*train.paths, *test.paths], device)
        both = Examples(features, torch.tensor([*train.labels, *test.labels]), len(self.classes))
        self.train, self.test = both.select(slice(len(train))), both.select(slice(len(train), None))

    def _encode(self, paths: Sequence[Path], device: torch.device) -> Features:
        # All are loaded first, so that a wrong name fails before any long work.
        encoders = [load_encoder(name) for name in self.encoder_names]
        self.encoders = [EncoderRecord(n, e.weights_digest) for n, e in zip(self.encoder_names, encoders, strict=True)]
        digests = digest_files(paths, self.workers)
        encoded, prior = [], None
        for position, name in enumerate(self.encoder_names):
            encoder = CachedEncoder(name, encoders.pop(0), self.cache_dir, device, self.batch_size, self.workers)
            encoded.append(encoder.images(paths, digests))
            log.info(
                f"{name}: encoded {encoder.encoded:,} images, and took {len(paths) - encoder.encoded:,} from the cache."
            )
            if position == self.prior_encoder:
                self.text_embeddings = encoder.class_embeddings([self._prompts(label) for label in self.classes])
                prior = unit(encoded[-1]) @ self.text_embeddings.mT
        if prior is None:
            log.warning("No encoder is from open_clip, so there is no zero-shot classifier: its prior mean is zero.")
        return Features(tuple(encoded), prior)

    def _prompts(self, class_name: str) -> list[str]:
        return [template.replace("{}", class_name.replace("_", " ")) for template in self.templates]

    def describe(self) -> str:
        task = f"{len(self.classes)} classes, {self.shots}-shot"
        return f"{self.dataset.title}, {task}, {len(self.test.labels):,} test images"

    def train_dataloader(self) -> Batches:
        """One item a tuning step. Every step uses the whole training set, which the method holds."""
        return Batches(self.tuning_steps, torch.tensor)

    def test_dataloader(self) -> Batches:
        numbers = torch.arange(len(self.test.labels))

        def batch(number: int) -> FeatureBatch:
            rows = slice(number * _TEST_ROWS, (number + 1) * _TEST_ROWS)
            return FeatureBatch(self.test.features.select(rows), self.test.labels[rows], numbers[rows])

        return Batches(math.ceil(len(numbers) / _TEST_ROWS), batch)

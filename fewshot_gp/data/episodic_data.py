"""The DataModule of episodic methods."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewshot_gp.data.augmentation import Augmentation, augment
from fewshot_gp.data.base import Batches, FewShotData
from fewshot_gp.data.episodes import EpisodeSampler, EpisodeShape
from fewshot_gp.data.episodic_sets import EPISODIC_SETS
from fewshot_gp.data.image_store import open_store
from fewshot_gp.errors import FewShotError, choose, require_at_least

_EVALUATION_EPISODES = 25
_EVALUATION_IMAGES = 64


class TrainingBatch(NamedTuple):
    """B episodes of K = shots + queries images a class.

    Attributes:
        images: As stored, uint8 [B, ways, K, side, side, channels].
        draws: Their augmentation's random numbers, [B, ways, K, DRAWS].
    """

    images: Tensor
    draws: Tensor


class EvaluationBatch(NamedTuple):
    """B episodes, as rows of a split whose images are each embedded once.

    Attributes:
        rows: [B, ways, shots + queries].
        episodes: The episodes' numbers, [B].
    """

    rows: Tensor
    episodes: Tensor


class EpisodicData(FewShotData):
    """Seeded episodes from disjoint training, validation and test classes.

    Args:
        dataset: cub, mini_imagenet or omniglot.
        ways: Classes an episode.
        shots: Support images a class.
        queries: Query images a class.
        episodes_per_epoch: Training episodes between two validations.
        episodes_per_step: Training episodes a gradient step. More mean fewer steps, not a larger budget.
        val_episodes: Episodes that pick the checkpoint and calibrate it.
        test_episodes: Test episodes in all.
        image_size: The network's input size in pixels. By default, the benchmark's: 84, or 28 for Omniglot.
        augmentation: `light` is small shifts and, for photographs, mirroring.
    """

    def __init__(
        self,
        dataset: str,
        ways: int = 5,
        shots: int = 1,
        queries: int = 16,
        episodes_per_epoch: int = 100,
        episodes_per_step: int | None = None,
        val_episodes: int = 300,
        test_episodes: int = 3000,
        image_size: int | None = None,
        augmentation: Augmentation = "light",
        root: str = "data",
        cache_dir: str | None = None,
        download: bool = True,
        num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(root, cache_dir, download, num_workers, seed)
        self.dataset = choose("data set for an episodic method", dataset, EPISODIC_SETS)
        self.shape = EpisodeShape(ways, shots, queries)
        self.episodes_per_epoch = episodes_per_epoch
        self.episodes_per_step = 1 if episodes_per_step is None else episodes_per_step
        self.episodes = {"val": val_episodes, "test": test_episodes}
        self.image_format = self.dataset.image_format
        if image_size is not None:
            self.image_format = replace(self.image_format, size=image_size)
        self.augmentation = augmentation
        require_at_least(2, "data", ways=ways)
        require_at_least(
            1, "data", shots=shots, queries=queries, val_episodes=val_episodes, test_episodes=test_episodes
        )
        require_at_least(1, "data", episodes_per_epoch=episodes_per_epoch, episodes_per_step=self.episodes_per_step)
        if episodes_per_epoch % self.episodes_per_step:
            raise FewShotError(
                f"data.episodes_per_epoch ({episodes_per_epoch}) must be a multiple of data.episodes_per_step "
                f"({self.episodes_per_step})."
            )
        self.episodes_seen = 0

    def _load(self, device: torch.device) -> None:
        splits = self.dataset.load(self.root, self.download)
        self.samplers = {stage: EpisodeSampler(split, self.shape, self.seed, stage) for stage, split in splits.items()}
        self.stores = {
            stage: open_store(split.paths, self.image_format, self.cache_dir, self.workers)
            for stage, split in splits.items()
        }

    def describe(self) -> str:
        task = f"{self.shape.ways}-way {self.shape.shots}-shot"
        return f"{self.dataset.title}, {task}, {self.episodes['test']:,} test episodes"

    def train_dataloader(self) -> Batches:
        def batch(_: int) -> TrainingBatch:
            # Numbered by the episodes trained on, not by position in the epoch: a resumed run carries straight on.
            episodes = range(self.episodes_seen, self.episodes_seen + self.episodes_per_step)
            sampler = self.samplers["train"]
            images = self.stores["train"][sampler.rows(episodes)]
            return TrainingBatch(torch.from_numpy(images), torch.from_numpy(sampler.augmentation_draws(episodes)))

        return Batches(self.episodes_per_epoch // self.episodes_per_step, batch)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, TrainingBatch):
            self.episodes_seen += len(batch.images)
        return batch

    def training_pixels(self, images: Tensor, draws: Tensor) -> Tensor:
        """One episode of a `TrainingBatch`, augmented: [ways · K, channels, size, size]."""
        return augment(
            images.flatten(0, 1), draws.flatten(0, 1), self.augmentation, self.image_format, self.dataset.mirror
        )

    def val_dataloader(self) -> Batches:
        return self.evaluation_batches("val")

    def test_dataloader(self) -> Batches:
        return self.evaluation_batches("test")

    def evaluation_batches(self, stage: str) -> Batches:
        numbers = range(self.episodes[stage])

        def batch(number: int) -> EvaluationBatch:
            episodes = numbers[number * _EVALUATION_EPISODES : (number + 1) * _EVALUATION_EPISODES]
            return EvaluationBatch(torch.from_numpy(self.samplers[stage].rows(episodes)), torch.tensor(episodes))

        return Batches(math.ceil(len(numbers) / _EVALUATION_EPISODES), batch)

    def evaluation_images(self, stage: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Each image that the stage's episodes use, once: batches of rows [N] and stored images, uint8 [N, ...]."""
        used = np.zeros(len(self.stores[stage]), dtype=bool)
        for batch in self.evaluation_batches(stage):
            used[batch.rows.numpy()] = True
            if used.all():
                break
        for rows in torch.from_numpy(np.flatnonzero(used)).split(_EVALUATION_IMAGES):
            yield rows, torch.from_numpy(self.stores[stage][rows.numpy()])

    def state_dict(self) -> dict[str, Any]:
        return {"episodes_seen": self.episodes_seen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.episodes_seen = state_dict["episodes_seen"]

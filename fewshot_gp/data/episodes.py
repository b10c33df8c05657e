"""Episodes. Each is a function of the seed, the stage and its index, and of nothing else."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fewshot_gp.data.augmentation import DRAWS
from fewshot_gp.data.splits import Split
from fewshot_gp.errors import FewShotError
from fewshot_gp.predictors.episodic import Tasks
from fewshot_gp.seeding import generator


@dataclass(frozen=True)
class EpisodeShape:
    """`ways` classes, each with `shots` support images and then `queries` query images."""

    ways: int
    shots: int
    queries: int

    def split(self, features: Tensor) -> tuple[Tasks, Tensor]:
        """Features [B, ways, shots + queries, D] to tasks, and their queries' labels [B, ways · queries]."""
        labels = torch.arange(self.ways, device=features.device)[None, :, None].expand(features.shape[:3])
        support, query = (part.flatten(1, 2) for part in features.split([self.shots, self.queries], 2))
        support_labels, query_labels = (part.flatten(1) for part in labels.split([self.shots, self.queries], 2))
        return Tasks(support, support_labels, query, self.ways), query_labels


class EpisodeSampler:
    """Draws one split's episodes. Sizes are checked here, before anything is decoded."""

    def __init__(self, split: Split, shape: EpisodeShape, seed: int, stage: str) -> None:
        if len(split.classes) < shape.ways:
            raise FewShotError(
                f"Too few classes: data.ways asks for {shape.ways}, but the {stage} split has {len(split.classes)}. "
                "Lower --data.ways, or check that the data set is whole."
            )
        split.require_images(
            shape.shots + shape.queries,
            f"{stage} episodes of {shape.shots} shots and {shape.queries} queries need",
            "Lower --data.shots or --data.queries, or add images.",
        )
        self.members, self.shape, self.seed, self.stage = split.rows_by_class(), shape, seed, stage

    def rows(self, episodes: Iterable[int]) -> np.ndarray:
        """The split's rows that B episodes use, [B, ways, shots + queries]."""
        return np.stack([self._rows(episode) for episode in episodes])

    def augmentation_draws(self, episodes: Iterable[int]) -> np.ndarray:
        """Uniform numbers for each image of B episodes, float32 [B, ways, shots + queries, DRAWS]."""
        size = (self.shape.ways, self.shape.shots + self.shape.queries, DRAWS)
        return np.stack([generator(self.seed, "augment", episode).random(size, np.float32) for episode in episodes])

    def _rows(self, episode: int) -> np.ndarray:
        random = generator(self.seed, self.stage, episode)
        classes = random.choice(len(self.members), self.shape.ways, replace=False)
        count = self.shape.shots + self.shape.queries
        return np.stack([random.choice(self.members[label], count, replace=False) for label in classes])

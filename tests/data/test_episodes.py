from pathlib import Path

import numpy as np
import pytest
import torch

from fewshot_gp.data.augmentation import DRAWS, augment
from fewshot_gp.data.episodes import EpisodeSampler, EpisodeShape
from fewshot_gp.data.splits import Split
from fewshot_gp.images import ImageFormat, to_pixels

SPLIT = Split.from_groups({f"c{c}": [Path(f"{c}/{n}") for n in range(6 + c)] for c in range(8)})
SHAPE = EpisodeShape(ways=4, shots=2, queries=3)


def test_an_episode_has_distinct_classes_and_images():
    for rows in EpisodeSampler(SPLIT, SHAPE, 0, "train").rows(range(50)):
        labels = np.array(SPLIT.labels)[rows]
        assert len(set(rows.flat)) == 20
        assert (labels == labels[:, :1]).all()
        assert len(set(labels[:, 0])) == 4


def test_an_episode_depends_on_seed_stage_and_index_alone():
    def episode(seed, stage, index):
        return EpisodeSampler(SPLIT, SHAPE, seed, stage).rows([index])[0]

    assert np.array_equal(EpisodeSampler(SPLIT, SHAPE, 0, "val").rows(range(9))[8], episode(0, "val", 8))
    others = [episode(*key) for key in [(0, "val", 8), (1, "val", 8), (0, "test", 8), (0, "val", 9), (1, "val", 7)]]
    assert len({rows.tobytes() for rows in others}) == 5


def test_splitting_keeps_rows_with_their_labels():
    numbers = torch.arange(20.0).view(1, 4, 5, 1)
    tasks, labels = SHAPE.split(numbers)
    assert tasks.support.flatten().tolist() == [0, 1, 5, 6, 10, 11, 15, 16]
    assert torch.equal(tasks.support[..., 0] // 5, tasks.support_labels)
    assert torch.equal(tasks.query[..., 0] // 5, labels)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("image_format", [ImageFormat(84), ImageFormat(42), ImageFormat(28, 1.0, ink=True)], ids=str)
def test_light_augmentation_equals_cropping_each_image(image_format, mirror):
    size, side = image_format.size, image_format.stored_size
    images, draws = (
        torch.randint(256, (20, side, side, image_format.channels), dtype=torch.uint8),
        torch.rand(20, DRAWS),
    )
    padded = torch.nn.functional.pad(to_pixels(images), (9,) * 4, mode="replicate")
    for found, image, draw in zip(augment(images, draws, "light", image_format, mirror), padded, draws, strict=True):
        x, y = (9 + (side - size) // 2 + round((2 * float(u) - 1) * size / 14) for u in draw[:2])
        crop = image[:, y : y + size, x : x + size]
        assert torch.equal(found, crop.flip(-1) if mirror and draw[2] < 0.5 else crop)

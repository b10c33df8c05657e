"""Finding the good images that must be held out together: those of one group, and near copies."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fewshot_gp.calibration.groups import numbered
from fewshot_gp.calibration.near_copies import components, joint_rows, pairs_by_features
from fewshot_gp.records import Features

# A larger clump of like images is taken for a variant of the product. Holding a whole variant out would raise the
# threshold so far that no defect passes it.
_ALWAYS_COPIES = 4
_MOST_COPIES = 12
_LARGEST_SHARE = 1 / 3


def find_groups(descriptors: Tensor, names: Sequence[str | None]) -> Tensor:
    """Find the groups among N good images.

    Args:
        descriptors: A feature vector of each image, [N, D].
        names: The name of each image's group, or None.

    Returns:
        A number for each image, [N], which it shares with its near copies and with the images of its named group.
    """
    images = torch.arange(len(descriptors), device=descriptors.device)
    given = numbered(names)
    named = torch.stack([images, images if given is None else given.to(images.device)])
    most = min(max(_ALWAYS_COPIES, int(_LARGEST_SHARE * len(images))), _MOST_COPIES)
    return components(torch.cat([named, *_links(descriptors, images, most)], 1), len(images))


def _links(descriptors: Tensor, images: Tensor, most: int) -> Iterator[Tensor]:
    """Yield pairs [2, K] that join each clump of at most `most` of these `images`, also inside larger clumps."""
    if len(images) < 3:
        return
    pairs = pairs_by_features(joint_rows(Features((descriptors[images],))), torch.zeros_like(images))
    clumps = components(pairs, len(images))
    sizes = clumps.bincount()
    yield images[pairs[:, sizes[clumps[pairs[0]]] <= most]]
    for clump in ((sizes > most) & (sizes < len(images))).nonzero()[:, 0]:
        yield from _links(descriptors, images[clumps == clump], most)

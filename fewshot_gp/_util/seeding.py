"""Random streams that depend on the seed, a purpose and an index, and on nothing drawn before."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np


def generator(seed: int, purpose: str, index: int) -> np.random.Generator:
    """The stream for one item, such as `generator(seed, "test", episode)`."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def balanced_subset(labels: Sequence[int], limit: int, seed: int) -> list[int]:
    """At most `limit` random rows, as evenly spread over classes as they allow, in their first order."""
    order = generator(seed, "subset", 0).permutation(len(labels)).tolist()
    seen: Counter[int] = Counter()
    rank = {}
    for row in order:
        rank[row] = seen[labels[row]]
        seen[labels[row]] += 1
    return sorted(sorted(order, key=rank.__getitem__)[:limit])

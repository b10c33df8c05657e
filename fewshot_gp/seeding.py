"""Random streams that depend on the seed, a purpose and an index, and on nothing drawn before."""

import zlib

import numpy as np


def generator(seed: int, purpose: str, index: int) -> np.random.Generator:
    """The stream for one item, such as `generator(seed, "test", episode)`."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])

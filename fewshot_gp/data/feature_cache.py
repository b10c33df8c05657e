"""Features on disk, so that an image or a sentence is encoded once."""

import logging
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewshot_gp.errors import brief
from fewshot_gp.files import atomic

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class FeatureCache:
    """One encoder's rows, keyed by the SHA-256 of what was encoded.

    The cache is a folder of shards, each holding `keys` (uint8 [N, 32]) and `features` ([N, D]). A shard has a
    name of its own, appears by a rename and never changes. So parallel runs need no lock, and a killed run keeps
    the shards that it finished.
    """

    def __init__(self, cache_dir: Path, fingerprint: str) -> None:
        self.folder = cache_dir / f"features-v{FORMAT_VERSION}" / fingerprint[:32]

    def get(self, keys: Iterable[bytes]) -> dict[bytes, Tensor]:
        """The row [D] of each key that is cached."""
        wanted, found = set(keys), {}
        for shard in sorted(self.folder.glob("*.safetensors")):
            if not wanted:
                break
            try:
                rows = _read(shard, wanted)
            except SafetensorError as error:
                log.warning(
                    f"The cache file {shard} is damaged ({brief(error)}), and was not used. It is safe to delete."
                )
                continue
            found.update(rows)
            wanted -= rows.keys()
        return found

    def put(self, keys: Sequence[bytes], features: Tensor) -> None:
        """Store N keys and their rows [N, D]."""
        packed = torch.tensor(np.frombuffer(b"".join(keys), dtype=np.uint8)).view(len(keys), -1)
        with atomic(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
            scratch.write_bytes(safetensors.torch.save({"keys": packed, "features": features.contiguous()}))


def _read(shard: Path, wanted: set[bytes]) -> dict[bytes, Tensor]:
    with safe_open(shard, framework="pt") as content:
        keys = [row.tobytes() for row in content.get_tensor("keys").numpy()]
        hits = [position for position, key in enumerate(keys) if key in wanted]
        if not hits:
            return {}
        return dict(zip((keys[position] for position in hits), content.get_tensor("features")[hits], strict=True))

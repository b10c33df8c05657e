"""The cache's index finds every row as it grows, without sorting all of them for each new shard."""

import hashlib
from pathlib import Path

import torch

from fewshot_gp._util import row_cache


def test_a_growing_cache_finds_every_row_and_sorts_each_only_a_few_times(monkeypatch):
    sorted_rows = []
    joined = row_cache._Run.joined
    monkeypatch.setattr(
        row_cache._Run, "joined", lambda runs: sorted_rows.extend(len(x.prefixes) for x in runs) or joined(runs)
    )
    cache = row_cache.RowCache(Path("cache"), "0" * 32)
    keys = [hashlib.sha256(str(number).encode()).digest() for number in range(800)]
    for start in range(0, 800, 4):
        assert not cache.get(keys[start : start + 4])
        cache.put(keys[start : start + 4], torch.arange(start, start + 4.0)[:, None])
    assert sum(sorted_rows) < 12 * 800
    for reader in (cache, row_cache.RowCache(Path("cache"), "0" * 32)):
        assert torch.cat(list(reader.get(keys).values())).tolist() == list(range(800))

"""The quick search for neighbours finds nearly all that the exact one does."""

import torch

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.pile import space


def test_the_inverted_file_finds_the_exact_neighbours_and_never_a_row_itself(monkeypatch):
    rows = unit(torch.randn(40, 24).repeat(150, 1) + 0.4 * torch.randn(6000, 24))
    rows[:20] = rows[0]
    exact = space._nearest(rows)
    monkeypatch.setattr(space, "_MOST_EXACT", 0)
    found = space._nearest(rows)
    assert (found != torch.arange(6000)[:, None]).all()
    assert (found[:, :, None] == exact[:, None]).any(2).float().mean() > 0.98

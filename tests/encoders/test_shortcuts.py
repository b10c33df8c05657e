"""The shortcuts give what the plain computation gives."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from fewshot_gp.encoders import shortcuts


@pytest.fixture(autouse=True)
def _without_matrix_units(monkeypatch):
    monkeypatch.setattr(shortcuts, "cpu_has_matrix_units", lambda: False)


@pytest.mark.parametrize("options", [{}, {"scale": 0.3, "dropout_p": 0.0, "attn_mask": None, "is_causal": False}])
def test_attention_by_products_is_attention_even_if_the_keys_share_a_large_part(options):
    queries, keys, values = torch.randn(3, 2, 4, 17, 8).bfloat16()
    inputs = queries, keys + 20, values
    with shortcuts.AttentionByProducts():
        found = scaled_dot_product_attention(*inputs, **options)
    assert not found.equal(scaled_dot_product_attention(*inputs, **options))
    assert_close(
        found.float(), scaled_dot_product_attention(*(x.float() for x in inputs), **options), atol=0.03, rtol=0
    )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"is_causal": True}), (torch.bfloat16, {"attn_mask": torch.eye(5).bool()})],
)
def test_any_other_attention_is_left_alone(dtype, options):
    inputs = torch.randn(3, 2, 4, 5, 8).to(dtype)
    with shortcuts.AttentionByProducts():
        found = scaled_dot_product_attention(*inputs, **options)
    assert found.equal(scaled_dot_product_attention(*inputs, **options))


def test_every_token_lasts_only_for_its_context():
    layer, tokens = nn.Linear(4, 4), torch.randn(2, 5, 4)
    shortcuts.class_token_only(layer)
    with shortcuts.every_token():
        assert layer(tokens).shape == (2, 5, 4)
    assert layer(tokens).shape == (2, 1, 4)

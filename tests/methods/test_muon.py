import copy

import pytest
import torch
from torch import nn
from torch.optim import AdamW
from torch.testing import assert_close

from fewshot_gp.errors import FewShotError
from fewshot_gp.methods.muon import MuonWithAdamW, orthogonalised
from fewshot_gp.saved import SavedModel
from tests.commands import CDKT


def network():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))
    return layers.to(memory_format=torch.channels_last).double()


def backward(layers, seed):
    images = torch.randn(8, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    layers.zero_grad()
    loss = (layers(images) - 1).square().mean()
    loss.backward()
    return loss


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (8, 8), (1, 5)])
@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape, size):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = size * torch.logspace(0, -2, min(shape))
    in_that_basis = left.mT @ orthogonalised(left * values @ right) @ right.mT
    assert_close(in_that_basis, in_that_basis.diagonal().diag(), atol=1e-3, rtol=0)
    assert 0.68 < in_that_basis.diagonal().min() <= in_that_basis.diagonal().max() < 1.21


def test_a_gradient_of_zero_gives_no_step():
    assert not orthogonalised(torch.zeros(3, 5)).any()


def test_filters_follow_muon_and_the_rest_adamw():
    ours, naive = network(), network()
    optimizer = MuonWithAdamW([{"params": list(ours.parameters()), "weight_decay": 0.1}], lr=0.01, muon_lr=0.2)
    filters, *others = naive.parameters()
    adam = AdamW(others, lr=0.01, weight_decay=0.1)
    momentum = 0
    for step in range(4):
        assert_close(optimizer.step(lambda seed=step: backward(ours, seed)), backward(naive, step))
        adam.step()
        momentum = 0.9 * momentum + filters.grad
        direction = orthogonalised((filters.grad + 0.9 * momentum).reshape(4, 27))
        filters.data = 0.98 * filters.data - 0.2 * direction.reshape(4, 3, 3, 3)
    assert_close(ours.state_dict(), naive.state_dict())


def test_a_restored_optimizer_goes_on_as_the_original_does():
    def optimizer_of(layers):
        return MuonWithAdamW([{"params": list(layers.parameters())}], lr=0.01, muon_lr=0.2)

    original = network()
    optimizer = optimizer_of(original)
    optimizer.step(lambda: backward(original, 0))
    restored = copy.deepcopy(original)
    second = optimizer_of(restored)
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step(lambda: backward(original, 1))
    second.step(lambda: backward(restored, 1))
    assert_close(restored.state_dict(), original.state_dict())


@pytest.mark.parametrize("overlay", [[], ["-c", "methods/baseline_pp.yaml"], ["-c", "methods/dkt.yaml"]])
def test_the_key_decides_how_far_a_runs_filters_move(overlay, train):
    def first_filters(folder, *keys):
        train(*CDKT, *overlay, *keys, "--output_dir", folder)
        return next(SavedModel.load(f"{folder}/model").predictor.backbone.parameters())

    start = first_filters("still", "--model.lr", 1e-12)
    assert_close(first_filters("slow", "--model.muon_lr", 1e-12), start)
    assert (first_filters("fast", "--model.lr", 1e-12, "--model.muon_lr", 0.03) - start).norm() > 0.03


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["--model.muon_lr", 0], "model.muon_lr must be"),
        (["--model.muon_lr", 0.03, "--backbone", "clip_rn50"], "is a frozen encoder"),
    ],
)
def test_a_rate_that_cannot_be_used_is_refused(keys, message, refused):
    assert message in refused(*CDKT, *keys)


def test_a_network_without_filters_is_refused():
    with pytest.raises(FewShotError, match="trains none"):
        MuonWithAdamW([{"params": list(nn.Linear(2, 2).parameters())}], lr=0.01, muon_lr=0.2)

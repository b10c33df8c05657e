"""The baselines use single random crops where their papers do."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.models.baselines import TaskRes
from fewshot_gp.models.baselines.frozen.gda import fit_gda
from fewshot_gp.models.baselines.frozen.search import Search
from fewshot_gp.models.baselines.frozen.task_res import MovedText
from fewshot_gp.records import Examples, Features, concatenate
from tests.commands import ensemble, metrics


def cropped(images=4, crops=5):
    each = Features((torch.randn(images, crops, 6),), torch.rand(images, crops, 2))
    means = Features((each.encoded[0].mean(1),), each.prior.mean(1))
    return Examples(means, torch.arange(images) % 2, 2, crops=each)


def test_a_crop_keeps_its_label_and_its_scores():
    train = cropped()
    rows = train.with_every_crop()
    assert_close(rows.features.encoded[0], train.crops.encoded[0].flatten(0, 1))
    assert_close(rows.features.prior, train.crops.prior.flatten(0, 1))
    assert_close(rows.labels, train.labels.repeat_interleave(5))
    chosen = train.with_one_crop(np.random.default_rng(0))
    numbers = np.random.default_rng(0).integers(5, size=4)
    assert_close(chosen.features.encoded[0], train.crops.encoded[0][range(4), numbers])
    assert_close(chosen.features.prior, train.crops.prior[range(4), numbers])
    assert_close(chosen.labels, train.labels)


def test_crops_follow_their_rows():
    both = concatenate(cropped(), cropped(2)).select(torch.tensor([5, 0, 3])).to(torch.device("cpu"), torch.float64)
    assert_close(both.crops.encoded[0].mean(1), both.features.encoded[0], rtol=0, atol=1e-6)
    assert_close(both.crops.prior.mean(1), both.features.prior, rtol=0, atol=1e-6)


def test_gda_has_a_covariance_at_one_shot():
    train = cropped(images=2)
    separate = Examples(Features((train.crops.encoded[0].flatten(0, 1),)), train.labels.repeat_interleave(5), 2)
    assert_close(fit_gda(train, 1.0).weight, fit_gda(separate, 1.0).weight)
    assert not torch.allclose(fit_gda(train, 1.0).weight, fit_gda(train._replace(crops=None), 1.0).weight)


def test_each_epoch_sees_one_crop_of_each_image_and_in_time_all(monkeypatch):
    seen, scores = [], MovedText.scores
    monkeypatch.setattr(MovedText, "scores", lambda self, rows: seen.append(rows.encoded[0]) or scores(self, rows))
    monkeypatch.setattr("fewshot_gp.models.baselines.frozen.base.Problem.embeddings", lambda _: torch.eye(6)[:2])
    train = cropped(images=2, crops=3)
    Search(TaskRes(epochs=30), train, None, seed=0).fit()
    assert [len(rows) for rows in seen] == [2] * 30
    assert_close(torch.cat(seen).unique(dim=0), train.crops.encoded[0].flatten(0, 1).unique(dim=0))


@pytest.mark.parametrize("method", ["gda_zero_shot", "ape_t"])
def test_a_run_hands_the_crops_to_its_baseline(method, train, clip_name, monkeypatch):
    shapes, as_rows = set(), Examples.with_every_crop

    def watched(self):
        shapes.add(tuple(self.crops.prior.shape))
        return as_rows(self)

    monkeypatch.setattr(Examples, "with_every_crop", watched)
    keys = ["--method", method, "--data.shots", 1, "--data.train_crops", 3, "--output_dir", "run"]
    train(*ensemble(clip_name), *keys, *(["--model.epochs", 2] if method == "ape_t" else []))
    assert shapes == {(4, 3, 4)}
    assert metrics("run")["accuracy"] > 0.7

"""Learning from the views of training images, and leaving out encoders that are not needed."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp.calibration.folds import make_folds
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.ensemble.choosing import choose_selection
from fewshot_gp.models.ensemble.contributions import contributions
from fewshot_gp.models.ensemble.objective import HeldOutLoss, decode
from fewshot_gp.models.ensemble.predictor import GPEnsemblePredictor
from fewshot_gp.models.ensemble.recipes import Recipe
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.models.ensemble.whitening import fit_whitening
from fewshot_gp.records import Examples, Features
from tests.fakes import clusters

CLASSES = 4
CENTRES = torch.randn(CLASSES, 24, generator=torch.Generator().manual_seed(0))


def posed(shots, seed, turn_changes_class=False, zoom_changes_class=False):
    """Images whose last four features show only their pose, which every view draws anew."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(CLASSES).repeat_interleave(shots)
    own = 0.5 * torch.randn(len(labels), 24, generator=random)

    def seen(changes_class):
        pose = 5 * torch.randn(len(labels), 4, generator=random)
        return torch.cat([CENTRES[(labels + changes_class) % CLASSES] + own, pose], 1)

    views = torch.stack([seen(zoom_changes_class), seen(turn_changes_class), seen(2 * turn_changes_class)], 1)
    return Examples(Features((seen(False),)), labels, CLASSES, views=(views,))


def accuracy(train, test):
    return float((EnsembleTuner(train).fit().labels(test.features) == test.labels).float().mean())


def test_views_show_at_one_shot_which_directions_do_not_matter():
    test = posed(50, 99)
    gains = [accuracy(posed(1, seed), test) - accuracy(posed(1, seed)._replace(views=None), test) for seed in range(6)]
    assert np.mean(gains) > 0.1


@pytest.mark.parametrize("shots", [1, 2, 4, 16])
def test_a_turn_that_changes_the_class_is_never_used(shots):
    for seed in range(5):
        assert choose_selection(posed(shots, seed, turn_changes_class=True)).views in [(), (0,)]


def test_the_images_decide_on_the_views():
    assert choose_selection(posed(4, 0)).views == (0, 1, 2)
    assert choose_selection(posed(16, 0, turn_changes_class=True, zoom_changes_class=True)).views == ()
    assert choose_selection(posed(1, 0)).views == (0,)
    assert choose_selection(posed(4, 0)._replace(views=None)).views == ()


def test_a_few_images_of_two_classes_neither_turn_nor_drop_an_encoder():
    train = posed(4, 0)
    pair = train.select(train.labels < 2)._replace(classes=2)
    assert choose_selection(pair.select(torch.tensor([0, 1, 2, 4, 5, 6]))).views in [(), (0,)]
    twice = pair._replace(features=Features(pair.features.encoded * 2), views=None)
    assert choose_selection(twice, optional=[0]).encoders == (0, 1)


def test_copies_in_a_group_are_no_evidence_that_a_turn_is_harmless():
    copied = posed(1, 0).select(torch.arange(CLASSES).repeat_interleave(5))
    assert choose_selection(copied._replace(groups=copied.labels)).views == (0,)


@pytest.mark.parametrize("width", [6, 60])
def test_whitening_with_views_equals_the_dense_inverse_root(width):
    rows, new = unit(torch.randn(8, width).double()), unit(torch.randn(5, width).double())
    labels, moved = torch.arange(8) % 2, torch.randn(24, width).double()
    whiten = fit_whitening(rows, labels, 2, moved)
    within = (rows - torch.stack([rows[labels == c].mean(0) for c in range(2)])[labels]) * whiten.scale
    scatters = [x.T @ x / x.square().sum() for x in (within, moved * whiten.scale)]
    values, vectors = torch.linalg.eigh(8 * scatters[0] + 200 * scatters[1] + torch.eye(width))
    dense = unit((new - whiten.centre) * whiten.scale @ vectors * values**-0.5)
    assert_close(whiten(new) @ whiten(new).T, dense @ dense.T)


def test_the_views_of_held_out_images_take_no_part_in_their_fold():
    train = posed(4, 0)
    hyper, _ = decode(torch.zeros(8), torch.ones(1))
    for fold in make_folds(train):
        scrambled = train.views[0].where(~fold.held_out[:, None, None], torch.randn(()))
        scores = (HeldOutLoss(rows, fold).scores(hyper) for rows in (train, train._replace(views=(scrambled,))))
        assert torch.equal(*scores)


def test_views_that_equal_their_images_change_nothing():
    train, test = clusters([3] * 4, spread=2), clusters([5] * 4, spread=2, seed=1)
    same = train._replace(views=tuple(x[:, None].expand(-1, 3, -1) for x in train.features.encoded))
    assert_close(*(EnsembleTuner(rows).fit().probabilities(test.features) for rows in (train, same)), atol=1e-3, rtol=0)


def test_the_estimator_takes_views_and_keeps_them_when_saved():
    train, new = posed(4, 0), posed(3, 1).features.encoded[0]
    expected = EnsembleTuner(train, selection=choose_selection(train)).fit()
    model = GPEnsembleClassifier().fit(train.features.encoded[0], train.labels, views=train.views[0].numpy())
    assert model.predict_proba(new) == pytest.approx(expected.probabilities(Features((new,))).numpy())
    model.save("model")
    assert GPEnsembleClassifier.load("model").predict_proba(new) == pytest.approx(model.predict_proba(new))


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (np.zeros((16, 2, 28)), r"must have the shape \[rows, views, features\], \[16, 3, 28\], not \[16, 2, 28\]"),
        (np.full((16, 3, 28), np.nan), "NaN or infinity in row 0"),
        ([None, np.zeros((16, 3, 28))], "1 encoders, but views of 2"),
    ],
)
def test_wrong_views_are_refused(views, message):
    train = posed(4, 0)
    with pytest.raises(FewShotError, match=message):
        GPEnsembleClassifier().fit(train.features.encoded[0], train.labels, views=views)


def with_costly_encoder(shots, seed, helps=None):
    """A weak encoder, after a costly one whose features and zero-shot scores are noise unless `helps` names them."""
    weak = clusters([shots] * 5, [16], spread=2, seed=seed)
    good = clusters([shots] * 5, [32], spread=0.8, prior=4, seed=seed + 50).features
    random = torch.Generator().manual_seed(seed)
    encoded = good.encoded[0] if helps == "features" else torch.randn(5 * shots, 32, generator=random)
    prior = good.prior if helps == "scores" else torch.randn(5 * shots, 5, generator=random)
    return weak._replace(features=Features((encoded, *weak.features.encoded), prior))


@pytest.mark.parametrize(
    ("shots", "helps", "used"), [(8, None, (1,)), (8, "features", (0, 1)), (8, "scores", (0, 1)), (1, None, (0, 1))]
)
def test_an_optional_encoder_goes_only_if_held_out_rows_do_as_well_without_it(shots, helps, used):
    for seed in range(3):
        assert (
            Recipe(optional_encoders=[0]).tuner(with_costly_encoder(shots, seed, helps), None, 0).selection[0] == used
        )
    assert Recipe().tuner(with_costly_encoder(shots, 0, helps), None, 0).selection.encoders == (0, 1)


def test_a_pruned_model_equals_one_that_never_had_the_encoder():
    train, test = with_costly_encoder(8, 0), with_costly_encoder(4, 1)
    model = Recipe(optional_encoders=[0]).tuner(train, None, 0).fit()
    few = Features(test.features.encoded[1:])
    expected = EnsembleTuner(train._replace(features=Features(train.features.encoded[1:]))).fit().predict(few)
    assert_close(model.predict(test.features), expected)
    assert_close(GPEnsemblePredictor.restore(*model.export()).predict(test.features), expected)
    smaller = model.without_unused_encoders()
    assert_close(smaller.predict(few), expected)
    parts, prior = contributions(smaller, few.select(slice(1)), 2)
    assert float(parts.sum() + prior) == pytest.approx(float(expected.scores[0, 2]), abs=1e-4)


def test_the_parts_of_an_answer_add_up_with_views():
    model, new = EnsembleTuner(posed(3, 0)).fit(), posed(1, 1).features.select(slice(1))
    parts, prior = contributions(model, new, 1)
    assert float(parts.sum() + prior) == pytest.approx(float(model.mean(new)[0, 1]), abs=1e-4)


@pytest.mark.parametrize("spread", [0.01, 1.0])
def test_middle_layers_never_start_with_most_of_the_weight(spread):
    train = clusters([3] * 2, widths=(12, 12, 12))
    final, *middle = train.features.encoded
    tuner = EnsembleTuner(train._replace(features=Features((1 + spread * final, *middle))), middle_layers=(1, 2))
    assert 0.1 < tuner.weights[1:].sum() <= 0.5 + 1e-6


def test_clips_middle_layers_do_not_make_one_shot_look_like_a_hard_task():
    train = clusters([1] * 6, widths=(24, 24))
    final, middle = train.features.encoded
    train = train._replace(features=Features((1 + 0.1 * final, middle)))
    of_clip, of_another = (
        Recipe(middle_layers=[1], text_encoders=reading_text).tuner(train, None, 0).fit().predict(train.features)
        for reading_text in ([0, 1], [0])
    )
    assert_close(of_clip.scores, of_another.scores)
    assert (of_clip.probabilities.amax(1) > of_another.probabilities.amax(1)).all()

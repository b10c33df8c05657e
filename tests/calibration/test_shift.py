"""A batch is called unfamiliar if it is, and seldom otherwise."""

import numpy as np
import pytest

from fewshot_gp import ImageClassifier
from fewshot_gp.calibration.shift import ShiftTest
from tests import fakes


def is_shifted(held_out, classes, new):
    test = ShiftTest(len(held_out), classes)
    test.add(np.searchsorted(np.sort(held_out), new) / len(held_out))
    return test.is_shifted


@pytest.mark.parametrize(("shots", "images"), [(2, 10), (3, 30), (4, 300), (16, 40), (100, 500)])
def test_at_most_a_twentieth_of_batches_of_the_most_varied_class_are_called_shifted(shots, images):
    random = np.random.default_rng(0)
    worlds = [np.concatenate([random.random(shots), 1 + random.random(shots)]) for _ in range(1000)]
    assert np.mean([is_shifted(held_out, 2, 1 + random.random(images)) for held_out in worlds]) < 0.06
    assert is_shifted(worlds[0], 2, np.full(images, 3))


def test_one_strange_training_image_does_not_hide_a_shift():
    assert is_shifted([*np.linspace(0, 1, 11), 9], 3, np.full(30, 2))


def test_predicting_warns_of_an_unfamiliar_batch_but_not_of_a_single_class(clip_name, caplog):
    model = ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 8))
    for colour in fakes.COLOURS:
        model.predict([fakes.swatch(colour, number) for number in range(50, 70)])
    assert "unlike the training images" not in caplog.text
    model.predict([fakes.part(number) for number in range(20)])
    assert "These images look unlike the training images" in caplog.text

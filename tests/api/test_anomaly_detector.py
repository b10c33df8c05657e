"""`AnomalyDetector`, from good images to answers."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshot_gp import AnomalyDetector, FewShotError, ImageClassifier
from fewshot_gp.api.inspection import learning
from fewshot_gp.models.anomaly import gp_detector
from tests import fakes

STAIN = (0.7, 0.3)


@pytest.fixture
def detector(dino):
    return AnomalyDetector(dino, resolution=112)


def scores(detector, images):
    return [answer.score for answer in detector.predict(images)]


@pytest.mark.parametrize("count", [1, 2, 3, 20])
def test_a_plain_defect_is_flagged_from_any_number_of_good_images(count, detector):
    detector.fit(fakes.make_parts("good", count))
    good = detector.predict([fakes.part(number) for number in range(100, 120)])
    (bad,) = detector.predict(fakes.part(99, STAIN))
    assert bad.anomalous
    assert bad.p_value <= 0.05
    assert bad.calibrated == (count == 20)
    assert sum(answer.anomalous for answer in good) <= 4
    assert max(answer.score for answer in good) < bad.score


@pytest.mark.parametrize("size", [(96, 96), (300, 100), (80, 200)])
def test_the_heat_map_is_in_the_image_s_own_coordinates(size, detector):
    detector.fit([fakes.part(number, size=size) for number in range(3)])
    (answer,) = detector.predict(fakes.part(9, STAIN, size))
    stain = fakes.stain_mask(STAIN, size)
    assert answer.heat_map.shape == stain.shape
    assert stain[answer.y, answer.x]
    assert answer.heat_map[stain].mean() > 3 * answer.heat_map[~stain].mean()


def test_a_large_jpeg_that_is_stored_on_its_side_is_answered_upright(detector):
    size = (900, 1500)
    detector.fit([fakes.part(number, size=size) for number in range(2)])
    (exif := Image.Exif())[274] = 6
    fakes.part(9, STAIN, size).transpose(Image.Transpose.ROTATE_90).save("side.jpg", exif=exif)
    (answer,) = detector.predict("side.jpg")
    assert answer.size == size
    assert fakes.stain_mask(STAIN, size)[answer.y, answer.x]
    found = detector.explain(answer)
    assert found.overlay().size == found.heat_map.shape[::-1] == size
    assert "data:image" in found._repr_html_()


def test_a_saved_detector_answers_alike_without_its_images(detector):
    new = [fakes.part(50), fakes.part(51, STAIN)]
    detector.fit(fakes.make_parts("good", 4), bad=fakes.part(40, STAIN)).save("model")
    shutil.rmtree("good")
    assert AnomalyDetector.load("model").predict(new) == detector.predict(new)
    assert pickle.loads(pickle.dumps(detector)).predict(new) == detector.predict(new)
    strict = AnomalyDetector.load("model", false_alarm_rate=0.001).predict(new)
    assert strict[0].threshold > detector.predict(new)[0].threshold


def test_names_and_order_do_not_matter(detector, dino):
    images, new = [fakes.part(number) for number in range(5)], fakes.part(50)
    expected = scores(detector.fit(images), new)
    assert scores(AnomalyDetector(dino, resolution=112).fit([*images[::-1], images[0]]), new) == expected


def test_a_bad_part_among_the_good_ones_is_the_least_typical(detector):
    fakes.make_parts("good", 7)
    fakes.make_parts("good", 1, 7, stain=STAIN)
    assert Path(next(iter(detector.fit("good").held_out_scores))).name == "7.png"


def test_near_copies_and_groups_are_held_out_together(detector):
    images = [fakes.part(number) for number in range(6)]
    expected = detector.fit(images).predict(images[0])[0].threshold
    copies = [image.point(lambda value, step=step: value + step * (value > 165)) for image in images for step in (0, 1)]
    assert detector.fit(copies).predict(images[0])[0].threshold == pytest.approx(expected, rel=0.15)
    assert detector.model.detector.good_scores().independent == 6
    assert detector.fit(images, groups="aabbcc").model.detector.good_scores().independent == 3


def test_an_added_false_alarm_passes_and_so_do_its_like(detector):
    marked = [fakes.part(number, STAIN, colour=(40, 40, 220)) for number in (50, 51)]
    stained = fakes.part(52, STAIN)
    detector.fit(fakes.make_parts("good", 24)).save("model")
    before = scores(detector, marked)
    shutil.rmtree("good")
    detector = AnomalyDetector.load("model").add(marked[0])
    answers = detector.predict([*marked, stained])
    assert [answer.anomalous for answer in answers] == [False, False, True]
    assert answers[1].score < before[1] / 3


def test_an_added_defect_raises_the_scores_of_its_like(detector):
    faint = [fakes.part(number, STAIN, colour=(170, 135, 135)) for number in (50, 51, 52)]
    good = [fakes.part(number) for number in range(60, 70)]
    detector.fit(fakes.make_parts("good", 8))
    before = np.mean(scores(detector, faint[1:])) / np.mean(scores(detector, good))
    detector.add(bad=faint[0])
    assert np.mean(scores(detector, faint[1:])) / np.mean(scores(detector, good)) > 1.05 * before


def test_adding_gives_about_the_threshold_of_a_fresh_fit(detector):
    images = [fakes.part(number) for number in range(12)]
    expected = detector.fit(images).predict(images[0])[0].threshold
    assert detector.fit(images[:1]).add(images[1:]).predict(images[0])[0].threshold == pytest.approx(expected, rel=0.05)


def test_adding_twice_changes_nothing_and_the_other_label_is_refused(detector):
    detector.fit(fakes.make_parts("good", 3)).add(bad=fakes.part(9, STAIN))
    model = detector.model
    assert detector.add("good", bad=fakes.part(9, STAIN)).model is model
    with pytest.raises(FewShotError, match="under the other label"):
        detector.add(bad="good/0.png")
    assert detector.model is model


def test_the_model_stops_growing_with_the_good_images(detector, monkeypatch):
    levels = [level._replace(inducing=20) for level in gp_detector.LEVELS]
    monkeypatch.setattr(gp_detector, "LEVELS", levels)
    monkeypatch.setattr(gp_detector, "MOST_HELD_OUT", 25)
    fitted = detector.fit([fakes.part(number) for number in range(50)]).model.detector
    assert [len(x) for x in (*fitted.inducing, *fitted.kept)] == [20] * 3 + [25] * 3
    assert len(detector.held_out_scores) == 50
    assert detector.predict(fakes.part(99, STAIN))[0].p_value == pytest.approx(1 / 26)


def test_an_unreadable_image_gets_a_reason_and_is_never_passed(detector):
    Path("broken.png").write_bytes(b"no image")
    answers = detector.fit(fakes.part(0)).predict(["broken.png", fakes.part(1), "absent.png"])
    assert [(x.error is not None, x.anomalous) for x in answers] == [(True, True), (False, False), (True, True)]
    assert answers._repr_html_().count("Unreadable") == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.predict("good"), "Call fit first"),
        (lambda x: x.fit("godo"), "no folder or file godo"),
        (lambda x: x.fit([], bad="good"), "no good image"),
        (lambda x: x.fit("good", bad="good/0.png"), "both as good and as defective"),
        (lambda x: x.fit("good", groups=[1, 2]), "one group for each"),
        (lambda x: x.fit("good").add(), "no image to add"),
        (lambda x: x.fit("good").explain("good"), "takes one image"),
        (lambda x: x.fit("good").predict("good", false_alarm_rate=5), "false_alarm_rate must be"),
        (lambda x: AnomalyDetector(resolution=3), "resolution must be"),
        (lambda x: AnomalyDetector("fast").fit("good"), "has one encoder"),
        (lambda x: ImageClassifier().fit("good"), "AnomalyDetector"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message, detector):
    fakes.make_parts("good", 2)
    with pytest.raises(FewShotError, match=message):
        call(detector)


def test_too_many_images_are_refused_before_any_is_read(detector, monkeypatch):
    monkeypatch.setattr(learning, "MOST_GOOD", 2)
    with pytest.raises(FewShotError, match="at most 2 good images"):
        detector.fit([b"not even images"] * 3)


def test_each_class_refuses_the_other_s_models(detector, clip_name):
    detector.fit(fakes.part(0)).save("detector")
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 1)).save("classifier")
    with pytest.raises(FewShotError, match=r"Use AnomalyDetector\.load"):
        ImageClassifier.load("detector")
    with pytest.raises(FewShotError, match=r"Use ImageClassifier\.load"):
        AnomalyDetector.load("classifier")


@pytest.mark.slow
def test_an_export_gives_the_same_answers(detector):
    import onnxruntime

    size = (160, 96)
    detector.fit([fakes.part(number, size=size) for number in range(3)], bad=fakes.part(8, (0.3, 0.3), size))
    new = [fakes.part(9, size=size), fakes.part(10, STAIN, (333, 200))]
    assert detector.export("model.onnx", images=new).same_flag == 1
    session = onnxruntime.InferenceSession("model.onnx")
    for image, answer in zip(new, detector.predict(new), strict=True):
        score, p_value, anomalous, heat_map = session.run(None, {"image": np.asarray(image)})
        assert (score, p_value) == pytest.approx((answer.score, answer.p_value), abs=0.01)
        assert anomalous == answer.anomalous
        assert heat_map == pytest.approx(answer.patch_scores, abs=0.01)


@pytest.mark.hub
def test_the_default_encoder_flags_a_stain_from_one_good_image():
    answers = AnomalyDetector().fit(fakes.part(0)).predict([fakes.part(1), fakes.part(2, STAIN)])
    assert [answer.anomalous for answer in answers] == [False, True]

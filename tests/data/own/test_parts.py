"""Finding good and defective images as users arrange them. A defect is never taken for a good image."""

import shutil
from pathlib import Path

import pytest

from fewshot_gp.data.own import parts
from fewshot_gp.errors import FewShotError
from tests import fakes


def make(*folders):
    for number, folder in enumerate(folders):
        fakes.make_parts(Path("parts", folder), 1, number)
    return Path("parts")


def counts(place):
    return {stage: (len(found.good), len(found.bad)) for stage, found in parts.find_parts(place).items()}


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ([".", "."], {"train": (2, 0)}),
        (["monday", "tuesday/late", "."], {"train": (3, 0)}),
        (["good", "scratch", "dent"], {"train": (1, 2)}),
        (["OK", "NG"], {"train": (1, 1)}),
        ([".", "Defects"], {"train": (1, 1)}),
        (["batch/good", "batch/bad"], {"train": (1, 1)}),
        (["monday/good", "monday/scratch", "tuesday/ok", "tuesday/rejects"], {"train": (2, 2)}),
        (["train/good", "test/good", "test/cut"], {"train": (1, 0), "test": (1, 1)}),
        (["train", "val/good", "val/cut"], {"train": (1, 0), "test": (1, 1)}),
        (["good", "test/good", "test/cut"], {"train": (1, 0), "test": (1, 1)}),
        (["unzipped/train/good", "unzipped/test/bad"], {"train": (1, 0), "test": (0, 1)}),
        (["train/good/rgb", "train/good/xyz", "test/good/rgb", "test/cut/rgb"], {"train": (1, 0), "test": (1, 1)}),
    ],
)
def test_layouts(folders, expected):
    assert counts(make(*folders)) == expected


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["good", "."], "beside the folder of good images"),
        (["train/good", "test/a", "test/b"], "does not say which test images are good"),
        (["bottle/train/good", "cable/train/good"], "the folder of one product"),
    ],
)
def test_an_ambiguous_layout_is_refused(folders, message):
    with pytest.raises(FewShotError, match=message):
        parts.find_parts(make(*folders))


def test_masks_are_matched_and_never_learnt():
    found = parts.find_parts(fakes.make_mvtec("bottle"))
    assert (len(found["train"]), len(found["test"])) == (6, 7)
    assert {image.stem: mask.stem for image, mask in found["test"].masks.items()} == {
        str(number): f"{number}_mask" for number in (200, 201, 202)
    }
    assert len(parts.tested_parts(Path("bottle/test")).masks) == 3
    shutil.rmtree("bottle/ground_truth")
    assert not parts.find_parts(Path("bottle"))["test"].masks


def test_a_label_file_gives_defects_and_groups():
    fakes.make_parts("parts", 3)
    Path("labels.csv").write_text("path,label,group\nparts/0.png,OK,a\nparts/1.png,OK,a\nparts/2.png,dent,b\n")
    found = parts.find_parts(Path("labels.csv"))["train"]
    assert (len(found.good), len(found.bad), sorted(found.groups.values())) == (2, 1, ["a", "a", "b"])
    Path("labels.csv").write_text("path,label\nparts/0.png,cat\nparts/1.png,dog\n")
    with pytest.raises(FewShotError, match="Call the images without a defect good"):
        parts.find_parts(Path("labels.csv"))

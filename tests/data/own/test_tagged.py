"""Every form in which users keep several labels an image is read to the same table."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fewshot_gp.data.own.layouts import read_listing
from fewshot_gp.data.own.tagged import find_tagged, screened_tags
from fewshot_gp.data.screening import Screen
from fewshot_gp.errors import FewShotError
from tests import fakes

LABELS = {"a.png": ["rust", "scab"], "b.png": ["rust"], "c.png": ["scab"], "d.png": []}
STUDIO = [
    {"data": {"image": name}, "annotations": [{"result": [{"value": {"choices": own}}] if own else []}]}
    for name, own in LABELS.items()
]
FILES = {
    "bars.csv": "path,labels\na.png,rust | scab\nb.png,rust\nc.png,scab\nd.png,\n",
    "commas.csv": 'path,labels\na.png,"scab, rust"\nb.png,rust\nc.png,scab\nd.png,\n',
    "excel.csv": '\ufeffImage;Tags\r\na.png;"rust;scab;"\r\nb.png;rust\r\nc.png;scab\r\nd.png;\r\n',
    "spaces.csv": "image,labels\na.png,rust scab\nb.png,rust\nc.png,scab\nd.png,\n",
    "pandas.csv": "path,labels\na.png,\"['rust', 'scab']\"\nb.png,['rust']\nc.png,['scab']\nd.png,[]\n",
    "rows.csv": "path,label\na.png,rust\nb.png,rust\nc.png,scab\na.png,scab\nd.png,\n",
    "bits.csv": "path,rust,scab\na.png,1,1\nb.png,1,0\nc.png,0,TRUE\nd.png,0,0\n",
    "remarks.csv": "path,rust,remarks,scab\na.png,1,wet,1\nb.png,1,,0\nc.png,0,,1\nd.png,0,,0\n",
    "_classes.csv": "filename, rust, scab\na.png, 1, 1\nb.png, 1, 0\nc.png, 0, 1\nd.png, 0, 0\n",
    "studio.json": json.dumps([*STUDIO, {"data": {"image": "e.png"}, "annotations": []}]),
    "studio.csv": 'image,choice\na.png,"{""choices"":[""rust"",""scab""]}"\nb.png,rust\nc.png,scab\nd.png,\n',
}


@pytest.fixture(autouse=True)
def _images():
    for number, name in enumerate([*LABELS, "e.png"]):
        fakes.save(fakes.picture(number, 0), Path("set", name))


def read(place):
    return screened_tags(find_tagged(Path(place))["train"], Screen(Path("cache"), 1, False, ""))


def labels_of(found):
    return {path.name: sorted(tags.present) for path, tags in zip(found.images.images, found.tags, strict=True)}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_labels_and_needs_the_key(name):
    Path("set", name).write_text(FILES[name], "utf-8", newline="")
    found = read(Path("set", name))
    assert labels_of(found) == LABELS
    assert not found.targets(["rust", "scab"]).isnan().any()
    with pytest.raises(FewShotError, match="column of 0 and 1" if name == "remarks.csv" else r"data\.multi_label"):
        read_listing(Path("set", name))


def test_one_image_in_two_class_folders_has_both_labels():
    for name, own in LABELS.items():
        for label in own or ["none"]:
            Path("folders", label).mkdir(parents=True, exist_ok=True)
            shutil.copy(Path("set", name), Path("folders", label))
    assert labels_of(read("folders")) == LABELS


def test_a_roboflow_export_keeps_its_splits():
    Path("set/_classes.csv").write_text(FILES["_classes.csv"])
    for split in ("train", "valid"):
        shutil.copytree("set", Path("export", split))
    assert {stage: len(found.tags) for stage, found in find_tagged(Path("export")).items()} == {"train": 4, "test": 4}


@pytest.mark.parametrize("empty", ["", "NA", "nan"])
def test_an_empty_cell_among_zeros_and_ones_is_unknown(empty):
    Path("set/x.csv").write_text(f"path,rust,scab\na.png,1,{empty}\nb.png,{empty},\n")
    assert read("set/x.csv").targets(["rust", "scab"]).allclose(torch.tensor([[1, torch.nan]]), equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a.png,potted plant\nb.png,dining table\n", ["dining table", "potted plant"]),
        ('a.png,"rust, late|dining table"\nb.png,table\n', ["dining table", "rust, late", "table"]),
        ('a.png,rust|scab\nb.png,"scab, rust"\nc.png,rust;scab\n', ["rust", "scab"]),
        ("a.png,partly_cloudy primary\nb.png,clear primary\n", ["clear", "partly_cloudy", "primary"]),
    ],
)
def test_a_name_keeps_its_own_spaces_and_commas(rows, expected):
    Path("set/x.csv").write_text("path,labels\n" + rows)
    assert read("set/x.csv").labels() == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,labels\na.png,dining table\nb.png,table\n", "one label or several"),
        ("path,rust,scab\na.png,1,0\na.png,0,0\n", "with and without rust"),
        ("path,rust,scab\na.png,1,0\nb.png,1,maybe\n", "Line 3 .* 'maybe' under scab"),
        ("path,rust,scab\na.png,some,none\n", "column of 0 and 1"),
        ("path,labels\na.png,#N/A\n", "spreadsheet error"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(text, cause):
    Path("set/x.csv").write_text(text)
    with pytest.raises(FewShotError, match=cause):
        read("set/x.csv")

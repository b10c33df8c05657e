import base64
import io
import json
import os
import re
import stat
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshot_gp.runs.csv_log import read_training_logs
from tests import fakes
from tests.commands import CDKT, ensemble, metrics, own_folder

ODD = ['<script>alert("x")</script>', "$a_{b$ & {{ 7*7 }}", '"><img src=x>', "猫 \u202e"]


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(folder, "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def images(self, kind):
        sources = [x["src"].split(",") for tag, x in self.tags if tag == "img"]
        assert all(head.startswith("data:image/") for head, _ in sources)
        return [Image.open(io.BytesIO(base64.b64decode(body))) for head, body in sources if kind in head]


def test_names_stay_text_and_the_worst_mistake_comes_first(train, clip_name, own_root):
    file, images = own_root / "eurosat/split_zhou_EuroSAT.json", own_root / "eurosat/2750"
    split = {k: [[p, y, ODD[y]] for p, y, _ in rows] for k, rows in json.loads(file.read_text()).items()}
    for name in ("'\"><b onclick=x>.png", os.fsdecode(b"caf\xe9.png")):  # Pure blue, filed under red.
        fakes.save(Image.new("RGB", (32, 32), fakes.COLOURS["blue"]), images / name)
        split["test"].append([name, 0, ODD[0]])
    file.write_text(json.dumps(split))
    fakes.save(fakes.picture(0, 0), Path("<i>$x_{$/0.png"))
    args = ["--data.encoders+", clip_name, "--data.root", own_root, "--data.ood_paths", '["<i>$x_{$"]']
    train(*ensemble(clip_name), *args, "--report", "true", "--output_dir", "run")

    page = Page("run")
    assert all(name in page.text for name in (ODD[0], ODD[2], "<b onclick=x>.png", "<i>$x_{$", "their sum"))
    assert not {tag for tag, _ in page.tags} & {"script", "link", "i", "a"}
    assert not any("onclick" in attributes for _, attributes in page.tags)
    assert f"{metrics('run')['accuracy']:.1%}" in page.text
    assert len(page.images("png")) == 8  # Reliability, two sets of histograms, risk, three kernels and training.
    said = [float(x) for x in re.findall(r", ([\d.]+)%labelled ", page.text)]
    assert said == sorted(said, reverse=True)
    blue = [np.abs(np.subtract(x.getpixel((9, 9)), fakes.COLOURS["blue"])).max() < 9 for x in page.images("jpeg")]
    assert [p > 90 for p, is_blue in zip(said, blue, strict=True) if is_blue] == [True, True]


def test_a_doubted_label_is_also_the_most_confident_mistake_and_private_pictures_stay_private(train, clip_name):
    photos = fakes.make_swatches("own", 6)
    fakes.swatch("red", 50).save(photos / "blue/wrong.png")
    photos.chmod(0o700)
    args = [*own_folder(clip_name, photos), "--data.folds", 2, "--report", "true", "--output_dir", "run"]
    train(*args)
    assert stat.S_IMODE(Path("run/report.html").stat().st_mode) == 0o600
    highest = json.loads(Path("run/curves.json").read_text())["mistakes"][0][0]
    first = Page("run").text.split("The most confident mistakes")[1].split("said ")[1]
    assert f"{highest:.1%}" in first
    assert "also under “Likely mislabelled”" in first

    Path("run/report.html").chmod(0o644)
    train(*args, "--overwrite", "true")
    assert stat.S_IMODE(Path("run/report.html").stat().st_mode) == 0o600


def test_an_episode_s_mistake_shows_the_query_and_both_classes(train, own_root):
    for number in range(18):  # Two test classes that look alike.
        fakes.save(fakes.picture(3, 99 + number), own_root / f"CUB_200_2011/images/008.Bird_7/{number}.jpg")
    train(*CDKT, "--data.shots", "[1, 2, 1, 3, 1]", "--data.root", own_root, "--report", "true", "--output_dir", "run")
    page = Page("run")
    files = [Path(x["title"]) for tag, x in page.tags if "title" in x]
    captions = [part.split("labelled ") for part in page.text.split("said ")[1:]]
    assert len(files) == len(set(files)) == len(captions) > 0
    for file, (said, labelled) in zip(files, captions, strict=True):
        assert labelled.startswith(file.parent.name)
        assert int(said[:3]) % 4 == 0
        assert not said.startswith(file.parent.name)


@pytest.mark.parametrize(
    "keys", [["--method", "gda", "--trainer.logger", "false"], ["--model.recipe", "paper"]], ids=str
)
def test_one_shot_from_a_feature_file_has_a_page(keys, train):
    np.savez("features.npz", **fakes.feature_arrays(shots=1))
    train("-c", "gp_features.yaml", "--data.path", "features.npz", *keys, "--report", "true", "--output_dir", "run")
    page = Page("run")
    assert "Conformal sets at 90% need" in page.text
    assert len(page.images("png")) == (3 if "gda" in keys else 7)
    assert not page.images("jpeg")


def test_curves_join_the_starts_of_a_resumed_run(tmp_path):
    for version, text in [(2, "0,,5\n1,,4\n2,,9\n3"), (10, "2,,3\n2,0.5,\n")]:
        (tmp_path / f"version_{version}").mkdir()
        (tmp_path / f"version_{version}/metrics.csv").write_text("step,val/accuracy,train/loss\n" + text)
    assert read_training_logs(tmp_path) == {"train/loss": {0: 5, 1: 4, 2: 3}, "val/accuracy": {2: 0.5}}

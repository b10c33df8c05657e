"""Shards that are stopped anywhere and resumed give exactly the rows of one run."""

import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from fewshot_gp import ImageClassifier
from fewshot_gp.cli import main
from fewshot_gp.features.stream import FeatureStream
from fewshot_gp.parts import working
from fewshot_gp.parts.folder import Shard
from fewshot_gp.runs.stopping import Stopped
from tests import fakes
from tests.commands import table

PREDICT = ["predict", "model", "lists/images.txt", "--batch_size", "4"]


@pytest.fixture
def images(clip_name, monkeypatch):
    monkeypatch.setattr(working, "_MOST_ROWS", 4)
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 3)).save("model")
    paths = sorted(fakes.make_swatches("lists/new é", 8, 20).rglob("*.png"))
    paths[5].write_text("no image")
    lines = [str(path.relative_to("lists")) for path in paths]
    Path("lists/images.txt").write_text("\ufeff" + "\r\n".join([*lines, "missing.png", ""]), "utf-8", newline="")
    return paths


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="1"):
        main(list(words))
    return capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_shards_cover_any_list_once(seed):
    numbers = random.Random(seed)
    rows, total, batch_size = range(numbers.randrange(200)), numbers.randrange(1, 12), numbers.randrange(1, 20)
    assert [row for n in range(1, total + 1) for row in Shard(n, total).of(rows, batch_size)] == list(rows)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_shards_that_are_stopped_at_random_give_the_rows_of_one_run(images, form, monkeypatch, capsys):
    main([*PREDICT, "--out", "alone.csv", "--no_cache"])
    numbers = random.Random(0)
    write_rows = working.write_rows

    def may_stop(*arguments):
        write_rows(*arguments)
        if numbers.random() < 0.4:
            raise Stopped(15)

    monkeypatch.setattr(working, "write_rows", may_stop)
    stops = 0
    for shard in ("3/3", "1/3", "2/3"):
        if shard == "2/3":
            assert "2/3 (12 images)" in refusal(capsys, "merge", "parts", "--out", "merged.csv")
        for _ in range(20):
            try:
                main([*PREDICT, "--shard", shard, "--out", "parts", "--format", form])
                break
            except SystemExit:
                stops += 1
    main(["merge", "parts", "--out", "merged.csv"])
    assert stops
    assert Path("merged.csv").read_bytes() == Path("alone.csv").read_bytes()
    assert sum(bool(row["error"]) for row in table("merged.csv")) == 2


def test_a_resumed_job_reads_only_the_images_that_it_lacks(images, monkeypatch):
    main([*PREDICT, "--shard", "1/1", "--out", "parts"])
    sorted(Path("parts").glob("part-*"))[2].unlink()
    read = []
    identify = FeatureStream._identify
    monkeypatch.setattr(FeatureStream, "_identify", lambda own, *item: read.append(item[0]) or identify(own, *item))
    main([*PREDICT, "--shard", "1/1", "--out", "parts"])
    assert sorted(read) == images[8:12]


def test_parts_of_anything_else_are_refused(images, clip_name, capsys):
    first = ["--shard", "1/2", "--out", "parts"]
    main([*PREDICT, *first])
    ImageClassifier(clip_name).fit(fakes.make_swatches("fewer", 2)).save("other")
    assert "another model" in refusal(capsys, "predict", "other", *PREDICT[2:], *first)
    assert "another list" in refusal(capsys, *PREDICT, "photos", *first)
    assert "other options" in refusal(capsys, *PREDICT, *first, "--top", "1")
    assert "number of shards" in refusal(capsys, *PREDICT, "--shard", "2/3", "--out", "parts")
    assert "from 1 to N" in refusal(capsys, *PREDICT, "--shard", "0/2", "--out", "parts")
    assert "other files" in refusal(capsys, *PREDICT, "--shard", "1/2", "--out", "photos")
    assert "--together" in refusal(capsys, *PREDICT, *first, "--together")
    shutil.rmtree("lists/new é")
    assert "mounted" in refusal(capsys, *PREDICT, "--shard", "2/2", "--out", "parts")


def test_a_damaged_part_is_named(images, capsys):
    main([*PREDICT, "--shard", "1/1", "--out", "parts"])
    part = sorted(Path("parts").glob("part-*"))[1]
    part.write_bytes(b"".join(part.read_bytes().splitlines(keepends=True)[:-1]))
    assert part.name in refusal(capsys, "merge", "parts", "--out", "merged.csv")
    assert not Path("merged.csv").exists()


def test_embed_writes_the_features_of_an_npz_file_in_parts(images, clip_name):
    embed = ["embed", "lists/images.txt", "--encoders", clip_name, "--classes", "red,blue"]
    main([*embed, "--out", "features.npz"])
    for _ in range(2):
        main([*embed, "--out", "features.parquet"])
    expected = np.load("features.npz")
    rows = [row for row in pq.read_table("features.parquet").to_pylist() if row["error"] is None]
    assert [row["path"] for row in rows] == expected["paths"].tolist()
    for name in (f"features_{clip_name}", "prior"):
        np.testing.assert_allclose([row[name] for row in rows], expected[name], atol=1e-5)
    assert not Path("features.parquet.parts").exists()


@pytest.mark.slow
def test_two_processes_give_the_file_of_one(images):
    main([*PREDICT, "--out", "alone.csv", "--no_cache", "--device", "cpu"])
    main([*PREDICT, "--out", "shared.csv", "--devices", "2", "--device", "cpu"])
    assert Path("shared.csv").read_bytes() == Path("alone.csv").read_bytes()

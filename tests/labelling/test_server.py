"""The labelling page's server: labels, classes, undo, results, and who may use it."""

import io
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import requests
from PIL import Image

from fewshot_gp import ImageClassifier, label
from fewshot_gp.labelling.fitting import Fitter
from tests.commands import snapshot, table, wait_until
from tests.labelling.running import SECRET, Server


def test_a_label_is_on_disk_when_it_is_answered_and_a_guess_never_is(page):
    cards = page.post("suggest", count=4, pending=[])
    assert (all(card["guesses"] for card in cards), [*Path().glob("labels*")]) == (True, [])
    first, second = (card["name"] for card in cards[:2])
    page.give(first, "red")
    page.give(second, None, is_skipped=True)
    assert page.stored() == {first: "red"}
    assert not {first, second} & {card["name"] for card in page.post("suggest", count=40, pending=[])}
    page.kill()
    assert (page.start().labels(), page.status()["skipped"]) == ({first: "red"}, 1)
    assert page.classes() == {"red": "1", "green": "2", "blue": "3"}


def test_a_stale_tab_overwrites_nothing_and_follows_a_rename(page):
    def stale(name, **change):
        answer = page.post("label", changes=[{"id": page.id_of(name), **change}], seen=seen)
        return " ".join(answer["refused"].values())

    seen = page.status()["step"]
    page.give("blue/0.png", "blue")
    assert "has the label blue by now" in stale("blue/0.png", label="red")
    assert "has the label blue by now" in stale("blue/0.png", is_skipped=True)
    page.post("rename-class", old="blue", name="navy")
    page.post("merge-class", old="green", into=None)
    assert stale("blue/1.png", label="blue") == ""
    assert "no class green" in stale("blue/2.png", label="green")
    assert page.stored() == {"blue/0.png": "navy", "blue/1.png": "navy"}


def test_undo_never_removes_the_label_that_another_tab_gave(page):
    first, second = page.give("red/0.png", "red"), page.give("red/0.png", "red")
    assert "another tab" in page.post("undo", 409, step=first)["error"]
    page.post("undo", step=second)
    assert page.stored() == {"red/0.png": "red"}
    assert "already" in page.post("undo", 409, step=second)["error"]


@pytest.mark.parametrize("into", ["blue", None], ids=["merge", "delete"])
def test_a_class_is_merged_or_deleted_and_comes_back_whole_by_undo(page, into):
    page.give("green/0.png", "green")
    page.give("blue/0.png", "blue")
    before = page.labels(), [*page.classes().items()]
    step = page.post("merge-class", old="green", into=into)["step"]
    assert (page.stored().get("green/0.png"), page.classes()) == (into, {"red": "1", "blue": "3"})
    page.start().post("undo", step=step)
    assert (page.stored(), [*page.classes().items()]) == before


def test_undoing_a_label_removes_the_class_that_it_made(page):
    page.post("undo", step=page.give("red/0.png", "rde", may_add_class=True))
    assert [*page.classes()] == ["red", "green", "blue"]


def test_a_digit_keeps_its_class(server):
    page = server.start("cat", "1", "dog")
    for name in ("3", "7", *"abcdefg"):
        page.post("add-class", name=name)
    page.post("merge-class", old="cat", into=None)
    page.post("rename-class", old="dog", name="hound")
    digits = {"1": "1", "hound": "3", "3": "", "7": "7", **dict(zip("abcdef", "456890", strict=True)), "g": ""}
    assert page.classes() == page.start().classes() == digits


def test_the_command_line_brings_back_no_class_and_keeps_no_typo(server):
    page = server.start("rde").start("red", "green", "blue")
    page.post("rename-class", old="red", name="scarlet")
    page.post("merge-class", old="green", into=None)
    assert [*page.start("red", "green", "Blue", "new").classes()] == ["scarlet", "blue", "new"]


def test_the_model_follows_the_labels(page):
    page.post("add-class", name="yellow")
    names = [f"{colour}/{number}.png" for colour in page.classes() for number in range(0, 10, 2)]
    names[names.index("green/8.png")] = "green/9.png"  # That green swatch is bluish, and rightly doubted.
    page.post("label", changes=[{"id": page.id_of(name), "label": name.partition("/")[0]} for name in names])
    page.give("blue/1.png", "red")
    assert [(card["name"], card["proposal"][0]) for card in page.review("doubted")] == [("blue/1.png", "blue")]
    assert {card["name"].partition("/")[0] for card in page.post("grid", name="yellow", count=3)} == {"yellow"}
    wait_until(lambda: page.status()["is_current"])
    status = page.status()
    assert status["calibrated"]
    assert status["curve"][-1] == pytest.approx([21, *status["interval"]], abs=1e-4)
    page.give("blue/1.png", "red", "red", is_confirmed=True)
    assert (page.start().review("doubted"), page.status()["curve"][-1][0]) == ([], 21)


def test_no_action_and_no_suggestion_waits_for_a_refit(page, monkeypatch):
    release, fitted = threading.Event(), Fitter._fitted
    monkeypatch.setattr(Fitter, "_fitted", lambda *arguments: release.wait(60) and fitted(*arguments))
    try:
        page.give("red/0.png", "new", may_add_class=True)
        page.post("rename-class", old="red", name="scarlet")
        page.post("undo", step=page.post("merge-class", old="green", into="blue")["step"])
        guessed = {name for card in page.post("suggest", count=5, pending=[]) for name, _ in card["guesses"]}
        assert (guessed, page.labels()) == ({"scarlet", "green", "blue"}, {"red/0.png": "new"})
        assert page.post("grid", name="scarlet", count=5)
        assert page.status()["fits"] == 1
    finally:
        release.set()


def test_results_touch_no_original_replace_nothing_and_read_back(page, photos, clip_name):
    before, names = snapshot(photos), ["=1+1", "../up", "a/b", "a_b", "[1]", "a_b, a/b"]
    for number, name in enumerate(names):
        for colour in ("red", "blue"):
            page.give(f"{colour}/{number}.png", name, may_add_class=True)
    for name in ("red", "green", "blue"):
        page.post("merge-class", old=name, into=None)
    kinds = ("model", "predictions", "copies", "predictions")
    places = [page.post("save", kind=kind)["status"]["saved"][kind]["place"] for kind in kinds]
    assert places == ["out/model", "out/predictions.csv", "out/sorted", "out/predictions-2.csv"]
    assert ImageClassifier.load("out/model").classes == sorted(names)
    for file in ("labels.csv", "out/predictions.csv"):
        model = ImageClassifier(clip_name).fit(file)
        assert (model.classes, len(model.examples)) == (sorted(names), 12)
    rows = table("out/predictions.csv")
    assert (len(rows), any(cell.startswith("=") for row in rows for cell in row.values())) == (41, False)
    folders = sorted(path for path in Path("out/sorted").iterdir() if path.is_dir())
    assert [folder.name for folder in folders] == ["=1+1", "[1]", "_._up", "a_b", "a_b, a_b", "a_b_"]
    copies = [content for folder in folders for content in snapshot(folder).values()]
    assert sorted(copies) == sorted(x for x in before.values() if x != b"no image")
    assert snapshot(photos) == before


def test_with_no_label_the_results_rest_on_the_names(page):
    for kind in ("model", "predictions"):
        assert "uncalibrated" in page.post("save", kind=kind)["status"]["saved"][kind]["remarks"][0]
    answers = ImageClassifier.load("out/model").predict("photos/red")
    assert {(answer.label, answer.calibrated) for answer in answers} == {("red", False)}
    assert {row["calibrated"] for row in table("out/predictions.csv")} == {"false", ""}


def test_nothing_is_served_without_the_secret(page):
    photo = page.id_of("red/0.png")
    body = {"changes": [{"id": photo, "label": "red"}], "seen": 0}
    for start in ("", f"/{SECRET[:-1]}", f"/{SECRET}0", "/é"):
        responses = [page.client.get(f"{start}/{path}") for path in ("", "api/status", f"image/small/{photo}")]
        for response in (*responses, page.client.post(f"{start}/api/label", json=body)):
            assert (response.status_code, SECRET in response.text) == (403, False)
    assert page.labels() == {}
    assert page.client.get(f"/{SECRET}").location == f"/{SECRET}/"


def test_only_the_piles_images_are_served_and_only_to_the_page_itself(page):
    client, photo = page.client, page.id_of("red/0.png")
    assert Image.open(io.BytesIO(client.get(f"/{SECRET}/image/small/{photo}").data)).format == "JPEG"
    for path in ("image/small/40", "image/small/../../labels.csv", "static/../server.py", "photos/red/0.png"):
        assert client.get(f"/{SECRET}/{path}").status_code in (404, 409)
    body = {"changes": [{"id": photo, "label": "red"}], "seen": 0}
    for headers in (
        {"Host": "stranger.test"},
        {"Origin": "http://stranger.test"},
        {"Origin": "http://localhost:9"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        for response in (
            client.get(f"/{SECRET}/api/status", headers=headers),
            client.post(f"/{SECRET}/api/label", json=body, headers=headers),
        ):
            assert response.status_code in (400, 403)
    assert client.post(f"/{SECRET}/api/label", data=str(body)).status_code == 415
    assert not Path("labels.csv").exists()
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.post(f"/{SECRET}/api/label", json=body, headers=tunnel).status_code == 200


def test_a_bad_request_is_explained(page):
    for route, body, code in [
        ("label", {"changes": ["red"]}, 400),
        ("suggest", {"count": "many", "pending": []}, 400),
        ("suggest", {"count": 1, "pending": [[]]}, 400),
        ("add-class", {"name": " "}, 422),
        ("add-class", {"name": "RED"}, 409),
        ("rename-class", {"old": "red", "name": "Blue"}, 409),
        ("merge-class", {"old": "red", "into": "red"}, 422),
        ("merge-class", {"old": "red", "into": "pink"}, 409),
        ("undo", {"step": "1-abcdef"}, 409),
        ("save", {"kind": "everything"}, 422),
    ]:
        assert page.post(route, code, **body)["error"]


def test_the_command_explains_what_stops_it_before_any_encoding(photos, capsys):
    Path("empty").mkdir()
    Path("raw").mkdir()
    Path("raw/a.cr3").write_bytes(b"raw")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (["nowhere"], "no folder"),
            (["empty", "--port", "0"], "no images"),
            (["raw", "--port", "0"], "a.cr3: It is a camera's raw file"),
            (["photos", "--port", "0", "--out", "raw/a.cr3"], "is a file"),
            (["photos", "--port", str(taken.getsockname()[1])], "in use"),
        ]:
            with pytest.raises(SystemExit, match="1"):
                label.main(arguments)
            assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_survives_a_kill_and_keeps_a_second_one_out(photos, clip_name, capsys):
    options = ["--classes", "red,blue", "--encoders", clip_name, "--port", "0", "--cache_dir", Path.cwd() / "cache"]
    command = [sys.executable, "-m", "fewshot_gp", "label", ".", *options]
    with subprocess.Popen(command, cwd=photos, stdout=subprocess.PIPE, text=True) as process:
        try:
            (address,) = re.findall(r"http://127.0.0.1:\d+/\w{32}/", process.stdout.readline())
            with pytest.raises(SystemExit, match="1"):
                label.main(["photos", *map(str, options)])
            assert "Another label command" in capsys.readouterr().err
            (card,) = requests.post(f"{address}api/suggest", json={"count": 1, "pending": []}, timeout=30).json()
            body = {"changes": [{"id": card["id"], "label": "blue"}], "seen": 1}
            requests.post(f"{address}api/label", json=body, timeout=30).raise_for_status()
        finally:
            process.kill()
    assert Server(photos, clip_name, "photos-labels.csv").stored() == {card["name"]: "blue"}

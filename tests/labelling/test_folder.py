"""The pile's folder: what is left out, what changes while the page runs, and where its labels are found."""

import io
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from fewshot_gp.labelling.folder import Folder
from fewshot_gp.labelling.places import find_label_file, remember_label_file
from tests import fakes
from tests.labelling.running import SECRET, Server


def test_every_file_that_is_left_out_is_listed_with_its_reason(server, photos):
    image = Image.open(photos / "red/0.png")
    for name, kind in {"a.jp2": "JPEG2000", "a.tga": "TGA"}.items():
        image.save(photos / name, kind)
    for name in ("line\nbreak.png", "space.png ", os.fsdecode(b"caf\xe9.png"), ".hidden.png", "no suffix"):
        image.save(photos / name, "PNG")
    for name in ("a.cr3", "notes.txt", ".a.jpg.icloud", ".DS_Store", "._a.png"):
        (photos / name).write_bytes(b"bytes")
    (photos / "empty.png").touch()
    (photos / "link.png").symlink_to("nowhere")
    (photos / "again").symlink_to("red")
    listed = dict(server.start().post("left-out", start=0, count=100)["items"])
    reasons = {
        "a.jp2": "JPEG2000",
        "a.tga": "TGA",
        "a.cr3": "raw",
        "line\\nbreak.png": "line break",
        "space.png ": "ends in a space",
        "caf\\udce9.png": "Unicode",
        ".hidden.png": "dot",
        ".a.jpg.icloud": "iCloud",
        "notes.txt": "not an image",
        "empty.png": "is empty",
        "link.png": "broken link",
        "again/": "already",
        "broken <b>.png": "damaged",
    }
    assert listed.keys() == reasons.keys()
    assert [name for name, reason in reasons.items() if reason not in listed[name]] == []
    assert server.status()["total"] == 41


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_labels_and_skips_follow_photos_that_are_moved_or_swapped(page, photos, is_running):
    for name in ("red", "green", "blue"):
        page.give(f"{name}/0.png", name)
    page.give("red/1.png", None, is_skipped=True)
    if not is_running:
        page.stop()
    (photos / "red").rename(photos / "done")
    (photos / "green/0.png").rename("spare.png")
    (photos / "blue/0.png").rename(photos / "green/0.png")
    Path("spare.png").rename(photos / "blue/0.png")
    page.session.look_at_folder() if is_running else page.start()
    assert page.labels() == page.stored() == {"done/0.png": "red", "green/0.png": "blue", "blue/0.png": "green"}
    assert [card["name"] for card in page.review("skipped")] == ["done/1.png"]
    assert "3 labels" in page.notices()


def test_a_removed_photo_is_neither_offered_nor_labelled_and_blocks_no_result(page, photos):
    for name in ("red", "green", "blue"):
        for number in range(3):
            page.give(f"{name}/{number}.png", name)
    card = page.post("suggest", count=1, pending=[])[0]
    (photos / card["name"]).unlink()
    (photos / "red/0.png").rename("away.png")
    assert card["id"] not in [other["id"] for other in page.post("suggest", count=40, pending=[])]
    answer = page.post("label", changes=[{"id": card["id"], "label": "red"}])
    assert (answer["step"], "removed" in answer["refused"][card["id"]]) == (None, True)
    for kind in ("model", "predictions", "copies"):
        assert "1 label without a photo" in page.post("save", kind=kind)["status"]["saved"][kind]["remarks"][0]
    assert (len([*Path("out/sorted").rglob("*.png")]), "2 photos removed" in page.notices()) == (38, True)
    assert page.post("unmatched", start=0, count=9)["items"] == [["photos/red/0.png", "red", "There is no such file."]]
    Path("away.png").rename(photos / "back.png")
    page.session.look_at_folder()
    assert (page.labels()["back.png"], page.status()["unmatched"]) == ("red", 0)


def test_added_photos_are_offered_with_the_features_of_a_fresh_start(page, photos):
    fakes.make_swatches(photos, 1, first=10)
    (photos / "red/3.png").unlink()
    page.session.look_at_folder()
    assert "4 photos added, 1 photo removed" in page.notices()
    updated = page.session.fitter.newest(None).probabilities
    assert "red/10.png" in [card["name"] for card in page.post("suggest", count=50, pending=[])]
    assert updated == pytest.approx(page.start("red", "green", "blue").session.fitter.fit.probabilities, abs=1e-4)


def test_a_replaced_photo_shows_its_new_picture_and_does_not_inherit_the_label(page, photos):
    page.give("red/0.png", "red")
    old_id = page.id_of("red/0.png")
    shutil.move(photos / "red/0.png", "away.png")
    fakes.save(fakes.swatch("blue", 77), photos / "red/0.png")
    assert page.client.get(f"/{SECRET}/image/small/{old_id}").status_code == 409
    page.session.look_at_folder()
    (card,) = page.review("replaced")
    red, _, blue = Image.open(io.BytesIO(page.client.get(f"/{SECRET}/image/small/{card['id']}").data)).getpixel((5, 5))
    assert (blue > red, card["earlier_label"], page.labels(), page.stored()) == (True, "red", {}, {})
    shutil.move("away.png", photos / "red/0.png")
    assert page.start().labels() == page.stored() == {"red/0.png": "red"}


@pytest.mark.parametrize("place", ["red/0.png", "0.png"], ids=["in place", "moved"])
def test_a_photo_whose_tags_were_edited_keeps_its_label(page, photos, place):
    page.give("red/0.png", "red")
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Keywords", "holiday")
    picture = Image.open(photos / "red/0.png").copy()
    (photos / "red/0.png").unlink()
    picture.save(photos / place, pnginfo=tags)
    page.session.look_at_folder()
    assert page.labels() == {place: "red"}


def test_new_permissions_do_not_make_a_photo_another_one(page, photos):
    photo = page.id_of("red/0.png")
    (photos / "red/0.png").chmod(0o640)
    page.session.look_at_folder()
    assert (page.id_of("red/0.png"), page.notices()) == (photo, "")


def test_a_renamed_pile_finds_its_labels_and_another_with_the_same_file_names_does_not(server, photos):
    server.file = Path("photos-labels.csv")
    server.start("red").give("red/0.png", "red")
    server.stop()
    server.root = photos.rename("birds")
    fakes.save(fakes.swatch("red", 77), Path("others/red/0.png"))
    assert find_label_file(Path("others")) == Path("others-labels.csv")
    assert (find_label_file(server.root), server.start().stored()) == (server.file, {"red/0.png": "red"})


def test_a_folder_that_is_gone_for_a_while_loses_nothing(page, photos):
    page.give("red/0.png", "red")
    photos.rename("unplugged")
    assert "fewer than two" in page.post("save", 422, kind="predictions")["error"]
    assert (page.post("suggest", count=5, pending=[]), page.stored()) == ([], {"red/0.png": "red"})
    Path("unplugged").rename(photos)
    page.post("save", kind="predictions")
    assert (page.labels(), page.status()["failure"]) == ({"red/0.png": "red"}, "")


def test_rows_without_a_photo_never_stop_the_start(server):
    Path("labels.csv").write_text("path,label\nphotos/gone.png,red\nelsewhere/a.png,cat\n")
    assert (server.start().status()["unmatched"], [*server.classes()]) == (2, ["red"])


def test_renaming_a_class_leaves_the_rows_of_another_pile_alone(page, clip_name):
    page.give("red/0.png", "red")
    page.stop()
    other = Server(
        fakes.make_swatches("others", 1), clip_name
    ).start()  # Its first photo is a copy of the labelled one.
    other.give("blue/0.png", "red")
    other.post("rename-class", old="red", name="scarlet")
    other.stop()
    assert page.start().stored() == {"red/0.png": "red", "others/blue/0.png": "scarlet"}


def test_sorted_copies_are_no_new_photos_from_whichever_folder_the_pile_is_opened(page, photos):
    page.post("save", kind="copies")
    Path("out").rename(photos / "any name")
    shutil.copytree(photos / "red", photos / "photos-results/sorted/red")  # As the last release left them.
    (photos / "photos-labels.csv").touch()
    assert len(Folder(photos, Path("other.csv"), Path("other")).scan().photos) == 41
    assert len(Folder(photos / "any name/sorted", Path("other.csv"), Path("other")).scan().photos) == 40


def test_a_pile_finds_one_label_file_from_anywhere_and_shares_it_with_no_other(tmp_path):
    for name in ("a/images", "b/images", "work"):
        Path(name).mkdir(parents=True)
    assert find_label_file(Path("b/images")) == Path("b/images-labels.csv")
    for folder, root in {".": "a/images", "a": "images", "a/images": ".", "work": "../a/images"}.items():
        with chdir(folder):
            assert find_label_file(Path(root)).resolve() == tmp_path / "a/images-labels.csv"


@pytest.mark.parametrize(("place", "row"), [(".", "a/images/0.png"), ("a/images", "0.png")])
def test_a_label_file_in_the_working_folder_is_still_found_and_then_from_anywhere(tmp_path, place, row):
    for name in ("a/images", "b/images", "work"):
        Path(name).mkdir(parents=True)
    file = tmp_path / place / "images-labels.csv"
    file.write_text(f"path,label\n{row},cat\n")
    with chdir(place):
        assert find_label_file(tmp_path / "a/images").resolve() == file
        assert find_label_file(tmp_path / "b/images").resolve() == tmp_path / "b/images-labels.csv"
    remember_label_file(Path("a/images"), file)
    with chdir("work"):
        assert find_label_file(Path("../a/images")) == file


def test_a_pile_on_a_read_only_disk_keeps_its_labels_in_the_working_folder(monkeypatch):
    Path("disk/images").mkdir(parents=True)
    Path("images-labels.csv").write_text("path,label\nother/images/0.png,cat\n")
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "disk")
    assert find_label_file(Path("disk/images")) == Path("images-labels-2.csv")

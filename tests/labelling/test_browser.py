"""The page in a real browser."""

import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from fewshot_gp.labelling.fitting import Fitter
from tests import fakes
from tests.labelling.running import SECRET, Editor

pytestmark = pytest.mark.slow
ODD = "<img src=x onerror=alert(1)>"
PATIENCE = 30_000


@pytest.fixture
def open_tab(browser, page):
    """Any error in the page, or request to another place, fails the test."""
    problems = []
    server = make_server("127.0.0.1", 0, page.app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.port}/{SECRET}/"
    with browser.new_context(viewport={"width": 1024, "height": 640}) as context:

        def call(view=None):
            tab = context.new_page()
            tab.on("pageerror", lambda error: problems.append(error))
            tab.on("dialog", lambda dialog: problems.append(dialog.message))
            tab.on("request", lambda request: request.url.startswith(address) or problems.append(request.url))
            tab.goto(address)
            settled(tab)
            if view:
                click(tab, f"[data-view={view}]")
            return tab

        yield call
    server.shutdown()
    assert problems == []


def settled(tab):
    tab.wait_for_selector("body[aria-busy=false]", timeout=PATIENCE)
    return tab


def press(tab, key):
    tab.keyboard.press(key)
    settled(tab)


def click(tab, selector):
    tab.click(selector)
    settled(tab)


def shown(tab):
    return tab.get_attribute("#picture", "alt")


def tiles(tab, state=""):
    return tab.locator(f"#tiles .tile{state} img").evaluate_all("images => images.map((image) => image.alt)")


def review_tile(tab, name):
    return tab.locator("#reviewed .tile", has=tab.locator(f'img[alt="{name}"]'))


def label_all(page, names):
    page.post("label", changes=[{"id": page.id_of(name), "label": name.partition("/")[0]} for name in names])
    return {name: name.partition("/")[0] for name in names}


@contextmanager
def slow_server(page):
    """No change is answered until the block ends."""
    with page.session.lock:
        yield


def test_one_key_confirms_corrects_skips_and_undoes_also_after_a_reload(open_tab, page):
    tab = open_tab()
    expect(tab.locator("#advice")).to_contain_text("Uncalibrated")
    first, guess = shown(tab), tab.inner_text("#guess .name")
    press(tab, "Enter")
    second = shown(tab)
    press(tab, "2")
    third = shown(tab)
    press(tab, "s")
    assert page.stored() == {first: guess, second: "green"}
    tab.reload()
    expect(settled(tab).locator("#counts")).to_have_text("2 of 40 labelled, 1 skipped")
    for image in (third, second):
        press(tab, "u")
        assert (shown(tab), tab.locator("#guess .name").count()) == (image, 1)
    assert page.stored() == {first: guess}


def test_input_is_queued_while_the_server_is_busy_and_the_model_is_stuck(open_tab, page, monkeypatch):
    release, fitted = threading.Event(), Fitter._fitted
    monkeypatch.setattr(Fitter, "_fitted", lambda *arguments: release.wait(60) and fitted(*arguments))
    tab, given = open_tab(), {}
    try:
        with slow_server(page):
            for keys, label in [("1", "red"), ("/blue jay\n", "blue jay"), ("swan\n", "swan"), ("2", "green")]:
                given[last := shown(tab)] = label
                tab.keyboard.type(keys)
            tab.keyboard.type("u")
            tab.wait_for_selector(f'#picture[alt="{last}"]')
            tab.keyboard.type("3")
            tab.focus("#new-class")
            tab.keyboard.type("gull\ntern\n")
            expect(tab.locator("#message")).to_have_text("Saving…")
        settled(tab)
        assert page.stored() == given | {last: "blue"}
        assert [*page.classes()][3:] == ["blue jay", "swan", "gull", "tern"]
    finally:
        release.set()


def test_a_slip_of_the_finger_labels_no_unseen_photo(open_tab, page):
    tab = open_tab()
    first = shown(tab)
    tab.evaluate("""() => {
        for (const _ of [1, 2, 3]) document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "1" }));
    }""")
    second = shown(settled(tab))
    tab.click("#choices button", click_count=3)
    third = shown(settled(tab))
    tab.keyboard.type("unripe")
    Path("photos", third).unlink()
    page.session.look_at_folder()
    expect(tab.locator("#notices")).to_contain_text("removed")
    press(settled(tab), "Enter")
    expect(tab.locator("#problems")).to_contain_text(f"Not saved: {third} as unripe")
    assert page.stored() == {first: "red", second: "red"}


def test_a_failed_save_never_looks_saved(open_tab, page):
    labels = label_all(page, ["red/0.png"])
    tab = open_tab()
    tab.route("**/api/label", lambda route: route.abort())
    image = shown(tab)
    press(tab, "1")
    expect(tab.locator("#problems")).to_contain_text(f"Not saved: {image} as red")
    assert (shown(tab), tab.is_disabled("#undo")) == (image, True)
    click(tab, "[data-view=review]")
    click(tab, "#reviewed .label")
    tab.keyboard.type("blue\n")
    expect(tab.locator("#reviewed output")).to_have_text("Not saved")
    assert (tab.inner_text("#reviewed .label"), page.stored()) == ("red", labels)


def test_typing_offers_a_known_class_before_it_makes_a_new_one(open_tab, page):
    for name in ("goldfinch", "unripe"):
        page.post("add-class", name=name)
    tab = open_tab()
    for text, keys, label in [("gold", [], "goldfinch"), ("ripe", [], "ripe"), ("gold", ["ArrowDown"], "gold")]:
        image = shown(tab)
        tab.keyboard.type(f"/{text}")
        for key in (*keys, "Enter"):
            press(tab, key)
        assert page.stored()[image] == label


def test_classes_are_renamed_merged_and_deleted_with_undo_and_their_names_stay_text(open_tab, page):
    tab = open_tab()
    image = shown(tab)
    tab.keyboard.type(f"/{ODD}\n")
    expect(tab.locator("#classes .name").last).to_have_text(ODD)
    click(tab, "#classes li:last-child button")
    tab.keyboard.type("yellow")
    press(tab, "Enter")
    assert page.stored() == {image: "yellow"}
    click(tab, "#classes li:last-child button")
    tab.fill("#merge-into", "gr")
    press(tab, "Enter")
    assert page.stored() == {image: "green"}
    click(tab, "#classes li:nth-child(2) button")
    click(tab, "#delete-class")
    assert (page.stored(), tab.locator("#classes kbd").all_inner_texts()) == ({}, ["1", "3"])
    for label in ("green", "yellow", ODD):
        click(tab, "#undo")
        assert page.stored() == {image: label}
    click(tab, "[data-view=unreadable]")
    expect(tab.locator("#unreadable td").first).to_have_text("broken <b>.png")


def test_two_tabs_lose_nothing(open_tab, page):
    first, second = open_tab(), open_tab()
    image = shown(first)
    assert shown(second) == image
    press(first, "1")
    press(second, "2")
    expect(second.locator("#problems")).to_contain_text("has the label red by now")
    both = shown(first)
    assert shown(second) == both
    press(first, "3")
    press(second, "3")
    press(first, "u")
    expect(first.locator("#problems")).to_contain_text("Not undone")
    last = shown(second)
    page.post("add-class", name="yellow")
    press(second, "4")
    assert page.stored() == {image: "red", both: "blue", last: "yellow"}


def test_the_grid_confirms_only_what_was_seen(open_tab, page):
    fakes.make_swatches("photos", 30, first=10, colours=["red"])
    page.session.look_at_folder()
    tab = open_tab("grid")
    page.session.fitter.newest(None)
    click(tab, "[data-view=grid]")
    left_out, *chosen = tiles(tab)
    assert len(chosen) == 17
    for tile in tab.locator("#tiles .tile").all():
        box = tile.bounding_box()
        assert (box["x"] + box["width"] <= 1024, box["y"] + box["height"] <= 640) == (True, True)
    click(tab, "#tiles .tile:nth-child(2)")
    press(tab, "u")
    click(tab, "#tiles .tile")
    tab.fill("#new-class", "pink")
    press(tab, "Enter")
    assert tiles(tab, "[aria-pressed=true]") == chosen

    # The second click comes the moment that the next tiles appear, however slow this machine is.
    tab.evaluate("""() => {
        const observer = new MutationObserver(() => {
            if (!document.querySelector("#tiles .tile")) return;
            observer.disconnect();
            setTimeout(() => document.getElementById("confirm").click(), 400);
        });
        observer.observe(document.getElementById("tiles"), { childList: true });
    }""")
    click(tab, "#confirm")
    expect(tab.locator("#message")).to_contain_text("Nothing was confirmed")
    assert page.stored() == dict.fromkeys(chosen, "red")
    tab.reload()
    on_screen = tiles(settled(tab))
    assert (bool(on_screen), left_out in on_screen) == (True, False)

    with slow_server(page):
        tab.keyboard.press("Enter")
        tab.select_option("#grid-class", "blue")
        assert tiles(tab) == []
    assert [name for name in tiles(settled(tab)) if name.startswith("red")] == []
    assert page.stored() == dict.fromkeys([*chosen, *on_screen], "red")


def test_review_reaches_every_label_and_saves_only_what_is_picked(open_tab, page):
    labels = label_all(page, [f"{colour}/{number}.png" for colour in ("red", "green", "blue") for number in range(10)])
    tab = open_tab("review")
    seen = tab.locator("#reviewed .hint").all_inner_texts()
    click(tab, "[aria-label='Next page']")
    assert sorted(seen + tab.locator("#reviewed .hint").all_inner_texts()) == sorted(labels)
    tab.select_option("#review-class", "blue")
    expect(settled(tab).locator("#reviewed .tile")).to_have_count(10)

    review_tile(tab, "blue/0.png").locator(".label").focus()
    for key in ("ArrowDown", "r", "Enter", "ArrowDown", "g", "Escape"):
        press(tab, key)
    assert page.stored() == labels
    with slow_server(page):
        for name in ("blue/1.png", "blue/2.png"):
            review_tile(tab, name).locator(".enlarge").click()
            assert "/large/" in tab.get_attribute("#inspected", "src")
            tab.keyboard.type("red\n")
    settled(tab)
    assert page.stored() == labels | {"blue/1.png": "red", "blue/2.png": "red"}


def test_review_and_the_grid_respect_what_another_tab_has_done(open_tab, page):
    label_all(page, ["red/0.png"])
    tab = open_tab("review")
    click(tab, "#reviewed .label")
    page.give("red/0.png", "blue", "red")
    expect(tab.locator("#reviewed .label")).to_have_text("blue")
    tab.keyboard.type("green\n")
    expect(tab.locator("#problems")).to_contain_text("has the label blue by now")
    expect(tab.locator("#reviewed .label")).to_have_text("blue")
    click(tab, "[data-view=grid]")
    page.post("leave-out", id=page.id_of(tiles(tab)[0]), name="red", is_left_out=True)
    expect(tab.locator("#tiles .tile").first).to_have_attribute("aria-pressed", "false")


def test_a_doubted_label_is_corrected_or_marked_as_right(open_tab, page):
    labels = label_all(page, [f"{colour}/{number}.png" for colour in ("red", "green", "blue") for number in range(6)])
    page.give("blue/1.png", "red", "blue")
    tab = open_tab("review")
    click(tab, "[data-part=doubted]")
    review_tile(tab, "blue/1.png").locator(".accept").click()
    assert (settled(tab).inner_text("#reviewed output"), page.stored()) == ("Saved", labels)
    press(tab, "u")
    review_tile(tab, "blue/1.png").locator(".right").click()
    click(tab, "[data-part=doubted]")
    assert (tab.inner_text("#reviewed"), page.stored()) == ("No label looks wrong.", labels | {"blue/1.png": "red"})


def test_the_page_follows_the_folder_and_the_label_file(open_tab, page):
    label_all(page, ["red/0.png", "red/1.png"])
    tab = open_tab()
    gone = shown(tab)
    Path("photos", gone).unlink()
    fakes.save(fakes.swatch("red", 77), Path("photos/red/0.png"))
    page.session.look_at_folder()
    expect(tab.locator("#notices")).to_contain_text("1 photo removed, 1 photo changed")
    expect(tab.locator("#picture")).not_to_have_attribute("alt", gone)
    click(tab, "#notices button:text('Review')")
    click(tab, "#keep-all")
    assert page.stored() == {"red/0.png": "red", "red/1.png": "red"}

    editor = Editor().set("red/1.png", "blue")
    Path("labels.csv").write_text('path,label\na.png,"open\n')
    expect(tab.locator("#problems")).to_contain_text("broken quote")
    editor.rows.append(["nowhere.png", "red", ""])
    editor.save()
    expect(tab.locator("#problems")).to_be_empty()
    expect(tab.locator("#notices")).to_contain_text("1 label added, 1 label changed")
    click(tab, "[data-view=missing]")
    expect(tab.locator("#missing td").first).to_have_text("nowhere.png")


def test_the_page_says_when_a_save_is_out_of_date_or_uncalibrated(open_tab, page, monkeypatch):
    monkeypatch.setattr("fewshot_gp.api.pile.Pile.stopped_helping", lambda _: True)
    label_all(page, ["red/0.png", "green/0.png"])
    tab = open_tab()
    tab.click("#finish")
    click(tab, "[data-kind=predictions]")
    output = tab.locator(".result output").nth(1)
    expect(output).to_contain_text("Saved as out/predictions.csv")
    expect(tab.locator("#interval")).not_to_have_class("figure stale")
    expect(tab.locator("#advice")).to_have_text("Uncalibrated until every class has a label. Label or delete: blue.")
    label_all(page, ["blue/0.png"])
    expect(output).to_contain_text("out of date")
    expect(tab.locator("#advice")).to_contain_text("good time to save")

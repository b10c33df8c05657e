"""The serve command's routes, its page in a real browser, and its process."""

import io
import json
import signal
import subprocess
import sys
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from werkzeug.exceptions import ServiceUnavailable
from werkzeug.serving import make_server

from fewshot_gp import AnomalyDetector, ImageClassifier
from fewshot_gp.api.jobs import open_job
from fewshot_gp.cli import main
from fewshot_gp.cli.options import usual_answer_options
from fewshot_gp.serving import batching, routes
from tests import fakes
from tests.commands import snapshot, table

SECRET = "0123456789abcdef"
ODD = "=<img src=x onerror=alert(1)>.png"


def app_of(folder):
    options = {"model": Path(folder), "encoders": None, "support": None, "batch_size": 16, "no_cache": True}
    return routes.build_app(open_job(Namespace(**usual_answer_options(), **options)), folder, SECRET)


def form(paths):
    return {"images": [(io.BytesIO(Path(path).read_bytes()), str(path)) for path in paths]}


@pytest.fixture
def new(clip_name):
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 5)).save("model")
    fakes.make_swatches("new", 1, 50)
    fakes.save(fakes.part(0), Path("new", ODD))
    Path("new/broken.png").write_text("no image")
    return sorted(Path("new").rglob("*.png"))


@pytest.fixture
def client(new):
    return app_of("model").test_client()


@pytest.mark.parametrize("kind", ["classifier", "detector", "several labels"])
def test_every_kind_of_model_answers_as_predict_does_and_keeps_nothing(kind, new, dino, clip_name, predict):
    if kind == "detector":
        AnomalyDetector(dino).fit(fakes.make_parts("good", 3)).save("model", overwrite=True)
    elif kind == "several labels":
        fakes.make_spotted("leaves/labels.csv", 8)
        ImageClassifier(clip_name, multi_label=True).fit("leaves/labels.csv").save("model", overwrite=True)
    expected = list(map(json.loads, predict("model", *new, "--format", "jsonl", "--no_cache").out.splitlines()))
    client = app_of("model").test_client()
    before = snapshot(".")
    answers = client.post(f"/{SECRET}/predict", data=form(new)).json["answers"]
    schema = client.get(f"/{SECRET}/openapi.json").json["paths"]["/predict"]["post"]["responses"]["200"]
    fields = schema["content"]["application/json"]["schema"]["properties"]["answers"]["items"]["properties"]
    for answer, own in zip(answers, expected, strict=True):
        assert answer.keys() == fields.keys() == own.keys() - {"full_path"}
        for name, value in answer.items():
            assert value == (pytest.approx(own[name], abs=1e-3) if isinstance(value, float | dict) else own[name])
    assert [answer["path"] for answer in answers if answer["error"]] == ["new/broken.png"]
    assert sum("picture" in card for card in client.post(f"/{SECRET}/review", data=form(new)).json["cards"]) == 5
    assert snapshot(".") == before


def test_every_route_needs_the_secret_in_its_path_or_as_a_token(client):
    for route in ("/", "/health", "/openapi.json", "/static/page.js", "/shared/dom.js"):
        assert client.get(route).status_code == 403
        assert client.get(route, headers={"Authorization": "Bearer wrong"}).status_code == 403
        assert client.get(route, headers={"Authorization": f"Bearer {SECRET}"}).status_code == 200
        assert client.get(f"/{SECRET}{route}").status_code == 200
    assert client.post(f"/{SECRET}/predict", headers={"Origin": "http://elsewhere.test"}).status_code == 403


def test_a_request_that_is_empty_or_past_a_limit_is_refused_with_the_reason(client, new):
    def post(**options):
        response = client.post(f"/{SECRET}/predict", **options)
        return response.status_code, response.json.get("error", "")

    assert post(data=form(new[:1] * routes.MOST_FILES))[0] == 200
    assert post(data=form(new[:1] * (routes.MOST_FILES + 1))) == (
        413,
        "A request may have 64 files, and 64 MiB in all.",
    )
    assert post(data=bytes(routes.MOST_BYTES + 1))[0] == 413
    assert "curl -F" in post(json={"image": "a.png"})[1]
    assert post(data=new[0].read_bytes(), content_type="image/png")[0] == 200


def test_overload_is_refused_until_there_is_room_again():
    admission = batching.Admission()
    for sizes in ([1] * batching.MOST_REQUESTS, [batching.MOST_BYTES_IN_HAND]):
        with ExitStack() as held:
            for size in sizes:
                held.enter_context(admission.of(size))
            with pytest.raises(ServiceUnavailable):
                held.enter_context(admission.of(1))


def test_waiting_requests_share_a_batch_and_a_failure_stops_no_later_one():
    sizes = []
    all_sent = threading.Barrier(8)

    def answer(numbers):
        sizes.append(len(numbers))
        return [1 / number for number in numbers]

    def ask(number):
        all_sent.wait()
        return batcher([number, 2 * number])

    batcher = batching.Batcher(answer, 16)
    with pytest.raises(ZeroDivisionError):
        batcher([0])
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(1, 9))) == [[1 / n, 0.5 / n] for n in range(1, 9)]
    assert max(sizes) > 2


@pytest.mark.slow
def test_a_person_corrects_a_folder_by_keyboard_on_a_phone_and_add_takes_the_spreadsheet(browser, new):
    server = make_server("127.0.0.1", 0, app_of("model"), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    problems = []
    with browser.new_context(viewport={"width": 360, "height": 700}) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("dialog", lambda dialog: problems.append(dialog.message))
        tab.goto(f"http://127.0.0.1:{server.port}/{SECRET}/")
        expect(tab.locator("#title")).to_have_text("model")
        for _ in range(2):
            tab.set_input_files("#folder", "new")
            expect(tab.locator("#summary")).to_contain_text("1 unreadable.")
        cards = tab.locator("#cards > li")
        expect(cards).to_have_count(6)
        expect(cards.first).to_contain_text(ODD)
        expect(cards.first.locator(".why").first).to_be_visible()
        expect(cards.last).to_contain_text("Unreadable")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        tab.focus("#choose-folder")
        tab.keyboard.press("Tab")
        tab.keyboard.type("=plate")
        for key in ("Tab", "Tab", "Tab", "Space"):
            tab.keyboard.press(key)
        expect(tab.locator("#summary")).to_contain_text("2 checked")
        with tab.expect_download() as download:
            tab.press("#download", "Enter")
        download.value.save_as("answers.csv")
    server.shutdown()
    assert not problems
    assert not table("answers.csv")[0]["label"].startswith("=")
    main(["add", "model", "answers.csv", "--out", "better"])
    better = ImageClassifier.load("better")
    assert (len(better.examples), better.classes[0]) == (22, "=plate")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_the_process_refuses_a_large_body_unread_and_finishes_a_request_after_sigterm(new):
    command = [sys.executable, "-m", "fewshot_gp", "serve", "model", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process, ExitStack() as stack:
        stack.callback(process.kill)
        address = urlsplit(process.stdout.readline().split()[-1])
        assert address.hostname == "127.0.0.1"

        def begin(size):
            connection = HTTPConnection(address.hostname, address.port, timeout=60)
            stack.callback(connection.close)
            connection.request("POST", f"{address.path}predict", headers={"Content-Length": str(size)})
            return connection

        image = Path("photos/red/0.png").read_bytes()
        in_hand = begin(len(image))
        assert begin(10**10).getresponse().status == 413
        process.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        in_hand.send(image)
        assert json.load(in_hand.getresponse())["answers"][0]["label"] == "red"
        assert process.wait(60) == 0

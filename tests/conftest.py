import faulthandler
import gc
import json
import os
import shutil
import threading
from contextlib import nullcontext
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from _pytest.faulthandler import fault_handler_stderr_fd_key
from safetensors.torch import save_file

from tests import fakes

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}
os.environ["FEWSHOT_GP_PRECISION"] = "float32"  # The same on any machine. Tests of half precision ask for it.
os.environ.setdefault("USE_HUB_KERNELS", "0")
if "PYTEST_XDIST_WORKER" in os.environ:  # Workers whose threads share cores are slower than one process.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    """Lightning resets every signal's handler after a fit, so that a later crash would print no traceback."""
    if faulthandler.disable():
        faulthandler.enable(item.config.stash[fault_handler_stderr_fd_key])


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks through all that was imported.


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and default cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "default-cache")
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: tmp_path / "default-state")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for make in (fakes.make_cub, fakes.make_mini_imagenet, fakes.make_omniglot, fakes.make_eurosat):
        make(root)
    return root


@pytest.fixture(scope="session")
def every_root(data_root, tmp_path_factory):
    """All the benchmarks."""
    root = shutil.copytree(data_root, tmp_path_factory.mktemp("every") / "data")
    for make in (fakes.make_other_coop_sets, fakes.make_aircraft, fakes.make_imagenets, fakes.make_pacs):
        make(root)
    (root / "gpt_file").mkdir()
    sentences = {colour: [f"a centered satellite photo of {colour}.", colour] for colour in fakes.COLOURS}
    (root / "gpt_file/eurosat_prompt.json").write_text(json.dumps(sentences))
    (root / "gpt3_prompts").mkdir()
    (root / "gpt3_prompts/CuPL_prompts_eurosat.json").write_text(json.dumps({x: [f"{x} land"] for x in fakes.COLOURS}))
    return root


@pytest.fixture
def own_root(data_root, tmp_path):
    """A copy of the data that a test may damage."""
    return shutil.copytree(data_root, tmp_path / "own-data")


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The folder of a small open_clip model, trained here to match colours with their names."""
    import open_clip

    folder = tmp_path_factory.mktemp("clip")
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 16},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 1},
    }
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    name = f"local-dir:{folder}"
    model, _, preprocess = open_clip.create_model_and_transforms(name, load_weights=False)
    texts = open_clip.get_tokenizer(name)([f"a centered satellite photo of {colour}." for colour in fakes.COLOURS])
    images = torch.stack([preprocess(fakes.swatch(colour, 1000 + n)) for colour in fakes.COLOURS for n in range(8)])
    labels = torch.arange(len(fakes.COLOURS)).repeat_interleave(8)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(60):
        logits = 10 * model.encode_image(images, normalize=True) @ model.encode_text(texts, normalize=True).T
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, folder / "open_clip_model.safetensors")
    return folder


@pytest.fixture(scope="session")
def clip_name(tiny_clip):
    import open_clip

    # Each of some 200 runs would read the vocabulary again.
    with patch.object(open_clip, "get_tokenizer", cache(open_clip.get_tokenizer)):
        yield f"open_clip:local-dir:{tiny_clip}"


@pytest.fixture(scope="session")
def dino(tmp_path_factory):
    """The name of a tiny DINOv2 with random weights."""
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("dino")
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=48, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1)
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def train(data_root, capsys):
    """Runs the command in this process, and returns what it printed. Drawing a report is slow, and so is off."""
    from fewshot_gp.train import main

    def call(*args):
        capsys.readouterr()
        main(["--data.root", str(data_root), "--data.download", "false", "--report", "false", *map(str, args)])
        return capsys.readouterr()

    return call


@pytest.fixture
def refused(train, capsys):
    """Runs a command that must fail, and returns its message."""

    def call(*args):
        with pytest.raises(SystemExit) as exit_info:
            train(*args)
        assert exit_info.value.code == 1
        printed = capsys.readouterr().err
        message = printed[printed.index("Error: ") :]
        assert len(message) < 1000
        return message

    return call


@pytest.fixture
def predict(capsys):
    """Runs the command in this process, and returns what it printed. With `fails`, it must exit with 1."""
    from fewshot_gp.predict import main

    def call(*args, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="1") if fails else nullcontext():
            main([*map(str, args)])
        return capsys.readouterr()

    return call


@pytest.fixture
def tables(_isolated):
    """For a test that registers parts."""
    from tests.examples import as_in_a_new_process

    with as_in_a_new_process():
        yield


@pytest.fixture
def example_files(tiny_clip, data_root, monkeypatch):
    """The files that a manual's examples name, with the tiny CLIP in place of any pre-trained weights."""
    from fewshot_gp.encoders import from_open_clip

    encoder = from_open_clip.load(f"local-dir:{tiny_clip}")
    for loader in ("from_open_clip.load", "from_open_clip.load_image_tower", "from_transformers.load"):
        monkeypatch.setattr(f"fewshot_gp.encoders.{loader}", lambda name: encoder)
    Path("data").symlink_to(data_root)
    fakes.make_swatches("photos")
    fakes.make_swatches("new_photos", 3, 20)
    fakes.make_parts("good_parts", 8)
    fakes.make_parts("new_parts/good", 2, 50)
    fakes.make_parts("new_parts/stained", 2, 60, stain=(0.3, 0.7))
    fakes.make_mvtec("mvtec/bottle")
    fakes.make_spotted("leaves/labels.csv", 16)
    fakes.make_spotted("leaves/test.csv", 8, 100)
    for number in range(3):
        fakes.save(fakes.picture(0, number), Path(f"more/herons/{number}.png"))


@pytest.fixture
def many_classes():
    for label in range(15):
        for number in range(5):
            fakes.save(fakes.picture(label, number), Path(f"many_classes/{label}/{number}.png"))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium, such as Debian's chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        """Keeps requests out of the output that tests read."""


@pytest.fixture
def server(tmp_path):
    """A folder, and the loopback address that serves it."""
    folder = tmp_path / "served"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()

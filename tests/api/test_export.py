import json
import os
import shutil
import site
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import timm
import torch
from PIL import Image

from fewshot_gp import ImageClassifier, evaluate
from fewshot_gp.api.export import conversion, graph, pixels
from fewshot_gp.api.export.decisions import Decisions, Variance
from fewshot_gp.calibration.decisions import HeldOut, Policy
from fewshot_gp.calibration.links import log_softplus_link
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.errors import FewShotError
from fewshot_gp.export import main
from fewshot_gp.images.framing import as_square
from fewshot_gp.images.reading import ImageFormat
from tests import fakes
from tests.commands import CDKT, ensemble, metrics
from tests.onnx_runtimes import RUNTIMES, assert_portable

SIZES = [(40, 40), (61, 40), (37, 90), (401, 20), (20, 125), (1, 9), (333, 240)]
ODD_SIZES = [(1, 1), (2, 1), (90, 40), (1200, 900), (40_000, 12)]  # The last strains 32-bit integers.
ALONE = """
import importlib.util, json, sys
import numpy as np, onnxruntime
from PIL import Image

assert importlib.util.find_spec("torch") is None and importlib.util.find_spec("fewshot_gp") is None
session = onnxruntime.InferenceSession("model.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
for path in sys.argv[1:]:
    probabilities, variance, abstain, in_set = session.run(None, {"image": np.asarray(Image.open(path).convert("RGB"))})
    assert variance.dtype == np.float32 and probabilities.shape == in_set.shape == (len(classes),)
    print(json.dumps([classes[probabilities.argmax()], float(probabilities.max()), float(variance), bool(abstain)]))
"""


def blobs(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(7, 7, 3), dtype=np.uint8)).resize(size)


def noise(size):
    """Any pixel that is misplaced, or weighted wrongly, shows in it."""
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def assert_answers_alike(file, model, paths, **policy):
    """In every runtime. Returns the model's own answers."""
    assert_portable(onnx.load(file))
    expected = model.predict(paths, top=len(model.classes), **policy)
    for runtime in RUNTIMES.values():
        run = runtime(Path(file).read_bytes())
        differences = []
        for path, answer in zip(paths, expected, strict=True):
            found = run(Image.open(path))
            assert tuple(found) == ("probabilities", "variance", "abstain", "set")
            assert found["abstain"] == answer.abstain
            assert set(np.array(model.classes)[found["set"]]) == set(answer.set)
            variance = 1 - answer.confidence if answer.variance is None else answer.variance
            own = [*(answer.top[name] for name in model.classes), variance]
            differences.append(np.abs(np.append(found["probabilities"], found["variance"]) - own).max())
        # Newer versions of Pillow resize some tall images' height first, which changes pixels by a level.
        assert (np.median(differences) < 1e-4, max(differences) < 0.02) == (True, True), differences
    return expected


@pytest.fixture
def varied():
    """Of every shape, and from clear to hopeless."""
    images = [fakes.swatch(colour, 50).resize(size) for colour in fakes.COLOURS for size in SIZES]
    images += [Image.blend(image, blobs(image.size, n), 0.7) for n, image in enumerate(images)]
    return [fakes.save(image, Path(f"new/{n:02d}.png")) for n, image in enumerate(images)]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_graph_s_frame_is_pillow_s(runtime):
    step = pixels.Preprocessing(48, "bicubic", (48, 48), True, torch.zeros(3, 1, 1), torch.full((3, 1, 1), 255.0))
    run = RUNTIMES[runtime](pixels.as_model(step, is_squared=True))
    for size in SIZES + ODD_SIZES:
        (found,) = run(noise(size)).values()
        expected = as_square(noise(size)).resize((48, 48), Image.Resampling.BICUBIC)
        assert np.abs(found[0].transpose(1, 2, 0) - expected).mean() < 0.02, size


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_graph_s_preprocessing_is_each_library_s(runtime, clip_name):
    resnet = FrozenEncoder(torch.nn.Identity(), timm.data.create_transform(33, crop_pct=0.8), None, {})
    steps = [(pixels.of_an_encoder(x, ""), x.preprocess) for x in (load_encoder(clip_name), resnet)]
    for own in (ImageFormat(16), ImageFormat(28, 1.0, ink=True)):
        steps.append((pixels.of_a_format(own), lambda x, own=own: own.centre_crop(torch.tensor(own.resized(x))[None])))
    for (step, preprocess), tolerance in zip(steps, (0.003, 0.003, 0.001, 0.001), strict=True):
        run = RUNTIMES[runtime](pixels.as_model(step))
        for size in SIZES:
            (found,) = run(blobs(size)).values()
            assert np.abs(found - preprocess(blobs(size)).numpy()).mean() < tolerance, size
        level = float((step.white - step.black).abs().mean()) / 255
        for size in SIZES + ODD_SIZES:
            (found,) = run(noise(size)).values()
            assert np.abs(found - preprocess(noise(size)).numpy()).mean() < level / 2, size


def test_other_preprocessing_is_refused():
    steps = timm.data.create_transform(32)
    steps.transforms.append(lambda x: x.flip(1))
    with pytest.raises(FewShotError, match="mine does more to an image"):
        pixels.of_an_encoder(FrozenEncoder(torch.nn.Identity(), steps, None, {}), "mine")


@pytest.mark.slow
def test_the_file_answers_as_the_model_does_without_torch(clip_name, varied, capsys):
    ImageClassifier([clip_name, f"layers:{clip_name}"], precision="float32").fit(fakes.make_swatches("photos")).save(
        "m"
    )
    main(["m", "--out", "model.onnx", "--coverage", "0.99"])
    assert "On 20 labelled images it gives the same label for 100.0%" in capsys.readouterr().err
    assert os.fsencode(site.getsitepackages()[0]) not in Path("model.onnx").read_bytes()
    Path("only").mkdir()
    for name in ("numpy", "onnxruntime", "pillow"):
        for top in {file.parts[0] for file in metadata.files(name)} - {".."}:
            Path("only", top).symlink_to(metadata.distribution(name).locate_file(top))
    command = [sys.executable, "-S", "-c", ALONE, *varied]
    lines = subprocess.check_output(command, env={"PYTHONPATH": "only"}, text=True).splitlines()
    labels, confidences, variances, abstains = zip(*map(json.loads, lines), strict=True)
    expected = assert_answers_alike("model.onnx", ImageClassifier.load("m"), varied, coverage=0.99)
    assert len({len(x.set) for x in expected}) > 1
    assert (labels, abstains) == tuple(zip(*((x.label, x.abstain) for x in expected), strict=True))
    assert 0 < sum(abstains) < len(varied)
    assert confidences == pytest.approx([x.confidence for x in expected], abs=0.01)
    assert variances == pytest.approx([x.variance for x in expected], abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["paper", "names", "one shot", "cdkt", "mirrored", "protonet", "frozen"])
def test_each_kind_of_model_agrees_with_its_file(kind, train, clip_name, varied):
    photos = fakes.make_swatches("photos", 1 if kind == "one shot" else 3)
    if kind == "paper":
        train(*ensemble(clip_name), "--model.recipe", "paper", "--model.steps", 2, "--output_dir", "run")
        model = ImageClassifier.load("run")
    elif kind in ("names", "one shot"):
        model = ImageClassifier(clip_name).fit(photos, classes=["pink"] * (kind == "names"))
    else:
        keys = ["--method", "protonet", "--trainer.precision", "64-true"] if kind == "protonet" else []
        keys += ["--backbone", clip_name, "--data.image_size", "null"] if kind == "frozen" else []
        keys += ["--model.average_mirrored", "true"] if kind == "mirrored" else []
        train(*CDKT, *keys, "--output_dir", "run")
        model = ImageClassifier.load("run").fit(photos)
    found = model.export("model.onnx", images=varied)
    assert found.images == len(varied)
    assert min(found.same_label, found.same_abstention, found.same_set) > 0.96
    assert found.difference < 0.01
    assert_answers_alike("model.onnx", model, varied)


@pytest.mark.slow
def test_eight_bit_weights_are_smaller_and_close(clip_name, monkeypatch, caplog):
    monkeypatch.setattr("fewshot_gp.api.export.graph._FEWEST_TO_QUANTISE", 500)  # As few as the last projection has.
    model = ImageClassifier(clip_name).fit(fakes.make_swatches("photos"))
    shutil.rmtree("photos")
    assert max(model.export(f"{int8}.onnx", int8=int8).difference for int8 in (False, True)) < 0.02
    assert "the check has no real image" in caplog.text
    assert Path("False.onnx").stat().st_size - Path("True.onnx").stat().st_size > 2 * 32 * 3 * 16 * 16
    assert_portable(onnx.load("True.onnx"))
    stored = {tuple(x.dims) for x in onnx.load("True.onnx").graph.initializer if x.data_type == onnx.TensorProto.INT8}
    assert stored == {(32, 3, 16, 16)}  # The exporter turns tensors of up to 8,192 values back into floats.
    shapes = {tuple(whole.shape) for whole, _ in graph.quantised(load_encoder(clip_name).network.visual).values()}
    # Not the last projection, [32, 16], whose first axis is its input's. At its real size OpenVINO gets that wrong.
    assert shapes == {(32, 3, 16, 16), (96, 32), (32, 32), (128, 32), (32, 128)}
    runs = [runtime(Path("True.onnx").read_bytes()) for runtime in RUNTIMES.values()]
    for image in (fakes.swatch(colour, 50) for colour in fakes.COLOURS):
        (answer,) = model.predict([image], top=len(model.classes))
        first, second = (run(image)["probabilities"] for run in runs)
        assert first == pytest.approx(second, abs=1e-3)
        assert first == pytest.approx([answer.top[x] for x in model.classes], abs=0.05)


class Numerics(torch.nn.Module):
    """What float32, or a runtime's own version of an operator, would get wrong."""

    def forward(self, image):
        steps = image[0, 0, 0].double()
        resized = torch.nn.functional.interpolate(image, [3, 5], mode="bicubic", antialias=True)
        resized = torch.nn.functional.interpolate(resized, scale_factor=(1.7, 2.1), mode="bicubic")
        exceeds = Variance(1.0, -1e-9 * steps).exceeds(1 - 4.5e-9)
        return log_softplus_link(-2 * steps, 0.5, 1.0), resized, exceeds


def test_small_numbers_and_an_encoder_s_own_resizing_survive_in_every_runtime():
    module, image = Numerics(), np.asarray(noise((12, 8))).copy()
    image[0, :, 0] = range(12)
    step = pixels.Preprocessing((8, 12), "bilinear", (8, 12), False, torch.zeros(3, 1, 1), torch.full((3, 1, 1), 255.0))
    proto = onnx_ir.to_proto(conversion.to_onnx(module, [step], False, ["link", "resized", "exceeds"]))
    assert_portable(proto)
    expected = module(torch.tensor(image).permute(2, 0, 1)[None].float())
    assert 0 < expected[2].sum() < 12
    for runtime in RUNTIMES.values():
        for found, own in zip(runtime(proto.SerializeToString())(image).values(), expected, strict=True):
            np.testing.assert_allclose(found, own, atol=1e-3)


@pytest.mark.parametrize("rows", [0, 5, 30, 400])
@pytest.mark.parametrize("policy", [Policy(), Policy(0.99, 0), Policy(0.5, max_error=0.3)])
def test_the_graph_decides_as_the_model_does(rows, policy):
    """Also where classes tie."""
    probabilities = (3 * torch.randn(rows + 60, 6)).round().double().softmax(1)
    variances, labels = 1 - 1e-8 * torch.rand(rows + 60).double(), probabilities.multinomial(1)[:, 0]
    held_out = HeldOut.of(probabilities[:rows], labels[:rows], variances[:rows]) if rows else HeldOut()
    decisions = Decisions(held_out, policy)
    abstains = held_out.abstains(probabilities, variances, policy.abstain_rate, policy.max_error)
    sets = held_out.sets(probabilities, policy.coverage)
    for row in range(rows, rows + 60):
        _, _, abstain, in_set = decisions(probabilities[row].float(), Variance(1.0, (variances[row] - 1).float()))
        assert (abstain, in_set.tolist()) == (abstains[row], sets[row].tolist())


def test_what_cannot_be_exported_is_refused_by_name(train, clip_name, capsys):
    train(*ensemble(clip_name), "--method", "tip_adapter", "--output_dir", "run")
    for out, message in (("a.onnx", "A model of tip_adapter cannot be exported"), ("a.pt", "ends in .onnx")):
        with pytest.raises(SystemExit):
            main(["run", "--out", out])
        assert message in capsys.readouterr().err
        assert not Path(out).exists()


def test_a_model_with_its_encoders_inside_needs_nothing_else(tiny_clip):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    shutil.copytree(tiny_clip, "hub/clip")
    Dinov2Model(Dinov2Config(hidden_size=12, num_hidden_layers=2, num_attention_heads=2)).save_pretrained("hub/dino")
    BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained("hub/dino")
    timm.models.save_for_hf(timm.create_model("test_resnet"), "hub/timm", safe_serialization=True)
    names = ["open_clip:local-dir:hub/clip", "hf:hub/dino", "layers:hf:hub/dino", "timm:local-dir:hub/timm"]
    model = ImageClassifier(names).fit(photos := fakes.make_swatches("photos", 2))
    model.save("plain")
    main(["plain", "--out", "whole", "--with_encoders"])
    shutil.rmtree("hub")
    Path("whole").rename("moved")
    loaded = ImageClassifier.load("moved", cache_dir="empty")
    assert [x.confidence for x in loaded.predict(photos)] == pytest.approx(
        [x.confidence for x in model.predict(photos)]
    )
    loaded.add(classes=["pink"]).save("again", with_encoders=True)
    assert ImageClassifier.load("again").encoders == names
    evaluate.main(["moved", "photos", "--out", "tested", "--report", "false"])
    assert metrics("tested")["accuracy"] > 0.5

"""What makes encoding fast: one decoding for all encoders, reduced JPEGs, and half precision."""

import dataclasses
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from fewshot_gp.encoders import settings
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.encoders.settings import EncodingSettings, ReadingOptions
from fewshot_gp.errors import FewShotError
from fewshot_gp.features import views
from fewshot_gp.features.encoding import CachedEncoder
from fewshot_gp.features.stream import encode_images
from fewshot_gp.images.digests import digest_files
from fewshot_gp.images.reading import jpeg_reduction, read_image
from tests import fakes
from tests.commands import CDKT, ensemble, metrics, own_folder

CPU = torch.device("cpu")


@pytest.fixture
def networks(clip_name):
    first = load_encoder(clip_name)
    return first, dataclasses.replace(first, settings={"other": True})


@pytest.fixture
def decoded(monkeypatch):
    """How often each file is decoded for an encoder, and at which reduction."""
    counts = Counter()

    def read(source, reduction, scans):
        counts[source.name, reduction] += 1
        return read_image(source, reduction, scans)

    monkeypatch.setattr(views, "read_image", read)
    return counts


def encode(networks, paths, cache="cache", **keys):
    encoders = [CachedEncoder("x", x, Path(cache), CPU, 16, 2, EncodingSettings(**keys)) for x in networks]
    return encode_images(encoders, paths, digest_files(paths, 1)), [encoder.encoded for encoder in encoders]


def photograph(path, size=(700, 520), turn=1):
    (exif := Image.Exif())[274] = turn
    fakes.picture(0, 0).resize(size, Image.Resampling.BICUBIC).save(path, exif=exif)
    return Path(path)


def test_encoders_with_one_preprocessing_run_it_once_for_each_image(networks):
    pictures = []

    def preprocess(picture):
        pictures.append(picture)
        return networks[0].preprocess(picture)

    paths = [fakes.save(fakes.swatch("red", n), Path(f"{n}.png")) for n in range(3)]
    encode([dataclasses.replace(network, preprocess=preprocess) for network in networks], paths)
    assert len(pictures) == 3


@dataclasses.dataclass
class Unhashable:
    inner: object

    def __call__(self, picture):
        return self.inner(picture)


def test_a_preprocessing_need_not_be_hashable(networks):
    paths = [fakes.save(fakes.swatch("red", 0), Path("0.png"))]
    wrapped = dataclasses.replace(networks[1], preprocess=Unhashable(networks[1].preprocess))
    (plain, found), _ = encode([networks[0], wrapped], paths)
    assert_close(found, plain)


@pytest.mark.parametrize("count", [1, 3, 16, 17])
def test_an_image_is_decoded_once_for_all_encoders_and_padding_never(count, networks, decoded):
    paths = [fakes.save(fakes.swatch("red", n), Path(f"{n}.png")) for n in range(count)]
    encode(networks[:1], paths[::2])  # The two then lack different images.
    decoded.clear()
    features, encoded = encode(networks, paths)
    assert (decoded, encoded) == ({(path.name, 1): 1 for path in paths}, [count // 2, count])
    plain = networks[0].image_features(torch.stack([networks[0].preprocess(read_image(path)) for path in paths]))
    assert_close(features, [plain, plain])


def test_each_precision_has_its_own_rows_in_the_cache(networks):
    paths = [fakes.save(fakes.swatch(colour, 0), Path(f"{colour}.png")) for colour in fakes.COLOURS]
    found = {name: encode(networks[:1], paths, precision=name) for name in ("float32", "bfloat16", "float16")}
    for name, ((features,), encoded) in found.items():
        assert (encoded, features.dtype) == ([4], torch.float32)
        assert torch.cosine_similarity(features, found["float32"][0][0]).min() > 0.999
        assert torch.equal(features, found["float32"][0][0]) == (name == "float32")
        (again,), encoded = encode(networks[:1], paths, precision=name)
        assert (torch.equal(again, features), encoded) == (True, [0])


@pytest.mark.parametrize("turn", [1, 3, 6])
@pytest.mark.parametrize(("size", "reduction"), [((127, 900), 1), ((128, 129), 2), ((511, 300), 4), ((701, 523), 8)])
def test_a_reduced_jpeg_is_the_same_picture_with_twice_the_input_s_side(size, reduction, turn):
    path = photograph("a.jpg", size, turn)
    assert jpeg_reduction(path, 32) == reduction
    whole, reduced = read_image(path), read_image(path, reduction)
    assert reduced.size == tuple(-(-side // reduction) for side in whole.size)
    first, second = (torch.tensor(list(x.resize((8, 8)).tobytes())) for x in (whole, reduced))
    assert (first - second).abs().float().mean() < 2


def test_only_large_jpegs_are_reduced_and_they_are_cached_apart(networks, decoded):
    paths = [photograph("large.jpg"), photograph("small.jpg", (60, 60)), photograph("large.png")]
    (whole,), _ = encode(networks[:1], paths)
    decoded.clear()
    (reduced,), _ = encode(networks[:1], paths, reduce_jpegs=True)
    assert decoded == {("large.jpg", 8): 1}
    assert torch.cosine_similarity(whole, reduced).min() > 0.99
    assert torch.equal(encode(networks[:1], paths)[0][0], whole)


@pytest.mark.parametrize(
    ("native", "asked", "fitted", "expected"),
    [
        (True, None, None, "bfloat16"),
        (False, None, None, "float32"),
        (True, "float32", None, "float32"),
        (False, "bfloat16", "float32", "bfloat16"),
        (True, None, "float32", "float32"),
        (True, None, "bfloat16", "bfloat16"),
        (False, None, "bfloat16", "float32"),
        (True, None, "float16", "float32"),
    ],
)
def test_the_precision_is_the_user_s_or_the_model_s_or_the_machine_s(native, asked, fitted, expected, monkeypatch):
    monkeypatch.delenv(settings.PRECISION_VARIABLE)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    found = ReadingOptions(asked).resolve(CPU, fitted and EncodingSettings(fitted))
    assert (found.precision, found.reduce_jpegs) == (expected, fitted is None)


def test_a_run_in_half_precision_says_so_in_its_model(train, clip_name):
    train(*ensemble(clip_name), "--output_dir", "exact")
    assert "is bfloat16" in train(*ensemble(clip_name), "--data.precision", "bfloat16", "--output_dir", "half").err
    train(*own_folder(clip_name, fakes.make_swatches("own", 2)), "--output_dir", "mine")
    found = [json.loads(Path(name, "model/model.json").read_text())["encoding"] for name in ("exact", "half", "mine")]
    assert [(x["precision"], x["reduce_jpegs"], x["frame"]) for x in found] == [
        ("float32", False, "centre"),
        ("bfloat16", False, "centre"),
        ("float32", True, "whole"),
    ]


def test_half_precision_gives_the_same_likelihood_over_several_draws(train, clip_name):
    # With 48 test images, rounding moves one draw's figure either way, by an amount that depends on the CPU.
    seeds = range(6)
    means = {}
    for precision in ("float32", "bfloat16"):
        for seed in seeds:
            folder = f"{precision}_{seed}"
            train(*ensemble(clip_name), "--data.precision", precision, "--seed", seed, "--output_dir", folder)
        means[precision] = sum(metrics(f"{precision}_{seed}")["nll"] for seed in seeds) / len(seeds)
    assert means["bfloat16"] == pytest.approx(means["float32"], abs=0.05)


def test_a_precision_that_cannot_apply_is_explained(refused, clip_name, monkeypatch):
    assert "bfloat16" in refused(*ensemble(clip_name), "--data.precision", "half")
    assert "trainer.precision" in refused(*CDKT, "--data.precision", "bfloat16")
    monkeypatch.setenv(settings.PRECISION_VARIABLE, "fp16")
    with pytest.raises(FewShotError, match=settings.PRECISION_VARIABLE):
        ReadingOptions().resolve(CPU)


def test_readers_leave_the_number_of_threads_of_all_others_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with views.readers(1) as pool, ThreadPoolExecutor(1) as other:
            counts = [each.submit(torch.get_num_threads).result() for each in (pool, other)]
            assert (*counts, torch.get_num_threads()) == (1, 3, 3)
    finally:
        torch.set_num_threads(before)

import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch.nn.functional import layer_norm
from torch.testing import assert_close

from fewshot_gp import ImageClassifier
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.presets import DEFAULT_ENCODERS, PRESETS
from fewshot_gp.encoders.registry import load_encoder, load_encoders, prior_encoder
from fewshot_gp.encoders.taps import Tapped
from fewshot_gp.errors import FewShotError
from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import metrics


def encoder_of(network):
    return FrozenEncoder(network, None, network, {})


def test_middle_layers_are_the_tokens_statistics_at_fixed_depths():
    vit = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=12, num_heads=2, num_classes=0, init_values=1.0)
    pixels, layers = torch.randn(2, 3, 32, 32), Tapped(encoder_of(vit)).tap("layers")
    z = [layer_norm(x, [16]) for x in vit.get_intermediate_layers(pixels, [5, 7, 9, 10])]
    logs = [x.std(1, correction=0).log() for x in z]
    expected = torch.cat([logs[0] + logs[1], logs[2] + logs[3], 0.7 * (z[0] + z[1]).mean(1)], 1) / 2
    assert_close(layers.image_features(pixels), expected, rtol=1e-3, atol=1e-4)


def test_a_resnet_s_middle_layers_are_its_channels_statistics():
    resnet = timm.create_model("resnet18", num_classes=0).eval()
    pixels, layers = torch.randn(2, 3, 64, 64), Tapped(encoder_of(resnet)).tap("layers")
    (third,) = resnet.forward_intermediates(pixels, indices=[3], intermediates_only=True)
    parts = third.mean((2, 3)), third.std((2, 3), correction=0), resnet.layer4[0](third).mean((2, 3))
    expected = torch.cat([(part / part.sum(1, keepdim=True)).sqrt() for part in parts], 1)
    assert_close(layers.image_features(pixels), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("others", [{}, {"reg_tokens": 4}, {"class_token": False, "global_pool": "avg"}])
def test_the_centre_is_the_middle_of_the_patches_whatever_other_tokens_there_are(others):
    vit = timm.models.VisionTransformer(32, 4, embed_dim=16, depth=12, num_heads=2, num_classes=0, **others)
    pixels, centre = torch.randn(2, 3, 32, 32), Tapped(encoder_of(vit)).tap("centre")
    grids = vit.get_intermediate_layers(pixels, [5, 7, 9, 10], reshape=True)
    z = [layer_norm(x[..., 2:6, 2:6].flatten(2).mT, [16]) for x in grids]
    logs = [x.std(1, correction=0).log() for x in z]
    expected = torch.cat([logs[0] + logs[1], logs[2] + logs[3], 0.7 * (z[0] + z[1]).mean(1)], 1) / 2
    assert_close(centre.image_features(pixels), expected, rtol=1e-3, atol=1e-4)


def test_early_layers_are_the_statistics_of_the_second_and_fourth_of_twelve_blocks():
    vit = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=12, num_heads=2, num_classes=0)
    pixels, early = torch.randn(2, 3, 32, 32), Tapped(encoder_of(vit)).tap("early")
    z = torch.stack([layer_norm(x, [16]) for x in vit.get_intermediate_layers(pixels, [1, 3])])
    expected = torch.cat([z.std(2, correction=0).log().mean(0), 0.7 * z.mean((0, 2))], 1)
    assert_close(early.image_features(pixels), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 1, 0, 2)])
def test_one_forward_pass_serves_an_encoder_and_its_taps_and_never_other_pixels(order, clip_name):
    names, passes = [clip_name, f"layers:{clip_name}", f"patches:{clip_name}"], []
    shared, alone = load_encoders(names), [*map(load_encoder, names)]
    shared[0].network.visual.register_forward_hook(lambda *_: passes.append(1))
    for pixels in torch.randn(2, 2, 3, 32, 32):
        for number in order:
            assert_close(shared[number].image_features(pixels.clone()), alone[number].image_features(pixels))
    assert len(passes) == 2 * (len(order) - 2)
    assert [x.fingerprint for x in shared] == [x.fingerprint for x in alone]
    assert len({x.fingerprint for x in shared}) == len({x.weights_digest for x in shared}) == 3
    with torch.autocast("cpu", torch.bfloat16):
        shared[0].image_features(pixels)
    assert_close(shared[1].image_features(pixels), alone[1].image_features(pixels))


def test_patches_are_the_last_layer_s_tokens_in_the_texts_space(tiny_clip, clip_name):
    import open_clip

    tower, pixels = open_clip.create_model(f"local-dir:{tiny_clip}").visual.eval(), torch.randn(2, 3, 32, 32)
    tower.output_tokens = True
    found = load_encoder(f"patches:{clip_name}").image_features(pixels)
    assert_close(found, (tower(pixels)[1] @ tower.proj).flatten(1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["layers", "centre", "early", "patches"])
def test_another_kind_of_network_is_refused(kind):
    with pytest.raises(FewShotError, match="are read from"):
        Tapped(encoder_of(timm.create_model("mobilenetv3_small_050"))).tap(kind)


def test_every_front_end_knows_clips_middle_layers_whatever_may_be_left_out(clip_name, train):
    names, photos = [clip_name, f"layers:{clip_name}"], fakes.make_swatches("photos", 1)
    data = ["-c", "gp_folder.yaml", "--data.path", photos, "--data.encoders", names]
    train(*data, "--output_dir", "usual")
    train(*data, "--model.optional_encoders", "[]", "--output_dir", "keeping")
    train(*data, "--model.text_encoders", "[]", "--output_dir", "unaware")
    ImageClassifier(names).fit(photos).save("python")
    confidences = {
        folder: [answer.confidence for answer in ImageClassifier.load(folder).predict(photos)]
        for folder in ("usual", "keeping", "unaware", "python")
    }
    assert confidences["keeping"] == pytest.approx(confidences["usual"], abs=1e-5)
    assert confidences["python"] == pytest.approx(confidences["usual"], abs=1e-5)
    assert confidences["unaware"] != pytest.approx(confidences["usual"], abs=1e-5)


def test_a_model_with_middle_layers_knows_them_and_follows_its_moved_encoder(tiny_clip, clip_name, train):
    names, photos = [clip_name, f"layers:{clip_name}"], fakes.make_swatches("photos", 3)
    train("-c", "gp_folder.yaml", "--data.path", photos, "--data.encoders", names, "--output_dir", "run")
    ImageClassifier(names).fit(photos).save("model")
    assert [SavedModel.load(x).parameters["middle_layers"] for x in ("run", "model")] == [[1], [1]]
    shutil.copytree(tiny_clip, "moved")
    expected = ImageClassifier.load("run").predict(photos)
    found = ImageClassifier.load("model", "open_clip:local-dir:moved").predict(photos)
    assert [x.confidence for x in found] == pytest.approx([x.confidence for x in expected], abs=1e-4)


@pytest.mark.parametrize("former", [2, 3])
def test_a_run_that_began_with_an_earlier_release_s_encoders_carries_on_with_them(former, example_files, train):
    args = "-c", "gp_folder.yaml", "--data.path", "photos", "--output_dir", "run"
    train(*args, "--data.encoders", list(DEFAULT_ENCODERS[:former]))
    before = metrics("run")
    assert "already finished" in train(*args).out
    Path("run/metrics.json").unlink()
    train(*args)
    assert metrics("run") == before


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_written_out_and_gives_a_prior(preset):
    assert ImageClassifier(preset).encoders == list(PRESETS[preset])
    assert prior_encoder(PRESETS[preset]) == 0

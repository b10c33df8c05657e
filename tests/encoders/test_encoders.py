import json
import shutil

import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.encoders.settings import EncodingSettings, native_precisions
from fewshot_gp.errors import FewShotError
from tests import fakes
from tests.hub import require_hub


def features(encoder):
    return encoder.image_features(
        torch.stack([encoder.preprocess(fakes.swatch(colour, 0)) for colour in fakes.COLOURS])
    )


@pytest.fixture
def clip_copy(tiny_clip, tmp_path):
    return shutil.copytree(tiny_clip, tmp_path / "copy")


@pytest.fixture
def vit(tmp_path):
    """A classifier's checkpoint, which has no weights for the bare model's pooler."""
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16, image_size=32
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    return tmp_path / "vit"


def test_clip_is_frozen_and_matches_images_with_text(clip_name):
    encoder = load_encoder(clip_name)
    assert not encoder.network.training
    texts = encoder.text_features([f"a centered satellite photo of {colour}." for colour in fakes.COLOURS])
    assert torch.cosine_similarity(features(encoder)[:, None], texts, dim=-1).argmax(-1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("quick_gelu", [False, True])
@pytest.mark.parametrize("pooling", ["tok", "avg"])
@pytest.mark.parametrize("text", [False, True])
def test_shortcuts_give_open_clip_s_own_features(quick_gelu, pooling, text, clip_copy):
    config = json.loads((clip_copy / "open_clip_config.json").read_text())
    config["model_cfg"]["quick_gelu"], config["model_cfg"]["vision_cfg"]["pool_type"] = quick_gelu, pooling
    (clip_copy / "open_clip_config.json").write_text(json.dumps(config))
    plain, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{clip_copy}")
    pixels = torch.stack([preprocess(fakes.swatch(colour, 0)) for colour in fakes.COLOURS])
    assert_close(
        features(load_encoder(f"open_clip:local-dir:{clip_copy}", text=text)), plain.eval().encode_image(pixels)
    )


@pytest.mark.parametrize("text_config", [{}, {"no_causal_mask": True}, {"pool_type": "last"}])
def test_sentences_without_their_padding_give_open_clip_s_own_embeddings(text_config, clip_copy):
    config = json.loads((clip_copy / "open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"] |= text_config
    (clip_copy / "open_clip_config.json").write_text(json.dumps(config))
    encoder = load_encoder(f"open_clip:local-dir:{clip_copy}")
    for sentences in ([""], ["red", "a photo of a blue jay."], ["red", "very " * 40]):
        assert_close(encoder.text_features(sentences), encoder.network.encode_text(encoder.tokenize(sentences)))


@pytest.mark.parametrize("kind", ["clip", "transformers", "resnet"])
def test_half_precision_leaves_the_first_layers_alone(kind, clip_name, vit, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "timm", safe_serialization=True)
    encoder = load_encoder(
        {"clip": clip_name, "transformers": f"hf:{vit}", "resnet": f"timm:local-dir:{tmp_path}/timm"}[kind]
    )
    types = {}
    for name, module in encoder.network.named_modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out, name=name: types.update({name: out.dtype}))
    with EncodingSettings("bfloat16").autocast(torch.device("cpu")):
        features(encoder)
    exact = [name for name, dtype in types.items() if dtype == torch.float32]
    assert exact == [name for n, name in enumerate(types) if n == 0 or name.startswith(("conv1", "layer1"))]
    assert len(exact) < len(types)


def test_the_image_tower_alone_passes_for_the_whole_model(clip_name):
    whole, part = load_encoder(clip_name), load_encoder(clip_name, text=False)
    assert (part.weights_digest, part.fingerprint, part.text_features) == (
        whole.weights_digest,
        whole.fingerprint,
        None,
    )
    assert part.network.state_dict().keys() == whole.network.visual.state_dict().keys()


def test_the_fingerprint_ignores_where_the_model_lies(clip_name, clip_copy):
    assert load_encoder(clip_name).fingerprint == load_encoder(f"open_clip:local-dir:{clip_copy}").fingerprint


@pytest.mark.parametrize("change", ["weights", "preprocessing", "activation"])
def test_the_fingerprint_covers(change, clip_name, clip_copy):
    config = json.loads((clip_copy / "open_clip_config.json").read_text())
    if change == "weights":
        weights = {key: x.clone() for key, x in load_file(clip_copy / "open_clip_model.safetensors").items()}
        weights["visual.proj"][0, 0] += 1e-3
        save_file(weights, clip_copy / "open_clip_model.safetensors")
    elif change == "preprocessing":
        config["preprocess_cfg"] = {"mean": [0.5, 0.5, 0.5]}
    else:
        config["model_cfg"]["quick_gelu"] = True
    (clip_copy / "open_clip_config.json").write_text(json.dumps(config))
    assert load_encoder(clip_name).fingerprint != load_encoder(f"open_clip:local-dir:{clip_copy}").fingerprint


@pytest.mark.parametrize("damage", ["absent", "cut short"])
def test_clip_without_its_weights_is_refused(damage, clip_copy):
    file = clip_copy / "open_clip_model.safetensors"
    file.unlink() if damage == "absent" else file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(FewShotError, match="Cannot load the weights"):
        load_encoder(f"open_clip:local-dir:{clip_copy}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "not an encoder's name"),
        ("timm:", "not an encoder's name"),
        ("timm:no_such_model", "Cannot load the weights of timm:no_such_model"),
        ("open_clip:RN50:openai", "open_clip:RN50-quickgelu:openai"),
        ("open_clip:RN50", "checkpoint file or a tag"),
        ("open_clip:RN50:no-such-tag", "checkpoint file or a tag"),
        ("open_clip:ViT-B-33:openai", "Did you mean ViT-B-32"),
        ("open_clip:local-dir:nowhere", "nowhere"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(FewShotError, match=message):
        load_encoder(name)


def test_timm_from_a_folder(tmp_path):
    model = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    encoder = load_encoder(f"timm:local-dir:{tmp_path / 'timm'}")
    pixels = encoder.preprocess(fakes.swatch("red", 0))[None]
    assert_close(encoder.image_features(pixels), model.forward_head(model.forward_features(pixels), pre_logits=True))


def test_transformers_never_uses_a_random_pooler(vit):
    first, second = load_encoder(f"hf:{vit}"), load_encoder(f"hf:{vit}")
    assert first.fingerprint == second.fingerprint
    assert_close(features(first), features(second))


def test_transformers_with_missing_weights_is_refused(vit):
    weights = {key: x.clone() for key, x in load_file(vit / "model.safetensors").items() if "cls_token" not in key}
    save_file(weights, vit / "model.safetensors", {"format": "pt"})
    with pytest.raises(FewShotError, match=r"lacks the weights .*cls_token"):
        load_encoder(f"hf:{vit}")


@pytest.mark.hub
def test_real_dinov2():
    require_hub("facebook/dinov2-small")
    assert features(load_encoder("hf:facebook/dinov2-small")).shape == (4, 384)


@pytest.mark.hub
@pytest.mark.slow
def test_real_clip_names_colours_by_either_loader_and_in_half_precision():
    require_hub("timm/resnet50_clip.openai", "open_clip_model.safetensors")
    encoder, tower = (load_encoder("clip_rn50", text=text) for text in (True, False))
    texts = encoder.text_features([f"a plain {colour} image." for colour in fakes.COLOURS])
    exact = features(encoder)
    assert (torch.cosine_similarity(exact[:, None], texts, dim=-1).argmax(-1) == torch.arange(4)).sum() >= 3
    assert tower.fingerprint == encoder.fingerprint
    assert_close(features(tower), exact)
    with EncodingSettings("bfloat16").autocast(torch.device("cpu")):
        assert torch.cosine_similarity(features(tower).float(), exact).min() > 0.999


@pytest.mark.hub
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["clip_rn50", "clip_vit_b16", "hf:facebook/dinov2-small"])
def test_real_encoders_keep_their_features_in_cuda_s_own_precision(name):
    require_hub("facebook/dinov2-small")
    encoder, cuda = load_encoder(name, text=False), torch.device("cuda")
    pixels = torch.stack([encoder.preprocess(fakes.picture(label, 0)) for label in range(4)])
    exact = encoder.image_features(pixels)
    encoder.network.to(cuda)
    with EncodingSettings(native_precisions(cuda)[0]).autocast(cuda):
        assert torch.cosine_similarity(encoder.image_features(pixels.to(cuda)).float().cpu(), exact).min() > 0.999

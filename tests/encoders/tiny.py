"""Folders of tiny encoders with random weights, one for each library, and a way to edit their weights."""

import json
from contextlib import contextmanager
from pathlib import Path

import open_clip
import timm
import transformers
from safetensors.torch import load_file, save_file

CLIP_CONFIG = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 8, "head_width": 8, "patch_size": 16},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 4, "heads": 1, "layers": 1},
}


def write_transformers(folder):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained(folder)
    return Path(folder, "model.safetensors")


def write_timm(folder):
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return Path(folder, "model.safetensors")


def write_open_clip(folder):
    Path(folder).mkdir(parents=True)
    Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": CLIP_CONFIG}))
    file = Path(folder, "open_clip_model.safetensors")
    save_file(open_clip.CLIP(**CLIP_CONFIG).state_dict(), file)
    return file


WRITERS = {"hf": write_transformers, "timm": write_timm, "open_clip": write_open_clip}


def local_name(library, folder):
    return f"hf:{folder}" if library == "hf" else f"{library}:local-dir:{folder}"


@contextmanager
def edit_weights(file):
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    yield weights
    Path(file).unlink()  # A loaded network may be mapped from it.
    save_file(weights, file, {"format": "pt"})

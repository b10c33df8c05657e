"""`open_clip:MODEL:TAG`, `open_clip:MODEL:FILE`, `open_clip:hf-hub:REPO` and `open_clip:local-dir:DIR`."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from open_clip.pretrained import download_pretrained_from_hf
from open_clip.transformer import QuickGELU, VisionTransformer
from torch import Tensor, nn

from fewshot_gp.encoders.frozen import FrozenEncoder, channels_last
from fewshot_gp.encoders.shortcuts import class_token_only, quick_gelu_in_place, text_without_padding
from fewshot_gp.errors import FewShotError, listing, suggestion


def load(name: str) -> FrozenEncoder:
    """Both towers of a CLIP model."""
    model_name, weights = _resolve(name)
    network, _, preprocess = open_clip.create_model_and_transforms(
        model_name, pretrained=weights, require_pretrained=True
    )
    return _encoder(model_name, network, preprocess)


def load_image_tower(name: str) -> FrozenEncoder:
    """The image tower alone. The text tower's part of a safetensors file is only hashed, to identify the model.

    open_clip must convert any other file, and so loads it whole before the text tower is dropped.
    """
    whole = _mapped(*_resolve(name)) or load(name)
    network: Any = whole.network
    if type(network) not in (open_clip.CLIP, open_clip.CustomTextCLIP):  # Others do more than call their tower.
        return whole
    for tensor in (*network.visual.parameters(), *network.visual.buffers()):
        tensor.data = tensor.data.clone()  # Off the file, which may be replaced while the model is in use.
    return whole.image_tower(network.visual, channels_last(network.visual))


def _mapped(model_name: str, weights: str | None) -> FrozenEncoder | None:
    """The model with its weights mapped from their file, or None unless that holds exactly the network's tensors."""
    file = _checkpoint(model_name, weights)
    if file is None or file.suffix != ".safetensors":
        return None
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It would say that the weights are random.
    try:
        with torch.device("meta"):
            network, _, preprocess = open_clip.create_model_and_transforms(
                model_name, pretrained=weights, device="meta", load_weights=False, pretrained_text=False
            )
    finally:
        logging.disable(disabled)
    stored, expected = safetensors.torch.load_file(file), network.state_dict()
    same_shapes = {key: x.shape for key, x in stored.items()} == {key: x.shape for key, x in expected.items()}
    if not same_shapes or type(network) not in (open_clip.CLIP, open_clip.CustomTextCLIP):
        return None
    network.load_state_dict({key: x.to(expected[key].dtype) for key, x in stored.items()}, assign=True)
    computed = [x for module in network.visual.modules() for x in (*module.buffers(False), *vars(module).values())]
    if any(isinstance(x, Tensor) and x.is_meta for x in computed):  # Such as a table of rotations, which no file holds.
        return None
    return _encoder(model_name, network, preprocess)


def _checkpoint(model_name: str, weights: str | None) -> Path | None:
    schema, _, place = model_name.partition(":")
    if schema == "local-dir":
        file = Path(place, "open_clip_model.safetensors")  # Of several, open_clip takes this one.
        return file if file.is_file() else None
    if schema == "hf-hub":
        return Path(download_pretrained_from_hf(place))
    tag = open_clip.get_pretrained_cfg(model_name, weights)
    return Path(open_clip.download_pretrained(tag) if tag else str(weights))


def _encoder(model_name: str, network: Any, preprocess: Any) -> FrozenEncoder:
    @functools.cache
    def tokenizer() -> Any:
        return open_clip.get_tokenizer(model_name)

    def tokenize(sentences: Sequence[str]) -> Tensor:
        return tokenizer()(list(sentences))

    def text_features(sentences: Sequence[str]) -> Tensor:
        tokens = tokenize(sentences).to(next(network.parameters()).device)
        if type(network) is open_clip.CLIP and network.attn_mask is not None and network.text_pool_type == "argmax":
            return text_without_padding(network, tokens)
        return network.encode_text(tokens)

    settings = {
        "preprocess": open_clip.get_model_preprocess_cfg(network),
        "model": open_clip.get_model_config(model_name),
    }
    _take_shortcuts(network.visual)
    return FrozenEncoder(network, preprocess, channels_last(network.encode_image), settings, text_features, tokenize)


def _take_shortcuts(tower: nn.Module) -> None:
    if type(tower) is not VisionTransformer:
        return
    transformer: Any = tower.transformer
    for module in transformer.modules():
        if type(module) is QuickGELU:
            module.forward = quick_gelu_in_place
    batch_first = getattr(transformer, "batch_first", True)  # Only older versions offer the other order.
    if tower.pool_type == "tok" and tower.attn_pool is None and not tower.output_tokens and batch_first:
        class_token_only(transformer.resblocks[-1].mlp)


def _resolve(name: str) -> tuple[str, str | None]:
    """open_clip's `model_name` and `pretrained` arguments."""
    model, _, source = name.partition(":")
    if model == "hf-hub":
        return name, None
    if model == "local-dir":
        return f"local-dir:{Path(source).expanduser()}", None
    if model not in open_clip.list_models():
        raise FewShotError(f"open_clip has no model '{model}'.{suggestion(model, open_clip.list_models())}")
    tags = open_clip.list_pretrained_tags_by_model(model)
    if tag := open_clip.get_pretrained_cfg(model, source):
        # open_clip only warns here, and then computes with the wrong activation.
        if tag.get("quick_gelu", False) and not open_clip.get_model_config(model).get("quick_gelu", False):
            raise FewShotError(
                f"These weights were trained with QuickGELU. Write open_clip:{model}-quickgelu:{source}."
            )
        return model, source
    if not Path(source).expanduser().is_file():
        raise FewShotError(
            f"Write open_clip:{model}:WEIGHTS, where WEIGHTS is a checkpoint file or a tag ({listing(tags, 8)})."
        )
    return model, str(Path(source).expanduser())

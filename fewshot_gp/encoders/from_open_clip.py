"""`open_clip:MODEL:TAG`, `open_clip:MODEL:FILE`, `open_clip:hf-hub:REPO` and `open_clip:local-dir:DIR`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
from torch import Tensor

from fewshot_gp.encoders.frozen import FrozenEncoder, channels_last
from fewshot_gp.errors import FewShotError, listing, suggestion


def load(name: str) -> FrozenEncoder:
    """Both towers of a CLIP model."""
    model_name, weights = _resolve(name)
    network, _, preprocess = open_clip.create_model_and_transforms(
        model_name, pretrained=weights, require_pretrained=True
    )

    @functools.cache
    def tokenizer() -> Any:
        return open_clip.get_tokenizer(model_name)

    def tokenize(sentences: Sequence[str]) -> Tensor:
        return tokenizer()(list(sentences))

    def text_features(sentences: Sequence[str]) -> Tensor:
        return network.encode_text(tokenize(sentences).to(next(network.parameters()).device))

    settings = {
        "preprocess": open_clip.get_model_preprocess_cfg(network),
        "model": open_clip.get_model_config(model_name),
    }
    return FrozenEncoder(network, preprocess, channels_last(network.encode_image), settings, text_features, tokenize)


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

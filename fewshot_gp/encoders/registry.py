"""From a name such as `dino_rn50` or `timm:resnet18.a1_in1k` to an encoder."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewshot_gp._util.download import Source, ensure_present
from fewshot_gp._util.files import default_cache_dir
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.errors import FewShotError, brief, suggestion

_RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2", "simclr"),
)
# Each library takes seconds to import, so its loader is imported when it is needed.
LOADERS = {
    "open_clip": "fewshot_gp.encoders.from_open_clip",
    "timm": "fewshot_gp.encoders.from_timm",
    "hf": "fewshot_gp.encoders.from_transformers",
    "checkpoint": "fewshot_gp.encoders.from_checkpoint",
}

ALIASES = {"clip_rn50": "open_clip:RN50-quickgelu:openai", "clip_vit_b16": "open_clip:ViT-B-16-quickgelu:openai"}

_META = "https://dl.fbaipublicfiles.com"
PUBLISHED_RESNET50S = {
    name: Source(f"weights/{path.rsplit('/', 1)[1]}", f"{_META}/{path}")
    for name, path in {
        "dino_rn50": "dino/dino_resnet50_pretrain/dino_resnet50_pretrain.pth",
        "moco_v2": "moco/moco_checkpoints/moco_v2_800ep/moco_v2_800ep_pretrain.pth.tar",
        "moco_v3": "moco-v3/r-50-1000ep/r-50-1000ep.pth.tar",
    }.items()
}

_MOST_KEPT = 6
_kept: dict[tuple[str, Path | None, bool], FrozenEncoder] | None = None


@contextmanager
def keeping_encoders() -> Iterator[None]:
    """Inside, `load_encoder` loads each of the last few names once. It is for a process that does many runs."""
    global _kept
    _kept = {}
    try:
        yield
    finally:
        _kept = None


def free_devices() -> None:
    """Move the kept encoders back to the CPU."""
    for encoder in (_kept or {}).values():
        encoder.network.cpu()


def parse_name(name: str) -> tuple[str, str]:
    """The loader, and that loader's own name for the model."""
    library, _, model = ALIASES.get(name, name).partition(":")
    if name in PUBLISHED_RESNET50S or (library in _RESNETS and model):
        return "checkpoint", name
    if library not in LOADERS.keys() - {"checkpoint"} or not model:
        short = [*ALIASES, *PUBLISHED_RESNET50S]
        raise FewShotError(
            f"'{name}' is not an encoder's name.{suggestion(name, short)} Write {', '.join(short)}, "
            "open_clip:MODEL:TAG, open_clip:local-dir:DIR, timm:NAME, hf:REPO or resnet50:FILE."
        )
    return library, model


def load_encoder(
    name: str,
    cache_dir: Path | None = None,
    download: bool = True,
    remedy: str = ", or choose other encoders with --data.encoders",
    text: bool = True,
) -> FrozenEncoder:
    """The encoder with its pre-trained weights, on the CPU. It is an error if they cannot be had.

    `cache_dir` and `download` are for the published ResNets. The libraries keep their weights in their own cache.
    Without `text`, a loader that has a `load_image_tower` leaves out the text tower.
    """
    if _kept is None:
        return _load(name, cache_dir, download, remedy, text)
    key = name, cache_dir if name in PUBLISHED_RESNET50S else None, text
    _kept[key] = _kept.pop(key) if key in _kept else _load(name, cache_dir, download, remedy, text)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return _kept[key]


def _load(name: str, cache_dir: Path | None, download: bool, remedy: str, text: bool) -> FrozenEncoder:
    library, model = parse_name(name)
    if source := PUBLISHED_RESNET50S.get(name):
        cache_dir = cache_dir or default_cache_dir()
        ensure_present(f"The checkpoint of {name}", [source], cache_dir, download, key="data.cache_dir")
        model = f"resnet50:{cache_dir / source.target}"
    # transformers would otherwise download and run compiled kernels.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    loader = importlib.import_module(LOADERS[library])
    try:
        return (loader.load if text else getattr(loader, "load_image_tower", loader.load))(model)
    except FewShotError as error:
        raise FewShotError(f"Cannot load the encoder {name}. {error}") from error
    except Exception as error:  # The libraries raise many types for a bad name, a bad file or no network.
        raise FewShotError(
            f"Cannot load the weights of {name}: {brief(error)}\n"
            "Check the name and the network, or give a local copy (open_clip:local-dir:DIR, timm:local-dir:DIR, "
            f"hf:DIR){remedy}."
        ) from error

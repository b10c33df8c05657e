"""From a name such as `dino_rn50` or `timm:resnet18.a1_in1k` to an encoder."""

import functools
import importlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewshot_gp._util.discovery import REMEDY, knows
from fewshot_gp._util.download import Source, ensure_present
from fewshot_gp._util.files import default_cache_dir
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.presets import PRESETS
from fewshot_gp.encoders.taps import TAPS, Tapped
from fewshot_gp.errors import FewShotError, brief, suggestion
from fewshot_gp.records import EncoderRecord

log = logging.getLogger(__name__)

_RESNETS = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2", "simclr"),
)
# Each library takes seconds to import, so its loader is imported when it is needed. A plugin's is at hand.
LOADERS: dict[str, Any] = {
    "open_clip": "fewshot_gp.encoders.from_open_clip",
    "timm": "fewshot_gp.encoders.from_timm",
    "hf": "fewshot_gp.encoders.from_transformers",
    "hf_clip": "fewshot_gp.encoders.from_two_towers",
    "checkpoint": "fewshot_gp.encoders.from_checkpoint",
}
_SHIPPED = frozenset(LOADERS)

ALIASES = {
    "clip_rn50": "open_clip:RN50-quickgelu:openai",
    "clip_vit_b16": "open_clip:ViT-B-16-quickgelu:openai",
    "clip_vit_b32": "open_clip:ViT-B-32-quickgelu:openai",
    "siglip_b16": "hf_clip:google/siglip-base-patch16-224",
}

_META = "https://dl.fbaipublicfiles.com"
PUBLISHED_RESNET50S = {
    name: Source(f"weights/{path.rsplit('/', 1)[1]}", f"{_META}/{path}")
    for name, path in {
        "dino_rn50": "dino/dino_resnet50_pretrain/dino_resnet50_pretrain.pth",
        "moco_v2": "moco/moco_checkpoints/moco_v2_800ep/moco_v2_800ep_pretrain.pth.tar",
        "moco_v3": "moco-v3/r-50-1000ep/r-50-1000ep.pth.tar",
    }.items()
}

RESERVED = {*_SHIPPED, *_RESNETS, *ALIASES, *PUBLISHED_RESNET50S, "frozen"}
OTHER_ENCODERS = ", or choose other encoders with --data.encoders"

_MOST_KEPT = 6
_kept: dict[tuple[str, Path | None, bool, str | None], FrozenEncoder] | None = None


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
    if library in TAPS and library not in LOADERS and model:
        parse_name(model)
        return library, model
    if name in PUBLISHED_RESNET50S or (library in _RESNETS and model):
        return "checkpoint", name
    if library == "checkpoint" or not knows(library, LOADERS) or (library in _SHIPPED and not model):
        short = [*PRESETS, *ALIASES, *PUBLISHED_RESNET50S]
        raise FewShotError(
            f"'{name}' is not an encoder's name.{suggestion(name, short)} Write {', '.join(short)}, "
            f"open_clip:MODEL:TAG, open_clip:local-dir:DIR, timm:NAME, hf:REPO or resnet50:FILE. {REMEDY}"
        )
    return library, model


def middle_layers(names: Sequence[str]) -> list[int]:
    """The positions of the encoders that are another's middle layers."""
    return [number for number, name in enumerate(names) if split_tap(name)[0] == "layers"]


def split_tap(name: str) -> tuple[str, str]:
    """The kind of tap, or nothing; and the name of the encoder that it reads. A plugin's loader goes first."""
    kind, _, base = name.partition(":")
    return (kind, base) if kind in TAPS and kind not in LOADERS and base else ("", name)


def with_presets(names: Sequence[str]) -> list[str]:
    """With `fast` and `best` written out."""
    return [own for name in names for own in PRESETS.get(name, [name])]


def with_taps(given: Sequence[str], own: Sequence[str]) -> list[str]:
    """The names `given` for where a model's `own` encoders now lie, which need not repeat its taps."""
    plain = [name for name in own if not split_tap(name)[0]]
    moved = dict(zip(plain, given, strict=False))
    if len(given) != len(plain) or any(split_tap(name)[1] not in moved for name in own):
        return list(given)
    return (
        [f"{kind}:{moved[base]}" if kind else moved[base] for kind, base in map(split_tap, own)]
        if plain != list(own)
        else list(given)
    )


def with_plain_gelu(name: str) -> str:
    """`open_clip:MODEL:FILE` as `open_clip:MODEL-gelu:FILE`, which is never given QuickGELU. Other names stay."""
    return re.sub(
        r"^((?:layers:|patches:)?open_clip:(?!hf-hub|local-dir)[^:]+(?<!gelu))(:.*[./\\])", r"\1-gelu\2", name
    )


def prior_encoder(names: Sequence[str]) -> int | None:
    """The position of the encoder whose zero-shot scores are the prior.

    It is the first from open_clip or hf_clip, or else the first from outside that has a text tower.
    """
    libraries = [parse_name(name)[0] for name in names]
    if found := [number for number, library in enumerate(libraries) if library in ("open_clip", "hf_clip")]:
        return found[0]
    outside = ((n, name) for n, name in enumerate(names) if libraries[n] not in _SHIPPED and not split_tap(name)[0])
    return next((number for number, name in outside if _has_text_tower(name, str(LOADERS[libraries[number]]))), None)


@functools.cache  # Only loading it can tell.
def _has_text_tower(name: str, loader: str) -> bool:
    return load_encoder(name).text_features is not None


def revisions_of(records: Sequence[EncoderRecord]) -> dict[str, str]:
    """Return the hub revisions of a saved model's encoders, as `load_encoder` takes them."""
    return {_full_name(record.name): record.revision for record in records if record.revision is not None}


def _full_name(name: str) -> str:
    """Return the name of the network that an encoder or a tap runs, with any alias written out."""
    base = split_tap(name)[1]
    return ALIASES.get(base, base)


def load_encoder(
    name: str,
    cache_dir: Path | None = None,
    download: bool = True,
    remedy: str = OTHER_ENCODERS,
    text: bool = True,
    revisions: Mapping[str, str] | None = None,
) -> FrozenEncoder:
    """The encoder with its pre-trained weights, on the CPU. It is an error if they cannot be had.

    `cache_dir` and `download` are for the published ResNets. The libraries keep their weights in their own cache.
    Without `text`, a loader that has a `load_image_tower` leaves out the text tower.
    `revisions` come from `revisions_of`. An encoder that has none there is loaded at the hub's newest.
    """
    if split_tap(name)[0]:
        return load_encoders([name], cache_dir, download, remedy, False, revisions=revisions)[0]
    revision = (revisions or {}).get(_full_name(name))
    if _kept is None:
        return _load(name, cache_dir, download, remedy, text, revision)
    key = name, cache_dir if name in PUBLISHED_RESNET50S else None, text, revision
    _kept[key] = _kept.pop(key) if key in _kept else _load(name, cache_dir, download, remedy, text, revision)
    if len(_kept) > _MOST_KEPT:
        del _kept[next(iter(_kept))]
    return _kept[key]


def load_encoders(
    names: Sequence[str], *options: Any, revisions: Mapping[str, str] | None = None
) -> list[FrozenEncoder]:
    """Call `load_encoder` for each name, with the same `options` and `revisions`."""
    load_one = functools.partial(load_encoder, revisions=revisions)
    return with_shared_taps(names, lambda name: load_one(name, *options))


def with_shared_taps(names: Sequence[str], load_one: Callable[[str], FrozenEncoder]) -> list[FrozenEncoder]:
    """A tap shares the network that it reads, and its forward pass."""
    pairs = [split_tap(name) for name in names]
    tapped = {base: Tapped(load_one(base)) for base in dict.fromkeys(x for kind, x in pairs if kind)}

    def load(kind: str, base: str) -> FrozenEncoder:
        if not kind:
            return tapped[base].encoder if base in tapped else load_one(base)
        try:
            return tapped[base].tap(kind)
        except FewShotError as error:
            raise FewShotError(f"Cannot load the encoder {kind}:{base}. {error}") from error

    return [load(*pair) for pair in pairs]


def _load(
    name: str, cache_dir: Path | None, download: bool, remedy: str, text: bool, revision: str | None
) -> FrozenEncoder:
    library, model = parse_name(name)
    if source := PUBLISHED_RESNET50S.get(name):
        cache_dir = cache_dir or default_cache_dir()
        ensure_present(f"The checkpoint of {name}", [source], cache_dir, download, key="data.cache_dir")
        model = f"resnet50:{cache_dir / source.target}"
    # transformers would otherwise download and run compiled kernels.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    loader = importlib.import_module(entry) if isinstance(entry := LOADERS[library], str) else entry
    load = loader.load if text else getattr(loader, "load_image_tower", loader.load)
    if revision is not None and library in _SHIPPED:
        try:
            return load(model, revision)
        except Exception as error:  # The libraries raise many types for a revision that is gone or out of reach.
            log.warning(
                f"The model was fitted with revision {revision[:12]} of {name}, which cannot be loaded "
                f"({brief(error, 120)}). The newest one at hand is tried, and is used only if it has the same weights."
            )
    try:
        encoder = load(model)
    except FewShotError as error:
        raise FewShotError(f"Cannot load the encoder {name}. {error}") from error
    except Exception as error:  # The libraries raise many types for a bad name, a bad file or no network.
        raise FewShotError(
            f"Cannot load the weights of {name}: {brief(error)}\n"
            "Check the name and the network, or give a local copy (open_clip:local-dir:DIR, timm:local-dir:DIR, "
            f"hf:DIR){remedy}."
        ) from error
    if library not in _SHIPPED and encoder.origin is not None:
        return replace(encoder, origin=None)  # A plugin may have changed the network since it was read from its files.
    return encoder

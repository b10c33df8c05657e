"""The options with which the Python classes, `predict`, `embed` and `label` read and encode images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from fewshot_gp._util.files import Place, default_cache_dir
from fewshot_gp.data.options import DataOptions
from fewshot_gp.encoders.presets import PHOTO
from fewshot_gp.encoders.registry import with_presets
from fewshot_gp.encoders.settings import ReadingOptions
from fewshot_gp.errors import FewShotError, choose
from fewshot_gp.features.networks import Networks
from fewshot_gp.features.prompts import require_templates


@dataclass(frozen=True)
class ImageOptions:
    """What a user has chosen for an `ImageClassifier` or an `AnomalyDetector`.

    Attributes:
        encoders: The encoders' names, with any preset written out.
        templates: The prompts, with `{}` for the class name.
        device: Where encoders and models run.
        batch_size: The number of images that go through an encoder at once.
        data: The cache, and how images are read.
    """

    encoders: Sequence[str]
    templates: Sequence[str]
    device: torch.device
    batch_size: int
    data: DataOptions

    def __post_init__(self) -> None:
        require_templates(self.templates, "templates")
        if self.batch_size < 1:
            raise FewShotError(f"batch_size must be at least 1, but it is {self.batch_size}.")

    @classmethod
    def of(
        cls,
        encoders: str | Sequence[str],
        *,
        templates: Sequence[str] = (PHOTO,),
        device: str | None = None,
        batch_size: int = 16,
        cache_dir: Place | None = None,
        skip_unreadable: bool = False,
        **reading: Any,
    ) -> Self:
        """Check the arguments of `ImageClassifier`, and return them with their defaults filled in."""
        data = DataOptions(
            cache_dir=Path(cache_dir).expanduser() if cache_dir else default_cache_dir(),
            skip_unreadable=skip_unreadable,
            skip_advice="skip_unreadable=True, or --skip_unreadable for the predict command",
            reading=ReadingOptions(**reading),
        )
        names = with_presets([encoders] if isinstance(encoders, str) else list(encoders))
        return cls(names, templates, find_device(device), batch_size, data)

    def networks(self) -> Networks:
        """Return the encoders for a new model. They are loaded when they are first used."""
        if not self.encoders:
            raise FewShotError("Give at least one encoder, such as hf:facebook/dinov2-small.")
        return Networks(self.encoders, self.data.cache_dir, remedy=", or choose other encoders")


def find_device(name: str | None) -> torch.device:
    """Return the device of that `name`. With None it is a CUDA GPU if there is one, and otherwise the CPU."""
    known = ["cpu"]
    if torch.cuda.is_available():
        known += ["cuda", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    usual = "cuda" if "cuda" in known else "cpu"
    return choose("device", str(name or usual), {key: torch.device(key) for key in known})

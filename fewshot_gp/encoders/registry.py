"""From a name such as `timm:resnet18.a1_in1k` to an encoder."""

import importlib
import os

from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.errors import FewShotError, brief

# Each library takes seconds to import, so its loader is imported when it is needed.
_LOADERS = {
    "open_clip": "fewshot_gp.encoders.from_open_clip",
    "timm": "fewshot_gp.encoders.from_timm",
    "hf": "fewshot_gp.encoders.from_transformers",
}


def parse_name(name: str) -> tuple[str, str]:
    """The library, and that library's own name for the model."""
    library, _, model = name.partition(":")
    if library not in _LOADERS or not model:
        raise FewShotError(
            f"'{name}' is not an encoder's name. Write open_clip:MODEL:TAG, open_clip:local-dir:DIR, "
            "timm:NAME or hf:REPO, such as timm:resnet18.a1_in1k."
        )
    return library, model


def load_encoder(name: str) -> FrozenEncoder:
    """The encoder with its pre-trained weights, on the CPU. It is an error if they cannot be had."""
    library, model = parse_name(name)
    # transformers would otherwise download and run compiled kernels.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    loader = importlib.import_module(_LOADERS[library])
    try:
        return loader.load(model)
    except FewShotError as error:
        raise FewShotError(f"Cannot load the encoder {name}. {error}") from error
    except Exception as error:  # The libraries raise many types for a bad name, a bad file or no network.
        raise FewShotError(
            f"Cannot load the weights of {name}: {brief(error)}\n"
            "Check the name and the network, or give a local copy (open_clip:local-dir:DIR, timm:local-dir:DIR, "
            "hf:DIR), or choose other encoders with --data.encoders."
        ) from error

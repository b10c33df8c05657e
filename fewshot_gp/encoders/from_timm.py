"""`timm:NAME`."""

import timm
from timm.data import create_transform, resolve_model_data_config

from fewshot_gp.encoders.frozen import FrozenEncoder, channels_last


def load(name: str) -> FrozenEncoder:
    """The model's pooled features, before its classifier."""
    network = timm.create_model(name, pretrained=True, num_classes=0)
    data_config = resolve_model_data_config(network)
    return FrozenEncoder(network, create_transform(**data_config), channels_last(network), data_config)

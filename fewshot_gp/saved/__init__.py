"""The `model/` folder. It holds JSON and safetensors, so loading one never runs code."""

from fewshot_gp.saved.files import (
    FORMAT_VERSION,
    copy_model,
    finds_defects,
    gives_several_labels,
    model_folder,
    model_name,
    model_names,
    read_description,
    require_room,
    require_whole,
)
from fewshot_gp.saved.model import SavedModel

__all__ = [
    "FORMAT_VERSION",
    "SavedModel",
    "copy_model",
    "finds_defects",
    "gives_several_labels",
    "model_folder",
    "model_name",
    "model_names",
    "read_description",
    "require_room",
    "require_whole",
]

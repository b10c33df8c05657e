"""Reading and writing the two files of a saved model, so that a reader always finds a whole one."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fewshot_gp._util.files import atomic, file_digest, read_versioned, write_json
from fewshot_gp.errors import FewShotError

FORMAT_VERSION = 4
_DESCRIPTION = "model.json"
_TENSORS = "tensors.safetensors"


def model_folder(path: str | os.PathLike[str]) -> Path:
    """Return the `model/` in a run's folder, or else the path itself.

    A folder that holds a model's own files is that model, whatever else lies in it.
    """
    folder = Path(path).expanduser()
    if any((folder / name).is_file() for name in (_DESCRIPTION, _TENSORS)):
        return folder
    return folder / "model" if (folder / "model" / _DESCRIPTION).is_file() else folder


def model_name(path: Path) -> str:
    """Return what to call the saved model at `path`: its folder's name, or for a run's `model/` that of the run."""
    return model_names([path])[0]


def model_names(paths: Sequence[Path]) -> list[str]:
    """Return a name for the saved model at each of the `paths`, with as many parent folders as tell them apart."""
    folders = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  (links keep their own names)
    folders = [x.parent if x.name == "model" and (x.parent / "config.yaml").exists() else x for x in folders]
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(set(folders)):
        depth += 1
    return ["/".join(folder.parts[-depth:]) for folder in folders]


def read_description(folder: Path) -> dict[str, Any]:
    """Return the contents of the `model.json` in `folder`."""
    if not (folder / _DESCRIPTION).is_file():
        raise FewShotError(f"{folder} is not a saved model: it has no {_DESCRIPTION}. Give a run's model/ folder.")
    return read_versioned(folder / _DESCRIPTION, FORMAT_VERSION)


def finds_defects(description: Mapping[str, Any]) -> bool:
    """Return whether the model with this `description` is a detector of defects, and not a classifier."""
    return "false_alarm_rate" in description.get("settings", {})


def gives_several_labels(description: Mapping[str, Any]) -> bool:
    """Return whether the model with this `description` may give an image several labels."""
    return description.get("predictor") == "gp_multi_label"


def require_whole(folder: Path) -> None:
    """Refuse a saved model with a file that is missing or damaged, without loading it."""
    _tensor_file(folder, read_description(folder))


def require_room(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Refuse a `path` that holds a model already, unless it is to be overwritten."""
    folder = model_folder(path)
    if not overwrite and any((folder / name).exists() for name in (_DESCRIPTION, _TENSORS)):
        raise FewShotError(f"{folder} already holds a model. Save to another folder, or pass overwrite=True.")


def copy_model(source: Path, folder: Path) -> None:
    """Copy the saved model in `source` into `folder`, in place of any that is there."""
    description = read_description(source)
    _write(folder, description, _tensor_file(source, description).read_bytes())


def _waiting(folder: Path, description: dict[str, Any]) -> Path:
    return folder / f"tensors.{str(description.get('tensors_sha256'))[:16]}.safetensors"


def _write(folder: Path, description: dict[str, Any], tensors: bytes) -> None:
    """Put a new model in the old one's place by a single rename, that of the description.

    Until then the new tensors wait under a name of their own, where a reader also finds them afterwards.
    """
    waiting = _waiting(folder, description)
    with atomic(folder / _DESCRIPTION) as json_file:
        write_json(json_file, description)
        with atomic(waiting) as tensor_file:
            tensor_file.write_bytes(tensors)
    waiting.replace(folder / _TENSORS)
    for left_behind in folder.glob(f"tensors.{'[0-9a-f]' * 16}.safetensors"):
        left_behind.unlink()


def _tensor_file(folder: Path, description: dict[str, Any]) -> Path:
    waiting = _waiting(folder, description)
    file = waiting if waiting.is_file() else folder / _TENSORS
    if not file.is_file():
        raise FewShotError(f"The model in {folder} is damaged or incomplete: it has no {_TENSORS}.")
    if file_digest(file).hex() != description.get("tensors_sha256"):
        raise FewShotError(f"The model in {folder} is damaged: {_TENSORS} is not the file that was saved.")
    return file


def read_tensors(folder: Path, description: dict[str, Any], device: torch.device | str) -> dict[str, Tensor]:
    """Return the tensors of the model in `folder` on `device`, once they match the checksum in its `description`."""
    mapped = safetensors.torch.load_file(_tensor_file(folder, description))
    # Windows cannot replace a file while tensors are mapped from it.
    return {key: tensor.to(device, copy=True) for key, tensor in mapped.items()}


def write_model(folder: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write a model's `description` and `tensors` into `folder`. Any other files there stay."""
    # safetensors wants plain strides, and no two tensors on one storage.
    copies = {key: x.detach().cpu().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    content = safetensors.torch.save(copies)
    _write(folder, description | {"tensors_sha256": hashlib.sha256(content).hexdigest()}, content)

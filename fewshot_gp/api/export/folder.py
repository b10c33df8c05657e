"""The new folder that `add` and `export --with_encoders` write a saved model into."""

from pathlib import Path

from fewshot_gp._util.destinations import require_outside_models, require_writable
from fewshot_gp._util.files import atomic
from fewshot_gp._util.output_record import real_path
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.errors import FewShotError


def require_new_folder(out: Path) -> None:
    """Refuse any place but an empty folder, or one that can be made."""
    if (out / "model.json").exists():
        raise FewShotError(f"{out} already holds a model, which is never replaced. Choose another --out.")
    require_outside_models(out)
    require_writable(out)
    if out.is_dir() and any(out.iterdir()):
        raise FewShotError(f"{out} is not empty. Give a new folder as --out.")


def save_as_new(model: ImageModel | Inspector, out: Path, with_encoders: bool = True) -> None:
    """Save the `model` in the new folder `out`, `with_encoders` or without."""
    require_new_folder(out)
    if out.is_dir():  # It may be a mounted volume, which cannot be replaced by a rename.
        model.save(out, with_encoders=with_encoders)
        return
    with atomic(real_path(out)) as scratch:
        model.save(scratch, with_encoders=with_encoders)

"""The folder that `export --with_encoders` writes: a saved model with its encoders inside."""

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
        raise FewShotError(f"{out} already holds a model, which export never replaces. Choose another --out.")
    require_outside_models(out)
    require_writable(out)
    if out.is_dir() and any(out.iterdir()):
        raise FewShotError(f"{out} is not empty. With --with_encoders, give a new folder as --out.")


def save_with_encoders(model: ImageModel | Inspector, out: Path) -> None:
    """Save the model and its encoders in the new folder `out`."""
    require_new_folder(out)
    if out.is_dir():  # It may be a mounted volume, which cannot be replaced by a rename.
        model.save(out, with_encoders=True)
        return
    with atomic(real_path(out)) as scratch:
        model.save(scratch, with_encoders=True)

"""The `model/` folder: JSON and safetensors, so loading one never runs code."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fewshot_gp import __version__
from fewshot_gp.errors import FewShotError, brief, choose
from fewshot_gp.files import atomic, read_versioned, write_json
from fewshot_gp.predictors.base import Predictor
from fewshot_gp.predictors.cdkt import CDKTPredictor
from fewshot_gp.predictors.gp_ensemble import GPEnsemblePredictor
from fewshot_gp.predictors.protonet import PrototypePredictor

FORMAT_VERSION = 1
_DESCRIPTION, _TENSORS = "model.json", "tensors.safetensors"
_PREFIX = "predictor."

PREDICTORS: dict[str, type[Predictor]] = {
    predictor.kind: predictor for predictor in (GPEnsemblePredictor, CDKTPredictor, PrototypePredictor)
}


@dataclass(frozen=True)
class EncoderRecord:
    """A frozen encoder is stored as its name and the SHA-256 of its weights."""

    name: str
    weights_sha256: str


@dataclass
class SavedModel:
    """All that is needed to predict on another machine.

    Attributes:
        method: The registered name of the method that was fitted.
        predictor: What it fitted.
        classes: Names in column order. An episodic model has none: they come with each support set.
        encoders: The frozen encoders, in the order of the predictor's features.
        prior_encoder: The position in `encoders` of the one whose zero-shot scores are the prior.
        text_embeddings: That encoder's unit class embeddings, [C, D].
    """

    method: str
    predictor: Predictor
    classes: list[str] = field(default_factory=list)
    encoders: list[EncoderRecord] = field(default_factory=list)
    prior_encoder: int | None = None
    text_embeddings: Tensor | None = None

    def save(self, folder: str | Path) -> None:
        """Write the folder, whole or not at all. It must be new or empty."""
        folder = Path(folder)
        if folder.exists() and any(folder.iterdir()):
            raise FewShotError(f"{folder} is not empty. Remove it, or save to another folder.")
        settings, tensors = self.predictor.export()
        tensors = {_PREFIX + key: tensor for key, tensor in tensors.items()}
        if self.text_embeddings is not None:
            tensors["text_embeddings"] = self.text_embeddings
        description = {
            "format_version": FORMAT_VERSION,
            "written_by": f"fewshot_gp {__version__}",
            "method": self.method,
            "predictor": self.predictor.kind,
            "settings": settings,
            "encoders": [asdict(encoder) for encoder in self.encoders],
            "prior_encoder": self.prior_encoder,
            "classes": self.classes,
        }
        # safetensors wants plain strides, and no two tensors on one storage.
        copies = {key: x.detach().cpu().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
        with atomic(folder) as scratch:
            write_json(scratch / _DESCRIPTION, description)
            (scratch / _TENSORS).write_bytes(safetensors.torch.save(copies))

    @classmethod
    def load(cls, folder: str | Path, device: torch.device | str = "cpu") -> Self:
        folder = Path(folder)
        if not (folder / _DESCRIPTION).is_file():
            raise FewShotError(f"{folder} is not a saved model: it has no {_DESCRIPTION}. Give a run's model/ folder.")
        description = read_versioned(folder / _DESCRIPTION, FORMAT_VERSION)
        try:
            tensors = safetensors.torch.load_file(folder / _TENSORS, device=str(device))
            own = {key.removeprefix(_PREFIX): x for key, x in tensors.items() if key.startswith(_PREFIX)}
            predictor = choose("predictor", description["predictor"], PREDICTORS).restore(description["settings"], own)
            return cls(
                method=description["method"],
                predictor=predictor,
                classes=description["classes"],
                encoders=[EncoderRecord(**encoder) for encoder in description["encoders"]],
                prior_encoder=description["prior_encoder"],
                text_embeddings=tensors.get("text_embeddings"),
            )
        except (SafetensorError, FileNotFoundError, KeyError) as error:
            raise FewShotError(f"The model in {folder} is damaged or incomplete: {brief(error)}") from error

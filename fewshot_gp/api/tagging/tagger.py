"""`Tagger`: a fitted model of several labels together with its encoders, which answers images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from fewshot_gp.api.answers import Answer
from fewshot_gp.api.explaining.explanation import Explanation, explanation_of, one_image
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.tagging.answers import MultiLabelAnswer
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.errors import FewShotError, choose
from fewshot_gp.models.multi_label.predictor import MultiLabelPredictor
from fewshot_gp.records import Features


@dataclass(frozen=True)
class Tagger:
    """Gives images their labels.

    Attributes:
        model: The saved model with its encoders. Its predictor is a `MultiLabelPredictor`.
    """

    model: ImageModel

    @property
    def predictor(self) -> MultiLabelPredictor:
        """What turns features into probabilities."""
        return cast(MultiLabelPredictor, self.model.saved.predictor)

    @property
    def labels(self) -> list[str]:
        """The labels' names."""
        return list(self.model.saved.classes)

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability from which each label is given."""
        return dict(zip(self.labels, self.predictor.link.thresholds.tolist(), strict=True))

    def stream(self, images: ImageInput | Iterable[ImageInput], cache: bool = True) -> Iterator[MultiLabelAnswer]:
        """Yield an answer for each of the `images`, whose features may come from the `cache` and be kept there."""
        for batch in self.model.encode(as_items(images), cache):
            paths = [str(item) if isinstance(item, Path) else None for item in batch.items]
            readable = [path for path, error in zip(paths, batch.errors, strict=True) if error is None]
            found = self._answers(readable, batch.encoded)
            for path, error in zip(paths, batch.errors, strict=True):
                yield next(found) if error is None else MultiLabelAnswer(path, error=error)

    def explain(self, image: ImageInput | MultiLabelAnswer, label: str | None, heat_map: bool) -> Explanation:
        """Split up the log odds of one `label` of an `image`, by default its likeliest, with a `heat_map` or not."""
        item = one_image(image.path if isinstance(image, MultiLabelAnswer) else image)
        (answer,) = self.stream([item])
        if answer.error is not None:
            raise FewShotError(f"{answer.path or 'The image'} cannot be read: {answer.error}")
        label = max(self.labels, key=answer.probabilities.__getitem__) if label is None else str(label)
        column = choose("label", label, {name: position for position, name in enumerate(self.labels)})
        predictor = self.predictor
        words = {1: label, 0: f"no {label}"}
        shown = [words.get(target, "unknown") for target in predictor.train.targets[:, column].tolist()]

        def split(encoded: list[Tensor]) -> tuple[Tensor, Tensor, list[str]]:
            whole = predictor.whole
            parts = encoded[0].new_zeros(len(encoded), len(shown))
            weights = predictor.link.factors[0] * whole.coefficients[:, column]
            parts[list(whole.encoders)] = whole.kernels(encoded)[:, 0] * weights
            logits, _ = predictor.logits(self.features(encoded))
            return parts, logits[0, column] - parts.sum(), shown

        of_the_label = Answer(
            answer.path,
            label,
            answer.probabilities[label],
            answer.uncertainty,
            abstain=label in answer.doubtful,
            calibrated=bool(predictor.link.is_tested[column]),
        )
        return explanation_of(self.model, item, of_the_label, label, split, heat_map)

    def features(self, encoded: Sequence[Tensor]) -> Features:
        """Return each encoder's features of M images, `encoded`, with their cosines with the labels' names."""
        saved = self.model.saved
        on_device = [x.to(self.model.options.device, torch.float32) for x in encoded]
        return Features.with_prior(on_device, saved.prior_encoder, saved.text_embeddings)

    def _answers(self, paths: list[str | None], encoded: Sequence[Tensor]) -> Iterator[MultiLabelAnswer]:
        predictor = self.predictor
        labels = self.labels
        logits, variance = predictor.logits(self.features(encoded))
        given, doubtful, abstains = (mask.tolist() for mask in predictor.decide(logits, variance))
        assert predictor.held_out.variance is not None
        uncertainty = predictor.held_out.variance.rank(variance).tolist()
        orders = logits.argsort(dim=1, descending=True, stable=True).tolist()
        for row, probabilities in enumerate(logits.sigmoid().tolist()):
            yield MultiLabelAnswer(
                path=paths[row],
                labels=[labels[column] for column in orders[row] if given[row][column]],
                probabilities=dict(zip(labels, probabilities, strict=True)),
                doubtful=[labels[column] for column in orders[row] if doubtful[row][column]],
                abstain=abstains[row],
                uncertainty=uncertainty[row],
                variance=float(variance[row]),
                calibrated=bool(predictor.link.is_tested.all()),
            )

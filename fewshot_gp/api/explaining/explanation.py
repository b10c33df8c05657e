"""An answer with its reasons."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewshot_gp.api.answers import Answer
from fewshot_gp.api.example_files import ExampleFiles
from fewshot_gp.api.explaining import heat
from fewshot_gp.api.explaining.pages import Thumbnails, macros
from fewshot_gp.api.heads import Head, KnownSharesHead, SupportHead
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.errors import FewShotError, choose
from fewshot_gp.images.framing import as_square
from fewshot_gp.images.reading import ImageFormat, read_header, read_image
from fewshot_gp.images.scans import AS_STORED, Scans
from fewshot_gp.models.cdkt.predictor import CDKTPredictor
from fewshot_gp.models.ensemble.contributions import contributions
from fewshot_gp.models.ensemble.named import NamedClassesPredictor, among
from fewshot_gp.models.ensemble.predictor import ExactGPPredictor
from fewshot_gp.records import Features, ImageRecord
from fewshot_gp.saved import SavedModel


class Weighed(NamedTuple):
    """A labelled image, and what it adds to the mean: above 0 it weighs for the class, and below 0 against."""

    path: str
    label: str
    weight: float


@dataclass(frozen=True)
class Explanation:
    """Why a model gives an image a class.

    The class's score is `mean`. It is `prior` plus the weights of all the `examples`, and equally `prior` plus the
    contributions of all the `encoders`.

    Examples:
        ```python
        why = model.explain("new_photos/0001.jpg")
        print(why.label, "because of", why.examples[0].path)
        ```

    Attributes:
        answer: What the model says of the image.
        label: The class that is explained: by default the answer's.
        mean: Its posterior mean. For a class that has no labelled image, its zero-shot logit less the classes' mean.
        prior: The part that no labelled image gives.
        examples: Every labelled image, from the one that weighs most for the class to the one most against it.
        encoders: What those weights add up to through each encoder.
        heat_map: Where the evidence for the class lies, from 0 to 1, on a grid [rows, columns] over the whole image.
        image: The image as it was read, at a reduced size.
        scans: How images of many bits or bands are read for display.
        records: What the model keeps of each of the `examples`, in their order.
        example_files: Finds the files of those records.
    """

    answer: Answer
    label: str
    mean: float
    prior: float
    examples: list[Weighed] = field(repr=False)
    encoders: dict[str, float]
    heat_map: np.ndarray | None = field(repr=False, compare=False)
    image: Image.Image = field(repr=False, compare=False)
    scans: Scans = field(default=AS_STORED, repr=False)
    records: Sequence[ImageRecord] = field(default=(), repr=False)
    example_files: ExampleFiles = field(default=ExampleFiles(), repr=False, compare=False)

    def _repr_html_(self) -> str:
        return str(macros(Thumbnails(self.scans, self.example_files)).explanation(self))


def can_explain(model: SavedModel) -> bool:
    """Return whether the answers of `model` are sums over its labelled images, which can be shown."""
    return isinstance(model.predictor, ExactGPPredictor | NamedClassesPredictor | CDKTPredictor)


def _contributions(model: SavedModel, head: Head, encoded: list[Tensor], label: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return what each encoder and labelled row adds to a class's mean [E, N], the prior's part, and the labels [N]."""
    gp: Any = model.predictor
    head = head.inner if isinstance(head, KnownSharesHead) else head
    if isinstance(head, SupportHead):
        parts, prior = gp.contributions(head.tasks(), gp.embed(encoded[0]), label)
        return parts, prior, head.labels
    features = Features.with_prior(encoded, model.prior_encoder, model.text_embeddings)
    labels = gp.train.labels
    if not isinstance(gp, NamedClassesPredictor):
        return *contributions(gp, features, label), labels
    if gp.inner is not None and label in gp.seen:
        return *contributions(gp.inner, among(features, gp.seen), gp.seen.tolist().index(label)), labels
    assert features.prior is not None
    logits = gp.scale * features.prior[0]
    return logits.new_zeros(len(encoded), len(labels)), logits[label] - logits.mean(), labels


def explain_image(model: ImageModel, image: ImageInput | Answer, label: str | None, heat_map: bool) -> Explanation:
    """Explain one answer of `model`, as `ImageClassifier.explain` describes."""
    head = model.head
    if not can_explain(model.saved):
        raise FewShotError(f"A model of {model.saved.method} has no weights to show. The GP ensemble and CDKT have.")
    item = one_image(image.path if isinstance(image, Answer) else image)
    (answer,) = [image] if isinstance(image, Answer) else model.stream([item])
    if answer.error is not None:
        raise FewShotError(f"{answer.path or 'The image'} cannot be read: {answer.error}")
    positions = {name: position for position, name in enumerate(head.classes)}
    position = choose("label", str(answer.label if label is None else label), positions)

    def split(encoded: list[Tensor]) -> tuple[Tensor, Tensor, list[str]]:
        parts, prior, labels = _contributions(model.saved.for_predicting(), head, encoded, position)
        return parts, prior, [head.classes[number] for number in labels.tolist()]

    return explanation_of(model, item, answer, head.classes[position], split, heat_map)


def one_image(image: ImageInput | None) -> Any:
    """Return the only item in `image`, which is None for an answer whose image was given in memory."""
    if image is None:
        raise FewShotError("This answer's image was given in memory. Explain the image itself.")
    items = list(itertools.islice(as_items(image), 2))
    if len(items) != 1:
        raise FewShotError("explain takes one image. For many, predict with --out answers.html.")
    return items[0]


@torch.inference_mode(False)
def explanation_of(
    model: ImageModel,
    item: Any,
    answer: Answer,
    label: str,
    split: Callable[[list[Tensor]], tuple[Tensor, Tensor, list[str]]],
    with_heat: bool,
) -> Explanation:
    """Run an image through the networks again, in float32, and split up the score of a label.

    Args:
        model: The model.
        item: The image.
        answer: What the model says of it.
        label: The label to explain.
        split: Maps each encoder's features of the image to what each encoder and labelled image adds to the score
            [E, N], the rest of the score, and what each of those images is labelled.
        with_heat: Whether to work out the heat map.
    """
    saved = model.saved.for_predicting()
    device = model.options.device
    encoders = model.used_networks.load()
    sides = [encoder.side or 0 for encoder in encoders if model.settings.reduce_jpegs]
    image = read_image(item, read_header(item, model.scans).reduction(max(sides, default=0) or None), model.scans)
    pixels = getattr(saved.predictor, "inputs", None)

    def show(encoder: FrozenEncoder | None, picture: Image.Image) -> Tensor:
        if saved.encoding.frame == "whole" and picture.width != picture.height:
            picture = as_square(picture)
        if encoder is not None:
            return encoder.preprocess(picture)
        assert isinstance(pixels, ImageFormat)
        return pixels.centre_crop(torch.tensor(pixels.resized(picture))[None])[0]

    networks: dict[Any, heat.Show] = {x.network.to(device): functools.partial(show, x) for x in encoders}
    if not networks:  # The model has trained a network of its own.
        networks = {saved.predictor: functools.partial(show, None)}
    with torch.set_grad_enabled(with_heat), heat.watching(list(networks) if with_heat else []) as seen:
        inputs = {network: shown(image)[None].to(device) for network, shown in networks.items()}
        encoded = [x.image_features(inputs[x.network]) for x in encoders] or [inputs[saved.predictor]]
        parts, prior, classes = split(encoded)
        mean = parts.sum() + prior
    heat_map = heat.heat_map(mean, seen, [*networks.values()], image.size) if with_heat else None
    records = model.example_files.records or [ImageRecord(f"training row {row}", None) for row in range(len(classes))]
    weights = parts.sum(0).tolist()
    rows = sorted(range(len(records)), key=lambda row: -weights[row])
    small = image.copy()
    small.thumbnail((448, 448))
    return Explanation(
        answer=answer,
        label=label,
        mean=mean.item(),
        prior=prior.item(),
        examples=[Weighed(records[row].name, classes[row], weights[row]) for row in rows],
        encoders=dict(zip(model.used_networks.names or ["network"], parts.sum(1).tolist(), strict=True)),
        heat_map=heat_map,
        image=small,
        scans=model.scans,
        records=[records[row] for row in rows],
        example_files=model.example_files,
    )

"""An answer with its reasons."""

import functools
import itertools
from collections.abc import Sequence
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
    if isinstance(image, Answer) and image.path is None:
        raise FewShotError("This answer's image was given in memory. Explain the image itself.")
    items: list[Any] = list(itertools.islice(as_items(str(image.path) if isinstance(image, Answer) else image), 2))
    if len(items) != 1:
        raise FewShotError("explain takes one image. For many, predict with --out answers.html.")
    (answer,) = [image] if isinstance(image, Answer) else model.stream(items)
    if answer.error is not None:
        raise FewShotError(f"{answer.path or 'The image'} cannot be read: {answer.error}")
    positions = {name: position for position, name in enumerate(head.classes)}
    position = choose("label", str(answer.label if label is None else label), positions)
    sides = [encoder.side or 0 for encoder in model.used_networks.load() if model.settings.reduce_jpegs]
    reduction = read_header(items[0], model.scans).reduction(max(sides, default=0) or None)
    return _explain(model, read_image(items[0], reduction, model.scans), answer, position, heat_map)


@torch.inference_mode(False)
def _explain(model: ImageModel, image: Image.Image, answer: Answer, label: int, with_heat: bool) -> Explanation:
    """Run the image through the networks again, in float32, and split up the mean of the class `label`."""
    saved = model.saved.for_predicting()
    head = model.head
    device = model.options.device
    encoders = model.used_networks.load()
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
        parts, prior, labels = _contributions(saved, head, encoded, label)
        mean = parts.sum() + prior
    heat_map = heat.heat_map(mean, seen, [*networks.values()], image.size) if with_heat else None
    records = head.images or [ImageRecord(f"training row {row}", None) for row in range(len(labels))]
    weights = parts.sum(0).tolist()
    classes = [head.classes[number] for number in labels.tolist()]
    rows = sorted(range(len(records)), key=lambda row: -weights[row])
    small = image.copy()
    small.thumbnail((448, 448))
    return Explanation(
        answer=answer,
        label=head.classes[label],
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

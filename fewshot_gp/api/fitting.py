"""Fitting the GP ensemble on labelled images, of which some may be encoded already."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fewshot_gp.api.labelled import NewImage, Place, Rows
from fewshot_gp.data.features import prompts
from fewshot_gp.data.features.encoding import CachedEncoder, digest_files, encode_images
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.models.ensemble.recipes import Recipe
from fewshot_gp.models.memory import ProblemSize, require_fit
from fewshot_gp.records import Examples, Features
from fewshot_gp.saved import SavedModel


def fit_ensemble(
    before: SavedModel | None,
    old: Rows,
    new: Sequence[NewImage],
    encoders: Sequence[CachedEncoder],
    templates: list[str],
    sentences: Place | None,
) -> SavedModel:
    """By the default recipe. `before` is the model whose rows are `old`. The result does not yet name its encoders."""
    recipe, device = Recipe(), encoders[0].device
    added = sorted({image.label for image in new} - set(old.classes))
    size = ProblemSize(len(old.labels) + len(new), 0, len(old.classes) + len(added), [0] * len(encoders))
    require_fit(recipe.bytes_needed(size), size, device)

    prior = next((n for n, encoder in enumerate(encoders) if encoder.encoder.text_features), None)
    embeddings: dict[str, Tensor] = {}
    if before is not None and before.text_embeddings is not None:
        embeddings |= zip(old.classes, before.text_embeddings.cpu(), strict=True)
    by_sentences = sentences is not None if before is None else before.templates is None
    if prior is None and sentences is not None:
        raise FewShotError("sentences need an open_clip encoder, which reads them.")
    if prior is not None and added:
        if sentences is None and by_sentences:
            raise FewShotError(f"This model's classes have sentences. Give a file of them for {listing(added)} too.")
        texts = prompts.from_file(Path(sentences), added) if sentences else prompts.from_templates(templates, added)
        embeddings |= zip(added, encoders[prior].class_embeddings(texts), strict=True)

    paths = [image.path for image in new]
    digests = digest_files(paths, encoders[0].workers)
    rows = old.extended(new, encode_images(encoders, paths, digests))
    text = torch.stack([embeddings[name] for name in rows.classes]) if embeddings else None
    train = Examples(Features.with_prior(rows.encoded, prior, text), torch.tensor(rows.labels), len(rows.classes))
    size = ProblemSize.of(train, None)
    require_fit(recipe.bytes_needed(size), size, device)
    predictor = recipe.tuner(train.to(device, torch.float32), None, 0).fit()
    return SavedModel(
        "gp_ensemble",
        predictor,
        list(rows.classes),
        prior_encoder=prior,
        text_embeddings=text,
        images=[rows.images[row] for row in train.distinct_rows()],
        templates=None if by_sentences or prior is None else templates,
        encoding=encoders[0].settings,
    )

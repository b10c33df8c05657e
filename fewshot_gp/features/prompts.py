"""The sentences that describe each class to the zero-shot classifier."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from fewshot_gp._util.download import Source
from fewshot_gp._util.files import read_json
from fewshot_gp.data.image_set import plain_name
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)


_CAFO = "https://raw.githubusercontent.com/OpenGVLab/CaFo/a805a2aefc6757fdbe10ac9a3165520ceb0e01cb"
_APE = "https://raw.githubusercontent.com/yangyangyang127/APE/70460de74d1e967f8b4d270b3419373694758536"
# APE's names for the data sets, where they are not CaFo's.
_APE_NAMES = {
    "caltech": "caltech101",
    "fgvc": "fgvcaircraft",
    "oxford_flowers": "flowers102",
    "oxford_pets": "oxfordpets",
    "stanford_cars": "stanfordcars",
}

PUBLISHED_SENTENCES = ("paper", "cupl")
"""The values of `data.sentences` that name a published collection, and not a file."""


def published_sentences(collection: str, name: str) -> Source:
    """Return where to get the descriptions that a language model wrote for a benchmark's classes.

    Args:
        collection: `paper` for CaFo's (Zhang et al., 2023), which the GP ensemble's paper uses, or `cupl` for CuPL's
            (Pratt et al., 2023), which APE uses.
        name: CaFo's name for the data set, such as `eurosat`.
    """
    if collection == "paper":
        file = f"gpt_file/{name}_prompt.json"
        return Source(file, f"{_CAFO}/{file}")
    file = f"gpt3_prompts/CuPL_prompts_{_APE_NAMES.get(name, name)}.json"
    return Source(file, f"{_APE}/{file}")


def in_words(name: str) -> str:
    """Return a class `name` as it is written in a prompt: `012.Snow_Goose` becomes `Snow Goose`."""
    return re.sub(r"^\d+\.\s*(?=[^\W\d])", "", name).replace("_", " ")


def from_templates(templates: Sequence[str], classes: Sequence[str]) -> list[list[str]]:
    """Return each class's prompts, one for each template.

    Args:
        templates: Sentences with `{}` where the class name goes.
        classes: The class names.
    """
    return [[template.replace("{}", in_words(name)) for template in templates] for name in classes]


def require_templates(templates: Sequence[str], key: str) -> None:
    """Raise a `FewShotError` unless there is at least one template, and each has `{}` for the class name.

    Args:
        templates: The templates to check.
        key: The option that gave them, for the message.
    """
    if isinstance(templates, str) or not (templates and all("{}" in text for text in templates)):
        raise FewShotError(f"{key} must list prompts that each hold {{}} where the class name goes.")


def warn_if_cut(sentences: Sequence[str], tokenize: Callable[[Sequence[str]], Tensor], encoder: str) -> None:
    """Warn if some prompts reach the tokenizer's limit, where it cuts them without saying so.

    Args:
        sentences: The prompts.
        tokenize: Maps N sentences to their tokens, [N, limit].
        encoder: The encoder's name, for the message.
    """
    limit = tokenize(sentences[:1]).shape[1]
    long = [text for text in sentences if len(text.encode()) + 2 >= limit]  # A token has at least one byte.
    if not long:
        return
    # A sentence has reached the limit if one more word changes none of its tokens.
    tokens = tokenize(long)
    longer = tokenize([f"{text} a" for text in long])
    if tokens.shape != longer.shape:
        return
    rows = (tokens == longer).all(1).nonzero()[:, 0].tolist()
    if rows:
        log.warning(
            f"{len(rows):,} of the {len(sentences):,} prompts reach the {limit} tokens that {encoder} reads, and are "
            f"cut there, such as '{long[rows[0]][:60]}…'. Shorten them, or put the class's name first."
        )


def imagenet_templates() -> list[str]:
    """Return OpenAI's 80 prompt templates for ImageNet, each with `{}` for the class name."""
    from open_clip import OPENAI_IMAGENET_TEMPLATES  # open_clip takes seconds to import.

    return [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]


def from_file(file: Path, classes: Sequence[str]) -> list[list[str]]:
    """Read each class's prompts from a JSON file.

    Args:
        file: A JSON object that maps class names to lists of sentences.
        classes: The class names. One that is not in the file as it is spelt is matched by its `plain_name`.

    Returns:
        A list of sentences for each of the `classes`.

    Raises:
        FewShotError: If a class has no sentences.
    """
    content = read_json(file)
    if not isinstance(content, dict):
        raise FewShotError(f"{file} must map each class name to a list of sentences.")
    loose = {plain_name(name): group for name, group in content.items()}
    prompts = [content.get(name, loose.get(plain_name(name))) for name in classes]
    if absent := [name for name, group in zip(classes, prompts, strict=True) if not _is_sentences(group)]:
        raise FewShotError(f"{file} has no list of sentences for {listing(absent)}. Add them, or use templates.")
    return [list(group or ()) for group in prompts]


def _is_sentences(group: object) -> bool:
    return isinstance(group, list) and bool(group) and all(isinstance(sentence, str) for sentence in group)

"""Tiny data sets in each benchmark's real layout, and synthetic features."""

import json

import numpy as np
import torch
from PIL import Image

from fewshot_gp.gp.examples import Examples, Features

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "yellow": (200, 200, 40)}


def picture(label, number, side=24, noise=50):
    """A class is a coarse random pattern; an image is that pattern with noise."""
    pattern = np.random.default_rng(label).integers(0, 256, (3, 3, 3)).repeat(side // 3, 0).repeat(side // 3, 1)
    pixels = pattern + np.random.default_rng([label, number]).normal(0, noise, (side, side, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def swatch(colour, number):
    random = np.random.default_rng([sum(map(ord, colour)), number])
    pixels = np.array(COLOURS[colour]) + random.normal(0, 45, 3) + random.normal(0, 20, (32, 32, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def make_cub(root, classes=20, images=18):
    for label in range(classes):
        for number in range(images):
            save(picture(label, number), root / f"CUB_200_2011/images/{label + 1:03d}.Bird_{label}/{number}.jpg")


def make_mini_imagenet(root, images=18):
    for part, stage in enumerate(("train", "val", "test")):
        rows = ["filename,label"]
        for label in range(5 * part, 5 * part + 5):
            for number in range(images):
                save(picture(label, number), root / f"mini-imagenet/images/n{label:08d}{number:08d}.jpg")
                rows.append(f"n{label:08d}{number:08d}.jpg,n{label:08d}")
        (root / f"mini-imagenet/{stage}.csv").write_text("\n".join(rows) + "\n")


def make_omniglot(root, top="omniglot", images=20):
    alphabets = ("background/Latin", "background/Syriac_(Estrangelo)", "evaluation/Syriac_(Serto)")
    for part, alphabet in enumerate(alphabets):
        for character in range(5):
            for number in range(images):
                path = root / f"{top}/images_{alphabet}/character{character + 1:02d}/{number}.png"
                save(picture(5 * part + character, number).convert("1"), path)


def make_eurosat(root):
    split = {"train": [], "val": [], "test": []}
    for label, colour in enumerate(COLOURS):
        for number in range(32):
            save(swatch(colour, number), root / f"eurosat/2750/{colour}/{number}.jpg")
            stage = "train" if number < 18 else "val" if number < 20 else "test"
            split[stage].append([f"{colour}/{number}.jpg", label, colour])
    (root / "eurosat/split_zhou_EuroSAT.json").write_text(json.dumps(split))


def clusters(counts, widths=(12, 40), spread=1.0, prior=None, seed=0, dtype=torch.float32):
    """Gaussian classes with `counts` rows. The centres are fixed, so another seed gives test rows.

    `prior` is the zero-shot scores' signal-to-noise ratio.
    """
    centres, random = torch.Generator().manual_seed(1234), torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    encoded = tuple(
        torch.randn(len(counts), width, generator=centres)[labels]
        + spread * torch.randn(len(labels), width, generator=random)
        for width in widths
    )
    scores = None
    if prior is not None:
        one_hot = torch.nn.functional.one_hot(labels)
        scores = prior * one_hot + torch.randn(one_hot.shape, generator=random)
    return Examples(Features(encoded, scores).to(dtype), labels, len(counts))

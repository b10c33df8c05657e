"""The handwritten digits that scikit-learn ships (Alpaydin and Kaynak, 1998), as image files."""

from pathlib import Path

import numpy as np
from PIL import Image

from fewshot_gp.files import atomic, write_json
from fewshot_gp.seeding import generator

_TEST_A_CLASS, _VAL_A_CLASS = 50, 20


def export_digits(images: Path, split_file: Path) -> None:
    """Write the 1,797 images of 8 × 8 pixels, then a fixed split in CoOp's format."""
    from sklearn.datasets import load_digits  # Takes a second, and only the demo needs it.

    digits = load_digits()
    split: dict[str, list[tuple[str, int, str]]] = {"train": [], "val": [], "test": []}
    for label in range(10):
        for rank, row in enumerate(generator(0, "digits", label).permutation(np.flatnonzero(digits.target == label))):
            name = f"{label}/{row:04d}.png"
            with atomic(images / name) as scratch:
                Image.fromarray((digits.images[row] * 255 / 16).round().astype(np.uint8)).save(scratch, "PNG")
            stage = "test" if rank < _TEST_A_CLASS else "val" if rank < _TEST_A_CLASS + _VAL_A_CLASS else "train"
            split[stage].append((name, label, str(label)))
    write_json(split_file, split)

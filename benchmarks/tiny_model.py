"""A model on a tiny encoder with random weights, to measure all that a command does around its encoders."""

from pathlib import Path

import numpy as np
from PIL import Image
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

from fewshot_gp import ImageClassifier


def make_tiny_model(folder: Path, images: int) -> tuple[Path, list[Path]]:
    """Write a model and some small images into a folder, and return the paths of both."""
    Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=1)).save_pretrained(
        folder / "net"
    )
    BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(folder / "net")
    random = np.random.default_rng(0)
    files = [folder / f"{number}.png" for number in range(images)]
    for number, file in enumerate(files):
        Image.fromarray(random.integers(100 + 50 * (number % 3), size=(28, 28, 3), dtype=np.uint8)).save(file)
    model = ImageClassifier(f"hf:{folder / 'net'}", cache_dir=folder / "cache", precision="float32")
    model.fit(files[:12], [number % 3 for number in range(12)]).save(folder / "model")
    return folder / "model", files

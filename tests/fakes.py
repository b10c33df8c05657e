"""Tiny data sets in each benchmark's real layout, and synthetic features."""

import json
import pickle
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fewshot_gp.records import Examples, Features, concatenate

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


def make_swatches(folder, count=5, first=0, colours=COLOURS):
    """Class folders that the tiny CLIP can tell apart."""
    for colour in colours:
        for number in range(first, first + count):
            save(swatch(colour, number), Path(folder, colour, f"{number}.png"))
    return Path(folder)


def spotted(labels, number):
    """A grey picture with a square in the colour of each label."""
    random = np.random.default_rng([number, *map(ord, "".join(labels))])
    pixels = random.normal(120, 12, (32, 32, 3))
    for label in labels:
        top, left = divmod(list(COLOURS).index(label), 2)
        pixels[16 * top : 16 * top + 16, 16 * left : 16 * left + 16] += random.normal(COLOURS[label], 15) - 120
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def make_spotted(file, count=24, first=0):
    """A label file, beside images with each combination of red, green and blue squares. Returns each one's labels."""
    file = Path(file)
    labels = {}
    for number in range(first, first + count):
        own = [name for bit, name in enumerate(("blue", "green", "red")) if number >> bit & 1]
        labels[save(spotted(own, number), file.parent / f"{number}.png")] = own
    file.write_text("path,labels\n" + "".join(f"{path.name},{' | '.join(own)}\n" for path, own in labels.items()))
    return labels


def part(number, stain=None, size=(96, 96), colour=(230, 20, 20)):
    """A grey plate with a dark bar and a grain of its own. A stain's centre is given as shares of the sides."""
    random = np.random.default_rng(number)
    width, height = size
    pixels = random.normal(150, 3) + random.normal(0, 6, (height, width, 3))
    pixels[:, : width // 8] -= 80
    if stain is not None:
        pixels[stain_mask(stain, size)] = colour
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def stain_mask(stain, size=(96, 96)):
    rows, columns = np.indices(size[::-1])
    return np.hypot(columns - stain[0] * size[0], rows - stain[1] * size[1]) < min(size) / 8


def make_parts(folder, count, first=0, **options):
    for number in range(first, first + count):
        save(part(number, **options), Path(folder, f"{number}.png"))
    return Path(folder)


def make_mvtec(folder, good=6):
    make_parts(Path(folder, "train/good"), good)
    make_parts(Path(folder, "test/good"), 4, 100)
    for number, stain in enumerate([(0.4, 0.4), (0.6, 0.9), (0.9, 0.1)], 200):
        make_parts(Path(folder, "test/stain"), 1, number, stain=stain)
        save(Image.fromarray(stain_mask(stain)), Path(folder, f"ground_truth/stain/{number}_mask.png"))
    return Path(folder)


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


def make_pickles(folder, images=18, protocol=None):
    """mini-ImageNet as learn2learn has it."""
    folder.mkdir(parents=True, exist_ok=True)
    for part, stage in enumerate(("train", "validation", "test")):
        labels = range(5 * part, 5 * part + 5)
        content = {
            "image_data": np.stack([picture(label, number) for label in labels for number in range(images)]),
            "class_dict": {
                f"n{label:08d}": list(range(n * images, (n + 1) * images)) for n, label in enumerate(labels)
            },
        }
        (folder / f"mini-imagenet-cache-{stage}.pkl").write_bytes(pickle.dumps(content, protocol))


def make_lists(folder, images=18, absolute=True):
    """As DKT's scripts write them: one list of names for all three files."""
    for part, stage in enumerate(("base", "val", "novel")):
        labels = [label for label in range(15) if label // 5 == part for _ in range(images)]
        paths = [f"pictures/{label:02d}/{n % images:02d}.png" for n, label in enumerate(labels)]
        for n, (label, path) in enumerate(zip(labels, paths, strict=True)):
            save(picture(label, n % images), folder / path)
        content = {
            "label_names": [f"n{label:08d}" for label in range(15)],
            "image_names": [str(folder / path) for path in paths] if absolute else paths,
            "image_labels": labels,
        }
        (folder / f"{stage}.json").write_text(json.dumps(content))


def make_omniglot(root, top="omniglot", images=20):
    alphabets = ("background/Latin", "background/Syriac_(Estrangelo)", "evaluation/Syriac_(Serto)")
    for part, alphabet in enumerate(alphabets):
        for character in range(5):
            for number in range(images):
                path = root / f"{top}/images_{alphabet}/character{character + 1:02d}/{number}.png"
                save(picture(5 * part + character, number).convert("1"), path)


def make_coop(images, file, count=32):
    """Four colours: of each, all but 14 images train, 2 validate and 12 test."""
    split = {"train": [], "val": [], "test": []}
    for label, colour in enumerate(COLOURS):
        for number in range(count):
            save(swatch(colour, number), images / f"{colour}/{number}.jpg")
            stage = "train" if number < count - 14 else "val" if number < count - 12 else "test"
            split[stage].append([f"{colour}/{number}.jpg", label, colour])
    file.write_text(json.dumps(split))


def make_eurosat(root):
    make_coop(root / "eurosat/2750", root / "eurosat/split_zhou_EuroSAT.json")


def make_other_coop_sets(root):
    for images, name in {
        "caltech-101/101_ObjectCategories": "Caltech101",
        "oxford_pets/images": "OxfordPets",
        "stanford_cars": "StanfordCars",
        "oxford_flowers/jpg": "OxfordFlowers",
        "food-101/images": "Food101",
        "sun397/SUN397": "SUN397",
        "dtd/images": "DescribableTextures",
        "ucf101/UCF-101-midframes": "UCF101",
    }.items():
        make_coop(root / images, root / images.split("/")[0] / f"split_zhou_{name}.json", count=18)


def make_aircraft(root):
    folder, variants = root / "fgvc_aircraft", ["707-320", "Cessna 172", "F/A-18", "DC-3"]
    for part, stage in enumerate(("train", "val", "test")):
        lines = []
        for label, colour in enumerate(COLOURS):
            for number in range(4):
                save(swatch(colour, 4 * part + number), folder / f"images/0{part}{label}{number}.jpg")
                lines.append(f"0{part}{label}{number} {variants[label]}\n")
        (folder / f"images_variant_{stage}.txt").write_text("".join(lines))
    (folder / "variants.txt").write_text("\n".join(variants) + "\n")


def make_imagenets(root):
    """Four of twelve named classes have images. In ImageNet-V2 their folders sort otherwise as text than as numbers."""
    positions = dict(zip((1, 2, 10, 11), COLOURS, strict=True))
    for offset, (folder, colours) in enumerate(
        {
            "imagenet/images/train": COLOURS,
            "imagenet/images/val": COLOURS,
            "imagenetv2/imagenetv2-matched-frequency-format-val": COLOURS,
            "imagenet-sketch/images": COLOURS,
            "imagenet-adversarial/imagenet-a": ("green", "yellow"),
            "imagenet-rendition/imagenet-r": ("red", "green", "blue"),
        }.items()
    ):
        for position, colour in positions.items():
            name = str(position) if "v2" in folder else f"n{position:08d}"
            for number in range(4 * (colour in colours)):
                save(swatch(colour, 4 * offset + number), root / folder / name / f"{number}.JPEG")
        (root / folder / "README.txt").write_text("Not a class.")
    lines = [f"n{position:08d} {positions.get(position, 'other thing')}\n" for position in range(12)]
    (root / "imagenet/classnames.txt").write_text("".join(lines))


def make_pacs(root):
    for offset, domain in enumerate(("photo", "art_painting", "cartoon", "sketch")):
        for colour in COLOURS:
            for number in range(10 if domain == "photo" else 2):
                save(swatch(colour, 10 * offset + number), root / "PACS" / domain / colour / f"{number}.png")


def feature_arrays(shots=6, validation=False):
    """The arrays of a feature file with two encoders and a prior of cosines."""
    arrays = {"classes": np.array(["cat", "dog", "007"])}
    for seed, (stage, rows) in enumerate([("train", shots), ("test", 20), ("val", 5)][: 2 + validation]):
        examples = clusters([rows] * 3, prior=2, seed=seed)
        arrays[f"{stage}_labels"], arrays[f"{stage}_prior"] = (
            examples.labels.numpy(),
            examples.features.prior.numpy() / 100,
        )
        for name, x in zip("ab", examples.features.encoded, strict=True):
            arrays[f"{stage}_features_{name}"] = x.half().numpy()
    return arrays


def with_synthetic(train, count=2):
    extra = clusters([count] * train.classes, seed=9, prior=None if train.features.prior is None else 1)
    return concatenate(train, extra._replace(synthetic=torch.ones(len(extra.labels), dtype=torch.bool)))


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

"""The argument parser and the options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from fewshot_gp._util import discovery
from fewshot_gp.cli.repeats import Repeatable
from fewshot_gp.runs.console import COMMANDS


def parser_of(name: str, more: str = "", **options: Any) -> argparse.ArgumentParser:
    """Return the parser of a command that takes no config.

    Args:
        name: The command.
        more: A sentence to add to its description.
        **options: Those of `argparse.ArgumentParser`.
    """
    parser = argparse.ArgumentParser(f"fewshot-gp {name}", description=f"{COMMANDS[name]} {more}", **options)
    parser.register("action", None, Repeatable)
    parser.add_argument("--plugins", action="append", default=[], metavar="FILE_OR_MODULE", help=discovery.HELP)
    return parser


def add_encoding_options(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the options of a command that encodes images without a model."""
    add = parser.add_argument
    add("--encoders", nargs="+", metavar="NAME", help="Or fast, or best. By default, CLIP ViT-B/16 and DINOv2-small.")
    add("--templates", nargs="+", metavar="PROMPT", help="With {} for the class's name. By default, 'a photo of a {}.'")
    add("--frame", choices=("whole", "centre"), help="What the encoders see of an image that is not square.")
    add("--pixel_range", type=int, nargs=2, metavar=("BLACK", "WHITE"), help="Of scans of 10 to 16 bits.")
    add("--bands", type=int, nargs="+", help="Of TIFF files: one to show as grey, or three as RGB, counted from 1.")
    add_plane_option(parser)
    add("--device", help="cpu or cuda. By default, a GPU if there is one.")
    add("--batch_size", type=int, help="Images that go through an encoder at once. By default, 16.")
    add("--precision", choices=("float32", "bfloat16", "float16"), help="Of the encoders. By default, the fastest.")
    add("--cache_dir", type=user_path, help="Where the images' features are kept.")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the options of a command that runs a saved model on images."""
    add = parser.add_argument
    add("--support", type=user_path, action="append", help="An episodic model's class folders or label file.")
    add_reading_options(parser)
    add("--no_cache", action="store_true", help="Neither look for these images' features there, nor keep them.")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the options that say how a saved model reads images."""
    add = parser.add_argument
    add("--encoders", nargs="+", metavar="NAME", help="Where the model's frozen encoders now lie, in their order.")
    add("--skip_unreadable", action="store_true", help="Leave out labelled images that cannot be read.")
    add_plane_option(parser)
    add("--device", help="cpu or cuda. By default, a GPU if there is one.")
    add("--batch_size", type=int, default=16, help="Images that go through an encoder at once.")
    add("--precision", choices=("float32", "bfloat16", "float16"), help="Of the encoders. By default, the model's.")
    add("--cache_dir", type=user_path, help="As train's data.cache_dir: features, and the DINO and MoCo weights.")


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the options that decide what is in each answer of a saved model."""
    add = parser.add_argument
    add("--top", type=int, default=3, help="How many of the likeliest classes to give.")
    add("--examples", type=int, default=3, help="How many of the labelled images that weighed most to give.")
    add("--coverage", type=float, help="The share of sets that should hold the class. By default, the run's.")
    add("--abstain_rate", type=float, help="The share of familiar images to abstain on. By default, the run's.")
    add("--max_error", type=float, help="Instead, abstain until at most this share of the answers is wrong.")
    add("--false_alarm_rate", type=float, help="The share of good images that a detector of defects may flag.")
    add("--shares", nargs="+", metavar="CLASS=SHARE", help="The classes' shares, if you know them: healthy=0.8")
    parser.set_defaults(sort=None, together=False)


def usual_answer_options() -> dict[str, Any]:
    """Return the defaults of the options that `add_answer_options` adds."""
    parser = argparse.ArgumentParser()
    add_answer_options(parser)
    return vars(parser.parse_args([]))


def add_shard_options(parser: argparse.ArgumentParser) -> None:
    """Add to `parser` the options of a command that can share a long list of images among processes."""
    add = parser.add_argument
    add("--shard", metavar="K/N", help="Do the K-th of N shares, in parts in the folder --out. It resumes if repeated.")
    add("--devices", type=int, help="The number of GPUs, or of processes on the CPU. It resumes if repeated.")


def add_plane_option(parser: argparse.ArgumentParser) -> None:
    """Add `--plane`, which takes a rule's name or a number."""
    parser.add_argument(
        "--plane",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="Of a file with several pages, slices or frames: sharpest, middle, max, mean, or a number from 1.",
    )


def encoding_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the encoding options that the user gave, as keyword arguments for `ImageClassifier`."""
    keys = (
        "encoders",
        "templates",
        "frame",
        "pixel_range",
        "bands",
        "plane",
        "device",
        "batch_size",
        "precision",
        "cache_dir",
    )
    found = {key: value for key, value in vars(options).items() if key in keys and value is not None}
    if options.encoders:
        found["encoders"] = [name.strip() for word in options.encoders for name in word.strip("[]").split(",")]
    return found


def user_path(text: str) -> Path:
    """Return `text` as a path with its `~` expanded, which a shell leaves undone in `--out=~/x`."""
    return Path(text).expanduser()

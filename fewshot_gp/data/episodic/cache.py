"""A split's images, decoded once into a memory-mapped array."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock

from fewshot_gp._util.files import atomic, value_digest
from fewshot_gp._util.progress import progress
from fewshot_gp.data.features.encoding import digest_files
from fewshot_gp.data.features.views import chunks
from fewshot_gp.encoders.images import READER_VERSION, ImageFormat, ImageRef
from fewshot_gp.errors import FewShotError, brief

FORMAT_VERSION = 1
_CHUNK = 64


def open_store(paths: Sequence[ImageRef], image_format: ImageFormat, cache_dir: Path, workers: int) -> np.ndarray:
    """Read-only uint8 [N, side, side, channels], in the order of `paths`. It need not fit in memory."""
    content = hashlib.sha256(b"".join(digest_files(paths, workers))).hexdigest()
    key = value_digest([content, asdict(image_format), READER_VERSION])
    file = cache_dir / f"images-v{FORMAT_VERSION}" / f"{key[:32]}.npy"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # Of many runs that start at once, one decodes and the rest wait.
            if not file.exists():
                _build(file, paths, image_format, workers)
    try:
        return np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise FewShotError(f"The cache file {file} is damaged ({brief(error)}). Delete it and run again.") from error


def _build(file: Path, paths: Sequence[ImageRef], image_format: ImageFormat, workers: int) -> None:
    side = image_format.stored_size
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), side, side, image_format.channels)}

    def decode(chunk: Sequence[ImageRef]) -> np.ndarray:
        return np.stack([image_format.decode(path) for path in chunk])

    # Written as a stream: on a full disk that raises an error, where a memory map would kill the process.
    with (
        atomic(file) as scratch,
        scratch.open("wb") as stream,
        ThreadPoolExecutor(workers) as pool,
        progress("Decoding images", "image", total=len(paths)) as bar,
    ):
        np.lib.format.write_array_header_1_0(stream, header)
        for images in pool.map(decode, chunks(paths, _CHUNK)):
            stream.write(images.tobytes())
            bar.update(len(images))

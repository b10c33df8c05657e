"""Running `predict` or `embed` with `--shard` or `--devices`."""

import copy
import logging
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch

from fewshot_gp._util.files import discard
from fewshot_gp.errors import FewShotError
from fewshot_gp.parts.folder import PartsFolder, Shard
from fewshot_gp.parts.listing import ImageList
from fewshot_gp.parts.merging import merge, merged_output
from fewshot_gp.parts.working import Work, work_through
from fewshot_gp.runs.console import command

log = logging.getLogger(__name__)

WorkOf = Callable[[Namespace, ImageList], Work]
"""A function at a module's top level that opens a command's model, given its options and its images."""


def in_parts(name: str, options: Namespace, work_of: WorkOf, usual_format: str) -> None:
    """Do a command's share of its images, and write it in parts.

    If `--out` is a file, the parts lie in a folder beside it until all are done, and are then merged into it.

    Args:
        name: The command.
        options: Its arguments.
        work_of: Opens its model. Each process calls it.
        usual_format: That of the parts, unless `--format` gives another.
    """
    shard = Shard.parse(options.shard)
    out = options.out
    if out is None or (
        out.suffix.lower() in (".csv", ".parquet", ".xlsx", ".jsonl", ".html", ".npz") and options.shard
    ):
        raise FewShotError("With --shard or --devices, give a folder for the parts as --out. merge then joins them.")
    output = merged_output(out, name, options.paths) if out.suffix and not options.shard and not out.is_dir() else None
    form = out.suffix.lower()[1:] if output else options.format or usual_format
    if form not in ("csv", "parquet"):
        raise FewShotError(f"Parts are written as csv or parquet, and not as {form}.")
    folder = PartsFolder(out.with_name(f"{out.name}.parts") if output else out)
    folder.check()
    devices = _devices(options.devices, options.device)
    with tempfile.TemporaryDirectory() as scratch:
        images = ImageList.of(options.paths, Path(scratch, "images"))
        arguments = (name, options, work_of, images, folder, form, devices)
        if len(devices) == 1:
            _do_share(0, *arguments)
        else:
            _launch(arguments, len(devices))
    if output is not None:
        merge(folder, output)
        discard(folder.path)
    elif folder.gaps(range(images.images)):
        log.info(f"Shard {shard.number}/{shard.total} is done. Its parts are in {out}.")
    else:
        log.info(f"All {images.images:,} images are done. To join them: fewshot-gp merge {out} --out {name}.{form}")


def _devices(count: int | None, device: str | None) -> list[str | None]:
    """Return the device of each process: so many GPUs, or so many processes on the CPU."""
    if count is not None and count < 1:
        raise FewShotError(f"--devices must be at least 1, but it is {count}.")
    if count in (None, 1):
        return [device]
    assert count is not None
    if device == "cpu" or (device is None and not torch.cuda.is_available()):
        return ["cpu"] * count
    if device not in (None, "cuda") or count > torch.cuda.device_count():
        raise FewShotError(
            f"--devices {count} takes the first {count} of {torch.cuda.device_count()} GPUs, or the CPU."
        )
    return [f"cuda:{number}" for number in range(count)]


def _launch(arguments: tuple[object, ...], processes: int) -> None:
    """Run `_do_share` in several processes through torch's launcher, which ends all if one fails."""
    threads = max(1, torch.get_num_threads() // processes)
    context = torch.multiprocessing.start_processes(_in_a_process, (threads, *arguments), processes, join=False)
    try:
        while not context.join():
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        raise FewShotError(f"A process has ended early ({error}). The same command carries on.") from error
    finally:
        for process in context.processes:
            process.terminate()
            process.join()


def _in_a_process(rank: int, threads: int, name: str, options: Namespace, *arguments: object) -> None:
    torch.set_num_threads(threads)
    with command(stopped="", plugins=options.plugins):
        _do_share(rank, name, options, *arguments)  # type: ignore[arg-type]


def _do_share(
    rank: int,
    name: str,
    options: Namespace,
    work_of: WorkOf,
    images: ImageList,
    folder: PartsFolder,
    form: str,
    devices: list[str | None],
) -> None:
    """Do the share of the shard that falls to the process of that `rank`."""
    options = copy.copy(options)
    options.device = devices[rank]
    work = work_of(options, images)
    shard = Shard.parse(options.shard)
    batch_size = work.settings["batch_size"]
    plan = {"command": name, "model": work.model, "list": images.digest, "images": images.images}
    folder.claim(plan | {"format": form, "shards": shard.total, "settings": work.settings})
    share = Shard(rank + 1, len(devices)).of(shard.of(range(images.images), batch_size), batch_size)
    work_through(work, images, share, folder, form, batch_size)

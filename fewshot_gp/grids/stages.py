"""What is done with a grid's tasks: checking, preparing, running here, and reporting."""

import logging
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import groupby
from pathlib import Path

import torch

from fewshot_gp.comparison.report import write_report
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.files import value_digest
from fewshot_gp.grids.tasks import Task
from fewshot_gp.progress import progress
from fewshot_gp.runs import lifecycle
from fewshot_gp.runs.cli import FewShotCLI

log = logging.getLogger(__name__)

# Tasks that agree on these need the same downloads.
_SOURCES = (
    *("backbone", "from_model", "data.dataset", "data.path", "data.encoders"),
    *("data.sentences", "data.test_path", "data.ood_paths", "data.root", "data.cache_dir"),
)


def check(tasks: list[Task]) -> tuple[list[int], list[Task]]:
    """Refuse a task that could not start. Returns the unfinished ones' numbers, and one task for each set of inputs."""
    unfinished, sources, accepted = [], dict[str, Task](), set()
    for number, task in enumerate(progress("Checking", "task", tasks)):
        if tuple(task.keys) in accepted and not Path(task.folder).exists():  # Only its seed is new.
            unfinished.append(number)
            continue
        try:
            cli = FewShotCLI(task.args)
            if cli.folder.is_done():
                continue
        except FewShotError as error:
            raise FewShotError(f"Task {number}, in {task.folder}: {error}") from error
        unfinished.append(number)
        accepted.add(tuple(task.keys))
        sources.setdefault(value_digest([cli.settings.get(key) for key in _SOURCES]), task)
    return unfinished, list(sources.values())


def listed(tasks: list[Task], unfinished: list[int]) -> str:
    """As a shell script: a command for each unfinished task."""
    todo = set(unfinished)
    lines = [
        f"{'' if number in todo else '# finished: '}python -m fewshot_gp.train {shlex.join(task.args)}"
        for number, task in enumerate(tasks)
    ]
    return "\n".join([*lines, f"# tasks: {len(tasks)}", to_run(unfinished)])


def to_run(numbers: list[int]) -> str:
    """Rising numbers as sbatch's ranges, such as `0-3,7`."""
    groups = ([number for _, number in group] for _, group in groupby(enumerate(numbers), lambda x: x[1] - x[0]))
    return "# to run: " + (",".join(f"{x[0]}-{x[-1]}" if x[1:] else f"{x[0]}" for x in groups) or "none")


def prepare(tasks: list[Task], fill_cache: bool) -> None:
    for task in tasks:
        log.info(f"Preparing {task.folder}")
        (lifecycle.prepare if fill_cache else lifecycle.fetch)(FewShotCLI(task.args))


def run_here(tasks: list[Task], jobs: int) -> list[Task]:
    """Each in a process of its own, `jobs` at a time, on a share of the cores and GPUs. Returns those that failed."""
    slots, running, stopping = list(range(jobs)), set[subprocess.Popen[bytes]](), False
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")

    def run(task: Task) -> int:
        slot, environment = slots.pop(), dict(os.environ)
        if jobs > 1:
            environment.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // jobs)))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[slot % len(gpus) :: jobs])
        _log_file(task).parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "fewshot_gp.train", *task.args]
        with _log_file(task).open("ab") as output:
            running.add(process := subprocess.Popen(command, stdout=output, stderr=output, env=environment))
        if stopping:
            process.terminate()
        process.wait()
        running.remove(process)
        slots.append(slot)
        return process.returncode

    failed = []
    with ThreadPoolExecutor(jobs) as pool:
        try:
            futures = {pool.submit(run, task): task for task in tasks}
            for done, future in enumerate(as_completed(futures), 1):
                task, status = futures[future], future.result()
                failed += [task] * bool(status)
                outcome = f"failed with status {status}; see {_log_file(task)}" if status else "finished"
                log.info(f"{done}/{len(tasks)}: {task.folder} {outcome}")
        finally:  # On a signal, each task saves before this process ends.
            stopping = True
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(running):
                process.terminate()
    return failed


def report(tasks: list[Task], out: Path) -> str:
    """A task that failed, or never started, is listed in it."""
    tables = write_report([Path(task.folder) for task in tasks], out / "report")
    log.info(f"Markdown, CSV, LaTeX and figures are in {out / 'report'}.")
    return tables


def require_success(failed: list[Task]) -> None:
    if failed:
        raise FewShotError(
            f"{len(failed):,} of the tasks failed. See {listing([_log_file(task) for task in failed], 3)}. "
            "The same command carries on, and leaves finished tasks alone."
        )


def _log_file(task: Task) -> Path:
    return Path(f"{task.folder}.log")

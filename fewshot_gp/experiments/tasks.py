"""From a grid file to its tasks. Nothing here imports torch."""

import json
import logging
import re
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from fewshot_gp._util.files import json_text, read_versioned, value_digest, write_text
from fewshot_gp._util.outputs import kept_name
from fewshot_gp.errors import FewShotError, choose
from fewshot_gp.runs.config_files import Flag, flatten, read_arguments, read_config

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_AXES = dict.fromkeys(("configs", "overlays", "shots", "seeds", "overrides", "set"))
_OWN_KEYS = {
    "output_dir": "each task gets a folder of its own under --out",
    "seed": "list the seeds under seeds",
    "overwrite": "a requeued task would start again each time. Delete the runs, or choose another --out",
}
_MOST_TASKS = 100_000


class Task(NamedTuple):
    """One run. `keys` are the arguments of `train`, but for the seed and the folder."""

    folder: str
    keys: list[str]
    seed: int

    @property
    def args(self) -> list[str]:
        return [*self.keys, f"--seed={self.seed}", f"--output_dir={self.folder}", "--overwrite=false"]


def read_grid(file: Path, out: Path, extra: list[str]) -> list[Task]:
    """Every combination of each block's axes. `extra` are arguments for all tasks, and come last."""
    if not file.is_file():
        raise FewShotError(f"There is no grid file {file}.")
    _refuse_own_keys({argument.key: None for argument in read_arguments(extra) if isinstance(argument, Flag)})
    grid, tasks = read_config(file), dict[str, Task]()
    try:
        blocks = [_mapping(block, "Each block") for block in _items(grid.pop("blocks", [{}]), "blocks")]
        for block in blocks:
            shared = _keys(grid.get("set"), "set") | _keys(block.get("set"), "set")
            for name, keys, seed in _expand(grid | block, shared):
                task = Task(str(out / name / f"seed{seed}"), [*keys, *extra], seed)
                if tasks.setdefault(task.folder.casefold(), task) != task:
                    raise FewShotError(f"Two different tasks would share {task.folder}. Name their overrides apart.")
    except FewShotError as error:
        raise FewShotError(f"In {file}: {error}") from error
    return list(tasks.values())


def write_plan(tasks: list[Task], out: Path) -> Path:
    """Freeze the tasks, so that editing the grid changes no job that is waiting."""
    content = [task._asdict() for task in tasks]
    file = out / "plans" / f"{value_digest(content)[:12]}.json"
    plan = json_text({"format_version": FORMAT_VERSION, "tasks": content})
    # The name decides the content, so a plan needs no record to tell that it was edited.
    if file.exists() and file.read_text("utf-8", errors="replace") != plan:
        kept = file.rename(kept_name(file))
        log.warning(f"{file} was edited after grid wrote it, so it is kept as {kept}.")
    write_text(file, plan)
    return file


def read_plan(file: Path) -> list[Task]:
    return [Task(**task) for task in read_versioned(file, FORMAT_VERSION)["tasks"]]


def _expand(block: dict[str, Any], shared: dict[str, Any]) -> list[tuple[Path, list[str], int]]:
    for axis in block:
        choose("key", str(axis), _AXES)
    if "configs" not in block:
        raise FewShotError("It names no configs, as in 'configs: [cdkt_cub.yaml]'.")
    configs, overlays = (
        [_files(x, axis) for x in _items(block.get(axis, [[]]), axis)] for axis in ("configs", "overlays")
    )
    shots, seeds = _items(block.get("shots", [...]), "shots"), _items(block.get("seeds", [0]), "seeds")
    if odd := [seed for seed in seeds if type(seed) is not int]:
        raise FewShotError(f"seeds must be whole numbers, but one is {odd[0]!r}.")
    overrides = _overrides(block.get("overrides", [{}]))
    if len(configs) * len(overlays) * len(overrides) * len(shots) * len(seeds) > _MOST_TASKS:
        raise FewShotError(f"A block may have at most {_MOST_TASKS:,} tasks.")
    tasks = []
    for config, overlay, (name, own), count, seed in product(configs, overlays, overrides, shots, seeds):
        keys = shared | ({} if count is ... else {"data.shots": count}) | own
        words = [f"--config={file}" for file in config + overlay] + [f"--{k}={_text(x)}" for k, x in keys.items()]
        parts = ["+".join(Path(file).stem for file in config + overlay), name]
        parts += [] if count is ... else [f"{'all' if count is None else count}-shot"]
        tasks.append((Path(*(_slug(part) for part in parts if part)), words, seed))
    return tasks


def _overrides(value: Any) -> list[tuple[str, dict[str, Any]]]:
    """Named by the mapping that holds them, or else for their own keys."""
    if isinstance(value, dict) and value:
        return [(str(name), _keys(keys, f"The override {name}")) for name, keys in value.items()]
    listed = [_keys(keys, "Each override") for keys in _items(value, "overrides")]
    return [(",".join(f"{key.rpartition('.')[2]}={_text(x)}" for key, x in keys.items()), keys) for keys in listed]


def _items(value: Any, axis: str) -> list[Any]:
    if value in ([], None, {}):
        raise FewShotError(f"{axis} is empty, so there would be no tasks. Fill it, or remove it.")
    return value if isinstance(value, list) else [value]


def _files(value: Any, axis: str) -> list[str]:
    files = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(file, str) for file in files):
        raise FewShotError(f"Each entry of {axis} is a config's name or a list of names, but one is {value}.")
    return files


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise FewShotError(f"{what} must hold keys and values, such as {{data.ways: 20}}, but it is {value}.")
    return value or {}


def _keys(value: Any, what: str) -> dict[str, Any]:
    keys = flatten(_mapping(value, what))
    _refuse_own_keys(keys)
    return keys


def _refuse_own_keys(keys: dict[str, Any]) -> None:
    for key, reason in _OWN_KEYS.items():
        if key in keys:
            raise FewShotError(f"A grid cannot set {key}: {reason}.")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _slug(name: str) -> str:
    slug = re.sub(r"[^\w.,=+-]+", "_", name).strip("_.") or "_"
    return slug if len(slug.encode()) <= 120 else f"{slug[:28]}-{value_digest(name)[:8]}"

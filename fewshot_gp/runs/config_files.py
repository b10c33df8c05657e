"""Finding and reading config files, and combining them with the flags on the command line."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fewshot_gp._util import discovery
from fewshot_gp._util.files import shipped
from fewshot_gp.errors import FewShotError, brief, suggestion

_SECTIONS = ("model", "data", "trainer")
# Each repeat of these flags adds to the others.
_SOURCES = ("data.path", "data.test_path", "data.ood_paths")
_SINGLE_SOURCES = ("data.synthetic_path", "data.sentences")


@dataclass
class ConfigFile:
    """A config that was named on the command line, with the keys that it holds."""

    path: Path
    content: dict[str, Any]


@dataclass
class Flag:
    """A key on the command line, as `--key value` or as `--key` alone."""

    key: str
    value: str | None


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would let the last one win."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, value in node.value:
            is_section = key.value in _SECTIONS and isinstance(value, yaml.MappingNode)
            inner = [(f"{key.value}.{own.value}", own) for own, _ in value.value] if is_section else []
            for name, own in [(str(key.value), key), *inner]:
                if name in lines and own.value != "<<":
                    place = f"the lines {lines[name]} and {own.start_mark.line + 1}"
                    raise yaml.YAMLError(f"the key {name} is given twice, on {place}. Keep one.")
                lines[name] = own.start_mark.line + 1
        return node


def shipped_configs() -> Path:
    """Return the folder of the configs that come with the package."""
    return shipped("configs")


def shipped_names() -> list[str]:
    """Return the names of the configs that come with the package."""
    return sorted(path.relative_to(shipped_configs()).as_posix() for path in shipped_configs().rglob("*.yaml"))


def find_config(name: str) -> Path:
    """Return the config of that `name` in the current folder, or else among the shipped ones."""
    for path in (Path(name).expanduser(), shipped_configs() / name):
        if path.is_file():
            return path
    raise FewShotError(
        f"There is no config {name}, here or among the shipped ones.{suggestion(name, shipped_names())} "
        "Run with --help alone to list them."
    )


def read_config(path: Path) -> dict[str, Any]:
    """Return the keys and values in the YAML file at `path`."""
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except yaml.reader.ReaderError as error:
        raise FewShotError(f"{path} has an unsupported text encoding. Save it as UTF-8.") from error
    except yaml.YAMLError as error:
        raise FewShotError(f"{path} is not valid YAML: {brief(error)}") from error
    if not isinstance(content, dict):
        raise FewShotError(f"{path} must hold keys and values, such as 'method: cdkt'.")
    return content


def read_arguments(args: list[str]) -> list[ConfigFile | Flag]:
    """Return the configs and keys in `args`, from left to right, with each config read.

    The parser cannot do this, since it can only be built once the method and its plugins are known.
    """
    arguments: list[ConfigFile | Flag] = []
    words = list(args)
    while words:
        word = words.pop(0)
        word = {"-c": "--config", "-h": "--help"}.get(word, word)
        if not word.startswith("--"):
            raise FewShotError(
                f"Unexpected argument '{word}'. Write --config FILE or --key value, and put a list in quotes."
            )
        key, equals, text = word[2:].partition("=")
        value = text if equals else None
        if not equals and words and not words[0].startswith(("--", "-c", "-h")):
            value = words.pop(0)
        if key != "config":
            arguments.append(Flag(key, value))
        elif value is None:
            raise FewShotError("--config needs a file name.")
        else:
            path = find_config(value)
            arguments.append(ConfigFile(path, read_config(path)))
    return arguments


def join_repeats(arguments: list[ConfigFile | Flag]) -> list[ConfigFile | Flag]:
    """Return the arguments with repeated data flags, such as `--data.path`, accumulated into lists.

    Flags still replace a config's value, and a later config that has the key replaces them. `null` empties the list.
    """
    joined: list[ConfigFile | Flag] = []
    given: dict[str, list[str]] = {}
    for argument in arguments:
        if isinstance(argument, ConfigFile):
            for key in flatten(argument.content):
                given.pop(key, None)
        elif argument.key in (*_SOURCES, *_SINGLE_SOURCES) and argument.value is not None:
            argument = _with_earlier_values(argument.key, argument.value, given.setdefault(argument.key, []))
        joined.append(argument)
    return joined


def _with_earlier_values(key: str, value: str, values: list[str]) -> Flag:
    """Add a flag's value to the `values` that its key has had so far, and return the flag that gives them all."""
    if value == "null":
        values.clear()
        return Flag(key, value)
    listed = _as_list(value)
    values += [entry for entry in ([value] if listed is None else listed) if entry not in values]
    if key in _SINGLE_SOURCES and len(values) > 1:
        raise FewShotError(f"--{key} is given as {values[0]} and as {values[1]}, but takes only one. Keep one.")
    if key in _SINGLE_SOURCES or (values == [value] and key != "data.ood_paths"):
        return Flag(key, value)
    return Flag(key, json.dumps(values, ensure_ascii=False))


def _as_list(value: str) -> list[str] | None:
    """Return the entries of `[first, second]`, or None if the value is no list."""
    if not (value.startswith("[") and value.endswith("]")) or os.path.lexists(value):
        return None
    try:
        entries = yaml.load(value, yaml.BaseLoader)  # It keeps a name such as 007 as text.
    except yaml.YAMLError as error:
        raise FewShotError(f"{value} is not a valid list ({brief(error)}). Put each entry in quotes.") from error
    if not all(isinstance(entry, str) for entry in entries):
        raise FewShotError(f"{value} is not a list of names. Put each entry in quotes.")
    return entries


def settle_method(arguments: list[ConfigFile | Flag]) -> str | None:
    """Return the method that `arguments` name last, and drop the `model` keys of configs for other methods."""
    method = None
    files = []
    for argument in arguments:
        if isinstance(argument, ConfigFile):
            method = argument.content.get("method", method)
            files.append((argument, method))
        elif argument.key == "method":
            method = argument.value
    method = _for_several_labels(arguments, method)
    for file, written_for in files:
        if written_for not in (None, method):
            file.content = {k: v for k, v in file.content.items() if str(k).split(".")[0] not in ("model", "method")}
    return None if method is None else str(method)


def _for_several_labels(arguments: list[ConfigFile | Flag], method: Any) -> Any:
    """Return the method that `data.multi_label` makes of the GP ensemble. If the key is false, it is removed."""
    key = "data.multi_label"
    files = [x for x in arguments if isinstance(x, ConfigFile) and key in flatten(x.content)]
    given = [x for x in arguments if x in files or (isinstance(x, Flag) and x.key == key)]
    if not given or method not in ("gp_ensemble", "gp_multi_label"):
        return method
    last = given[-1]
    if str(last.value if isinstance(last, Flag) else flatten(last.content)[key]).lower() not in ("false", "no", "null"):
        arguments.append(Flag("method", "gp_multi_label"))
        return "gp_multi_label"
    arguments[:] = [x for x in arguments if not (isinstance(x, Flag) and x.key == key)]
    for file in files:
        file.content = {name: value for name, value in flatten(file.content).items() if name != key}
    return method


def load_plugins(arguments: list[ConfigFile | Flag]) -> list[ConfigFile | Flag]:
    """Import the plugins that `arguments` name, and return the arguments with one key that lists them all."""
    entries: list[str] = []
    rest: list[ConfigFile | Flag] = []
    for argument in arguments:
        if isinstance(argument, Flag) and argument.key == "plugins":
            if argument.value is None:
                raise FewShotError("--plugins needs a Python file, or the name of a module.")
            entries.append(argument.value)
            continue
        named = argument.content.pop("plugins", None) if isinstance(argument, ConfigFile) else None
        if named:
            entries += map(str, named if isinstance(named, list) else [named])
        rest.append(argument)
    discovery.load_installed()
    if entries:
        rest.append(Flag("plugins", json.dumps(discovery.load_given(entries))))
    return rest


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with keys such as `data.shots` in place of its sections. Deeper values stay whole."""
    flat = {}
    for key, value in config.items():
        if key in _SECTIONS and (value is None or isinstance(value, dict)):
            flat.update({f"{key}.{inner}": item for inner, item in (value or {}).items()})
        else:
            flat[str(key)] = value
    return flat

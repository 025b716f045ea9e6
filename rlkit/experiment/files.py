"""Reads the TOML and YAML files that people write, and writes TOML."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rlkit.offline import decoding
from rlkit.redaction import hide

SUFFIXES = (".toml", ".yaml", ".yml")
MOST_BYTES = 2**20
MOST_NESTING = 16
MOST_VALUES = 100_000
_BLANKS = "\u00a0\u2007\u202f"
_QUOTES = "‘’“”"


def is_file_name(name: Any) -> bool:
    return isinstance(name, str | Path) and Path(name).suffix.lower() in SUFFIXES


def read(path: Path, encoding: str | None = None) -> dict[str, Any]:
    """The file's keys and values, as plain data."""
    if not is_file_name(path):
        raise ValueError(f"{path} must be a .toml, .yaml or .yml file.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES:,} bytes, the most for settings.")
    text = _decode(data, path, decoding.check_encoding(encoding))
    try:
        tree = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, _Loader)
    except RecursionError:
        raise _too_deep(path) from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path} cannot be read: {_fault(error)}.{_likely_cause(text)}") from None
    if not isinstance(tree, dict) or not tree:
        held = f"only {hide(tree)!r:.60}" if tree else "nothing"
        raise ValueError(f"{path} must hold keys with values, but holds {held}.")
    _check_plain(tree, path)
    return tree


def take_version(tree: dict[str, Any], known: int) -> None:
    """Remove the key `version`, which people may leave out of a file of the first."""
    if tree.pop("version", 1) not in (known, str(known)):
        raise ValueError(f"This rlkit reads version {known} only. Upgrade it.")


def toml_line(key: str, value: Any) -> str:
    """TOML has no None, so that is the word "none", as on the command line."""
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(toml_line(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value)
    text = json.dumps("none" if value is None else value, ensure_ascii=False)
    return text.replace("\x7f", "\\u007f")  # the one character that JSON allows and TOML does not


class _Loader(yaml.SafeLoader):
    """Numbers as YAML 1.2 and people read them, and no key that silently hides another."""

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if key.tag.endswith(":merge"):  # merging copies, and so can grow without limit
                raise ValueError(f"line {key.start_mark.line + 1}: put shared keys at the top")
            if isinstance(key.value, str):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+|[-+]\.\d+", value):
                return "tag:yaml.org,2002:float"
            if tag.endswith(("int", "float", "timestamp")) and re.search(r":|\d-\d", value):
                return "tag:yaml.org,2002:str"  # not base 60, and not a date
        return tag

    def construct_whole(self, node: Any) -> int:
        is_decimal = re.fullmatch(r"[-+]?\d+", node.value)  # 010 is ten, not octal
        return int(node.value) if is_decimal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)


def _decode(data: bytes, path: Path, encoding: str) -> str:
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = decoding.line_of(error)
        raise ValueError(f"{path}, line {line}: {decoding.advice(encoding, error)}") from None
    if "\0" in text:
        raise ValueError(f"{path}: {decoding.advice(encoding)}")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def _fault(error: Exception) -> str:
    """Without YAML's excerpt of the line, which may show part of a secret."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return " ".join(str(error).split())
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    return ", ".join(
        text + (f" at line {mark.line + 1}, column {mark.column + 1}" if mark else "")
        for text, mark in parts
        if text
    )


def _likely_cause(text: str) -> str:
    for number, line in enumerate(text.split("\n"), 1):
        code = line.partition("#")[0]
        if code.startswith("```"):
            return f" Line {number} is a Markdown fence: delete it."
        for characters, name in ((_BLANKS, "a no-break space"), (_QUOTES, "curly quotes")):
            if any(character in code for character in characters):
                return f" Line {number} has {name}: type the plain kind."
    return ""


def _too_deep(path: Path) -> ValueError:
    return ValueError(f"{path} nests more than {MOST_NESTING} levels deep.")


def _check_plain(tree: Any, path: Path) -> None:
    """YAML's aliases let a small file stand for a huge or an endless tree."""
    pending, count = [(tree, 1, "")], 0
    while pending:
        value, depth, name = pending.pop()
        if depth > MOST_NESTING:
            raise _too_deep(path)
        if isinstance(value, dict | list) and (count := count + len(value)) > MOST_VALUES:
            raise ValueError(f"{path} holds more than {MOST_VALUES:,} values.")
        if isinstance(value, dict):
            pending += [(item, depth + 1, key) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, depth + 1, name) for item in value]
        elif not isinstance(value, str | int | float | None):
            raise ValueError(f"{path}: {name} is a {type(value).__name__}. Put it in quotes.")

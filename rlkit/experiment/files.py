"""Reads the TOML and YAML files that people write, as plain data of a bounded size."""

import re
import tomllib
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rlkit.offline import decoding
from rlkit.redaction import hide

SUFFIXES = (".toml", ".yaml", ".yml")
MOST_BYTES = 2**20
MOST_NESTING = 16
MOST_VALUES = 100_000
_TOO_DEEP = f"nests more than {MOST_NESTING} levels deep."
_BLANKS = "\u00a0\u2007\u202f"
_QUOTES = "‘’“”"
_SWITCH = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")


def is_file_name(name: object) -> bool:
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
        tree = tomllib.loads(text) if path.suffix.lower() == ".toml" else _read_yaml(text)
    except RecursionError:
        raise ValueError(f"{path} {_TOO_DEEP}") from None
    except (ValueError, TypeError, YAMLError) as error:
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


class _Constructor(SafeConstructor):
    """YAML 1.2, but as in version 1 `no` is False, `.5e3` is a number and a date is text."""

    def construct_text(self, node: ScalarNode) -> str | bool | float:
        text, is_bare = self.construct_scalar(node), not (node.style or node.ctag.handle)
        if is_bare and _SWITCH.fullmatch(text):  # as text, "no" would reach an env as a true value
            return text.lower() in ("yes", "on")
        return float(text) if is_bare and re.fullmatch(r"[-+]?\.\d+[eE]\d+", text) else text

    def flatten_mapping(self, node: MappingNode) -> None:
        for key, _ in node.value:
            if str(key.tag).endswith(":merge"):  # merging copies, and so can grow without limit
                raise ValueError(f"line {key.start_mark.line + 1}: put shared keys at the top")

    def check_mapping_key(self, *arguments: Any, **__: Any) -> bool:
        _, node, seen, key, _ = arguments
        if key in seen:  # the library's error spells out the values, which may be huge or secret
            raise ValueError(f"line {node.start_mark.line + 1} repeats {key!r}")
        return True


for _tag in ("str", "timestamp"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_text)


def _read_yaml(text: str) -> object:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    reader.composer.warn_double_anchors = False  # it would print the lines, secrets and all
    return reader.load(text)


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
    if not isinstance(error, MarkedYAMLError):
        return " ".join(str(error).split())
    parts = ((error.context, error.context_mark), (error.problem, error.problem_mark))
    places = [f" at line {at.line + 1}, column {at.column + 1}" if at else "" for _, at in parts]
    return ", ".join(text + place for (text, _), place in zip(parts, places, strict=True) if text)


def _likely_cause(text: str) -> str:
    for number, line in enumerate(text.split("\n"), 1):
        code = line.partition("#")[0]
        if code.startswith("```"):
            return f" Line {number} is a Markdown fence: delete it."
        for characters, name in ((_BLANKS, "a no-break space"), (_QUOTES, "curly quotes")):
            if any(character in code for character in characters):
                return f" Line {number} has {name}: type the plain kind."
    return ""


def _check_plain(tree: object, path: Path) -> None:
    """YAML's aliases let a small file stand for a huge or an endless tree."""
    pending, count = [(tree, 1, "")], 0
    while pending:
        value, depth, name = pending.pop()
        if depth > MOST_NESTING:
            raise ValueError(f"{path} {_TOO_DEEP}")
        if isinstance(value, dict | list) and (count := count + len(value)) > MOST_VALUES:
            raise ValueError(f"{path} holds more than {MOST_VALUES:,} values.")
        if isinstance(value, dict):
            pending += [(item, depth + 1, key) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, depth + 1, name) for item in value]
        elif not isinstance(value, str | int | float | None):
            raise ValueError(f"{path}: {name} is a {type(value).__name__}. Put it in quotes.")

"""How a setting of a run is declared, and how its value is read from text."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlkit.checks import parse_flag


@dataclass
class Option:
    """The declaration of one attribute of `RunConfig`."""

    group: str
    """The part of the run that takes it, such as "env" or "trainer"."""
    doc: str
    parse: Callable[[str], object] | None = None
    """Reads it from text. By default its type decides; the user's objects have none."""
    keeps_none: bool = False
    """Whether None is a value of its own, and does not stand for the default."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.parse = self.parse or _PARSERS.get(owner.__annotations__[name])

    def __get__(self, config: Any, owner: type) -> object:
        return self if config is None else config._values.get(self.name)

    def read(self, text: str) -> object:
        """The value of a flag, or of text in a file."""
        if self.parse is None:
            return text
        is_unset = text.lower() == "none" and self.parse is not wrapper_list
        return None if is_unset else self.parse(text)


def whole(text: str) -> int:
    if not (value := float(text)).is_integer():
        raise ValueError("expected a whole number")
    return int(text) if text.isdigit() else int(value)


def wrapper_list(text: str) -> object:
    if not text.lstrip().startswith(("[", "{")):
        return [] if text.lower() == "none" else list(words(text))
    return _json(text, list | dict, """names, or JSON such as '[{"wrapper": "ClipAction"}]'""")


def reward_range(text: str) -> str | tuple[float, ...]:
    return text if text == "sign" else tuple(map(float, text.split(",")))


def words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(",") if word.strip())


def json_object(text: str) -> object:
    return _json(text, dict, """a JSON object such as '{"g": 9.8}'""")


def _json(text: str, kind: Any, expected: str) -> object:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), kind):
            return value
    raise ValueError(f"expected {expected}")


_PARSERS: dict[object, Callable[[str], object]] = {
    int | None: whole,
    float | None: float,
    bool | None: parse_flag,
    str | None: str,
    bool | int | None: lambda text: parse_flag(text) if text.isalpha() else whole(text),
    tuple[str, ...] | None: words,
    dict[str, Any] | None: json_object,
}

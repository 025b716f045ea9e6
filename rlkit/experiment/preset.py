"""Reads the presets: one TOML file per algorithm, whose tables hold keywords of `rlkit.train`.

Later tables override earlier ones: `[default]`, `[if.NAME]`, `[family.NAME]`, `[env."ID"]`. A table
`[if.NAME]` is for runs in which the setting NAME is on, `[if.starts_offline]` for those whose first
steps are offline, and `[if.takes_turns]` for those in a turn-based game. A file that begins with
`algorithm` and `summary` is a variant: a name of its own for other settings of that algorithm.
A user's own file, which the keyword `preset` names, takes the place of the algorithm's.
"""

import copy
import functools
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from rlkit.checks import check_path
from rlkit.env import atari_ids, wrapping
from rlkit.experiment import env_ids, files, keywords
from rlkit.experiment.config import OPTIONS
from rlkit.naming import module_of
from rlkit.policy import BasePolicy, algorithms
from rlkit.redaction import find_secrets, hide
from rlkit.spelling import suggestion

VERSION = 1
_TABLES = ("family", "env", "if")
_FOLDER = Path(__file__).with_name("presets")


@functools.cache
def _built_in() -> dict[str, dict[str, Any]]:
    return {path.stem: tomllib.loads(path.read_text("utf-8")) for path in _FOLDER.glob("*.toml")}


def variants() -> dict[str, dict[str, Any]]:
    """The files of the variants, by name."""
    return {name: file for name, file in _built_in().items() if "algorithm" in file}


def registered_name(name: object) -> Any:
    """An algorithm's or a variant's name, however its letters were cased. Others stay as given."""
    known = [*algorithms(), *variants()]
    if not isinstance(name, str) or name in known:
        return name
    return next((each for each in known if each.lower() == name.lower()), name)


def _nearest(cls: type[BasePolicy], called: object) -> tuple[type, dict[str, Any]]:
    """This algorithm or the nearest base class that has a preset file, and that file.

    `called` is what the user called the algorithm, and may be that of a variant.
    """
    called = registered_name(called)
    if called in variants() and called not in algorithms():
        return cls, copy.deepcopy(variants()[called])
    names = {each: name for name, each in algorithms().items() if name in _built_in()}
    owner = next((base for base in cls.__mro__ if base in names), cls)
    return owner, copy.deepcopy(_built_in().get(names.get(owner, ""), {}))


def named_tables(cls: type[BasePolicy], called: object = None) -> list[str]:
    return [name for key in ("env", "family") for name in _nearest(cls, called)[1].get(key, {})]


def preset(
    cls: type[BasePolicy], env: object, given: Mapping[str, Any], called: object = None
) -> dict[str, Any]:
    """The defaults for `env`, or for the table that the keyword `preset` names.

    In place of the env may be the `Identity` that a worker has found for it.
    """
    told = env if isinstance(env, env_ids.Identity) else None
    env = env if told is None else told.id
    owner, file = _nearest(cls, called)
    name = given.get("preset")
    if is_own_file := files.is_file_name(name):
        path = check_path("preset", name)
        owner, file, name = cls, _read_own(cls, path, given.get("encoding")), None
    if name is not None and name not in (known := ["default", *named_tables(cls, called)]):
        hint = suggestion(str(name), known)
        raise ValueError(f"{cls.__name__} has no preset {name!r}; it has {', '.join(known)}.{hint}")
    values = file.get("default", {})
    of_env: dict[str, Any] = {}
    if isinstance(key := name or env, str):
        family = env_ids.family(key) if name or told is None else told.family
        of_env |= file.get("family", {}).get(family or key, {})
        tables = file.get("env", {})
        of_env |= next(filter(None, map(tables.get, env_ids.table_names(key))), {})
    for switch, extra in file.get("if", {}).items():
        if {**values, **of_env, **given}.get(switch):
            values |= extra
    values |= of_env
    # A default that a subclass sets is its author's choice, made knowing the base and its preset.
    for subclass in (base for base in cls.__mro__ if base not in owner.__mro__):
        for key, declared in cls.hyperparameters.items():
            if declared.attribute in vars(subclass):
                values.pop(key, None)
    # They are keywords of the env that the preset was written for.
    if (not isinstance(env, str) or atari_ids.is_raw(env)) and not is_own_file:
        values.pop("env_kwargs", None)
        values.pop("eval_env_kwargs", None)
    return {key: tuple(each) if isinstance(each, list) else each for key, each in values.items()}


def to_toml(algorithm: str | None, values: Mapping[str, object]) -> str:
    """The text of a preset file with these defaults, which are plain data."""
    # TOML has no None, so a value that holds one is written as its flag would be.
    present = {name: value for name, value in values.items() if value is not None}
    default = {n: json.dumps(v) if _holds_none(v) else v for n, v in present.items()}
    # For wrappers, that word means an empty list.
    default |= {n: "none" for n, v in values.items() if v is None and n not in wrapping.KEYWORDS}
    named = {} if algorithm is None else {"algorithm": algorithm}
    return tomli_w.dumps({"version": VERSION, **named, "default": default})


def _holds_none(value: object) -> bool:
    parts = list(value.values()) if isinstance(value, dict) else value
    return any(map(_holds_none, parts)) if isinstance(parts, list | tuple) else value is None


def _read_own(cls: type[BasePolicy], path: Path, encoding: str | None) -> dict[str, Any]:
    file = files.read(path, encoding)
    try:
        files.take_version(file, VERSION)
        meant = registered_name(str(file.pop("algorithm", None) or ""))
        base = algorithms().get(variants().get(meant, {}).get("algorithm", meant))
        if meant and (base is None or not issubclass(cls, base)):
            raise ValueError(f"It is for {meant}, not {cls.__name__}.")
        file.pop("summary", None)
        for key, table in file.items():
            if key not in ("default", *_TABLES) or not isinstance(table, dict):
                raise ValueError(
                    f"{key!r} is none of its tables: default, {', '.join(_TABLES)}. Put settings "
                    "under [default]."
                )
            if key == "default":
                file[key] = _read_table(cls, key, table)
            else:
                file[key] = {n: _read_table(cls, f"{key}.{n}", each) for n, each in table.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"The preset {path}: {hide(str(error), find_secrets(file))}") from None
    return file


def _read_table(cls: type[BasePolicy], name: str, table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"{name} must be a table of settings.")
    keywords.check_harmless(table)
    # These two decide how the preset is chosen.
    earlier = ("preset", env_ids.ONLY_ON_WORKERS)
    plain = [key for key, option in OPTIONS.items() if option.parse and key not in earlier]
    keywords.check_names(cls, table, [*plain, *cls.hyperparameters])
    values = keywords.read(cls, table)
    if module_of(values.get("eval_env")):
        raise ValueError("eval_env names a module, and a file never imports one. Give --eval-env.")
    keywords.check_wrappers(values, ())
    return values

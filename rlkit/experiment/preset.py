"""Reads the presets: one TOML file per algorithm, whose tables hold keywords of `rlkit.train`.

Later tables override earlier ones: `[default]`, `[family.NAME]`, `[env."ID"]`. A table `[if.NAME]`
adds defaults to runs in which the setting NAME is on. A file that begins with `algorithm` and
`summary` is a variant: a name of its own for other settings of that algorithm.
"""

import copy
import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.experiment import env_ids
from rlkit.policy import algorithms
from rlkit.policy.hyperparameters import suggestion

_FOLDER = Path(__file__).with_name("presets")


@functools.cache
def variants() -> dict[str, dict[str, Any]]:
    """The files of the variants, by name."""
    files = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in _FOLDER.glob("*.toml")}
    return {name: file for name, file in files.items() if "algorithm" in file}


def _nearest(cls: type, called: Any) -> tuple[type, dict[str, Any]]:
    """This algorithm or the nearest base class that has a preset file, and that file.

    `called` is what the user called the algorithm, and may be that of a variant.
    """
    if called in variants() and called not in algorithms():
        return cls, copy.deepcopy(variants()[called])
    registered = algorithms()
    for base in cls.__mro__:
        for name in (name for name, other in registered.items() if other is base):
            if (path := _FOLDER / f"{name}.toml").is_file():
                return base, tomllib.loads(path.read_text(encoding="utf-8"))
    return cls, {}


def named_tables(cls: type, called: Any = None) -> list[str]:
    _, file = _nearest(cls, called)
    return [*file.get("env", {}), *file.get("family", {})]


def preset(cls: type, env: Any, given: Mapping[str, Any], called: Any = None) -> dict[str, Any]:
    """The defaults for `env`, or for the table that the keyword `preset` names."""
    owner, file = _nearest(cls, called)
    name = given.get("preset")
    if name is not None and name not in (known := ["default", *named_tables(cls, called)]):
        raise ValueError(
            f"{cls.__name__} has no preset {name!r}; it has {', '.join(known)}."
            + suggestion(str(name), known)
        )
    layers = [file.get("default", {})]
    if name is not None or isinstance(env, str):
        key = name or env
        layers.append(file.get("family", {}).get(env_ids.family(key) or key, {}))
        layers.append(file.get("env", {}).get(key.removeprefix(env_ids.ENVPOOL), {}))
    values = {key: value for layer in layers for key, value in layer.items()}
    for switch, extra in file.get("if", {}).items():
        if given.get(switch, values.get(switch)):
            values = {**extra, **values}
    # A default that a subclass sets is its author's choice, made knowing the base and its preset.
    for subclass in (base for base in cls.__mro__ if base not in owner.__mro__):
        for key in vars(subclass).keys() & getattr(cls, "hyperparameters", {}).keys():
            values.pop(key, None)
    if not isinstance(env, str):  # they are keywords of the env that the preset was written for
        values.pop("env_kwargs", None)
        values.pop("eval_env_kwargs", None)
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }

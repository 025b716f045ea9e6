"""Reads the presets: one TOML file per algorithm, whose tables hold keywords of `rlkit.train`.

Later tables override earlier ones: `[default]`, `[family.NAME]`, `[env."ID"]`. A table `[if.NAME]`
adds defaults to runs in which the setting NAME is on.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlkit.experiment import env_ids
from rlkit.policy import algorithms
from rlkit.trainer import checks

_FOLDER = Path(__file__).with_name("presets")


def _nearest(cls: type) -> tuple[type, dict[str, Any]]:
    """This algorithm or the nearest base class that has a preset file, and that file."""
    registered = algorithms()
    for base in cls.__mro__:
        for name in (name for name, other in registered.items() if other is base):
            if (path := _FOLDER / f"{name}.toml").is_file():
                return base, tomllib.loads(path.read_text(encoding="utf-8"))
    return cls, {}


def named_tables(cls: type) -> list[str]:
    _, file = _nearest(cls)
    return [*file.get("env", {}), *file.get("family", {})]


def preset(cls: type, env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for `env`, or for the table that the keyword `preset` names."""
    owner, file = _nearest(cls)
    name = given.get("preset")
    if name is not None and name not in (known := ["default", *named_tables(cls)]):
        raise ValueError(
            f"{cls.__name__} has no preset {name!r}; it has {', '.join(known)}."
            + checks.suggestion(str(name), known)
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

"""An experiment, from a file or a dict, checked and spelled out as trials."""

import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlkit import naming
from rlkit.checks import check_count, check_path
from rlkit.experiment import datasets, env_ids, files, keywords
from rlkit.experiment.config import names
from rlkit.experiment.preset import registered_name
from rlkit.experiment.training import Algorithm, find_algorithm, keyword_names
from rlkit.policy import algorithms
from rlkit.redaction import HIDDEN, find_secrets, hide
from rlkit.spelling import suggestion
from rlkit.sweeping import criteria
from rlkit.sweeping.trial import Trial, describe, settings_of
from rlkit.trainer.limits import Limits

VERSION = 1
MOST_TRIALS = 10_000
_KEYS = ("algorithm", "env", "seeds", "grid", "criteria")
FILE_KEYS = ("version", "experiments", *_KEYS)
_LONGEST_NAME = 100

Source = str | os.PathLike[str] | Mapping[str, Any]


class Experiment:
    """`overrides` beat all that the source says. `modules` are those that the user imported."""

    def __init__(
        self, source: Source, overrides: Mapping[str, Any], modules: Sequence[str]
    ) -> None:
        self.path: Path | None = None
        if not isinstance(source, Mapping):
            self.path = check_path("The experiment", source)
            source = files.read(self.path, overrides.get("encoding"))
        self.table, self.overrides = dict(source), dict(overrides)
        with self.blamed():
            files.take_version(self.table, VERSION)
        self.modules = modules
        if isinstance(modules, str):
            raise TypeError(f"modules must be a list of names, such as [{modules!r}].")
        for module in modules:
            naming.import_module(module)

    @contextmanager
    def blamed(self, part: str = "") -> Iterator[None]:
        """Errors name the file and the part of it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            where = ", ".join(str(each) for each in (self.path, part) if each)
            if not where or type(error) not in (TypeError, ValueError):
                raise
            secrets = find_secrets([self.table, self.overrides])
            raise type(error)(f"{where}: {hide(str(error), secrets)}") from None

    def parts(self) -> dict[str, dict[str, Any]]:
        """Each named experiment laid over the shared keys, or those alone under the name ""."""
        shared = dict(self.table)
        with self.blamed():
            named = _table("experiments", shared.pop("experiments", None)) or {"": {}}
            tables = {str(name): _table(f"experiments.{name}", own) for name, own in named.items()}
            return {name: _lay(shared, own) for name, own in tables.items()}

    def trials(self, first_seed: int = 0) -> list[Trial]:
        trials: list[Trial] = []
        for name, part in self.parts().items():
            with self.blamed(name and f"experiment {name}"):
                if self.path is not None:
                    self.check_runs_no_code(part)
                part = _lay(part, self.overrides)
                if self.path is not None and not {"dataset", "preset"} & {*part, *part["grid"]}:
                    part.pop("encoding", None)  # it was meant for this file alone
                trials += _expand(name, part, first_seed, MOST_TRIALS - len(trials))
        taken: dict[str, Trial] = {}
        with self.blamed():
            for trial in trials:
                if taken.setdefault(str(trial.folder).lower(), trial) is not trial:
                    raise ValueError(
                        f"Two trials would share the folder {trial.folder}. Leave out a repeated "
                        "value, or give the experiments other names."
                    )
        return trials

    def check_runs_no_code(self, part: Mapping[str, Any]) -> None:
        keywords.check_harmless([*part, *part["grid"]])
        choices = [(key, each) for key, values in part["grid"].items() for each in _listed(values)]
        for key, value in (*part.items(), *choices):
            keywords.check_wrappers({key: value}, self.modules)
            for name in _listed(value) if key in ("env", "eval_env") else ():
                if (module := naming.module_of(name)) not in ("", *self.modules):
                    raise ValueError(
                        f"{key} is {name!r}, but a file never imports code by itself. If you "
                        f"trust it, add --import {module} (in Python, modules=[{module!r}])."
                    )


def _lay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """A value given later takes its key out of the grid, and a grid given later beats a value."""
    own_grid = _table("grid", over.get("grid"))
    grid = {key: each for key, each in _table("grid", under.get("grid")).items() if key not in over}
    kept = {key: value for key, value in under.items() if key not in own_grid}
    wanted = _table("criteria", under.get("criteria")) | _table("criteria", over.get("criteria"))
    return {**kept, **over, "grid": grid | own_grid, "criteria": wanted}


def _expand(name: str, part: dict[str, Any], first_seed: int, room: int) -> list[Trial]:
    values = {key: value for key, value in part.items() if key not in _KEYS}
    grid = part["grid"]
    _check_shape(part, values)
    called = [registered_name(each) for each in _several("algorithm", part["algorithm"])]
    envs = _several("env", part.get("env"))
    seeds = _seeds(part.get("seeds", 1), first_seed)
    if (count := math.prod(map(len, (called, envs, seeds, *grid.values())))) > room:
        raise ValueError(f"This is {count:,} trials, and a sweep may have {MOST_TRIALS:,} in all.")
    asked = {key: _number(value) for key, value in part["criteria"].items()}
    trials = []
    for env, algorithm, *point in itertools.product(envs, called, *grid.values()):
        cls = find_algorithm(algorithm)
        given = values | dict(zip(grid, point, strict=True))
        keywords.check_names(cls, given, [*keyword_names(cls), *FILE_KEYS])
        given = keywords.read(cls, given)
        chosen = zip(grid, point, strict=True)
        labels = [_grid_label(key, given[key], grid[key], choice) for key, choice in chosen]
        if env is None and given.get("dataset") is None:
            raise ValueError('There is no env. Add one, such as env = "CartPole-v1".')
        if given.get("eval_env") is not None:
            given["eval_env"] = _env(given["eval_env"], given)
        if files.is_file_name(given.get("preset")):  # another machine starts in another folder
            given["preset"] = str(check_path("preset", given["preset"]).absolute())
        if isinstance(given.get("init_from"), str | os.PathLike):
            given["init_from"] = str(check_path("init_from", given["init_from"]).absolute())
        words = [name] * bool(name) + [_name(algorithm)] * (not name or len(called) > 1)
        method = " ".join([*words, *labels])
        given = datasets.with_absolute_paths(given)
        made = None if env is None else _env(env, given)
        settings = settings_of(algorithm, made, given)
        Limits(**{limit: given.get(limit) for limit in names("limit")})
        wanted = criteria.read(asked, given.get("target_return"))
        home = Path(_folder_name(settings["env"] or "no-env"), _folder_name(method))
        for seed in seeds:
            trials.append(Trial(method, algorithm, made, seed, given, settings, wanted, home))
    return trials


def _check_shape(part: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    grid = part["grid"]
    for key in (*values, *grid):
        if key == "seed":
            raise ValueError("A sweep has `seeds`: how many, or a list of them. Leave seed out.")
        if key in ("stop", "hyperparameters", "config", "settings"):
            raise ValueError(f"Settings and limits need no table `{key}`. Put them beside `env`.")
        if key in ("pass", "pass_criteria"):
            raise ValueError(f"There is no table `{key}`. Did you mean 'criteria'?")
        if key in ("version", "experiments"):
            raise ValueError(f"`{key}` belongs at the top of the file.")
        if key == "search":
            raise ValueError("`search` is for rlkit tune, and belongs at the top of its file.")
    if "algorithm" not in part:
        near = [key for key in values if suggestion(str(key).lower(), ["algorithm"])]
        hint = f" Did you mean that by {near[0]!r}?" if near else ""
        raise ValueError(f'There is no algorithm. Add one, such as algorithm = "ppo".{hint}')
    for key, choices in grid.items():
        if key in _KEYS:
            raise ValueError(f"{key} takes a list by itself. Put it above the grid.")
        if key in values:
            raise ValueError(f"{key} has both a value and a grid. Leave one out.")
        if not isinstance(choices, list | tuple) or not choices:
            raise ValueError(
                f"The grid's {key} must be a list of values, not {choices!r}. A single value "
                "goes above the grid."
            )


def _table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ValueError(f"{name} must be a table of keys and values, not {value!r:.60}.")
    return dict(value or {})


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _several(name: str, value: object) -> list[Any]:
    if not (values := _listed(value)):
        raise ValueError(f"{name} is an empty list.")
    return values


def _number(value: object) -> Any:
    """A number in quotes, as a setting may be. Other text is left for its check to name."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", value):
        return float(value)
    return value


def _seeds(seeds: object, first: int) -> Sequence[int]:
    if isinstance(seeds, list | tuple | range):
        return [check_count("Each seed", _number(each), 0) for each in _several("seeds", [*seeds])]
    return range(first, first + min(check_count("seeds", _number(seeds)), 2**31))


def _env(env: object, given: Mapping[str, Any]) -> object:
    if not isinstance(env, str) and not callable(env):
        raise TypeError(f"Each trial makes its own env, so give an id or a function, not {env!r}.")
    if env_ids.stay_on_workers(given):
        return env
    env = naming.resolve_env(env)
    return env_ids.known_id(env) if isinstance(env, str) else env


def _name(algorithm: Algorithm) -> str:
    named = (name for name, cls in algorithms().items() if cls is algorithm)
    return algorithm if isinstance(algorithm, str) else next(named, algorithm.__name__)


def _grid_label(key: str, value: object, choices: Sequence[object], choice: object) -> str:
    """Choices that differ only in their secrets are told apart by their place in the list."""
    label = f"{key}={_label(describe({key: value})[key])}"
    if HIDDEN not in label:
        return label
    shown = [describe({key: each}) for each in choices]
    place = [each is choice for each in choices].index(True)
    return f"{label} #{place + 1}" if shown.count(shown[place]) > 1 else label


def _label(value: object) -> str:
    value = describe(value)
    if isinstance(value, dict):
        return ",".join(f"{key}:{_label(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ",".join(map(_label, value)) or "[]"
    return value if isinstance(value, str) else str(value).lower()


def _folder_name(text: str) -> str:
    """One plain part of a path on every system, whatever the user called it."""
    name = re.sub(r"[^\w=,.+-]|^[.-]|\.$", "_", text.replace(" ", ","))
    if len(name.encode()) > _LONGEST_NAME:
        start = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
        return f"{start}-{zlib.crc32(text.encode()):08x}"
    return name

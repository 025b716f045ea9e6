"""A run's settings as a checkpoint holds them: plain values, and named slots for all else."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rlkit.env import atari_ids, tensor_ids, wrapping
from rlkit.env.make import ENVPOOL
from rlkit.errors import CheckpointError
from rlkit.experiment import env_ids
from rlkit.experiment.config import OPTIONS, RunConfig
from rlkit.naming import module_of
from rlkit.redaction import HIDDEN, SHORTEST_DISTINCTIVE, find_secrets, hide, holds_secret
from rlkit.trainer.logging.plain_data import code_name, plain

Recipe = dict[str, Any]

MOST_ENVS = 16_384
MOST_WORKERS = 256
_MOST_NESTING = 8
_WORD = re.compile(r"[\w-]{0,200}")
_ENV_KEYWORDS = ("env_kwargs", "eval_env_kwargs")
# Where the run lives and what it ran on belong to the machine, not to the file.
LOCAL = ("run_dir", "device", "capture", "address", "worker_device", "learner_gpus")


def write(config: RunConfig) -> Recipe:
    """The settings that a file may hold and, under "slots", what each other one was."""
    recipe: Recipe = {}
    held_by: dict[str, str] = {}
    for name, value in config.values().items():
        if name in LOCAL or (name in ("callbacks", "loggers") and value in ([], ())):
            continue
        if name == "init_from" and value is not None:
            value = True  # the run has all that it needs of its source
        value = value.item() if isinstance(value, np.generic) else value
        if name in wrapping.KEYWORDS and value is not None:
            value = wrapping.as_data(value) or value
        secrets = find_secrets(value)
        if not secrets and _is_storable(name, value):
            recipe[name] = value
        elif secrets and name in _ENV_KEYWORDS and _is_table(value):
            recipe[name] = _with_gaps(value, secrets, _MOST_NESTING - 1)
            held_by[name] = "keywords with a secret"
        elif name in _ENV_KEYWORDS:
            held_by[name] = f"{_in_words(value)}, not all numbers or plain words"
        elif name in wrapping.KEYWORDS:
            held_by[name] = ", ".join(_call_text(*entry) for entry in wrapping.entries(value))
        else:
            parts = value if isinstance(value, list | tuple) else [value]
            code = [type(part) if isinstance(part, str) else part for part in parts]
            held_by[name] = ", ".join(_call_text(part, {}) for part in code)
    return {**recipe, "slots": held_by}


def slots(recipe: object) -> dict[str, str]:
    """What each slot held, in words. Raises if this is no recipe."""
    if not isinstance(recipe, dict) or not isinstance(recipe.get("slots"), dict):
        raise CheckpointError("The checkpoint's description of its run is malformed.")
    return recipe["slots"]


def read(recipe: Recipe, given: Mapping[str, Any], needed: Iterable[str]) -> dict[str, Any]:
    """The saved values of the `needed` settings. Their slots must be among those `given`."""
    held_by = slots(recipe)
    wanted = [name for name in needed if name not in given and name not in LOCAL]
    if empty := [name for name in wanted if name in held_by]:
        held = "; ".join(f"{name} was {str(held_by[name])[:200]}" for name in empty)
        raise empty_slots(empty, held)
    values = {name: recipe[name] for name in wanted if name in recipe}
    for name, value in values.items():
        if not _is_storable(name, value):
            raise CheckpointError(
                f"The checkpoint holds a value for {name} that is never taken from a file. "
                f"If you trust the run, pass {name}= yourself."
            )
        if name in env_ids.KEYWORDS and value is not None:
            _check_registered(name, value, env_ids.stay_on_workers(given, recipe))
    for name in ("num_envs", "eval_num_envs", "num_workers", "num_learners", "num_agents"):
        vectorize = values.get(name.removesuffix("num_envs") + "vectorize")
        most = MOST_ENVS if "envs" in name and vectorize in (None, "dummy") else MOST_WORKERS
        if isinstance(values.get(name), int | float) and values[name] > most:
            raise CheckpointError(
                f"The checkpoint asks for {values[name]} {name.rpartition('_')[2]}, and a file may "
                f"ask for {most}. If you trust the run, pass {name}= yourself."
            )
    return values


def refilled(recipe: Recipe, given: Mapping[str, Any], needed: Iterable[str]) -> dict[str, Any]:
    """`given`, with the saved env keywords around the secrets that the user must supply."""
    joined = dict(given)
    for name in sorted(set(_ENV_KEYWORDS).intersection(slots(recipe), needed)):
        if isinstance(saved := recipe.get(name), dict):
            own = getattr(RunConfig({name: given.get(name)}), name)
            joined[name], gaps = _filled(saved, own or {})
            if gaps:
                wanted, flag = json.dumps(gaps)[:300], name.replace("_", "-")
                raise CheckpointError(
                    f"Secrets are never saved, and this run needs its own back. Pass {name}="
                    f"{wanted} when loading, or on the command line --{flag} '{wanted}'. The other "
                    "keywords were saved."
                )
    return joined


def empty_slots(names: list[str], held: str) -> CheckpointError:
    hints = dict.fromkeys(env_ids.KEYWORDS, "MODULE:FUNCTION")
    hints |= dict.fromkeys(wrapping.KEYWORDS, "as before")
    flags = [f"--{name.replace('_', '-')} {hints[name]}" for name in names if name in hints]
    if others := [f"`{name}`" for name in names if name not in hints]:
        flags.append(f"--import a module that defines {', '.join(others)}")
    return CheckpointError(
        f"Code is never saved, and this run needs it back: {held}. Pass "
        f"{', '.join(f'{name}=...' for name in names)} when loading, or on the command line "
        f"{' and '.join(flags)}."
    )


def _call_text(code: object, keywords: dict[str, Any]) -> str:
    """Code by its name, with its keywords: reports must not pool runs in which those differ."""
    if isinstance(code, partial):
        return _call_text(code.func, code.keywords | keywords)
    name = code if isinstance(code, str) else code_name(code)
    return f"{name}({_in_words(keywords)})" if keywords else name


def _in_words(keywords: dict[str, Any]) -> str:
    """With no secrets. All but short numbers and plain words go by a checksum."""
    words = []
    for key, value in hide(plain(keywords)).items():
        text = json.dumps(value)
        is_shown = value == HIDDEN or (_is_harmless(value, _MOST_NESTING) and len(text) <= 40)
        words.append(f"{key}={text if is_shown else f'<{zlib.crc32(text.encode()):08x}>'}")
    return ", ".join(words)


def _with_gaps(keywords: dict[str, Any], secrets: set[str], depth: int) -> dict[str, Any]:
    """Each value that a file may not hold becomes a gap: a text with `HIDDEN` in it."""
    kept: dict[str, Any] = {}
    for key, value in keywords.items():
        if depth and _is_table(value) and not holds_secret("any text", key):
            kept[key] = _with_gaps(value, secrets, depth - 1)
        elif not holds_secret(value, key, [s for s in secrets if len(s) >= SHORTEST_DISTINCTIVE]):
            kept[key] = value if _is_harmless(value, depth) else HIDDEN
        else:  # what is left of a URL tells people which it was
            kept[key] = hide({key: value}, secrets)[key] if isinstance(value, str) else HIDDEN
    return kept


def _is_table(value: object) -> bool:
    return type(value) is dict and all(_is_harmless(k, 0) and not holds_secret(k) for k in value)


def _filled(saved: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`given` laid over `saved`, and the gaps that it leaves. A file's other texts are gaps too."""
    joined, gaps = saved | given, dict[str, Any]()
    for key, value in saved.items():
        if _is_table(value) and isinstance(inner := given.get(key, {}), dict):
            joined[key], deeper = _filled(value, inner)
            gaps |= {key: deeper} if deeper else {}
        elif key not in given and not _is_harmless([key, value], _MOST_NESTING):
            gaps[key] = "..."
    return joined, gaps


def _check_registered(name: str, env_id: str, is_on_workers: bool) -> None:
    # Gymnasium would import the module in "module:Env-v0". The others only look their ids up.
    if is_on_workers and module_of(env_id):
        raise CheckpointError(
            f"The run's {name} is {env_id[:200]!r}, and loading imports nothing that a file names, "
            f"not even in a worker. If you trust it, pass it as {name}= (or "
            f"--{name.replace('_', '-')})."
        )
    if not is_on_workers:
        atari_ids.register(env_id)
    is_registered = ":" not in env_id and (is_on_workers or env_id in gymnasium.registry)
    prefixes = ENVPOOL, tensor_ids.PREFIX, atari_ids.PREFIX
    if not (is_registered or env_id.startswith(prefixes)):
        raise CheckpointError(
            f"The run's {name} {env_id[:200]!r} is not a registered id, and loading imports "
            "nothing that a file names. Import the module that registers it first (on the command "
            f"line, --import MODULE), or pass {name}=."
        )


def _is_storable(name: str, value: Any) -> bool:
    if value is None:
        return True
    if name == "worker_variables":  # they can make a process load any code
        return False
    if name == "dataset":  # only ever read, as data, and refused unless its hash is the saved one
        sources = value.values() if type(value) is dict else [value]
        paths = (path for each in sources for path in (each if type(each) is list else [each]))
        return all(type(path) is str for path in paths)
    if name in wrapping.KEYWORDS:
        if type(value) not in (list, tuple) or not _is_harmless(value, _MOST_NESTING):
            return False
        is_named = (type(each) is dict and type(each.get("wrapper")) is str for each in value)
        return all(is_named) and wrapping.as_data(value) is not None
    if name == "info_metrics":  # names that are only ever looked up
        return type(value) in (str, list, tuple) and all(type(each) is str for each in value)
    if name == "eval_hyperparameters":  # its keys, such as "ID/epsilon", are too
        return type(value) is dict and _is_harmless([*value.values()], _MOST_NESTING)
    if name in env_ids.KEYWORDS or name in ("preset", "score"):
        return isinstance(value, str)
    return OPTIONS[name].parse is not None and _is_harmless(value, _MOST_NESTING)


def _is_harmless(value: object, depth: int) -> bool:
    """Numbers and plain words. Other text may be a path or an import name that an env acts on."""
    if type(value) is dict:
        return _is_harmless([*value, *value.values()], depth)
    if type(value) is list or type(value) is tuple:
        return depth > 0 and all(_is_harmless(item, depth - 1) for item in value)
    if isinstance(value, str):
        return _WORD.fullmatch(value) is not None
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float)

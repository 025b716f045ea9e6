"""What an env id stands for: its full name, and the family whose preset suits it."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import gymnasium

from rlkit.env.make import envpool_task

ENVPOOL = "envpool:"
KEYWORDS = ("env", "eval_env")


def with_full_ids(given: Mapping[str, Any]) -> dict[str, Any]:
    return {**given, **{n: full_id(given[n]) for n in KEYWORDS if type(given.get(n)) is str}}


def full_id(name: str) -> str:
    """The id with its version, marked if it is envpool's, and without a module to import.

    Only for ids that the user gave: the module in "module:Env-v0" is imported. An unknown id comes
    back as it is, for `make_envs` to explain.
    """
    if name.startswith(ENVPOOL):
        return name
    module, _, name = name.rpartition(":")
    if module:
        importlib.import_module(module)
    if name in gymnasium.registry:
        return name
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0).id
    return ENVPOOL + name if _envpool_module(name) else name


def known_id(name: str) -> str:
    """The full id, or an error that names the nearest ones. No env is made."""
    envpool_task(env_id := full_id(name))
    return env_id


def family(env_id: str) -> str | None:
    """Atari is envpool's only, whose games come preprocessed. MuJoCo is the Gym tasks."""
    if env_id.startswith(ENVPOOL):
        module = _envpool_module(env_id.removeprefix(ENVPOOL))
        return {"envpool.atari": "atari", "envpool.mujoco.gym": "mujoco"}.get(module)
    entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", "")
    return "mujoco" if str(entry_point).startswith("gymnasium.envs.mujoco") else None


def _envpool_module(task: str) -> str:
    if importlib.util.find_spec("envpool") is None:
        return ""
    specs = importlib.import_module("envpool.registration").registry.specs
    return specs[task][0] if task in specs else ""

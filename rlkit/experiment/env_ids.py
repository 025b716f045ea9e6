"""What an env id stands for: its full name, and the family whose preset suits it."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import gymnasium

from rlkit.env import tensor_ids
from rlkit.env.make import envpool_task

ENVPOOL = "envpool:"
KEYWORDS = ("env", "eval_env")


def with_full_ids(given: Mapping[str, Any]) -> dict[str, Any]:
    """An instance of a tensor env is no live env but a model, so it becomes a function too."""
    envs = {name: tensor_ids.as_maker(given[name]) for name in KEYWORDS if name in given}
    return {**given, **{name: full_id(x) if type(x) is str else x for name, x in envs.items()}}


def full_id(name: str) -> str:
    """The id with its version, with "envpool:" or "tensor:" but without a module to import.

    Only for ids that the user gave: the module in "module:Env-v0" is imported. Another library's
    unknown id comes back as it is, for `make_envs` to explain.
    """
    if name.startswith(ENVPOOL):
        return name
    if tensor_ids.is_id(name):
        return tensor_ids.PREFIX + tensor_ids.task(name)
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

"""The user's own code, by the names that the user typed. Never for names that a file gives."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from rlkit import extras
from rlkit.spelling import suggestion

# rlkit imports none of these itself, so their absence shows only in the user's modules.
_MULTIAGENT = ("pettingzoo", "mpe2")


def import_module(name: str) -> ModuleType:
    # As `python -m` does, and an installed command does not.
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module = name.removesuffix(".py")
    if not all(part.isidentifier() for part in module.split(".")):
        raise ValueError(f"{name!r} is not a module name such as my_envs or project.envs.")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] in _MULTIAGENT:
            raise extras.missing("multiagent", f"The module {module}", error) from error
        raise


def module_of(env: Any) -> str:
    """The module that the name of an env would have imported, or ""."""
    prefix = env.rpartition(":")[0] if isinstance(env, str) else ""
    return "" if prefix in ("atari", "envpool", "tensor") else prefix


def resolve_env(text: Any) -> Any:
    """An id or a function as it is, "module:Env-v0" after the import, or "module:function"."""
    if not (prefix := module_of(text)):
        return text
    module, name = import_module(prefix), text.rpartition(":")[2]
    if name.isidentifier() and hasattr(module, name):
        return getattr(module, name)
    import gymnasium

    if not any(name in (env_id, env_id.rpartition("-v")[0]) for env_id in gymnasium.registry):
        own = [each for each, value in vars(module).items() if callable(value)]
        raise ValueError(
            f"{prefix} neither defines {name!r} nor registers it as an env id."
            + suggestion(name, [*own, *gymnasium.registry])
        )
    return name

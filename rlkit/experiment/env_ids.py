"""What an env id stands for: its full name, and the family whose preset suits it."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium

from rlkit.env import atari_ids, tensor_ids, wrapping
from rlkit.env.make import ENVPOOL, envpool_module, envpool_task, registered_spec
from rlkit.naming import module_of, resolve_env

KEYWORDS = ("env", "eval_env")
ONLY_ON_WORKERS = "envs_only_on_workers"


class Identity(NamedTuple):
    """What presets go by. An env that a function makes has neither."""

    id: str | None = None
    family: str | None = None


def stay_on_workers(given: Mapping[str, Any], run: Mapping[str, Any] | None = None) -> bool:
    """Whether this process must leave the envs alone, by these keywords or else the saved run."""
    return bool(given.get(ONLY_ON_WORKERS, (run or {}).get(ONLY_ON_WORKERS)))


def with_full_ids(given: Mapping[str, Any], run: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """An instance of a tensor env is no live env but a model, so it becomes a function too."""
    full = _without_imports if stay_on_workers(given, run) else _id_or_function
    envs = {name: tensor_ids.as_maker(given[name]) for name in KEYWORDS if name in given}
    return {**given, **{name: full(x) if type(x) is str else x for name, x in envs.items()}}


def full_id(name: str) -> str:
    """The id with its version, with any prefix of rlkit's but without a module to import.

    Only for ids that the user gave: the module in "module:Env-v0" is imported. Another library's
    unknown id comes back as it is, for `make_envs` to explain.
    """
    if name.startswith(ENVPOOL):
        return name
    if tensor_ids.is_id(name):
        return tensor_ids.PREFIX + tensor_ids.task(name)
    if atari_ids.is_id(name):
        return atari_ids.PREFIX + atari_ids.spec(name).id
    module, _, name = name.rpartition(":")
    if module:
        importlib.import_module(module)
    atari_ids.register(name)
    return _registered(name) or (ENVPOOL + name if envpool_module(name) else name)


def needs_import(env: object) -> bool:
    """Whether it is a name that this process could not look up without importing something."""
    return isinstance(env, str) and env not in gymnasium.registry and not tensor_ids.is_id(env)


def identify(name: str) -> Identity:
    """Of an id or a "module:function". It imports what they need."""
    if not isinstance(env := resolve_env(name), str):
        return Identity()
    return Identity(env_id := known_id(env), family(env_id))


def _id_or_function(name: str) -> object:
    """The full id, or else the function of a "module:function"."""
    env_id = full_id(name)
    is_function = module_of(name) and env_id.isidentifier() and env_id not in gymnasium.registry
    return resolve_env(name) if is_function else env_id


def _without_imports(name: str) -> str:
    """The full id if that takes no import, and otherwise the name as it is, for a worker."""
    if tensor_ids.is_id(name):
        return full_id(name)
    return name if module_of(name) else _registered(name) or name


def _registered(name: str) -> str | None:
    return None if (spec := registered_spec(name)) is None else spec.id


def known_id(name: str) -> str:
    """The full id, or an error that names the nearest ones. No env is made."""
    envpool_task(env_id := full_id(name))
    return env_id


def family(env_id: str) -> str | None:
    """Atari is the games that come preprocessed. MuJoCo is the Gym tasks."""
    if atari_ids.is_id(env_id):
        return "atari"
    if env_id.startswith(ENVPOOL):
        module = envpool_module(env_id.removeprefix(ENVPOOL))
        return {"envpool.atari": "atari", "envpool.mujoco.gym": "mujoco"}.get(module)
    entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", "")
    return "mujoco" if str(entry_point).startswith("gymnasium.envs.mujoco") else None


def table_names(env_id: str) -> list[str]:
    """Those under which a preset may have a table for it: its own, and then its namesakes'."""
    if atari_ids.is_id(env_id):
        return [env_id, env_id.removeprefix(atari_ids.PREFIX), atari_ids.namesake(env_id)]
    return [env_id, env_id.removeprefix(ENVPOOL).removeprefix(tensor_ids.PREFIX)]


def with_atari_prefix(
    given: Mapping[str, Any], others: Mapping[str, Any], is_wanted: bool | None
) -> dict[str, Any]:
    """`given`, with "atari:" before the full ids of Gymnasium's games that are to be preprocessed.

    They are if the env that the run learns from is. Where that is yet to be decided, they are
    unless the settings show that the user has something else in mind for the frames.

    Args:
        others: The run's further settings.
        is_wanted: What a policy that has already learnt needs, if that is known.
    """
    if not (games := [name for name in KEYWORDS if atari_ids.is_raw(given.get(name))]):
        return dict(given)
    if is_wanted is None and "env" not in games and (env := given.get("env")) is not None:
        is_wanted = is_preprocessed_game(env)
    if is_wanted is None:
        is_wanted = not any(map(_has_own_frames, (given, others)))
    return {**given, **{name: atari_ids.with_prefix(given[name]) for name in games if is_wanted}}


def is_preprocessed_game(env: object) -> bool:
    return isinstance(env, str) and family(env) == "atari"


def _has_own_frames(settings: Mapping[str, Any]) -> bool:
    keywords = [settings.get(f"{name}_kwargs") for name in KEYWORDS]
    named = {key for each in keywords if isinstance(each, dict) for key in each}
    return (
        not named.isdisjoint(atari_ids.OTHER_OBSERVATIONS)
        or any(settings.get(name) for name in wrapping.KEYWORDS)
        or any(settings.get(name) is not None for name in ("preprocess_fn", "dataset"))
    )

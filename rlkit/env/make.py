"""Vector envs from an id or a function."""

import difflib
import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rlkit.checks import check_count, check_optional_count
from rlkit.env import atari, atari_ids, copies, rows, tensor_ids, wrapping
from rlkit.env.adapting import as_vector_env
from rlkit.env.backends.dummy import DummyVectorEnv
from rlkit.env.backends.foreign_vector import PoolVectorEnv, pool_seeds
from rlkit.env.backends.subproc import RayVectorEnv, ShmemVectorEnv, SubprocVectorEnv
from rlkit.env.foreign import Pool, is_vector_env
from rlkit.env.vector import BaseVectorEnv
from rlkit.extras import advice, require
from rlkit.redaction import find_secrets, hide
from rlkit.spelling import offer

if TYPE_CHECKING:
    from rlkit.env.tensor.base import TensorEnv

ENVPOOL = "envpool:"
_VECTORIZERS: dict[str, Any] = {
    "dummy": DummyVectorEnv,
    "subprocess": SubprocVectorEnv,
    "shmem": ShmemVectorEnv,
    "ray": RayVectorEnv,
}


def make_envs(
    env: "str | Callable[..., Any] | TensorEnv",
    num_envs: int = 1,
    seed: int | None = None,
    *,
    vectorize: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: wrapping.Wrappers = None,
    num_agents: int | None = None,
    replay: bool | int | None = None,
    **options: object,
) -> BaseVectorEnv:
    """Make `num_envs` copies of an env.

    Args:
        env: A Gymnasium id, `"envpool:Pong-v5"` (an id that only envpool has needs no prefix),
            `"atari:ALE/Pong-v5"` for that game preprocessed, `"tensor:CartPole-v1"`, a subclass of
            `TensorEnv` or an instance to copy, or a function that makes an env. If the function
            has such a parameter, it gets `vector_index` (its env's number), `worker_index` (its
            rollout worker's, or 0) or `num_envs`. If it makes a whole vector env, that is returned.
        seed: Env `i` gets `seed + i`. envpool's envs get scattered seeds, and the rows of a tensor
            env share one stream.
        vectorize: `"dummy"` (the default), `"subprocess"`, `"shmem"` or `"ray"`.
        env_kwargs: Keywords for whatever makes the env.
        wrappers: Go around each env, the first innermost. Each is a function of an env, a name
            such as `"module:Name"`, or a dict with either under `"wrapper"` beside its keywords.
        num_agents: Each env is then a PettingZoo env, in which the agents "agent_0", "agent_1", ...
            each play a copy of `env` inside its own `wrappers`.
        replay: Whether a resumed run may replay the open episode of an env whose state cannot be
            saved: by default in known simulators only. A number also caps the actions kept.
        **options: Keywords for the class that `vectorize` names. For a tensor env, `device` and
            `capture`.

    Raises:
        ValueError: If no env has that id, or an option has no effect on such an env.
    """
    num_envs = check_count("num_envs", num_envs)
    num_agents = check_optional_count("num_agents", num_agents)
    rows.spread_seed(seed, range(num_envs))
    if vectorize is not None and vectorize not in _VECTORIZERS:
        raise ValueError(f"vectorize must be one of {list(_VECTORIZERS)}, got {vectorize!r}.")
    if not isinstance(env_kwargs, dict | None):
        raise TypeError(f"env_kwargs must be a dict, got {env_kwargs!r}.")
    kwargs, around = dict(env_kwargs or {}), wrapping.resolve(wrappers)
    unused = [*options, *["vectorize"] * (vectorize is not None)]
    make: functools.partial[Any]
    env = tensor_ids.as_maker(env)
    if isinstance(env, str) and tensor_ids.is_id(env):
        env = functools.partial(tensor_ids.making().tensor_env, env)
    if atari_ids.is_id(env):
        if any(each.func is gymnasium.wrappers.AtariPreprocessing for each in around):
            raise ValueError(
                f"{env} is preprocessed already. Leave out AtariPreprocessing or the prefix."
            )
        if num_agents is not None and (kwargs.get("episodic_life") or kwargs.get("reward_clip")):
            raise ValueError(
                "With num_agents, records could not report whole unclipped games. Set "
                "episodic_life and reward_clip to False in env_kwargs, or use num_envs."
            )
        make = functools.partial(atari.make, atari_ids.spec(env), **kwargs)
    elif isinstance(env, str):
        if (task := envpool_task(env)) is not None:
            remedy = " Set batch_size or num_threads in env_kwargs."
            _refuse_for_vector(f"envpool's {task}", around, num_agents, unused, remedy)
            pool = _make_pool(task, num_envs, seed, kwargs)
            pool._seed_spaces(seed)
            return as_vector_env(pool, replay)
        # A spec travels with its entry point, so a new process need not know the id.
        spec = _find_spec(env)
        if getattr(spec, "entry_point", env) is None:
            _refuse_for_vector(env, around, num_agents, unused)
            return _adopt(gymnasium.make_vec(spec, num_envs, **kwargs), seed, replay)
        if atari_ids.is_raw(env):
            atari.check_raw_keywords(env, kwargs)
        make = functools.partial(gymnasium.make, spec, **kwargs)
    elif callable(env):
        for name, value in (("num_envs", num_envs), ("worker_index", 0)):
            if takes_keyword(env, name) and name not in getattr(env, "keywords", ()):
                kwargs.setdefault(name, value)
        make = functools.partial(env, **kwargs)
    else:
        raise TypeError(
            f"make_envs takes an id or a function that makes an env, got {env!r}. For an env of "
            "your own, pass its class or `lambda: MyEnv(...)`."
        )
    if around:
        inner = functools.partial(make.func, *make.args)
        make = functools.partial(wrapping.make_wrapped, inner, around, **make.keywords)
    if num_agents is not None:
        inner = functools.partial(make.func, *make.args)
        make = functools.partial(copies.AgentCopies, inner, num_agents, **make.keywords)
    cls = _VECTORIZERS[vectorize or "dummy"]
    makers: list[Callable[..., Any]] = [make] * num_envs
    if takes_keyword(env, "vector_index"):
        makers = [functools.partial(make, vector_index=i) for i in range(num_envs)]
    try:
        if cls is DummyVectorEnv and callable(env):
            first = makers[0]()
            if tensor_ids.is_tensor_env(first):
                return _adopt(
                    tensor_ids.making().vector_env(first, num_envs, options), seed, replay
                )
            if is_vector_env(first):
                _refuse_for_vector(getattr(env, "__name__", "The env"), around, num_agents, unused)
                return _adopt(first, seed, replay)
            makers[0] = functools.partial(lambda **_: first, **kwargs)  # A host reads those.
        _check_options(cls, options)
        envs = cls(makers, replay=replay, **options)
    except Exception as error:
        _hide_secrets(error, [kwargs, *(each.keywords for each in around)])
        raise
    if seed is not None:
        envs.seed(seed)
    return envs


def _check_options(cls: type, options: dict[str, object]) -> None:
    known = list(inspect.signature(cls).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"{cls.__name__} has no option {unknown[0]!r}; it has {', '.join(known)}. Choose the "
            "class with vectorize=, and put the env's own settings in env_kwargs."
        )


def _hide_secrets(error: BaseException | None, keywords: list[dict[str, Any]]) -> None:
    """Gymnasium's own errors print all keywords."""
    secrets = find_secrets(keywords)
    while error is not None and secrets:
        error.args = tuple(hide(error.args, secrets))
        if hasattr(error, "__notes__"):
            error.__notes__ = hide(error.__notes__, secrets)
        error = error.__cause__ or error.__context__


def registered_spec(name: str) -> EnvSpec | None:
    """Gymnasium's entry for an id or, if that has no version, for the newest."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _find_spec(name: str) -> Any:
    """The spec that an id names, or the id itself if it is left to Gymnasium to find."""
    module, _, name_alone = name.rpartition(":")
    if name not in gymnasium.registry and module:
        importlib.import_module(module)
    spec = registered_spec(name_alone)
    return spec if spec and (spec.id == name or spec.entry_point is None) else name


def _refuse_for_vector(
    name: str, wrappers: object, num_agents: int | None, options: list[str], remedy: str = ""
) -> None:
    if num_agents is not None:
        raise copies.refusal(name)
    if wrappers:
        raise wrapping.refusal(name)
    if options:
        raise ValueError(
            f"{name} is vectorised by itself, so it takes no {', '.join(options)}. Leave that "
            f"out.{remedy}"
        )


def _adopt(made: object, seed: int | None, replay: bool | int | None) -> BaseVectorEnv:
    envs = as_vector_env(made, replay)
    if isinstance(envs, PoolVectorEnv) and envs is not made:
        envs._seed_spaces(seed)  # A pool keeps the seeds that it was made with.
    elif seed is not None:
        envs.seed(seed)
    return envs


def takes_keyword(env: object, name: str) -> bool:
    """Whether an env's function has a parameter of that name."""
    try:
        return callable(env) and name in inspect.signature(env).parameters
    except (TypeError, ValueError):  # some built-in callables have no signature
        return False


def envpool_task(name: str) -> str | None:
    """The envpool task that an id names, or None if it is Gymnasium's."""
    atari_ids.register(name)
    prefixed = name.startswith(ENVPOOL)
    versionless = {spec.id.rpartition("-v")[0] for spec in gymnasium.registry.values()}
    # With any other prefix, Gymnasium imports the module that registers the id.
    if not prefixed and (name in gymnasium.registry or name in versionless or ":" in name):
        return None
    task = name.removeprefix(ENVPOOL)
    search = prefixed or importlib.util.find_spec("envpool") is not None
    tasks = require("envpool", "envpool", repr(name)).list_all_envs() if search else []
    if task in tasks:
        return task
    known = {each.lower(): each for each in [*tasks, *([] if prefixed else gymnasium.registry)]}
    nearest = difflib.get_close_matches(task.lower(), known, n=3)
    raise ValueError(
        f"No env has the id {name!r}."
        + offer(ENVPOOL * prefixed + known[each] for each in nearest)
        + ("" if search else f" If it is one of envpool's, such as Atari's, {advice('envpool')}.")
    )


def envpool_module(task: str) -> str:
    """The module of envpool that has the task, such as "envpool.atari"; "" if none has."""
    if importlib.util.find_spec("envpool") is None:
        return ""
    specs = importlib.import_module("envpool.registration").registry.specs
    return specs[task][0] if task in specs else ""


def _make_pool(task: str, num_envs: int, seed: int | None, kwargs: dict[str, Any]) -> PoolVectorEnv:
    if taken := sorted(kwargs.keys() & {"num_envs", "seed", "env_seed"}):
        raise ValueError(f"Give {taken[0]} as num_envs= or seed= of make_envs, not in env_kwargs.")
    if "batch_size" in kwargs:
        size = kwargs["batch_size"] = check_count("batch_size", kwargs["batch_size"], least=0)
        if size > num_envs:
            raise ValueError(f"batch_size is {size}, but num_envs is {num_envs}.")

    def make(seeds: list[int]) -> Pool:
        envpool = importlib.import_module("envpool")
        return envpool.make_gymnasium(task, num_envs=num_envs, seed=seeds, **kwargs)

    return PoolVectorEnv(make(pool_seeds(seed, num_envs)), remake=make)

"""Vector envs from an id or a function."""

import difflib
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium

from rlkit.checks import check_count
from rlkit.env import rows, wrapping
from rlkit.env.adapting import as_vector_env
from rlkit.env.backends.dummy import DummyVectorEnv
from rlkit.env.backends.foreign_vector import PoolVectorEnv, pool_seeds
from rlkit.env.backends.remote import RayVectorEnv
from rlkit.env.backends.subproc import ShmemVectorEnv, SubprocVectorEnv
from rlkit.env.foreign import is_vector_env
from rlkit.env.vector import BaseVectorEnv
from rlkit.extras import advice, require
from rlkit.redaction import find_secrets, hide
from rlkit.spelling import offer

_PREFIX = "envpool:"
_VECTORIZERS: dict[str, Any] = {
    "dummy": DummyVectorEnv,
    "subprocess": SubprocVectorEnv,
    "shmem": ShmemVectorEnv,
    "ray": RayVectorEnv,
}


def make_envs(
    env: str | Callable[..., Any],
    num_envs: int = 1,
    seed: int | None = None,
    *,
    vectorize: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: wrapping.Wrappers = None,
    replay: bool | int | None = None,
    **options: Any,
) -> BaseVectorEnv:
    """Make `num_envs` copies of an env.

    `env` is a Gymnasium id, `"envpool:Pong-v5"` (an id that only envpool has needs no prefix), or
    a function that makes an env; `env_kwargs` go to whichever makes it. `vectorize` is `"dummy"`
    (the default), `"subprocess"`, `"shmem"` or `"ray"`, and `options` go to that class; envpool
    vectorises by itself. A function with a parameter `vector_index` gets its env's number, and one
    with `worker_index` that of its rollout worker, or 0. A function may also make a whole vector
    env, which is then returned as it is; it gets `num_envs` if it has such a parameter.

    `wrappers` go around each env, the first innermost. Each is a function of an env, a name such
    as `"module:Name"`, or a dict with either under `"wrapper"` beside its keywords.

    Where an env's state cannot be saved by value, a resumed run replays the actions of its open
    episode, if it is a known simulator. `replay=True` allows that for any env and `False` for none;
    a number allows it too, and caps how many actions are kept.
    """
    num_envs = check_count("num_envs", num_envs)
    rows.spread_seed(seed, range(num_envs))
    if vectorize is not None and vectorize not in _VECTORIZERS:
        raise ValueError(f"vectorize must be one of {list(_VECTORIZERS)}, got {vectorize!r}.")
    if not isinstance(env_kwargs, dict | None):
        raise TypeError(f"env_kwargs must be a dict, got {env_kwargs!r}.")
    kwargs = dict(env_kwargs or {})
    around = wrapping.resolve(wrappers)
    if isinstance(env, str):
        if (task := envpool_task(env)) is not None:
            if around:
                raise wrapping.refusal(f"envpool's {task}")
            _refuse_for_pool(task, vectorize, replay, options)
            return _make_pool(task, num_envs, seed, kwargs)
        # A spec travels with its entry point, so a new process need not know the id.
        spec = _find_spec(env)
        if getattr(spec, "entry_point", env) is None:
            if around:
                raise wrapping.refusal(env)
            _refuse_for_vector(env, vectorize, options)
            return _adopt(gymnasium.make_vec(spec, num_envs, **kwargs), seed, replay)
        make = functools.partial(gymnasium.make, spec, **kwargs)
    elif callable(env):
        if takes_keyword(env, "num_envs") and "num_envs" not in getattr(env, "keywords", ()):
            kwargs = {"num_envs": num_envs, **kwargs}
        make = functools.partial(env, **kwargs)
    else:
        raise TypeError(
            f"make_envs takes an id or a function that makes an env, got {env!r}. For an env of "
            "your own, pass its class or `lambda: MyEnv(...)`."
        )
    if around:
        inner = functools.partial(make.func, *make.args)
        make = functools.partial(wrapping.make_wrapped, inner, around, **make.keywords)
    cls = _VECTORIZERS[vectorize or "dummy"]
    known = list(inspect.signature(cls).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"{cls.__name__} has no option {unknown[0]!r}; it has {', '.join(known)}. Choose the "
            "class with vectorize=, and put the env's own settings in env_kwargs."
        )
    makers: list[Callable[..., Any]] = [make] * num_envs
    if takes_keyword(env, "worker_index") and "worker_index" not in getattr(env, "keywords", ()):
        makers = [functools.partial(make, **{"worker_index": 0, **kwargs})] * num_envs
    if takes_keyword(env, "vector_index"):
        makers = [functools.partial(each, vector_index=i) for i, each in enumerate(makers)]
    try:
        if cls is DummyVectorEnv and callable(env):
            first = makers[0]()
            if is_vector_env(first):
                _refuse_for_vector(env, vectorize, options)
                return _adopt(first, seed, replay)
            makers[0] = functools.partial(lambda **_: first, **kwargs)  # A host reads those.
        envs = cls(makers, replay=replay, **options)
    except Exception as error:
        _hide_secrets(error, kwargs)
        raise
    if seed is not None:
        envs.seed(seed)
    return envs


def _hide_secrets(error: BaseException | None, kwargs: dict[str, Any]) -> None:
    """Gymnasium's own errors print all keywords."""
    secrets = find_secrets(kwargs)
    while error is not None and secrets:
        error.args = tuple(hide(error.args, secrets))
        if hasattr(error, "__notes__"):
            error.__notes__ = hide(error.__notes__, secrets)
        error = error.__cause__ or error.__context__


def _find_spec(name: str) -> Any:
    """The spec that an id names, or the id itself if it is left to Gymnasium to find."""
    module, _, name_alone = name.rpartition(":")
    if name not in gymnasium.registry and module:
        importlib.import_module(module)
    versions = [s for s in gymnasium.registry.values() if s.id.rpartition("-v")[0] == name_alone]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    spec = gymnasium.registry.get(name_alone, newest)
    return spec if spec and (spec.id == name or spec.entry_point is None) else name


def _refuse_for_vector(env: Any, vectorize: str | None, options: dict[str, Any]) -> None:
    if vectorize is not None or options:
        raise ValueError(
            f"{getattr(env, '__name__', 'The env')} is vectorised by itself, so it takes no "
            f"{', '.join(options) or 'vectorize'}. Leave that out."
        )


def _adopt(made: Any, seed: int | None, replay: bool | int | None) -> BaseVectorEnv:
    envs = as_vector_env(made, replay)
    if isinstance(envs, PoolVectorEnv) and envs is not made:
        envs.seed_spaces(seed)  # A pool keeps the seeds that it was made with.
    elif seed is not None:
        envs.seed(seed)
    return envs


def takes_keyword(env: Any, name: str) -> bool:
    """Whether an env's function has a parameter of that name."""
    try:
        return callable(env) and name in inspect.signature(env).parameters
    except (TypeError, ValueError):  # some built-in callables have no signature
        return False


def envpool_task(name: str) -> str | None:
    """The envpool task that an id names, or None if it is Gymnasium's."""
    prefixed = name.startswith(_PREFIX)
    versionless = {spec.id.rpartition("-v")[0] for spec in gymnasium.registry.values()}
    # With any other prefix, Gymnasium imports the module that registers the id.
    if not prefixed and (name in gymnasium.registry or name in versionless or ":" in name):
        return None
    task = name.removeprefix(_PREFIX)
    search = prefixed or importlib.util.find_spec("envpool") is not None
    tasks = require("envpool", "envpool", repr(name)).list_all_envs() if search else []
    if task in tasks:
        return task
    known = {each.lower(): each for each in [*tasks, *([] if prefixed else gymnasium.registry)]}
    nearest = difflib.get_close_matches(task.lower(), known, n=3)
    raise ValueError(
        f"No env has the id {name!r}."
        + offer(_PREFIX * prefixed + known[each] for each in nearest)
        + ("" if search else f" If it is one of envpool's, such as Atari's, {advice('envpool')}.")
    )


def _refuse_for_pool(task: str, vectorize: Any, replay: Any, options: dict[str, Any]) -> None:
    if vectorize is not None or options:
        raise ValueError(
            f"envpool runs {task} in threads of its own, so it takes no "
            f"{', '.join(options) or 'vectorize'}. Leave that out, and set batch_size or "
            "num_threads in env_kwargs."
        )
    if replay is not None and replay is not False:
        raise ValueError(
            f"replay={replay!r} has no effect: envpool's {task} cannot be replayed, so a resumed "
            "run restarts its open episodes. Leave replay out."
        )


def _make_pool(task: str, num_envs: int, seed: Any, kwargs: dict[str, Any]) -> BaseVectorEnv:
    if taken := sorted(kwargs.keys() & {"num_envs", "seed", "env_seed"}):
        raise ValueError(f"Give {taken[0]} as num_envs= or seed= of make_envs, not in env_kwargs.")
    if "batch_size" in kwargs:
        kwargs["batch_size"] = check_count("batch_size", kwargs["batch_size"], least=0)
        if kwargs["batch_size"] > num_envs:
            raise ValueError(f"batch_size is {kwargs['batch_size']}, but num_envs is {num_envs}.")

    def make(seeds: list[int]) -> Any:
        envpool = importlib.import_module("envpool")
        return envpool.make_gymnasium(task, num_envs=num_envs, seed=seeds, **kwargs)

    envs = PoolVectorEnv(make(pool_seeds(seed, num_envs)), remake=make)
    envs.seed_spaces(seed)
    return envs

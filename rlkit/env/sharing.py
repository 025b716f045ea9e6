"""Tells when two envs are, or wrap, the same object."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import gymnasium

from rlkit.env.copies import AgentCopies
from rlkit.env.layers import layers_of


class SharedEnvError(ValueError):
    """One env object was given for two uses at once. It is the user's, so it is left open."""


def _parts_of(env: object) -> Iterator[Any]:
    """Every wrapper, vector env and single env that `env` has in this process."""
    layers = layers_of(env)
    yield from layers
    if isinstance(layers[-1], gymnasium.vector.SyncVectorEnv):
        members = layers[-1].envs
    elif isinstance(layers[-1], AgentCopies):
        members = list(layers[-1].envs.values())
    else:
        members = [host.env for host in getattr(layers[-1], "__dict__", {}).get("_hosts", ())]
    for member in members:
        yield from _parts_of(member)


def check_apart(env: object, training_env: object) -> None:
    """Refuse an env to evaluate on that has a part in common with the one that is trained on."""
    in_training = {id(part) for part in _parts_of(training_env)}
    if shared := [part for part in _parts_of(env) if id(part) in in_training]:
        raise SharedEnvError(
            f"Evaluation needs envs of its own, but got the {type(shared[-1]).__name__} object "
            "that the run trains on: resetting it would change the run. Have the env's function "
            "make a new env at each call, give a second one as eval_env, or set eval_every=None."
        )


def kept_apart(make: Callable[..., Any], training_env: object) -> Callable[..., Any]:
    """`make`, refusing a training env before anything can seed, reset or close it."""

    @functools.wraps(make, updated=())
    def checked(*args: object, **kwargs: object) -> Any:
        env = make(*args, **kwargs)
        check_apart(env, training_env)
        return env

    vars(checked)["keywords"] = getattr(make, "keywords", {})
    return checked


class _Closable(Protocol):
    def close(self) -> None: ...


def closing_unless_shared(envs: _Closable) -> Callable[..., None]:
    """For `ExitStack.push`: closes the envs after any failure but a `SharedEnvError`."""

    def close(kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, SharedEnvError):
            envs.close()

    return close

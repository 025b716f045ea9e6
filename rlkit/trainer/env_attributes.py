"""Assigns an attribute of a run's training envs, wherever they are."""

from functools import partial
from typing import Any

from rlkit.env.backends.facade import as_vector_env
from rlkit.env.state import is_plain
from rlkit.redaction import holds_secret


def check(name: str, value: Any) -> None:
    """The envs' snapshots keep only plain values, and no secrets."""
    if not isinstance(name, str):
        raise TypeError(f"The attribute's name must be a string, not {name!r}.")
    if not is_plain(value):
        raise TypeError(
            f"{name} is saved with the run, so it must be a number, a text or an array, or a list "
            f"or dict of them, not a {type(value).__name__}."
        )
    if holds_secret(value, name):
        raise ValueError(f"{name} looks like a secret, which is never saved. Use env_kwargs.")


def assign(collector: Any, name: str, value: Any) -> None:
    if collector is None:
        raise ValueError("This run learns from a dataset alone, so it has no envs to change.")
    check(name, value)
    if hasattr(collector.env, "foreach_worker"):
        collector.env.foreach_worker(partial(_assign_in_worker, name, value))
    else:
        _assign(as_vector_env(collector.env), name, value)


def _assign_in_worker(name: str, value: Any, worker: Any) -> None:
    _assign(worker.envs, name, value)


def _assign(envs: Any, name: str, value: Any) -> None:
    try:
        envs.get_env_attr(name)
    except AttributeError as error:
        raise AttributeError(
            f"The envs have no attribute {name!r}, so nothing would read it. Check the name, or "
            "give it a first value in the env's __init__."
        ) from error
    envs.set_env_attr(name, value)

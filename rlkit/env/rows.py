"""Conversion between what single envs take and return (rows) and columns."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rlkit.checks import check_count
from rlkit.spaces import Columns, Fault, is_nested, object_array, stack, tree_map, unstack
from rlkit.spaces.action import MASK_KEYS

# Info keys that allow something, so that an env which leaves one out forbids nothing.
PERMISSIONS = (*MASK_KEYS, "training_enabled")
# The info key that marks a row as the first observation of an env whose episode was lost.
RESTARTED = "env_restarted"
# Those by which an Atari game gives its unclipped reward, and says that it has only lost a life.
SCORE, LIFE_LOST = "atari_score", "atari_life_lost"

Transition = tuple[Any, Any, Any, Any, Any]
"""One env's observation, reward, terminated, truncated and info."""

_NUMBERS = (int, float, np.number, np.bool_)
_IMMUTABLE = (*_NUMBERS, str, bytes, type(None))


def detach(value: object, *, objects: bool = False) -> Any:
    """Copy arrays and containers, which envs reuse; other objects too if `objects` is set."""
    if isinstance(value, np.ndarray) and not (objects and value.dtype.hasobject):
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return {
            key: item if isinstance(item, _IMMUTABLE) else detach(item, objects=objects)
            for key, item in value.items()
        }
    if type(value) is list or type(value) is tuple:
        return type(value)([detach(item, objects=objects) for item in value])
    if type(value) is spaces.GraphInstance:
        return spaces.GraphInstance(*[detach(part, objects=objects) for part in value])
    if objects or isinstance(value, set | bytearray) or hasattr(value, "__array__"):
        return copy.deepcopy(value)
    return value


def stack_public(observations: Sequence[Any]) -> np.ndarray:
    """Observations as users get them: one array, of objects if they are dicts or do not stack."""
    first = observations[0] if len(observations) else None
    if isinstance(first, tuple) and len({getattr(p, "dtype", type(p)) for p in first}) > 1:
        return object_array(observations)  # One array would give all parts one dtype.
    if isinstance(first, (*_NUMBERS, np.ndarray, list, tuple)):
        return stack(observations)
    return object_array(observations)


def public_rows(
    obs: Columns, info: dict[str, Columns], space: spaces.Space | None
) -> tuple[np.ndarray, np.ndarray]:
    """Columns of observations in `space` and of infos as users get them, with an item per env."""
    if isinstance(obs, dict):
        obs = stack_public(unstack(obs, space))
    return obs, object_array(unstack(info))


def stack_rewards(rewards: Sequence[Any], ids: Sequence[int]) -> np.ndarray:
    try:
        return np.array(rewards, np.float64)
    except (TypeError, ValueError):
        raise ValueError(
            f"Envs {list(ids)} returned the rewards {list(rewards)}. Each must be a number, or "
            "all must be vectors of one length."
        ) from None


def stack_infos(infos: Sequence[dict[Any, Any]], gap: bool = False) -> dict[str, Any]:
    """One column per key. A gap is zero or None, but true under the keys of `PERMISSIONS`."""
    if len(infos) == 1:
        return {
            str(key): np.array((value,)) if isinstance(value, _NUMBERS) else _column([value], gap)
            for key, value in infos[0].items()
        }
    keys = {key: None for info in infos for key in info}
    return {str(k): _column([x.get(k) for x in infos], gap or k in PERMISSIONS) for k in keys}


def gaps_in(infos: Sequence[dict[Any, Any] | None], key: str) -> np.ndarray:
    """Flags the infos for which `stack_infos` fills a gap under `key`."""
    return np.array([(info or {}).get(key) is None for info in infos], bool)


def _column(values: list[Any], gap: bool) -> Columns:
    first = values[0]
    if isinstance(first, _NUMBERS) and len(set(map(type, values))) == 1:
        return np.array(values)
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, dict) for value in given):
        return stack_infos([value or {} for value in values], gap)
    if given and all(isinstance(value, (*_NUMBERS, np.ndarray, list, tuple)) for value in given):
        try:
            numbers = np.array(given)
        except (ValueError, TypeError):
            return object_array(values)
        if numbers.dtype.kind in "biufc":
            if len(given) == len(values):
                return numbers
            column = np.full((len(values), *numbers.shape[1:]), gap, numbers.dtype)
            column[[value is not None for value in values]] = numbers
            return column
    return object_array(values)


def flatten(
    rows: dict[str, Columns],
    count: int,
    signature: list[object],
    values: list[np.ndarray],
    prefix: str = "",
) -> None:
    """Append the arrays of `rows` to `values`, and their keys, dtypes and shapes to `signature`.

    Raises:
        ValueError: If an array has not `count` rows.
    """
    for key, value in rows.items():
        if type(value) is dict:
            signature += (key, len(value))
            flatten(value, count, signature, values, f"{prefix}{key}.")
        elif (shape := value.shape) and shape[0] == count:
            signature += (key, value.dtype, shape[1:])
            values.append(value)
        else:
            raise ValueError(
                f"{prefix + key!r} has shape {shape}, but needs {count} row(s), one per id."
            )


def split_actions(actions: Columns, space: spaces.Space | None) -> list[Any]:
    """One action per env. Each is a copy, since some envs change their action in place."""
    if type(actions) is np.ndarray:
        if actions.ndim == 1 and actions.dtype.kind == "i":
            # Envs check and compare Python integers several times faster than NumPy's.
            return actions.tolist()
        if actions.ndim and actions.dtype != object:
            # Iterating over an array ends by raising an IndexError, which is slow.
            return [*map(actions.copy().__getitem__, range(len(actions)))]
    if is_nested(actions):
        return unstack(tree_map(detach, actions), space)
    try:
        return [detach(action) for action in actions]
    except TypeError:
        raise TypeError(f"Expected one action per env, got {actions!r}.") from None


def splitter(actions: Columns, space: spaces.Space | None) -> Callable[[], list[Any]]:
    """`split_actions` for arrays that are filled again and again."""
    is_integers = type(actions) is np.ndarray and actions.ndim == 1 and actions.dtype == np.int64
    return actions.data.tolist if is_integers else partial(split_actions, actions, space)


def check_ids(ids: ArrayLike | None, num_envs: int) -> list[int]:
    """The env ids that a caller named with None (all), an integer or a sequence of integers."""
    if ids is None:
        return list(range(num_envs))
    array = np.atleast_1d(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"Env ids must be integers, got {ids!r}. For a boolean mask, pass np.flatnonzero(mask)."
        )
    listed = array.tolist()
    if listed and not 0 <= min(listed) <= max(listed) < num_envs:
        raise IndexError(f"Env ids must be from 0 to {num_envs - 1}, got {listed}.")
    if len(set(listed)) != len(listed):
        raise ValueError(f"Each env may be named only once, got the ids {listed}.")
    return listed


def fault_error(fault: Fault, env: int, when: str = "", advice: str = "") -> ValueError:
    """What a collector raises for a row that no policy can learn from."""
    return fault.error_type(
        f"env {env} returned {fault.message}{when}. That step was not stored and no weights were "
        f"changed; the next collect restarts the open episodes.{advice}"
    )


def count_error(actions: int, envs: int) -> ValueError:
    return ValueError(f"Got {actions} actions for {envs} envs. Give one action per env id.")


def spread_seed(seed: int | Sequence[int | None] | None, ids: Sequence[int]) -> list[int | None]:
    """One seed per id: `seed + id` for an integer, so that no two envs run the same episodes."""
    if seed is None:
        return [None] * len(ids)
    if isinstance(seed, int) or np.asarray(seed, object).ndim == 0:
        first = check_count("seed", seed, 0)
        return [first + env_id for env_id in ids]
    if len(seed) != len(ids):
        counts = f"{len(seed)} seeds for {len(ids)} envs"
        raise ValueError(f"Got {counts}. Give one each, or one integer.")
    return [None if each is None else check_count("Each seed", each, 0) for each in seed]

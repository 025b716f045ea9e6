"""`policy.act`: raw observations in, one or a batch, and env actions out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rlkit.data.batch.core import Batch, wrap
from rlkit.data.transforms import Transforms, normalized, warn_if_normalized
from rlkit.errors import NonFiniteError, UnsupportedSpaceError
from rlkit.policy.acting.step import ActingStep, as_columns, no_previous
from rlkit.spaces import ActionCodec, Columns, stack, take, tree_map, unstack
from rlkit.spaces.action import MASK_KEYS
from rlkit.spaces.columns import entries, keyed, pick, walk

if TYPE_CHECKING:
    from rlkit.policy.base import BasePolicy


def _with_rows(value: Any, single: bool) -> Columns:
    return tree_map(lambda leaf: leaf[None], as_columns(value)) if single else as_columns(value)


def _observations(policy: BasePolicy, obs: Any) -> tuple[Columns, int, bool]:
    """Columns, their number of rows, and whether `obs` was a single observation."""
    space = policy.observation_space
    if space is None:
        return stack([obs]), 1, True
    path, leaf = next(walk(space))
    try:
        obs = as_columns(keyed(obs, space))
        first = pick(obs, path)
        single = first.ndim <= len(leaf.shape or ())
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"act needs an observation of {space}, or a batch of them, not {obs!r:.200}. "
            "Mind that `env.reset()` returns a pair: the observation and its info."
        ) from error
    obs, rows = _with_rows(obs, single), 1 if single else len(first)
    codec = policy.observation_codec
    if codec is not None:
        fault = codec.find_fault(obs)
        if fault is not None:
            error_type = NonFiniteError if fault.non_finite else ValueError
            raise error_type(
                f"act was given {fault.message}{f' in row {fault.row}' * (not single)}."
            )
        if not rows or any(len(values) != rows for values in codec.flatten(obs)):
            sizes = [len(values) for values in codec.flatten(obs)]
            raise ValueError(f"act needs the same, positive number of rows in each leaf: {sizes}.")
    return obs, rows, single


def _transforms(policy: BasePolicy) -> Transforms:
    transforms = policy.input_transforms.present()
    if obstacle := transforms.obstacle(getattr(policy, "previous_reward", False)):
        raise ValueError(
            f"This policy cannot act on raw inputs, since in training {obstacle}. Do the same to "
            "them and pass raw=False: within `with policy.input_transforms.lend(env)`, an env's "
            "wrappers use what was learnt. Or train with normalize_obs=True or an `encoder`."
        )
    return transforms


def _infos(info: Any, single: bool) -> Columns:
    if info is None:
        return {}
    listed = isinstance(info, list | tuple | np.ndarray)
    rows = list(info) if listed else [info]
    if not all(isinstance(row, dict | Batch) for row in rows) or (listed and single):
        raise TypeError(
            f"info must be the env's dict, or for a batch a list of them, not {info!r:.200}."
        )
    if listed or single:
        rows = [entries(row) for row in rows]
        keys = dict.fromkeys(key for row in rows for key in row)
        return {str(key): stack([row.get(key) for row in rows]) for key in keys}
    columns = as_columns(info)
    for key in MASK_KEYS:
        # Gymnasium's vector envs fill in zeros where an env gave no mask, and flag the others.
        if f"_{key}" in columns and isinstance(columns.get(key), np.ndarray):
            columns[key][~columns[f"_{key}"]] = None if columns[key].dtype == object else 1
    return columns


def _mask(policy: BasePolicy, obs: Columns, info: Columns, given: Any, single: bool) -> Any:
    try:
        codec = policy.action_codec or ActionCodec(policy.action_space, policy.mask_key, True)
    except UnsupportedSpaceError:
        return None
    if given is None:
        mask = codec.find_mask(obs, info)
    elif single or isinstance(given, list):
        mask = codec.read_mask(stack([given] if single else given), "mask")
    else:
        parts = dict(enumerate(given)) if isinstance(given, tuple) else given
        mask = codec.read_mask(as_columns(_keyed_parts(parts)), "mask")
    # An `info` with no mask in it is the env's word that nothing is forbidden.
    if mask is None and info is None and policy.has_actor and policy.actor.trained_with_masks:
        raise ValueError(
            "This policy was trained with action masks but act was given none, so its action could "
            "be illegal. Pass the env's info as info=, or the mask as mask=."
        )
    if mask is not None and (row := codec.find_blocked(mask)) is not None:
        raise ValueError(f"The action mask{f' of row {row}' * (not single)} forbids every action.")
    return mask


def _keyed_parts(value: Any) -> Any:
    return {str(key): part for key, part in value.items()} if isinstance(value, dict) else value


def _own_actions(codec: ActionCodec, act: Any, rows: int, single: bool) -> Columns:
    complaint = (
        f"prev_act must be an action in {codec.space} for each observation, not {act!r:.200}."
    )
    try:
        given = _with_rows(keyed(act, codec.space), single)
        own = codec.from_env(given)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(complaint) from error
    for leaf in codec.leaves:
        values = pick(own, leaf.path)
        raw = pick(given, leaf.path)
        fits = raw.shape == (rows, *leaf.shape) and raw.dtype.kind in "biuf"
        fits = fits and np.isfinite(values).all()
        if fits and leaf.kind != "box":
            counts = np.reshape(leaf.counts, leaf.shape) if leaf.kind == "choice" else 2
            fits = ((raw % 1 == 0) & (values >= 0) & (values < counts)).all()
        if not fits:
            raise ValueError(complaint)
    return own


def _previous(policy: BasePolicy, act: Any, rew: Any, rows: int, single: bool, going: bool) -> Any:
    zero_act, zero_rew = no_previous(policy, rows) if policy.has_actor else (None, None)
    for name, value, switch in (
        ("prev_act", act, "previous_action"),
        ("prev_rew", rew, "previous_reward"),
    ):
        if value is None and going and getattr(policy, switch, False):
            raise ValueError(f"This policy reads {name}, so after an episode's first step pass it.")
    if not policy.reads_previous:
        return None
    if act is not None:
        act = _own_actions(policy.action_codec, act, rows, single)
    if rew is not None:
        rew = np.asarray(rew, float).reshape(-1)
        if len(rew) != rows or not np.isfinite(rew).all():
            raise ValueError(f"prev_rew must hold {rows} finite reward(s), not {rew}.")
    return zero_act if act is None else act, zero_rew if rew is None else rew


def _state(policy: BasePolicy, state: Any, rows: int, single: bool) -> Any:
    if state is None or not policy.has_actor:
        return state
    expected = policy.actor.trunk.initial_state(rows)
    state = _with_rows(state, single) if isinstance(state, dict | Batch) else None
    shapes = {name: values.shape for name, values in expected.items()}
    if state is None or {name: np.shape(values) for name, values in state.items()} != shapes:
        stateful = expected or policy.reads_previous
        raise ValueError(
            "state must be None at the start of an episode, and afterwards what the last call of "
            f"act returned{' for these rows' if stateful else ', which for this policy is None'}."
        )
    if "memory" in state and not np.isfinite(state["memory"]).all():
        raise NonFiniteError("act was given a state that holds NaN or infinity.")
    return {name: state[name].astype(values.dtype) for name, values in expected.items()} or None


def act(
    evaluator: ActingStep,
    obs: Any,
    state: Any,
    mask: Any,
    info: Any,
    prev_act: Any,
    prev_rew: Any,
    details: bool,
    raw: bool,
) -> tuple[Any, ...]:
    policy: Any = evaluator.policy
    transforms = _transforms(policy) if raw else Transforms()
    obs, rows, single = _observations(policy, obs)
    if normalizers := transforms.of_observations:
        warn_if_normalized(obs, normalizers, "pass raw=False")
        obs = normalized(obs, normalizers)
    has_info, info = info is not None, _infos(info, single)
    mask = _mask(policy, obs, info if has_info else None, mask, single)
    if mask is not None and len(mask) != rows:
        raise ValueError(f"act was given {rows} observation(s) but {len(mask)} mask(s).")
    previous = _previous(policy, prev_act, prev_rew, rows, single, state is not None)
    previous = previous and (previous[0], transforms.clip(previous[1]))
    state = _state(policy, state, rows, single)
    extra = None
    if details:
        if not policy.acts_natively(False):
            raise TypeError(
                f"{type(policy).__name__} has its own forward or map_action, so act cannot know "
                "its log-probabilities and values. Call the policy itself for what it returns."
            )
        outputs = evaluator.run(obs, mask, state, previous, details=True)
        action, state = outputs.pop("env_act"), outputs.pop("state", None)
        extra = {"unscaled": outputs.pop("act"), **outputs}
    else:
        _, action, state, _ = evaluator.decide(obs, info, mask, state, previous, False)
    if state is None and policy.reads_previous:
        state = {}  # tells the next call that the episode goes on, so it must get the last step
    if single:
        action = unstack(action, policy.action_space)[0]
        state = take(state, 0) if policy.has_actor and state is not None else state
        extra = extra and take(extra, 0)
    else:
        action = _as_space(action, policy.action_space)
    return (action, state) if extra is None else (action, state, wrap(extra))


def _as_space(columns: Columns, space: Any) -> Any:
    """A batch of actions as Gymnasium's vector envs take it: tuples and dicts of arrays."""
    if not isinstance(columns, dict) or not hasattr(space, "spaces"):
        return columns
    if isinstance(space.spaces, tuple):
        return tuple(_as_space(columns[str(n)], part) for n, part in enumerate(space.spaces))
    return {key: _as_space(columns[str(key)], part) for key, part in space.spaces.items()}

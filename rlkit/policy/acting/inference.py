"""`policy.act`: raw observations in, one or a batch, and env actions out."""

from contextlib import suppress
from typing import Any, Protocol, cast

import numpy as np
from gymnasium import spaces

from rlkit.data.acting import Previous
from rlkit.data.batch.core import Batch, wrap
from rlkit.data.transforms import Transforms, normalized, warn_if_normalized
from rlkit.errors import NonFiniteError, UnsupportedSpaceError
from rlkit.policy.acting.step import ActingStep, Policy, as_columns, no_previous
from rlkit.spaces import (
    ActionCodec,
    Columns,
    Fault,
    ObservationError,
    Padder,
    stack,
    take,
    tree_map,
    unstack,
)
from rlkit.spaces.columns import as_space, entries, keyed, pick, walk
from rlkit.spaces.given import as_rows, is_single
from rlkit.spaces.masks import COUNTED, MASK_KEYS, MASKED


class _Policy(Policy, Protocol):
    observation_space: spaces.Space | None

    @property
    def padder(self) -> Padder | None: ...


class Request:
    """One call of `BasePolicy.act`. It checks the arguments, and makes columns of them."""

    obs: Columns

    def __init__(self, policy: _Policy, obs: object, info: object, mask: object, raw: bool) -> None:
        self.policy, self.rows, self.single = policy, 1, True
        self.transforms = policy.input_transforms.present() if raw else Transforms()
        if obstacle := self.transforms.obstacle(getattr(policy, "previous_reward", False)):
            raise ValueError(
                f"This policy cannot act on raw inputs, since in training {obstacle}. Do the same "
                "to them and pass raw=False: within `with policy.input_transforms.lend(env)`, an "
                "env's wrappers use what was learnt. Or train with normalize_obs=True or an "
                "`encoder`."
            )
        self._read_obs(obs)
        if normalizers := self.transforms.of_observations:
            warn_if_normalized(self.obs, normalizers, "pass raw=False")
            self.obs = normalized(self.obs, normalizers)
        self.info = None if info is None else self._info(info)
        self.mask = self._mask(mask)

    def answer(self, step: ActingStep, state: Any, previous: Previous, details: bool) -> tuple:
        """Act by a step that stands in for the policy."""
        policy, obs, mask = self.policy, self.obs, self.mask
        state, extra = self._state(state), None
        if not details:
            _, action, state, _ = step.decide(obs, self.info or {}, mask, state, previous, False)
        elif policy.acts_natively(False):
            outputs = step.run(obs, mask, state, previous, details=True)
            action, state = outputs.pop("env_act"), outputs.pop("state", None)
            extra = {"unscaled": outputs.pop("act"), **outputs}
        else:
            raise TypeError(
                f"{type(policy).__name__} has its own forward or map_action, so act cannot know "
                "its log-probabilities and values. Call the policy itself for what it returns."
            )
        if state is None and policy.reads_previous:
            state = {}  # tells the next call that the episode goes on, so it must get the last step
        if self.single:
            action = unstack(action, policy.action_space)[0]
            state = take(state, 0) if policy.has_actor else state
            extra = extra and take(extra, 0)
        else:
            action = as_space(action, policy.action_space)
        return (action, state) if extra is None else (action, state, wrap(extra))

    def _read_obs(self, obs: object) -> None:
        if (space := self.policy.observation_space) is None:
            self.obs = stack([obs])
            return
        codec, padder = self.policy.acting_codec, self.policy.padder
        path, leaf = next(walk(space if codec is None else codec.space))
        try:
            if padder is None:
                columns = as_columns(keyed(obs, space))
                self.single = pick(columns, path).ndim <= len(leaf.shape or ())
                self.obs = self._with_rows(columns)
                self.rows = len(pick(self.obs, path))
            else:
                self._read_padded(keyed(obs, space), padder)
        except ObservationError as error:
            raise self._explained(error.fault) from None
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                f"act needs an observation of {space}, or a batch of them, not {obs!r:.200}. "
                "Mind that `env.reset()` returns a pair: the observation and its info."
            ) from error
        if codec is None:
            return
        if fault := codec.find_fault(self.obs):
            raise self._explained(fault)
        sizes = [len(values) for values in codec.flatten(self.obs)]
        if not self.rows or set(sizes) != {self.rows}:
            raise ValueError(f"act needs the same, positive number of rows in each leaf: {sizes}.")

    def _read_padded(self, obs: Columns, padder: Padder) -> None:
        codec, whole = padder.observations, self.policy.observation_codec or padder.observations
        self.single = is_single(obs, codec)
        raw = as_rows(obs, whole, self.single, self._with_rows)
        padded = codec.pad(raw, padder.widths)
        if whole is not codec:
            with suppress(ObservationError):  # Only a value needs what is left.
                padded = whole.pad(padded, padder.widths)
        self.obs = raw if padder.keeps_raw else padded
        self.rows = len(pick(padded, codec.leaves[0].path))

    def _explained(self, fault: Fault) -> ValueError:
        row = "" if self.single else f" in row {fault.row}"
        return fault.error_type(f"act was given {fault.message}{row}.")

    def _with_rows(self, value: object) -> Columns:
        columns = as_columns(value)
        return tree_map(lambda leaf: leaf[None], columns) if self.single else columns

    def _info(self, info: Any) -> dict[str, Columns]:
        listed = isinstance(info, list | tuple | np.ndarray)
        rows = list(info) if listed else [info]
        if not all(isinstance(row, dict | Batch) for row in rows) or (listed and self.single):
            raise TypeError(
                f"info must be the env's dict, or for a batch a list of them, not {info!r:.200}."
            )
        if listed or self.single:
            rows = [entries(row) for row in rows]
            keys = dict.fromkeys(key for row in rows for key in row)
            return {str(key): stack([row.get(key) for row in rows]) for key in keys}
        columns: dict[str, Columns] = as_columns(info)
        for key in MASK_KEYS:
            # Gymnasium's vector envs fill in zeros where an env gave no mask, and flag the others.
            if f"_{key}" in columns and isinstance(columns.get(key), np.ndarray):
                columns[key][~columns[f"_{key}"]] = None if columns[key].dtype == object else 1
        return columns

    def _mask(self, given: Any) -> np.ndarray | None:
        policy = self.policy
        try:
            codec = policy.action_codec or ActionCodec(policy.action_space, policy.mask_key, True)
        except UnsupportedSpaceError:
            return None
        mask: np.ndarray | None
        if codec.picks and policy.padder is not None:
            mask = self._mask_of_picks(policy.padder, given)
        elif given is None:
            mask = codec.find_mask(self.obs, self.info)
        elif self.single or isinstance(given, list):
            mask = codec.read_mask(stack([given] if self.single else given), "mask")
        else:
            parts = dict(enumerate(given)) if isinstance(given, tuple) else given
            if isinstance(parts, dict):
                parts = {str(key): part for key, part in parts.items()}
            mask = codec.read_mask(as_columns(parts), "mask")
        if mask is None:
            self._allow_no_mask()
        elif (row := codec.find_blocked(mask)) is not None:
            which = "" if self.single else f" of row {row}"
            raise ValueError(f"The action mask{which} forbids every action.")
        elif len(mask) != self.rows:
            raise ValueError(f"act was given {self.rows} observation(s) but {len(mask)} mask(s).")
        return mask

    def _mask_of_picks(self, padder: Padder, given: Any) -> np.ndarray:
        if given is not None:
            is_rows = self.single or isinstance(given, list)
            rows = [given] if self.single else given
            given = stack(rows, padder.action_space) if is_rows else as_columns(given)
        try:
            info = padder(self.obs, self.info or {}, given)[1]
        except ObservationError as error:
            raise self._explained(error.fault) from None
        if COUNTED in info:
            self._allow_no_mask()
        return info[COUNTED if COUNTED in info else MASKED]

    def _allow_no_mask(self) -> None:
        # An `info` with no mask in it means that nothing is forbidden.
        if self.info is None and self.policy.has_actor and self.policy.actor.trained_with_masks:
            raise ValueError(
                "This policy was trained with action masks but act was given none, so its "
                "action could be illegal. Pass the env's info as info=, or the mask as mask=."
            )

    def previous(self, act: object, rew: object, goes_on: bool) -> Previous:
        policy = self.policy
        if not policy.reads_previous:
            return None
        for name, value, what in (("prev_act", act, "action"), ("prev_rew", rew, "reward")):
            if value is None and goes_on and getattr(policy, f"previous_{what}", False):
                raise ValueError(
                    f"This policy reads {name}, so after an episode's first step pass it."
                )
        actions, rewards = no_previous(policy, self.rows) if policy.has_actor else (None, None)
        if act is not None:
            actions = self._own_actions(policy.action_codec, act)
        if rew is not None:
            rewards = np.asarray(rew, float).reshape(-1)
            if len(rewards) != self.rows or not np.isfinite(rewards).all():
                raise ValueError(f"prev_rew must hold {self.rows} finite reward(s), not {rewards}.")
            # The zero before an episode's first step is no reward, so training does not clip it.
            rewards = np.where((rewards != 0) | goes_on, self.transforms.clip(rewards), 0.0)
        return actions, cast(np.ndarray, rewards)

    def _own_actions(self, codec: ActionCodec, act: object) -> Columns:
        complaint = f"prev_act must be an action in {codec.space} for each row, not {act!r:.200}."
        try:
            given = self._with_rows(keyed(act, codec.space))
            own = codec.from_env(given)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(complaint) from error
        for leaf in codec.leaves:
            values, raw = pick(own, leaf.path), pick(given, leaf.path)
            fits = raw.shape == (self.rows, *leaf.shape) and raw.dtype.kind in "biuf"
            fits = fits and np.isfinite(values).all()
            if fits and leaf.kind != "box":
                counts = np.reshape(leaf.counts, leaf.shape) if leaf.kind == "choice" else 2
                fits = ((raw % 1 == 0) & (values >= 0) & (values < counts)).all()
            if not fits:
                raise ValueError(complaint)
        return own

    def _state(self, given: object) -> object:
        if given is None or not self.policy.has_actor:
            return given
        expected = self.policy.actor.trunk.initial_state(self.rows)
        state = self._with_rows(given) if isinstance(given, dict | Batch) else None
        shapes = {name: values.shape for name, values in expected.items()}
        if state is None or {name: np.shape(values) for name, values in state.items()} != shapes:
            stateful = expected or self.policy.reads_previous
            raise ValueError(
                "state must be None at the start of an episode, and afterwards what the last call "
                f"of act returned{' for these rows' if stateful else ', which here is None'}."
            )
        if not all(np.isfinite(state[name]).all() for name in state if name.startswith("memory")):
            raise NonFiniteError("act was given a state that holds NaN or infinity.")
        return {name: state[name].astype(like.dtype) for name, like in expected.items()} or None

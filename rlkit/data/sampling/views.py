"""Reads views from a buffer: the inputs of a policy's networks, with one row per step."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from rlkit.data.batch.conversion import from_columns, to_columns
from rlkit.data.batch.core import Batch, wrap
from rlkit.data.buffers.replay import ReplayBuffer
from rlkit.data.sampling.spec import Inputs
from rlkit.errors import NonFiniteError
from rlkit.spaces import ActionCodec, Columns, take
from rlkit.spaces.masks import COUNTED, MASKED, show


class ViewReader:
    """What the networks saw at a step or, if `following`, after it.

    It suits a buffer until that gets other columns or another `stack_num`.

    Args:
        single_frames: Leave observations unstacked, as a rollout's state holds the earlier frames.
    """

    def __init__(
        self, buffer: ReplayBuffer, inputs: Inputs, following: bool, single_frames: bool = False
    ) -> None:
        self._buffer, self._actions = buffer, inputs.actions
        self.stored: dict[str, Columns] = {}
        """The buffer's columns whose rows go into the view as they are."""
        self.computed: dict[str, Callable[[np.ndarray], Columns]] = {}
        """The view's other keys, each as a function of the slots."""
        # A subclass may decode or augment what it stores.
        kind, later = type(buffer), "_next" * following
        self._is_raw = kind.gather is ReplayBuffer.gather
        self._is_raw &= kind.gather_next_obs is ReplayBuffer.gather_next_obs
        self._is_stacked = inputs.frame_stack > 1 and not single_frames

        if self._is_raw and buffer.stack_num == 1 and buffer.has("obs" + later):
            self.stored["obs"] = inputs.declared(buffer._store.table.columns["obs" + later])
        elif single_frames:
            frames = inputs.next_frames if following else inputs.frames
            self.computed["obs"] = partial(frames, buffer)
        else:
            stacks = buffer.gather_next_obs if following else partial(buffer.gather, key="obs")
            self.computed["obs"] = lambda slots: inputs.declared(stacks(slots))
        # A buffer that no collector filled has its masks only in the observations.
        self._has_inner_mask = not buffer.has("mask" + later)
        if not self._has_inner_mask:
            self.add("mask", "mask" + later)
        if inputs.global_state:
            if not buffer.has("global_state" + later):
                raise ValueError(
                    f"central_critic needs the column global_state{later}, which the buffer lacks. "
                    "Fill it with a MultiAgentCollector."
                )
            self.add("global_state", "global_state" + later)
        if inputs.previous_action or inputs.previous_reward:
            for key in ("act", "rew"):
                if following or buffer.has("prev_act"):
                    self.add(f"prev_{key}", key if following else f"prev_{key}")
                else:
                    self.computed[f"prev_{key}"] = partial(_no_previous, buffer, inputs, key)

    def add(self, key: str, column: str) -> None:
        """Have the view hold that column of the buffer under `key`."""
        if self._is_raw:
            self.stored[key] = self._buffer._store.table.columns[column]
        else:
            self.computed[key] = partial(self._buffer.gather, key=column)

    def __call__(self, slots: np.ndarray) -> Batch:
        view = wrap(take(self.stored, slots))
        self.complete(view, slots)
        return view

    def complete(self, view: Batch, slots: np.ndarray) -> bool:
        """Add the other keys to the rows of `stored`. Returns whether there are any."""
        for key, compute in self.computed.items():
            vars(view)[key] = from_columns(compute(slots))
        if self._has_inner_mask:
            self._add_inner_mask(view)
        return self._has_inner_mask or bool(self.computed)

    def _add_inner_mask(self, view: Batch) -> None:
        actions, mask = self._actions, None
        if actions is not None and isinstance(view.obs, Batch):
            obs = to_columns(view.obs)
            mask = actions.find_mask(take(obs, np.s_[:, -1]) if self._is_stacked else obs)
        if mask is None:
            self._has_inner_mask = False  # The same columns will have none next time either.
        else:
            view.mask = mask


def _no_previous(buffer: ReplayBuffer, inputs: Inputs, key: str, slots: np.ndarray) -> Columns:
    if inputs.actions is None or (buffer.prev(slots) != slots).any():
        raise ValueError(
            "This policy reads the previous action or reward, but the buffer has no columns "
            "prev_act and prev_rew. Fill it with a Collector that acts with this policy."
        )
    return inputs.actions.zeros(len(slots)) if key == "act" else np.zeros(len(slots))


def stored_state(
    buffer: ReplayBuffer, inputs: Inputs, slots: np.ndarray, names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Zeros where none was stored: at an episode's start, and for random actions."""
    stored = buffer.gather(slots, "state") if buffer.has("state") else {}
    layout = {name: inputs.state[name] for name in names}
    return {
        name: stored[name] if name in stored else np.zeros((len(slots), *shape), dtype)
        for name, (shape, dtype) in layout.items()
    }


def scalar_rewards(rew: np.ndarray) -> np.ndarray:
    if rew.size != len(rew):
        raise ValueError(
            f"Each reward has shape {rew.shape[1:]}, but built-in algorithms learn from one number "
            "per step. Wrap the env so that it combines its rewards."
        )
    return rew.reshape(-1)


def stored_costs(buffer: ReplayBuffer, keys: tuple[str, ...], slots: np.ndarray) -> np.ndarray:
    """The numbers under those keys of `info`, as `[*slots.shape, key]`."""
    info, costs = buffer._store.table.columns.get("info"), np.empty((*slots.shape, len(keys)))
    for number, key in enumerate(keys):
        column = info.get(key) if type(info) is dict else None
        if type(column) is not np.ndarray or column.size != len(column):
            raise ValueError(
                f"cost_limit needs a number as info[{key!r}] in each transition, which the buffer "
                "lacks. Fill it with a Collector that acts with this policy."
            )
        costs[..., number] = column[slots].reshape(slots.shape)
        if not np.isfinite(costs[..., number]).all():
            raise NonFiniteError(
                f"The buffer holds an info[{key!r}] that is NaN or infinite, and cost_limit is "
                "about that key. Mend or leave out those transitions."
            )
    return costs


def env_mask_width(buffer: ReplayBuffer) -> int:
    """The flags in each stored mask; 0 if there is none, or it only says what there is to pick."""
    first = np.zeros(1, np.int64)
    if not buffer.has("mask"):
        return 0
    info = buffer.gather(first, "info") if buffer.has("info") else {}
    is_counted = type(info) is dict and COUNTED in info and MASKED not in info
    return 0 if is_counted else buffer.gather(first, "mask").size


def check_masks(buffer: ReplayBuffer, inputs: Inputs, actions: ActionCodec) -> None:
    """Refuse a buffer, filled by hand, with masks that views would not hold."""
    if buffer.has("mask") and buffer.has("mask_next"):
        return
    slot = buffer.sample_indices(0)[:1]
    obs, info = (buffer.gather(slot, key) if buffer.has(key) else None for key in ("obs", "info"))
    if type(obs) is dict and buffer.stack_num > 1:
        obs = take(obs, np.s_[:, -1])
    if actions.masks.locate(inputs.declared(obs)):
        return
    if found := actions.masks.locate(obs, info):
        actions.check_maskable(show(found[0]))
    if found or (actions.mask_size and buffer.has("mask")):
        raise ValueError(
            "The buffer has action masks, but not for both `obs` and `obs_next`. Store them as the "
            "columns `mask` and `mask_next`, as a Collector does, or in the observation space."
        )

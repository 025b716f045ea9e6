"""Stopping what no policy can learn from, with the env, step and field that it came from."""

from itertools import accumulate, pairwise

import numpy as np

from rlkit.data.buffers.native_table import NativeTable
from rlkit.errors import NonFiniteError
from rlkit.spaces import ActionCodec, Columns, Fault, ObservationCodec, pick, take
from rlkit.spaces.observation import all_finite

_CHECK_ENV = "Run `rlkit check-env` on the env to find the cause."


class Checks:
    """What envs must return to a policy: checked in NumPy, or by the lines of a native table.

    Only the first decides and explains. The lines pass what plainly would pass it.

    Args:
        observations: None for a policy that reads anything.
        actions: Finds and reads masks. None for a space that can have none.
    """

    def __init__(self, observations: ObservationCodec | None, actions: ActionCodec | None) -> None:
        self.observations, self.actions = observations, actions

    def check_first(
        self, envs: np.ndarray, obs: Columns, info: dict[str, Columns], width: int
    ) -> np.ndarray | None:
        """Check the rows of a reset, and return their mask. `width` is that of earlier masks."""
        if self.observations is not None and (fault := self.observations.find_fault(obs)):
            raise fault_error(fault, envs[fault.row], 0)
        mask = self._find_mask(obs, info, len(envs), width)
        if (row := self._find_blocked(mask)) is not None:
            raise fault_error(mask_fault(row), envs[row], 0)
        return mask

    def check_step(
        self,
        envs: np.ndarray,
        rows: dict[str, Columns],
        final: np.ndarray,
        step_numbers: np.ndarray,
        width: int,
    ) -> np.ndarray | None:
        """Like `check_first`. In the rows that are `final`, a mask may allow nothing."""
        obs, rew = rows["obs_next"], rows["rew"]
        fault = None if all_finite(rew) else reward_fault(rew)
        if fault is None and self.observations is not None:
            fault = self.observations.find_fault(obs, final)
        if fault is None:
            mask = self._find_mask(obs, rows["info"], len(envs), width)
            live = (~final).nonzero()[0]
            if (row := self._find_blocked(take(mask, live))) is None:
                return mask
            fault = mask_fault(live[row])
        raise fault_error(fault, envs[fault.row], step_numbers[fault.row])

    def table(
        self,
        columns: dict[str, Columns],
        where: np.ndarray,
        live: np.ndarray,
        mask: np.ndarray | None,
    ) -> NativeTable:
        """Lines for arrays whose layout has passed `check_step`. They fill in any `mask`."""
        table, obs = NativeTable(), columns["obs_next"]
        table.check_finite(where, columns["rew"])
        if type(self.observations) is ObservationCodec:
            for leaf in self.observations.leaves:
                if leaf.kind == "category":
                    end = leaf.start + leaf.counts
                    table.check_category(where, pick(obs, leaf.path), leaf.start, end)
                else:
                    table.check_finite(where, pick(obs, leaf.path))
        elif self.observations is not None:
            table.doubt(where)
        if mask is not None:
            found = self.actions and self.actions.masks.locate(obs, columns["info"])
            source = found[1] if found else None
            if self.actions and isinstance(source, np.ndarray) and source.size == mask.size:
                table.read_mask(where, source, mask)
                is_joint = mask.shape[1] != self.actions.mask_size
                counts = [mask.shape[1]] if is_joint else self.actions.counts
                for first, last in pairwise([0, *accumulate(counts)]):
                    table.check_allows(live, mask[:, first:last])
            else:
                table.doubt(where)
        return table

    def _find_mask(
        self, obs: Columns, info: dict[str, Columns], rows: int, width: int
    ) -> np.ndarray | None:
        if self.actions is None:
            return None
        is_bare = type(obs) is not dict and len(info) == 1 and "env_id" in info
        if (mask := None if is_bare else self.actions.find_mask(obs, info)) is None:
            if width:  # An env that leaves its mask out forbids nothing.
                return np.ones((rows, width), bool)
            self.actions.masks.check_optional()
        return mask

    def _find_blocked(self, mask: np.ndarray | None) -> int | None:
        if mask is None or self.actions is None or not len(mask):
            return None
        return self.actions.find_blocked(mask)


def reward_fault(rew: np.ndarray) -> Fault:
    """The first reward that is not finite; there must be one."""
    where = tuple(int(axis) for axis in np.argwhere(~np.isfinite(rew))[0])
    position = str(list(where[1:])) if rew.ndim > 1 else ""
    return Fault(where[0], f"reward{position} {rew[where]}", non_finite=True)


def mask_fault(row: int) -> Fault:
    return Fault(row, "an action mask that allows no action while the episode goes on")


def fault_error(fault: Fault, env: int, step: int) -> ValueError:
    """`step` counts from 1; 0 is the reset."""
    when = f"at step {step} of its episode" + ("" if step else ", on reset")
    kind = NonFiniteError if fault.non_finite else ValueError
    return kind(
        f"env {env} returned {fault.message} {when}. That step was not stored and no weights were "
        f"changed; the next collect restarts the open episodes.\n{_CHECK_ENV}"
    )

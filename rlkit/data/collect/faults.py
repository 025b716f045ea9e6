"""Stopping what no policy can learn from, with the env, step and field that it came from."""

from itertools import accumulate, pairwise

import numpy as np
from gymnasium import spaces

from rlkit.data.buffers.native_table import NativeTable
from rlkit.data.collect.info_metrics import numbers_in
from rlkit.env.rows import fault_error
from rlkit.spaces import ActionCodec, Columns, Fault, ObservationCodec, pick, take
from rlkit.spaces.columns import range_of_choices, walk
from rlkit.spaces.leaf import all_finite
from rlkit.spelling import suggestion


class Checks:
    """What envs must return to a policy: checked in NumPy, or by the lines of a native table.

    Only the first decides and explains. The lines pass what plainly would pass it.

    Args:
        observations: None for a policy that reads anything.
        actions: Finds and reads masks. None for a space that can have none.
        costs: Keys of `info` under which each step must have a finite number.
    """

    def __init__(
        self,
        observations: ObservationCodec | None,
        actions: ActionCodec | None,
        costs: tuple[str, ...] = (),
    ) -> None:
        self.observations, self.actions, self.costs = observations, actions, costs

    def check_costs(
        self, envs: np.ndarray, info: dict[str, Columns], step_numbers: np.ndarray
    ) -> None:
        """Check the rows of a step. Those with the number 0 hold first observations."""
        for key in self.costs if len(rows := step_numbers.nonzero()[0]) else ():
            if (column := numbers_in(info.get(key), len(envs))) is None:
                raise _cost_error(key, take(info, rows), envs[rows], step_numbers[rows])
            for row in rows[~np.isfinite(column[rows])].tolist():
                fault = Fault(row, f"info[{key!r}] {column[row]}", non_finite=True)
                raise _error(fault, envs, step_numbers)

    def cost_table(self, info: dict[str, Columns], real: np.ndarray) -> NativeTable:
        """Lines that pass what plainly would pass `check_costs`."""
        table = NativeTable()
        for key in self.costs:
            if numbers_in(info.get(key), len(real)) is None:
                table.doubt(real)
            else:
                table.check_finite(real, info[key])
        return table

    def check_observations(
        self,
        envs: np.ndarray,
        obs: Columns,
        info: dict[str, Columns],
        width: int,
        final: np.ndarray | None = None,
        step_numbers: np.ndarray | None = None,
    ) -> np.ndarray | None:
        """Check the rows of a reset, or with the last two arguments of a step. Returns their mask.

        `width` is that of earlier masks. In the rows that are `final`, a mask may allow nothing.
        """
        if self.observations is not None and (fault := self.observations.find_fault(obs, final)):
            raise _error(fault, envs, step_numbers)
        if self.actions is None:
            return None
        is_bare = type(obs) is not dict and len(info) == 1 and "env_id" in info
        if (mask := None if is_bare else self.actions.find_mask(obs, info)) is None:
            if width:  # An env that leaves its mask out forbids nothing.
                return np.ones((len(envs), width), bool)
            self.actions.masks.check_optional()
        elif len(mask):
            row = self.actions.find_blocked(mask if final is None else mask | final[:, None])
            if row is not None:
                raise _error(mask_fault(row), envs, step_numbers)
        return mask

    def table(
        self,
        columns: dict[str, Columns],
        where: np.ndarray,
        live: np.ndarray,
        mask: np.ndarray | None,
    ) -> NativeTable:
        """Lines for a layout that has passed `check_observations`. They fill in any `mask`."""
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


def choice_checks(space: spaces.Space, actions: Columns, where: np.ndarray) -> NativeTable:
    """Lines that doubt an action with a choice which `space` does not have."""
    table = NativeTable()
    for path, part in walk(space):
        if (bounds := range_of_choices(part)) is not None:
            table.check_category(where, pick(actions, path), *bounds)
    return table


def check_rewards(envs: np.ndarray, rew: np.ndarray, step_numbers: np.ndarray) -> None:
    if not all_finite(rew):
        where = tuple(np.argwhere(~np.isfinite(rew))[0].tolist())
        position = str(list(where[1:])) if rew.ndim > 1 else ""
        fault = Fault(where[0], f"reward{position} {rew[where]}", non_finite=True)
        raise _error(fault, envs, step_numbers)


def mask_fault(row: int) -> Fault:
    return Fault(row, "an action mask that allows no action while the episode goes on")


def _cost_error(
    key: str, info: dict[str, Columns], envs: np.ndarray, step_numbers: np.ndarray
) -> ValueError | TypeError:
    """For transitions that do not each have one number under `key`."""
    about = f"cost_limit is about info[{key!r}], but"
    for row, env in enumerate(envs):
        if key not in info or take(info[key], row) is None:
            keys = sorted(info.keys() - {"env_id", key})
            return ValueError(
                f"{about} at step {step_numbers[row]} of its episode env {env} reported none. The "
                f"infos' other keys are {keys}.{suggestion(key, keys)} Report the cost at every "
                "step, as 0 where there is none."
            )
    return TypeError(
        f"{about} env {envs[0]} gave {take(info[key], 0)!r:.100}. Report one number under that "
        "key, and give several costs a key each."
    )


def _error(fault: Fault, envs: np.ndarray, step_numbers: np.ndarray | None) -> ValueError:
    """Steps count from 1; 0 is the reset."""
    env, step = envs[fault.row], 0 if step_numbers is None else step_numbers[fault.row]
    when = f" at step {step} of its episode" + ("" if step else ", on reset")
    return fault_error(fault, env, when, "\nRun `rlkit check-env` on the env to find the cause.")

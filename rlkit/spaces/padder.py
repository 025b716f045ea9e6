"""From what envs return to what policies read: padded observations, and masks for a `Pick`."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.errors import UnsupportedSpaceError
from rlkit.spaces.action import ActionCodec, ActionLeaf, Pick
from rlkit.spaces.columns import Columns, Path, find, pick, replaced, walk
from rlkit.spaces.leaf import Fault, ObservationError
from rlkit.spaces.masks import AUTO, COUNTED, MASKED, NOT_A_MASK, MaskFinder, show
from rlkit.spaces.observation import ObservationCodec
from rlkit.spaces.padded import PaddedPart, Widths
from rlkit.spaces.rows import PRESENT, VALUE, is_padded
from rlkit.spelling import suggestion


def picked_part(observations: ObservationCodec, name: str) -> PaddedPart:
    """The set or graph that a `Pick` names."""
    parts = {".".join(x.path): x for x in observations.padded if x.countable is not None}
    if name not in parts:
        raise UnsupportedSpaceError(
            f"The action picks among {name!r}, but the observation's Sequence and Graph leaves are "
            f"{list(parts)}.{suggestion(name, list(parts))}"
        )
    return parts[name]


class Padder:
    """Pads observations, never narrower than before, and finds what may be picked from them.

    Args:
        observations: The policy's.
        actions: The action space, if it has a `Pick`.
        mask_key: Where the env puts a mask of its own.
        keeps_raw: Leave the observations as they are, for a policy that has no Actor.
    """

    def __init__(
        self,
        observations: ObservationCodec,
        actions: spaces.Space | None = None,
        mask_key: str = AUTO,
        keeps_raw: bool = False,
    ) -> None:
        self.observations, self.action_space, self.keeps_raw = observations, actions, keeps_raw
        self.widths: Widths = {}
        self.masks = None if actions is None else PickMasks(observations, actions, mask_key)

    @classmethod
    def if_needed(
        cls,
        observations: ObservationCodec | None,
        observation_space: spaces.Space | None,
        action_space: spaces.Space | None,
        mask_key: str,
    ) -> "Padder | None":
        """For a policy with that codec, or with none, in these spaces."""
        leaves = walk(action_space) if isinstance(action_space, spaces.Space) else ()
        if not any(isinstance(leaf, Pick) for _, leaf in leaves):
            return cls(observations) if observations is not None and observations.padded else None
        if observations is not None:
            return cls(observations, action_space, mask_key)
        if observation_space is None:
            raise UnsupportedSpaceError(f"{action_space} needs an observation space to pick from.")
        return cls(ObservationCodec(observation_space), action_space, mask_key, keeps_raw=True)

    def __call__(
        self, obs: Columns, info: dict[str, Columns], given: Columns = None
    ) -> tuple[Columns, dict[str, Columns]]:
        """The observations, and the infos with any mask under `MASKED` or `COUNTED`.

        Args:
            given: A mask to take in place of the env's.

        Raises:
            ObservationError: If an observation or a mask does not fit.
        """
        padded = self.observations.pad(obs, self.widths)
        if self.masks is not None:
            mask, is_masked = self.masks.read(padded, info, given)
            info = {key: value for key, value in info.items() if key not in (MASKED, COUNTED)}
            info[MASKED if is_masked else COUNTED] = mask
        return obs if self.keeps_raw else padded, info


class PickMasks:
    """Makes masks of a fixed width from the elements that there are, and from the env's mask.

    That has a flag for each element, as an array or as a key of the elements themselves.
    """

    def __init__(self, observations: ObservationCodec, space: spaces.Space, mask_key: str) -> None:
        self._actions = actions = ActionCodec(space)
        self._parts = {name: picked_part(observations, name) for name in actions.picks}
        self._leaves = [leaf for leaf in actions.leaves if leaf.mask_size]
        self._finder = MaskFinder(mask_key, [], False, _could_be_flags)
        self._inner: dict[str, Path] = {}
        """For a set whose elements say whether they may be picked, the key in which they do."""
        for name, part in self._parts.items():
            for each in part.members[0].parts:
                is_named = self._finder.path == ("obs", *part.path, *each.path)
                if is_named or (mask_key == AUTO and each.path[-1:] == (MASKED,)):
                    self._inner[name] = each.path
        self._is_inside = bool(self._inner and self._finder.path)

    def read(self, obs: Columns, info: Columns, given: Columns) -> tuple[np.ndarray, bool]:
        """The mask `[rows, options]`, and whether the env has any say in it."""
        where, has_gaps = "mask", given is None
        if given is None and not self._is_inside:
            outside = obs
            for part in self._parts.values():
                outside = replaced(outside, part.path, None)
            if found := self._finder.locate(outside, info):
                where, given = show(found[0]), found[1]
            elif self._finder.path[:1] == ("obs",):
                self._finder.check_optional()
        sets = {
            name: pick(obs, (*part.path, *(part.countable or ())))
            for name, part in self._parts.items()
        }
        rows, masks = len(next(iter(sets.values()))[PRESENT]), []
        for leaf, flags in zip(self._leaves, self._split(given, where), strict=True):
            legal = np.ones((rows, leaf.mask_size), bool)
            if leaf.among is not None:
                legal = self._countable(leaf, sets[leaf.among])
            if flags is not None:
                counts = legal.sum(1) if leaf.among is None else sets[leaf.among][PRESENT].sum(1)
                _restrict(legal, counts.tolist(), flags, where, has_gaps)
            masks.append(legal)
        mask = masks[0] if len(masks) == 1 else np.concatenate(masks, axis=1)
        return mask, given is not None or bool(self._inner)

    def _countable(self, leaf: ActionLeaf, members: Columns) -> np.ndarray:
        present, size = members[PRESENT], leaf.mask_size
        if present.shape[1] > size and (beyond := present[:, size:].any(1)).any():
            row = int(beyond.argmax())
            message = f"{present[row].sum()} things to pick from, more than the `n` of {leaf.space}"
            raise ObservationError(Fault(row, message))
        if leaf.among in self._inner:
            flags = pick(members[VALUE], self._inner[leaf.among])
            present = present & flags.reshape(present.shape).astype(bool)
        legal = np.zeros((len(present), size), bool)
        legal[:, : present.shape[1]] = present[:, :size]
        return legal

    def _split(self, given: Columns, where: str) -> list[Any]:
        """The flags of each choice, or None where the env forbids nothing."""
        if given is None:
            return [None] * len(self._leaves)
        if type(given) is dict and not is_padded(given):
            found = [find(given, leaf.path) if leaf.path else None for leaf in self._leaves]
            parts = [each[1] if each else None for each in found]
            if any(part is not None for part in parts):
                return parts
        elif len(self._leaves) == 1:
            return [given]
        elif not is_padded(given) and given.shape[1:] == (self._actions.mask_size,):
            return [given[:, first:end] for first, end in self._actions.mask_spans if end > first]
        raise ValueError(
            f"{where} does not fit {self._actions.space}. Nest it like that space, with a flag for "
            f"each element or option of each choice that it restricts. {NOT_A_MASK}"
        )


def _could_be_flags(value: Columns) -> bool:
    """Their number varies, so only their values can rule it out."""
    rows = value[VALUE] if is_padded(value) else value
    if not isinstance(rows, np.ndarray) or (rows.ndim == 1 and rows.dtype != object):
        return False
    return all(np.isin(row, (0, 1)).all() for row in rows if row is not None)


def _restrict(
    legal: np.ndarray, counts: list[int], given: Columns, where: str, has_gaps: bool
) -> None:
    """Forbid in `legal` what the rows of `given` do. Each has `counts` flags, or a full row.

    With `has_gaps`, ones of any length may stand in for a mask that only other envs gave.
    """
    if is_padded(given):
        given = [row[present] for row, present in zip(given[VALUE], given[PRESENT], strict=True)]
    if len(given) != len(legal):
        raise ValueError(f"There are {len(legal)} observation(s) but {len(given)} mask(s).")
    for row, value in enumerate(given):
        flags = np.ravel(True if value is None else value)
        allowed = flags == 1
        if (count := np.count_nonzero(allowed)) == len(flags) and (has_gaps or value is None):
            continue
        if np.count_nonzero(flags) != count:
            message = f"{where} {flags}, but a mask has a 1 or a 0 for each element"
            raise ObservationError(Fault(row, message))
        if not count:
            legal[row] = False
        elif len(flags) in (counts[row], legal.shape[1]):
            legal[row, : len(flags)] &= allowed
        else:
            message = f"{where} with {len(flags)} flags for {counts[row]} things to choose from"
            raise ObservationError(Fault(row, message))

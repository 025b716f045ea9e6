"""Where an env puts its action mask: under which name, in the observation or in `info`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rlkit.spaces.columns import Columns, Path, find

AUTO = "auto"
NONE = "none"
VERSION_1 = "version-1"
"""What policies of that checkpoint version read: `action_mask` or `mask`, at the top only."""
OF_PICKS = "picks"
"""For actions with a `Pick`: where a `Padder` puts their mask, which is under one of two keys."""
MASKED, COUNTED = "action_mask", "pickable"
"""Those keys of `info`: for an env that gave a mask, and for one that allows all that there is."""

_ACTION_MASKS = (
    *("action_mask", "action_masks", "actions_mask", "legal_mask", "legal_moves_mask"),
    *("legal_action_mask", "legal_actions_mask", "valid_action_mask", "valid_actions_mask"),
)
# These hold flags in some envs, and in others the actions themselves or their number.
_ACTION_LISTS = (
    *("avail_actions", "available_actions", "allowed_actions"),
    *("legal_actions", "valid_actions", "legal_moves", "valid_moves"),
)
# These may mark padding, or flag what is forbidden.
_DOUBTFUL = (
    *("mask", "masks", "valid_mask", "illegal_actions", "invalid_actions"),
    *("illegal_action_mask", "invalid_action_mask"),
)
MASK_KEYS = (*_ACTION_MASKS, "mask", *_ACTION_LISTS)
"""The names that are read as action masks, the likeliest first."""
_WATCHED = frozenset((*MASK_KEYS, *_DOUBTFUL))
_TIANSHOU_KEYS = ({"obs", "mask"}, {"obs", "mask", "agent_id"})

NOT_A_MASK = 'If it is no action mask, pass mask_key="none".'

Found = tuple[Path, Any]
"""A path that starts with "obs" or "info", and what lies there."""


class UnclearMaskError(ValueError):
    """Only the user can say whether something is the action mask."""


def check_mask_key(key: str) -> None:
    root, _, rest = key.partition(".")
    if key not in (AUTO, NONE, VERSION_1) and not (root in ("obs", "info") and rest):
        raise ValueError(
            f'mask_key must be "auto", "none", or a place such as "obs.legal" or "info.legal", '
            f"not {key!r}."
        )


def show(path: Path) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


class MaskFinder:
    """Finds the action mask that `key` asks for, or asks the user where it cannot tell.

    Args:
        key: The policy's `mask_key`.
        counts: The options of each choice that a mask could restrict.
        is_continuous: Whether every action is a float, so that only a clear name is a mask.
        fits: Whether a value could be read as a mask of those choices.
    """

    def __init__(
        self, key: str, counts: list[int], is_continuous: bool, fits: Callable[[Any], bool]
    ) -> None:
        check_mask_key(AUTO if key == OF_PICKS else key)
        self.key, self.counts, self.is_continuous, self.fits = key, counts, is_continuous, fits
        self.path: Path = tuple(key.split(".")) if "." in key else ()

    def locate(self, obs: Columns, info: Columns = None) -> Found | None:
        sources = {"obs": obs, "info": info}
        if self.key == AUTO:
            named = [*_named(obs, ("obs",)), *_named(info, ("info",))]
            return self._choose(named, obs) if named else None
        if self.key == OF_PICKS:
            return find(sources, ("info", MASKED)) or find(sources, ("info", COUNTED))
        if self.key == VERSION_1:
            paths: list[Path] = [(r, name) for name in ("action_mask", "mask") for r in sources]
            found = (each for path in paths if self.counts and (each := find(sources, path)))
            return next((each for each in found if not self._is_picture(*each)), None)
        return find(sources, self.path) if self.path else None

    def check_optional(self) -> None:
        """For an env that has given no mask yet: refuse a place that the user named in vain."""
        if self.path:
            raise ValueError(
                f"mask_key is {self.key!r}, but the env gave no {show(self.path)}. Mend the name, "
                "or return the mask from `reset` too."
            )

    def _choose(self, named: list[Found], obs: Columns) -> Found | None:
        masks = [each for each in named if self._is_mask(*each, obs)]
        if not masks:
            if path := next((path for path, value in named if self.fits(value)), ()):
                raise _question(path, "could be an action mask, or something else such as padding")
            return None
        masks.sort(key=lambda each: (len(each[0]), MASK_KEYS.index(each[0][-1])))
        path, value = masks[0]
        for other, _ in masks[1:]:
            if len(other) == len(path) and other[1:-1] != path[1:-1]:
                raise _question(path, f"and {show(other)} could each be the action mask")
        holds_booleans = isinstance(value, np.ndarray) and value.dtype == bool
        if path[-1] in _ACTION_LISTS and self.counts == [2] and not holds_booleans:
            raise _question(path, "could hold a flag for each action, or the actions themselves")
        return path, value

    def _is_mask(self, path: Path, value: object, obs: Columns) -> bool:
        if path[-1] in _ACTION_MASKS:
            return True
        is_number = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype != object
        if self.is_continuous or is_number:
            return False
        if path == ("info", "mask") or (path == ("obs", "mask") and obs.keys() in _TIANSHOU_KEYS):
            return not self._is_picture(path, value)
        return path[-1] in _ACTION_LISTS

    def _is_picture(self, path: Path, value: object) -> bool:
        """What is only called "mask" may be a segmentation."""
        is_grid = isinstance(value, np.ndarray) and value.ndim > 2
        return path[-1] == "mask" and is_grid and not self.fits(np.ones_like(value, bool))


def _named(columns: object, path: Path) -> Iterator[Found]:
    for key, value in columns.items() if isinstance(columns, dict) else ():
        if key in _WATCHED:
            yield (*path, key), value
        elif isinstance(value, dict):
            yield from _named(value, (*path, key))


def _question(path: Path, doubt: str) -> UnclearMaskError:
    return UnclearMaskError(
        f"{show(path)} {doubt}. If it has a 1 for each legal action and a 0 for each other one, "
        f'pass mask_key="{".".join(path)}". {NOT_A_MASK}'
    )

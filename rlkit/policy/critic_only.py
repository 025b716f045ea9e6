"""Splits an observation space into what the actor reads and what `critic_only` names."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rlkit.spaces import ActionCodec, ObservationCodec, Path
from rlkit.spaces.columns import children, walk
from rlkit.spelling import suggestion


def split(
    codec: ObservationCodec, names: Sequence[str]
) -> tuple[ObservationCodec, ObservationCodec | None]:
    """The codecs of the actor's parts and of the critics' own. Each part keeps its path.

    Raises:
        ValueError: A name is not in the space, or nothing is left for the actor.
    """
    if not names:
        return codec, None
    paths = [path for path, _ in walk(codec.space)]
    known = list(dict.fromkeys(name for path in paths for name in _names(path)))
    if not known:
        raise ValueError(
            f"critic_only names parts of a Dict or Tuple, but the observation is {codec.space}. "
            "Have the env observe a Dict, with a key for what only critics may read."
        )
    for name in names:
        if name not in known:
            hint = suggestion(name, known)
            raise ValueError(f"critic_only names {name!r}, but the observation has {known}.{hint}")
    hidden = {path for path in paths if not set(names).isdisjoint(_names(path))}
    acting, own = _part(codec.space, {*paths} - hidden), _part(codec.space, hidden)
    if acting is None or own is None:
        raise ValueError("critic_only names the whole observation. Leave the actor a part of it.")
    return ObservationCodec(acting, codec.text_key), ObservationCodec(own, codec.text_key)


def check_masks(whole: ObservationCodec, critics: ObservationCodec, actions: ActionCodec) -> None:
    """Refuse to hide from the actor a mask that it has to obey, or a set that it picks from."""
    if hidden := {*actions.picks} & {".".join(part.path) for part in critics.parts}:
        raise ValueError(
            f"critic_only covers {min(hidden)!r}, from which the action picks. Leave it out."
        )
    zeros = whole.nest([np.zeros((1, *leaf.shape), leaf.space.dtype) for leaf in whole.leaves])
    found = actions.masks.locate(zeros) if actions.mask_size else None
    if found and any(".".join(found[0][1:]) in _names(leaf.path) for leaf in critics.leaves):
        raise ValueError(
            f"critic_only covers the action mask {'.'.join(found[0])}, which acting has to read. "
            'Leave it out, or if that is no mask, set mask_key="none".'
        )


def _names(path: Path) -> list[str]:
    """The dotted names of a leaf and of all that it lies in."""
    return [".".join(path[:depth]) for depth in range(1, len(path) + 1)]


def _part(space: spaces.Space, keeps: set[Path], path: Path = ()) -> spaces.Space | None:
    """The leaves that it `keeps`, if any. A Tuple that loses some becomes a Dict of the others."""
    if (parts := children(space)) is None:
        return space if path in keeps else None
    found = {key: _part(part, keeps, (*path, key)) for key, part in parts.items()}
    if parts and all(found[key] is part for key, part in parts.items()):
        return space
    kept = {key: part for key, part in found.items() if part is not None}
    return spaces.Dict(kept) if kept else None

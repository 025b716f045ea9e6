"""Tell whether logged actions are the env's, or a policy's own that are yet to be mapped."""

from dataclasses import dataclass

from gymnasium import spaces

from rlkit.errors import DatasetError
from rlkit.offline.checks import rounding
from rlkit.offline.inference import infer_space
from rlkit.offline.log import ActionOrigin, Log
from rlkit.spaces import ActionCodec, Columns, leaves_with_paths

FARTHEST_DRAW = 10.0
"""A Gaussian policy's own actions are stored unclipped, but never lie further out than this."""
NEEDS_SPACE = (
    "the actions may be a policy's own, normalised to [-1, 1], and only the env's bounds can map "
    "them to what the env took. Pass the action_space (--env), or scaled_actions=False "
    "(--no-scaled-actions) if they are the env's already."
)


def may_be_scaled(log: Log, act: Columns) -> bool:
    """Whether these may be a policy's own actions, with no action space to tell or map them by."""
    if log.options.scaled_actions is not None:
        return False
    origins = log.origins()
    farthest = FARTHEST_DRAW if ActionOrigin.POLICY in origins else 1
    floats = [
        values
        for _, values in leaves_with_paths(act)
        if values.dtype.kind == "f" and isinstance(infer_space("action_space", values), spaces.Box)
    ]
    is_suspect = bool(floats) and origins != {ActionOrigin.ENV}
    return is_suspect and all(abs(values).max() <= farthest for values in floats)


def are_scaled(log: Log, act: Columns) -> bool:
    """Whether these are a policy's own actions. Where both readings fit, the user is asked."""
    space, choice, origins = log.spaces["action_space"], log.options.scaled_actions, log.origins()
    if choice and space is None:
        raise ValueError("scaled_actions=True needs the action_space to scale them to.")
    if choice is not None or space is None or origins == {ActionOrigin.ENV}:
        return bool(choice)
    try:
        codec = ActionCodec(space)
    except TypeError:
        return False
    found = _Range.of(codec, act, counts_from_zero="buffer" in log.formats)
    # Actions that just span the space are the env's: it was inferred from them.
    if not found.matters or space == infer_space("action_space", act):
        return False
    name = next(file.name for file in log.files if file.origin is not ActionOrigin.ENV)
    if ActionOrigin.POLICY not in origins:
        if not found.fits_policy or (found.fits_env and found.env_is_narrower):
            return False
    elif not found.may_be_drawn:
        return False
    elif len(origins) > 1:
        raise DatasetError(
            f"{name} may hold a policy's own actions, while other files hold the env's. Read it "
            "alone and write it as a dataset, or pass scaled_actions=False."
        )
    elif found.fits_policy and (not found.fits_env or found.policy_is_narrower):
        log.note(
            f"{name}: a policy logged these actions and they lie in its own range, so they are "
            f"taken as a policy's own and mapped to {space}. scaled_actions=True says so, and "
            "False leaves them as they are."
        )
        log.has_mapped_actions = True
        return True
    raise DatasetError(
        f"{name}: the actions may be the env's, in {space}, or a policy's own, normalised to "
        "about [-1, 1] as RLlib and collectors store them. Pass scaled_actions=True "
        "(--scaled-actions) to map them to the env's, or False if they are the env's already."
    )


@dataclass
class _Range:
    """How logged actions lie against a policy's own range and the env's."""

    matters: bool = False
    """Whether the two readings differ."""
    fits_policy: bool = True
    may_be_drawn: bool = True
    fits_env: bool = True
    policy_is_narrower: bool = True
    env_is_narrower: bool = True

    @classmethod
    def of(cls, codec: ActionCodec, act: Columns, counts_from_zero: bool) -> "_Range":
        """RLlib logs choices as the env numbers them, while a collector `counts_from_zero`."""
        found = cls()
        for leaf, values in zip(codec.leaves, codec.flatten(act), strict=True):
            least, most = values.min(0), values.max(0)
            if leaf.kind == "choice" and counts_from_zero:
                fits = bool((least >= 0).all() and (most.ravel() < leaf.counts).all())
                found.matters |= bool(leaf.start.any())
                found.fits_policy &= fits
                found.may_be_drawn &= fits
            elif leaf.kind == "box":
                free, slack = ~leaf.bounded, rounding(leaf.low, leaf.high)
                size = abs(values).max(0)
                found.matters |= bool(leaf.center.any() or (leaf.scale != 1).any())
                found.fits_policy &= bool(((size <= 1) | free).all())
                found.may_be_drawn &= bool(((size <= FARTHEST_DRAW) | free).all())
                inside = (least >= leaf.low - slack) & (most <= leaf.high + slack)
                found.fits_env &= bool(inside.all())
                found.policy_is_narrower &= bool((free | (leaf.low <= -1) & (leaf.high >= 1)).all())
                found.env_is_narrower &= bool((free | (leaf.low >= -1) & (leaf.high <= 1)).all())
        return found

"""Tell whether logged actions are the env's, or a policy's own that are yet to be mapped."""

import numpy as np
from gymnasium import spaces

from rlkit.errors import DatasetError
from rlkit.offline.checks import rounding
from rlkit.offline.inference import infer_space
from rlkit.offline.log import ActionOrigin, Log
from rlkit.spaces import ActionCodec, ActionLeaf, Columns, leaves, pick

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
    floats = [values for values in leaves(act) if values.dtype.kind == "f"]
    floats = [each for each in floats if isinstance(infer_space("action_space", each), spaces.Box)]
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
    # RLlib logs choices as the env numbers them, while a collector counts them from zero.
    kinds = ("box", "choice") if "buffer" in log.formats else ("box",)
    parts = [(leaf, pick(act, leaf.path)) for leaf in codec.leaves if leaf.kind in kinds]
    # Actions that just span the space are the env's: it was inferred from them.
    if not any(_is_mapped(leaf) for leaf, _ in parts) or space == infer_space("action_space", act):
        return False
    name = next(file.name for file in log.files if file.origin is not ActionOrigin.ENV)
    reach = max(_reach(leaf, values) for leaf, values in parts)
    boxes = [leaf for leaf, _ in parts if leaf.kind == "box"]
    fits_env = all(_fits_env(leaf, pick(act, leaf.path)) for leaf in boxes)
    env_is_wider = all((~box.bounded | (box.low <= -1) & (box.high >= 1)).all() for box in boxes)
    env_is_narrower = all((~box.bounded | (box.low >= -1) & (box.high <= 1)).all() for box in boxes)
    if ActionOrigin.POLICY not in origins:
        if reach > 1 or (fits_env and env_is_narrower):
            return False
    elif reach > FARTHEST_DRAW:
        return False
    elif len(origins) > 1:
        raise DatasetError(
            f"{name} may hold a policy's own actions, while other files hold the env's. Read it "
            "alone and write it as a dataset, or pass scaled_actions=False."
        )
    elif reach <= 1 and (not fits_env or env_is_wider):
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


def _is_mapped(leaf: ActionLeaf) -> bool:
    """Whether a policy's own actions differ from the env's."""
    return bool(np.any(leaf.start if leaf.kind == "choice" else (leaf.center, leaf.scale - 1)))


def _reach(leaf: ActionLeaf, values: np.ndarray) -> float:
    """How far from zero the values lie as a policy's own; infinitely, if they are no choices."""
    if leaf.kind == "box":
        return np.where(leaf.bounded, abs(values).max(0), 0).max(initial=0)
    return 0 if values.min() >= 0 and (values.max(0).ravel() < leaf.counts).all() else np.inf


def _fits_env(leaf: ActionLeaf, values: np.ndarray) -> bool:
    slack = rounding(leaf.low, leaf.high)
    return bool(((values.min(0) >= leaf.low - slack) & (values.max(0) <= leaf.high + slack)).all())

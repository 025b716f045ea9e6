"""Tell whether logged actions are the env's, or a policy's own that are yet to be mapped."""

from rlkit.errors import DatasetError
from rlkit.offline.inference import infer_space
from rlkit.offline.log import Log
from rlkit.offline.rows import leaves
from rlkit.spaces import ActionCodec, Columns


def are_scaled(log: Log, act: Columns) -> bool:
    """Whether these are a policy's own actions, as in a buffer that a collector filled."""
    space, choice = log.spaces["action_space"], log.options.scaled_actions
    if choice and space is None:
        raise ValueError("scaled_actions=True needs the action_space to scale them to.")
    is_buffer, name = "buffer" in log.formats, log.files[0].name
    if choice is not None or not (is_buffer or log.may_be_scaled):
        return bool(choice)
    if space is None:
        if is_buffer and any(values.dtype.kind == "f" for _, values in leaves(act)):
            log.notes.append(
                f"{name}: the actions are taken as the env's, but a collector stores a policy's "
                "own. Pass the action_space to read_dataset, or scaled_actions=False."
            )
        return False
    try:
        codec = ActionCodec(space)
    except TypeError:
        return False
    differs, fits = False, True
    for leaf, values in zip(codec.leaves, codec.flatten(act), strict=True):
        if leaf.kind == "choice":
            differs |= is_buffer and bool(leaf.start.any())
            fits &= bool(values.min() >= 0 and (values.max(0).ravel() < leaf.counts).all())
        elif leaf.kind == "box":
            differs |= bool(leaf.center.any() or (leaf.scale != 1).any())
            fits &= bool(((abs(values).max(0) <= 1) | ~leaf.bounded).all())
    # Actions that just span the space are the env's: it was inferred from them.
    if not differs or space == infer_space("action_space", act):
        return False
    if not is_buffer:
        if fits:
            log.notes.append(
                f"{name}: the actions are taken as the env's, in {space}, but they all lie in "
                "[-1, 1] like a policy's own. Pass scaled_actions=True to map them, or False."
            )
        return False
    if set(log.formats) != {"buffer"}:
        raise DatasetError(
            "Buffer files may hold a policy's own actions, and other formats hold the env's. Read "
            "the buffers alone and write them as a dataset, or pass scaled_actions=False."
        )
    taken = f"a policy's own, and mapped to {space}" if fits else "the env's"
    log.notes.append(
        f"{name}: a buffer does not say whether its actions are a policy's own, as "
        f"collectors store them, or the env's. By their range they are taken as {taken}. Pass "
        "scaled_actions=True or False to read_dataset to settle it."
    )
    return fits

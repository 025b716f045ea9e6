"""A dataset as a policy learns from it: the columns that a collector would have written for it."""

import hashlib
from typing import Any

import numpy as np

from rlkit.data import ReplayBuffer
from rlkit.data.buffers.dataset_columns import buffer_around, columns_of
from rlkit.data.collect.options import RewardClip, reward_clipper
from rlkit.errors import DatasetError
from rlkit.offline.dataset import Dataset
from rlkit.offline.log import LEARNT_FROM, MASKS
from rlkit.policy import BasePolicy
from rlkit.policy.acting.step import as_columns
from rlkit.spaces import (
    ActionCodec,
    Columns,
    ObservationError,
    Padder,
    leaves_with_paths,
    pick,
    take,
    tree_map,
)
from rlkit.spaces.action import MASK_KEYS
from rlkit.spaces.masks import COUNTED, MASKED
from rlkit.spaces.rows import aligned

# They belong to the policy that acted, and would pass for those of the one that learns.
_OF_THE_RECORDER = ("state", "policy", "prev_act", "prev_rew")
_ROWS_AT_ONCE = 65_536


def buffer_for(
    policy: BasePolicy, dataset: Dataset, clip_rewards: RewardClip = None
) -> ReplayBuffer:
    """A buffer to sample from. It shares the dataset's arrays, and changes nothing in it."""
    columns = {k: v for k, v in columns_of(dataset.buffer).items() if k not in _OF_THE_RECORDER}
    columns["act"] = as_columns(policy.map_action_inverse(tree_map(np.copy, columns["act"])))
    columns["rew"] = reward_clipper(clip_rewards)(columns["rew"])
    slots = np.arange(len(dataset))
    before = dataset.buffer.prev(slots)
    if policy.reads_previous:
        for key in ("act", "rew"):
            columns[f"prev_{key}"] = _shifted(columns[key], before, 0)
    if policy.has_actor and policy.observation_codec.padded:
        _pad(policy, columns, before)
    if policy.has_actor and policy.action_codec.reads_masks:
        _add_masks(policy.action_codec, columns, before, dataset.buffer.next(slots))
    buffer = buffer_around(columns)
    buffer.stack_num = getattr(policy, "frame_stack", 1)
    return buffer


def _pad(policy: BasePolicy, columns: dict[str, Columns], before: np.ndarray) -> None:
    """Pad both observations to one width, and for a `Pick` add the masks that are missing."""
    actions = policy.action_space if policy.action_codec.picks else None
    padder, masks = Padder(policy.observation_codec, actions, policy.mask_key), {}
    infos: dict[str, Columns] = {"obs": {}, "obs_next": columns.get("info", {})}
    for key, info in infos.items():
        if COUNTED in info:  # The recorder's, in the rows where the env gave no mask.
            info = {MASKED: info[MASKED] | info[COUNTED]} if MASKED in info else {}
        try:
            columns[key], info = padder(columns[key], info)
        except ObservationError as error:
            row, message, _ = error.fault
            raise DatasetError(f"In row {row} of the dataset, {key!r} has {message}.") from None
        masks[key] = info.get(MASKED, info.get(COUNTED))
    columns["obs"], columns["obs_next"] = aligned([columns["obs"], columns["obs_next"]])
    if actions is not None:
        columns["info"] = info
        columns.setdefault("mask", masks["obs"] & _shifted(masks["obs_next"], before, True))
        columns.setdefault("mask_next", masks["obs_next"])


def _shifted(columns: Columns, neighbours: np.ndarray, fill: int) -> Columns:
    """Each row's neighbour in its episode, or `fill` if it has none."""

    def shift(column: np.ndarray) -> np.ndarray:
        moved = column[neighbours]
        moved[neighbours == np.arange(len(neighbours))] = fill
        return moved

    return tree_map(shift, columns)


def _add_masks(
    codec: ActionCodec, columns: dict[str, Columns], before: np.ndarray, after: np.ndarray
) -> None:
    """Complete `mask` and `mask_next`. Where the data does not say, nothing is forbidden."""
    for key in MASKS:
        if key in columns:
            columns[key] = codec.read_mask(columns[key], f"The dataset's column {key!r}")
    mask = columns.get("mask")
    if mask is not None:
        if "mask_next" not in columns:
            columns["mask_next"] = _shifted(mask, after, True)
    elif (mask := codec.find_mask(columns["obs"])) is None:
        # A step's `info` comes with the observation after it.
        following = columns.get("mask_next")
        following = codec.find_mask(None, columns.get("info")) if following is None else following
        if following is None:
            return
        mask = _shifted(following, before, True)
        columns.update(mask=mask, mask_next=following)
    _check_legal(codec, columns["act"], mask, before)


def _check_legal(codec: ActionCodec, act: Columns, mask: np.ndarray, before: np.ndarray) -> None:
    rows = np.arange(len(mask))
    allowed = mask[rows[:, None], codec.places(act, mask.shape[1])]
    if len(illegal := np.argwhere(~allowed)):
        row, choice = illegal[0]
        leaf = [each for each in codec.leaves if each.mask_size for _ in each.counts][choice]
        starts = np.flatnonzero((before == rows)[: row + 1])
        raise ValueError(
            f"In step {row - starts[-1]} of the dataset's episode {len(starts) - 1}, "
            f"{leaf.name} is {leaf.to_env(pick(act, leaf.path)[row])}, which the mask "
            f"{mask[row].astype(int)} forbids. Mend the action or the mask."
        )


def record_statistics(policy: BasePolicy, buffer: ReplayBuffer) -> None:
    """Merge the observations into the policy's normalisers, as collecting them would have."""
    if policy.normalizers:
        obs = policy.observation_codec.declared(columns_of(buffer)["obs"])
        for start in range(0, len(buffer), _ROWS_AT_ONCE):
            policy.record_observations(take(obs, slice(start, start + _ROWS_AT_ONCE)))
            for _, normalizer in policy.normalizers:
                normalizer.merge()


def describe(dataset: Dataset) -> dict[str, Any]:
    """What a checkpoint keeps in place of the dataset."""
    return {"transitions": len(dataset), "sha256": fingerprint(dataset)}


def fingerprint(dataset: Dataset) -> str:
    """A hash of all that is learnt from, by which a resumed run knows its data."""
    columns, digest = columns_of(dataset.buffer), hashlib.sha256()
    parts = {key: columns[key] for key in LEARNT_FROM if key in columns}
    if type(info := columns.get("info")) is dict:
        parts["info"] = {key: info[key] for key in MASK_KEYS if key in info}
    for path, part in sorted(leaves_with_paths(parts), key=lambda pair: pair[0]):
        if not part.dtype.hasobject:
            digest.update(f".{'.'.join(path)} {part.dtype} {part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()

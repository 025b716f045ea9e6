"""Minari datasets, read in all their forms and written as HDF5, without the Minari library.

That library builds the env which a file names, and so imports code. This module never does.
"""

import io
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gymnasium import spaces

from rlkit.atomic import replace_file
from rlkit.data import hdf5
from rlkit.errors import DatasetError
from rlkit.extras import require
from rlkit.offline.episodes import spans
from rlkit.offline.formats import extra_columns, minari_arrow, native, space_json
from rlkit.offline.log import SPACES, Log, errors_at, reported_as
from rlkit.offline.rows import put
from rlkit.spaces import ActionCodec, Columns, allocate, leaves_with_paths, take, tree_map
from rlkit.spaces.action import MASK_KEYS
from rlkit.spaces.columns import children, pick

MAIN, METADATA = "main_data.hdf5", "metadata.json"
MAX_METADATA_BYTES = 2**28
NAMES = {
    "obs": "observations",
    "act": "actions",
    "rew": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
_LAYOUT_VERSION = "0.5.4"
_EPISODE = re.compile(r"episode_\d{1,12}")


def root() -> Path:
    """Where Minari looks for datasets by their ids."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def data_folder(folder: Path) -> Path | None:
    """The folder with a dataset's files, if this is a dataset or that folder itself."""
    for each in (folder / "data", folder):
        has_metadata = each.name == "data" and (each / METADATA).is_file()
        if (each / MAIN).is_file() or (has_metadata and (each / "0").is_dir()):
            return each
    return None


def write(path: Path, columns: dict[str, Columns], given: dict[str, Any]) -> None:
    plain, others = extra_columns.split(columns, text=True)
    for keys, _ in leaves_with_paths(others):
        if keys[0] in ("obs", "act"):
            raise DatasetError(f'Minari cannot store {".".join(keys)!r}. Use format="rlkit".')
    starts, lengths = spans(columns["terminated"] | columns["truncated"])
    metadata = {
        "dataset_id": _dataset_id(path),
        "total_episodes": len(starts),
        "total_steps": int(lengths.sum()),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": _LAYOUT_VERSION,
        "rlkit_version": native.VERSION,
        **{name: json.dumps(node) for name, node in space_json.encode_both(given).items()},
    }

    def fill(file: Any) -> None:
        for index, (start, length) in enumerate(np.stack([starts, lengths], 1).tolist()):
            span = slice(start, start + length)
            with errors_at(f"episode {index}"):
                tree = _episode(take(plain, span), take(others, span), given)
            group = file.create_group(f"episode_{index}")
            group.attrs.update(id=index, total_steps=length)
            hdf5.write_tree(group, tree)

    def fill_both(file: BinaryIO) -> None:
        # Its room is taken first, so that a full disk cannot part new data from old metadata.
        file.write(json.dumps(metadata).encode() + b" " * 64)
        file.flush()
        hdf5.write_file(path / "data" / MAIN, fill)
        metadata["dataset_size"] = round((path / "data" / MAIN).stat().st_size / 1e6, 1)
        file.seek(0)
        file.write(json.dumps(metadata).encode())
        file.truncate()

    replace_file(path / "data" / METADATA, fill_both)


def _dataset_id(path: Path) -> str:
    path, home = Path(os.path.abspath(path)), Path(os.path.abspath(root()))
    name = path.relative_to(home).as_posix() if home in path.parents else path.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r"-v\d+$", name) else f"{name}-v0"


def _episode(
    plain: dict[str, Columns], others: dict[str, Columns], given: dict[str, spaces.Space]
) -> dict[str, Any]:
    tree = {name: plain[key] for key, name in NAMES.items()}
    observations: dict[str, Columns] = {}
    for keys, obs in leaves_with_paths(plain["obs"], ("obs",)):
        after = pick(plain["obs_next"], keys[1:])
        if not np.array_equal(obs[1:], after[:-1]):
            raise DatasetError(
                "Minari stores each observation once, but here `obs_next` is not the `obs` of the "
                'following step. Use format="rlkit".'
            )
        put(observations, keys, np.concatenate([obs[:1], after]))
    tree["observations"] = _with_indices(observations["obs"], given["observation_space"])
    tree["actions"] = _with_indices(plain["act"], given["action_space"])
    # Minari's first info is that of the reset, of which a buffer keeps only the mask.
    infos = tree["infos"] = tree_map(_after_blank, plain.get("info", {}))
    for key in MASK_KEYS:
        if "mask" in others and np.shape(infos.get(key))[1:] == others["mask"].shape[1:]:
            infos[key][0] = others["mask"][0]
    if others:
        tree[extra_columns.KEY] = extra_columns.pack(others)
    return tree


def _after_blank(values: np.ndarray) -> np.ndarray:
    blank = np.full_like(values[:1], "" if values.dtype.hasobject else 0)
    return np.concatenate([blank, values])


def _with_indices(columns: Columns, space: spaces.Space | None) -> Columns:
    parts, prefix = children(space), "_index_" * isinstance(space, spaces.Tuple)
    if parts is None:
        return columns
    return {prefix + key: _with_indices(columns[key], part) for key, part in parts.items()}


def main_file(folder: Path) -> Path:
    """The file that stands for a dataset. Its Arrow and Parquet forms have one for each episode."""
    return folder / (MAIN if (folder / MAIN).is_file() else METADATA)


def read(path: Path, file: Any, log: Log) -> None:
    """The HDF5 form."""
    beside = path.with_name(METADATA)
    metadata = _metadata(beside) if path.name == MAIN and beside.exists() else dict(file.attrs)
    keys = list(file)
    for key in keys:
        if type(key) is not str or not _EPISODE.fullmatch(key):
            raise DatasetError(f"{key!r:.80} is not an episode.")
    episodes = [(int(key.removeprefix("episode_")), key) for key in keys]
    _read(
        path,
        metadata,
        episodes,
        lambda key, _: hdf5.read_tree(hdf5.child(file, key), log.reserve),
        log,
    )


def read_tables(folder: Path, log: Log) -> None:
    """The Arrow and Parquet forms."""

    def read_tree(name: str, given: dict[str, Any]) -> dict[str, Columns]:
        return minari_arrow.read_episode(folder / name, given, log)

    episodes = [(int(each.name), each.name) for each in folder.iterdir() if each.name.isdecimal()]
    _read(folder, _metadata(folder / METADATA), episodes, read_tree, log)


def _read(
    path: Path,
    metadata: dict[str, Any],
    episodes: Iterable[tuple[int, str]],
    read_tree: Callable[[str, dict[str, Any]], dict[str, Columns]],
    log: Log,
) -> None:
    """`read_tree` gets the name of one of the numbered `episodes`, and the spaces."""
    log.open(str(path), lambda episode, row: f"episode {episode}, step {row}")
    log.file.names.update(NAMES, obs_next="observations", info="infos")
    log.formats.append("minari")
    if is_ours := "rlkit_version" in metadata:
        native.check_version(metadata["rlkit_version"])
    stored = space_json.decode_both(metadata)
    log.store_spaces(stored)
    stored = {name: stored.get(name, log.spaces[name]) for name in SPACES}
    start, keys = log.rows.count, sorted(episodes)
    for index, key in keys:
        with errors_at(f"episode {index}"):
            columns = _columns(read_tree(key, stored), stored, is_ours, log)
            log.add(columns, index, episodes=log.episode(len(log.files), index), exact=True)
    for name, found in (("total_episodes", len(keys)), ("total_steps", log.rows.count - start)):
        if not np.array_equal(metadata.get(name, found), found):
            raise DatasetError(f"it has {found:,}, but its {name!r} is {metadata[name]!s:.40}.")


def _metadata(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise DatasetError(f"{METADATA} is over the limit of {MAX_METADATA_BYTES:,} bytes.")
    with reported_as(f"{METADATA} is cut off or not JSON", ValueError, RecursionError):
        metadata = json.loads(path.read_text("utf-8-sig"))
    if type(metadata) is not dict:
        raise DatasetError(f"{METADATA} is not a JSON object.")
    return metadata


def _columns(
    tree: dict[str, Columns], stored: dict[str, Any], is_ours: bool, log: Log
) -> dict[str, Columns]:
    for name in NAMES.values():
        if type(tree) is not dict or name not in tree:
            raise DatasetError(f"{name!r} is missing.")
    columns = {key: tree[name] for key, name in NAMES.items()}
    count = (*np.shape(columns["rew"]), 0)[0]
    if not is_ours and np.shape(columns["rew"])[1:] == (1,):
        columns["rew"] = columns["rew"][:, 0]
    observations = _decoded(columns["obs"], stored["observation_space"], log)
    for keys, values in leaves_with_paths(observations, ("obs",)):
        if values.shape[:1] != (count + 1,):
            raise DatasetError(
                f"{log.field(keys)} has {(*values.shape, 0)[0]:,} rows, but {count:,} 'rewards' "
                f"need {count + 1:,}: one from the reset and one from each step."
            )
    columns["obs"] = take(observations, slice(None, -1))
    columns["obs_next"] = tree_map(lambda values: values[1:].copy(), observations)
    columns["act"] = _decoded(columns["act"], stored["action_space"], log)
    infos = tree["infos"] if type(tree.get("infos")) is dict else {}
    for keys, values in leaves_with_paths(infos, ("info",)):
        if values.shape[:1] in ((count,), (count + 1,)) and values.dtype.kind in "biufcO":
            put(columns, keys, values[len(values) - count :])
        else:
            log.note(f"{log.file.name}: {log.field(keys)} is left out where it lacks some steps.")
    for name in sorted(tree.keys() - {*NAMES.values(), "infos", extra_columns.KEY}):
        log.note(f"{log.file.name}: {name!r:.80} is not read.")
    if extra_columns.KEY in tree:
        extra_columns.unpack_into(columns, tree[extra_columns.KEY])
    elif not is_ours and (mask := _masks(infos, stored["action_space"], count)) is not None:
        columns["mask"], columns["mask_next"] = mask[:-1], mask[1:].copy()
    return columns


def _masks(infos: dict[str, Columns], space: spaces.Space | None, count: int) -> np.ndarray | None:
    if space is None or infos.keys().isdisjoint(MASK_KEYS):
        return None
    try:
        mask = ActionCodec(space).find_mask(None, infos)
    except (TypeError, ValueError):  # It is only named like one, and stays in `info`.
        return None
    return mask if mask is not None and len(mask) == count + 1 else None


def _decoded(values: Columns, space: spaces.Space | None, log: Log) -> Columns:
    """With our keys for a Tuple's parts, and pixels for JPEGs."""
    if type(values) is dict:
        parts = children(space) or {}
        keys = {key: key if key in parts else key.removeprefix("_index_") for key in values}
        return {new: _decoded(values[old], parts.get(new), log) for old, new in keys.items()}
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return values
    if len(space.shape) < 2 or values.ndim not in (1, 2):
        return values
    image = require("PIL.Image", "offline", "A dataset with JPEG frames")
    log.reserve(len(values) * space.low.size)
    frames = allocate((len(values), *space.shape), np.uint8)
    errors, wanted = (OSError, ValueError, image.DecompressionBombError), f"a JPEG of {space}"
    for step, data in enumerate(values):
        with reported_as(f"frame {step} is not {wanted}", *errors):
            frame = image.open(io.BytesIO(np.asarray(data).tobytes()), formats=["JPEG"])
            if frame.size != space.shape[1::-1]:
                raise ValueError(f"it is {frame.size[0]} by {frame.size[1]} pixels")
            frames[step] = np.asarray(frame).reshape(space.shape)
    return frames

"""`write_dataset`: choose the format, and keep what is there from being lost."""

import os
import re
import warnings
from pathlib import Path

from gymnasium import Space

from rlkit.extras import require
from rlkit.offline.dataset import Dataset
from rlkit.offline.formats import csv_table, d4rl, json_lines, minari, native, space_json
from rlkit.offline.log import SPACES, errors_at
from rlkit.offline.secrets import without_secrets
from rlkit.redaction import HIDDEN

# By format: the pattern of the ending that implies it, and its writer.
WRITERS = {
    "rlkit": (r"\.rlkit$", native.write),
    "jsonl": (r"\.(jsonl?|ndjson)(\.gz)?$", json_lines.write),
    "minari": (r"-v\d+$", minari.write),
    "hdf5": (r"\.(hdf5|h5)$", d4rl.write_hdf5),
    "npz": (r"\.npz$", d4rl.write_npz),
    "csv": (r"\.csv$", csv_table.write),
}


def write_dataset(
    dataset: Dataset,
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write a dataset, with the secrets in its `info` hidden.

    Args:
        format: "rlkit", "jsonl", "minari", "hdf5", "npz" or "csv". By default the ending of `path`
            says which, as `-v0` does for Minari, and any other ending means "rlkit".
        overwrite: Replace what is at `path`, once the new file is whole.

    Raises:
        FileExistsError: If something is at `path`, and `overwrite` is false.
        DatasetError: If the format cannot store this data.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"write_dataset takes a Dataset, not a {type(dataset).__name__}. For a buffer, make "
            "one with Dataset(buffer, observation_space, action_space), and scaled_actions=True if "
            "a collector filled it."
        )
    dataset._require_env_actions()
    spaces = {name: getattr(dataset, name) for name in SPACES}
    target, format = prepare(path, format, overwrite, *spaces.values())
    columns, hidden = without_secrets(dataset._columns())
    with errors_at(f"Cannot write {target}"):
        WRITERS[format][1](target, columns, spaces)
    if hidden:
        warnings.warn(f"{target} has {HIDDEN!r} in place of the secrets in {hidden}.", stacklevel=2)


def prepare(
    path: object, format: str | None, overwrite: bool, *spaces: Space | None
) -> tuple[Path, str]:
    """The path and the format, once all that can be checked without the data has been."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"A dataset is written to a path, not to {path!r:.200}.")
    target = Path(path).expanduser()
    endings = (kind for kind, (end, _) in WRITERS.items() if re.search(end, target.name, re.I))
    implied = next(endings, None)
    format = format or implied or "rlkit"
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(WRITERS)}, not {format!r}.")
    unwritten = re.search(r"\.(zip|gz|tsv|parquet|pkl|npy)$", target.name, re.I) and not implied
    if unwritten or implied not in (None, format, "minari"):
        raise ValueError(
            f"{target.name} is no name for the format {format}. The endings are .rlkit, .jsonl, "
            ".jsonl.gz, .hdf5, .npz, .csv and, for Minari, -v0."
        )
    if format in ("minari", "hdf5"):
        require("h5py", "offline", "HDF5")
    if format not in ("rlkit", "csv"):
        with errors_at(f"Cannot write {target}"):
            for space in spaces:
                if space is not None:
                    space_json.encode(space)
    if target.exists() and target.is_dir() != (format == "minari"):
        wanted = "a folder" if format == "minari" else "a file"
        raise FileExistsError(f"{target} exists, and the format {format} needs {wanted} there.")
    files = [target / "data" / name for name in (minari.MAIN, minari.METADATA)]
    if not overwrite and any(file.exists() for file in (files if target.is_dir() else [target])):
        raise FileExistsError(
            f"{target} exists. Choose another name, or pass overwrite=True (--overwrite)."
        )
    folder = next(each for each in target.absolute().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PermissionError(f"Cannot write {target}: {folder} is not a folder that we may write.")
    return target, format

"""The files that a path, a folder, a glob or a list of those stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlkit.data import hdf5
from rlkit.offline.formats import arrow, minari
from rlkit.offline.log import Log
from rlkit.redaction import hide

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
SUFFIXES = (
    *(".rlkit", ".json", ".jsonl", ".ndjson", ".csv", ".tsv"),
    *(".gz", ".zip", ".npz", ".hdf5", ".h5", ".parquet"),
)
_BOOKKEEPING = ("__MACOSX", "namespace_metadata.json", "_SUCCESS", "_metadata", "_common_metadata")


def find_files(source: Source, log: Log) -> list[Path]:
    sources = source if isinstance(source, list | tuple) else [source]
    if not sources:
        raise ValueError("The list of datasets is empty.")
    return [path for each in sources for path in _files(each, log)]


def absolute(source: Path) -> str:
    """A source that names the same files from any working directory."""
    text = str(source)
    if source.is_absolute() or source.exists():
        return str(source.absolute())
    if _is_minari_id(text):
        return str((minari.root() / text).absolute())
    return os.path.join(glob.escape(os.getcwd()), text)


def _is_minari_id(text: str) -> bool:
    return bool(re.search(r"-v\d+$", text) and minari.data_folder(minari.root() / text))


def binary_kind(start: bytes) -> str | None:
    """What a file's first 64 bytes say that it is."""
    if start[8:].startswith(b'{"__metadata__"'):
        return "rlkit"
    kinds = {hdf5.MAGIC: "hdf5", b"PK\x03\x04": "zip", b"PK\x05\x06": "zip", b"\x1f\x8b": "gzip"}
    kinds[arrow.PARQUET] = "parquet"
    return next((kind for magic, kind in kinds.items() if start.startswith(magic)), None)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _BOOKKEEPING


def in_order(name: object) -> list[Any]:
    """A key that sorts part-2 before part-10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", str(name)))]


def _files(source: object, log: Log) -> list[Path]:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A dataset is read from a path, a folder, a glob or a list of those, not from a "
            f"{type(source).__name__}."
        )
    if not (text := os.path.expanduser(source)):
        raise ValueError("The dataset's path is empty.")
    path = Path(text)
    if path.is_file():
        return [path]
    if path.is_dir():
        matches = [path]
    elif path.exists():
        raise OSError(f"{path} is a pipe or a device. Save the data to a file first.")
    elif _is_minari_id(text):
        matches = [minari.root() / text]
    else:
        matches = [Path(match) for match in sorted(glob.glob(text, recursive=True), key=in_order)]
    if not matches:
        raise FileNotFoundError(f"No file or folder matches {hide(text)}.")
    left_out: list[Path] = []
    found = (file for match in matches for file in _walk(match, left_out, set()))
    if not (files := list(dict.fromkeys(found))):
        raise FileNotFoundError(f"{text} holds no dataset: no file is {', '.join(SUFFIXES)}.")
    if others := sorted({str(file) for file in left_out}):
        log.note(f"These files are no datasets, and were left out: {others!s:.400}")
    return files


def _walk(path: Path, left_out: list[Path], parents: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        if path.name == minari.METADATA and path.with_name(minari.MAIN).exists():
            return
        is_named = path.suffix.lower() in SUFFIXES
        # A broken link with a dataset's name is passed on, for opening it to fail.
        is_lost = is_named and not path.exists()
        if is_lost or (path.is_file() and (is_named or _starts_like_data(path))):
            yield path
        else:
            left_out.append(path)
    elif path.name == "_temporary" and parents:  # Spark's attempts, which repeat rows
        left_out.append(path)
    elif folder := minari.data_folder(path):
        yield minari.main_file(folder)
    elif path.resolve() not in parents:  # A link may lead back up.
        for each in sorted(path.iterdir(), key=in_order):
            if not is_hidden(each.name):
                yield from _walk(each, left_out, parents | {path.resolve()})


def _starts_like_data(path: Path) -> bool:
    with path.open("rb") as file:
        return binary_kind(file.read(64)) in ("rlkit", "hdf5", "parquet")

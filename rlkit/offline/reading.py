"""`read_dataset`: tell each file's format from its content, and hand it to that format's reader."""

import gzip
import itertools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from gymnasium import spaces

from rlkit.data import hdf5
from rlkit.data.buffers import hdf5_files
from rlkit.errors import CheckpointError, DatasetError
from rlkit.offline import files
from rlkit.offline.dataset import Dataset
from rlkit.offline.formats import csv_table, d4rl, json_lines, minari, names, native, parquet, text
from rlkit.offline.log import Choice, Log, Options, errors_at, reported_as

_ZIP_ERRORS = (*text.ARCHIVE_ERRORS, ValueError)
_UNREAD = {
    b"\x80": "a pickle, which could run code",
    b"ARROW1": "Arrow",
    b"\x93NUMPY": "a single NumPy array",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}


def read_dataset(
    source: files.Source,
    *,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    time_limit: int | None = None,
    scaled_actions: bool | None = None,
    clip_actions: bool = False,
    newest_first: bool | None = None,
    columns: Mapping[str, Choice] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    policy_id: str | None = None,
    max_bytes: int | None = None,
) -> Dataset:
    """Read and check a file, a folder, a glob, or a list of those, in any known format.

    Args:
        source: A path, a glob, the id of a Minari dataset on this machine, or a list of those.
        observation_space: In place of the one that is stored or inferred.
        action_space: Likewise.
        time_limit: Episodes are truncated at this length, also where only `done` is logged.
        scaled_actions: Whether the actions are a policy's own, such as [-1, 1] for a Box, and are
            to be mapped to `action_space`. By default those that a collector or RLlib's
            sampler stored are mapped if they lie in that range, and a doubt is an error.
        clip_actions: Whether the env clipped the actions that lie outside its Box. Those within
            a hundredth of its width are always clipped.
        newest_first: Whether each file's rows run backwards in time, where the data leaves it open.
        columns: For CSV and Parquet, the names or positions, from 0, of each field's columns, as
            in `{"obs": ["x", "speed"], "act": 2}`. None says that there is no such column.
        decimal: For CSV, "." or ",", where the numbers leave it open.
        encoding: That of CSV and JSON files, such as "cp1252" or "utf-16", if it is not UTF-8.
        policy_id: The one policy to read from RLlib's multi-agent batches.
        max_bytes: The most memory that the data may take; by default half of what there is.

    Raises:
        DatasetError: If the data is damaged or ambiguous. It names the place and the remedy.
        FileNotFoundError: If `source` matches no dataset.
    """
    _check_columns(columns)
    options = Options(
        *(observation_space, action_space, time_limit, scaled_actions, clip_actions, newest_first),
        *(columns, decimal, encoding, policy_id, max_bytes),
    )
    return Dataset._from_log(read_log(source, options))


def read_log(source: files.Source, options: Options) -> Log:
    """The rows of all the files, as they were logged."""
    log, policy_id = Log(options), options.policy_id
    for path in files.find_files(source, log):
        before = log.rows.count
        with errors_at(str(path)):
            _read_file(path, log)
        if log.rows.count == before and policy_id is None:
            log.note(f"{path} holds no transitions.")
    policies = list(log.policies)
    if policy_id is not None and policy_id not in policies:
        raise DatasetError(f"{source} has the policies {policies}, but no {policy_id!r}.")
    if policy_id is None and len(policies) > 1:
        log.note(f"{source}: the policies {policies} are joined. For one, pass policy_id=.")
    if options.columns is not None and {"csv", "parquet"}.isdisjoint(log.formats):
        raise ValueError(f"columns is for CSV and Parquet, but {source} has none.")
    if options.decimal is not None and "csv" not in log.formats:
        raise ValueError(f"decimal is for CSV, but {source} has none.")
    return log


def _check_columns(columns: object) -> None:
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must map fields to names, as in {{'act': 'force'}}: {columns!r}.")
    for field, value in (columns or {}).items():
        if field not in names.ALIASES:
            raise ValueError(f"columns has {field!r}. The fields are {', '.join(names.ALIASES)}.")
        listed = value if isinstance(value, list | tuple | range) else [value]
        if value is not None and not (listed and all(type(each) in (str, int) for each in listed)):
            raise TypeError(
                f"columns[{field!r}] must be a name, a position or a list of those, not {value!r}."
            )


def _read_file(path: Path, log: Log) -> None:
    with path.open("rb") as file:
        try:
            match files.binary_kind(file.peek(64)) or path.suffix:
                case "rlkit" | ".rlkit":
                    native.read(path, log)
                case "hdf5" | ".hdf5" | ".h5":
                    _read_hdf5(path, log)
                case "parquet" | ".parquet":
                    parquet.read(path, log)
                case ".json" if path.name == minari.METADATA and path.with_name("0").is_dir():
                    minari.read_tables(path.parent, log)
                case "zip" | ".zip" | ".npz":
                    _read_zip(str(path), file, log)
                case kind:
                    stream = gzip.GzipFile(fileobj=file) if kind == "gzip" else file
                    _read_text(str(path), stream, log)
        except CheckpointError as error:
            raise DatasetError(str(error).removeprefix(f"Cannot load {path}: ")) from error


def _read_hdf5(path: Path, log: Log) -> None:
    with hdf5.reading(path) as file:
        if hdf5_files.STATE in file:
            log.open(str(path))
            tree = hdf5_files.read_entries(file, log.reserve)
        elif path.name == minari.MAIN or "episode_0" in file:
            return minari.read(path, file, log)
        else:
            return d4rl.read_hdf5(str(path), file, log)
    native.add_buffer(hdf5_files.rebuild(tree, native.build_buffer), log)


def _read_zip(name: str, file: IO[bytes], log: Log) -> None:
    with reported_as("it is cut off, damaged or not a zip archive", *_ZIP_ERRORS):
        archive = zipfile.ZipFile(file)
    with archive:
        if any(member.endswith(".npy") for member in archive.namelist()):
            return d4rl.read_npz(name, archive, log)
        if "[Content_Types].xml" in archive.namelist() or "mimetype" in archive.namelist():
            raise DatasetError("it is a spreadsheet. Save it as CSV.")
        text.check_size(sum(member.file_size for member in archive.infolist()), log.max_bytes)
        for member in sorted(archive.infolist(), key=lambda m: files.in_order(m.filename)):
            inner = Path(member.filename)
            if member.filename.endswith("/") or any(map(files.is_hidden, inner.parts)):
                continue
            if inner.suffix.lower() not in files.SUFFIXES and len(archive.infolist()) > 1:
                log.note(f"{name}: {member.filename!r} is no dataset, and was left out.")
                continue
            with errors_at(member.filename):
                with reported_as("it cannot be unpacked", *_ZIP_ERRORS):
                    stream = archive.open(member)
                _read_text(f"{name}, {member.filename}", stream, log)
    if not log.files:
        raise DatasetError("it holds no JSON lines or CSV.")


def _read_text(name: str, stream: Any, log: Log) -> None:
    with reported_as("it is cut off or damaged", *text.ARCHIVE_ERRORS):
        start = stream.peek(64)[:64]
    if files.binary_kind(start):
        raise DatasetError("only JSON lines and CSV are read from an archive. Unpack it first.")
    for magic, kind in _UNREAD.items():
        if start.startswith(magic):
            raise DatasetError(f"it is {kind}, and is not read. Convert it to Parquet, NPZ or CSV.")
    lines = text.lines(stream, log)
    if (first := next((line for line in lines if line[1].strip()), None)) is None:
        log.open(name, lambda line, _: f"line {line}")
        return
    opening = "".join(first[1][:200].split())
    is_json = opening.startswith(("{", "[{")) or opening == "["
    is_json |= name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    (json_lines if is_json else csv_table).read(name, itertools.chain([first], lines), log)

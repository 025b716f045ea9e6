"""RLlib's JSON lines: one batch of columns, or one step, in each object."""

import base64
import contextlib
import gzip
import itertools
import json
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gymnasium import spaces

from rlkit._garbage import without_collection
from rlkit.atomic import replace_file
from rlkit.errors import DatasetError
from rlkit.offline.episodes import spans
from rlkit.offline.formats import extra_columns, json_text, names, native, pickled, space_json
from rlkit.offline.formats.dtypes import as_meant, narrow
from rlkit.offline.log import ActionOrigin, Log, error_at, reported_as
from rlkit.offline.rows import put
from rlkit.spaces import Columns, has_leaves, object_array, take, tree_map, unstack
from rlkit.spaces.columns import MAX_DEPTH, ArraySpace, children, leaves_with_paths

HEADER = "rlkit"
NAMES = names.by_field("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")
_BOOKKEEPING = {"type", "count", *names.INFO, HEADER, extra_columns.KEY}
_ABSENT = object()
"""For a key that a step's info lacks, which differs from one that is null."""
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LINE_BYTES = 2**20
_BLOCK_CHARACTERS = 2**18
_DTYPES = {float: np.float64, int: np.int64, bool: np.bool_}
_NESTED = {list, dict}
_NEVER_RAGGED = {alias for alias in names.FIELD_OF if not names.is_fallback(alias)}


def write(path: Path, columns: dict[str, Columns], given: dict[str, Any]) -> None:
    plain, others = extra_columns.split(columns, text=True)
    header = {
        "version": native.VERSION,
        "transitions": len(columns["rew"]),
        **space_json.encode_both(given),
        "dtypes": [[keys, values.dtype.name] for keys, values in leaves_with_paths(plain)],
    }
    most = max(1, _LINE_BYTES // sum(values[:1].nbytes for _, values in leaves_with_paths(columns)))

    def batches() -> Iterator[dict[str, Any]]:
        starts, lengths = spans(columns["terminated"] | columns["truncated"])
        for episode, (start, length) in enumerate(np.stack([starts, lengths], 1).tolist()):
            for first in range(0, length, most):
                steps = list(range(first, min(first + most, length)))
                span = slice(start + first, start + first + len(steps))
                lists = tree_map(np.ndarray.tolist, take(plain, span))
                batch = {NAMES[key]: part for key, part in lists.items() if key in NAMES}
                batch |= {"eps_id": [episode] * len(steps), "t": steps}
                if "info" in lists:
                    batch["infos"] = unstack(lists["info"])
                if others:
                    packed = extra_columns.pack(take(others, span)).tobytes()
                    batch[extra_columns.KEY] = base64.b64encode(packed).decode()
                yield {"type": "SampleBatch", **({} if span.start else {HEADER: header}), **batch}

    def fill(file: BinaryIO) -> None:
        zips = path.suffix.lower() == ".gz"
        with gzip.GzipFile("", "wb", 6, file, 0) if zips else contextlib.nullcontext(file) as out:
            for batch in batches():
                out.write(json.dumps(batch, separators=(",", ":")).encode() + b"\n")

    replace_file(path, fill)


def read(name: str, lines: Iterator[tuple[int, str]], log: Log) -> None:
    numbers, positions = array("q"), array("q")  # The line of each object, and its place in a list.

    def place(index: int) -> str:
        return f"line {numbers[index]}" + f", item {positions[index]}" * (positions[index] >= 0)

    log.open(name, lambda index, row: f"{place(index)}, step {row}")
    log.formats.append("jsonl")
    reader, start = Reader(log), log.rows.count
    items = json_text.objects(lines, log)

    # Parsed JSON has no cycles, yet its many lists would set off searches of the whole heap.
    @without_collection()
    def read_block() -> bool:
        first, objects, size = len(numbers), [], 0
        for number, position, value, characters in items:
            numbers.append(number)
            positions.append(position)
            objects.append(value)
            if (size := size + characters) > _BLOCK_CHARACTERS:
                break
        for run in _runs(objects):
            if not reader.read_steps(first, run):
                for index, batch in enumerate(run, first):
                    try:
                        reader.read_object(index, batch)
                    except DatasetError as error:
                        raise error_at(place(index), error) from error.__cause__
            first += len(run)
        return bool(objects)

    while read_block():
        pass
    if reader.dtypes and reader.expected != log.rows.count - start:
        log.note(
            f"{name} was written with {reader.expected:,} transitions, but has "
            f"{log.rows.count - start:,}. Lines were lost or added."
        )


def _runs(objects: Sequence[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Neighbours that have the same keys, and the same shapes in what goes under `info`."""
    for keys, group in itertools.groupby(objects, tuple):
        rows = list(group)
        others = [key for key in keys if names.plain_name(key) not in _NEVER_RAGGED]
        columns = (list(map(itemgetter(key), rows)) for key in others)
        forms = [_forms(each) for each in columns if not _NESTED.isdisjoint(map(type, each))]
        if all(form.count(form[0]) == len(form) for form in forms):
            yield rows
            continue
        for _, pairs in itertools.groupby(zip(rows, *forms, strict=True), lambda pair: pair[1:]):
            yield [pair[0] for pair in pairs]


def _forms(column: list[Any]) -> list[object]:
    if set(map(type, column)) == {list}:
        return list(map(len, column))
    return [_form(value, MAX_DEPTH) for value in column]


def _form(value: object, depth: int) -> object:
    """Where a value has objects and lists, and the lengths of the lists."""
    if type(value) is not dict or not depth:
        return len(value) if type(value) is list else None
    # A step that has the flag of a time limit tells more than one without it.
    keys = (key for key in value if type(value[key]) in _NESTED or key == names.TIMED_OUT)
    return [(key, _form(value[key], depth - 1)) for key in keys]


class Reader:
    """Adds the objects of one file to the log."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.dtypes: dict[tuple[str, ...], np.dtype] = {}
        """Of each column, if we wrote the file."""
        self.expected = 0

    def read_steps(self, first: int, steps: list[dict[str, Any]]) -> bool:
        """Read objects of one form as one batch, if each is a step. That is many times faster.

        If it says no, nothing was added. Reading them one by one then names the line of any fault.
        """
        keys = {names.plain_name(key): key for key in steps[0]}
        is_plain = keys.keys().isdisjoint((HEADER, extra_columns.KEY, "policy_batches"))
        if len(steps) == 1 or not is_plain or self.log.options.policy_id is not None:
            return False
        try:
            cells = list(itertools.chain.from_iterable(map(dict.values, steps)))
            batch = {key: cells[n :: len(steps[0])] for n, key in enumerate(steps[0])}
            fields = names.assign(batch)
            rewards = batch.get(fields.get("rew", ""), [[]])
            if not set(map(type, rewards)) <= {int, float} and not all(map(_is_one_step, rewards)):
                return False
            kinds = set(map(type, batch.get(fields.get("step", ""), ())))
            if len(kinds) > 1 and kinds != {int, float}:  # One null would void all their numbers.
                return False
            if "type" in keys:
                self.note_rllib(keys)
            self.read_batch(np.arange(first, first + len(steps)), batch, None, by_rows=True)
        except DatasetError:
            return False
        return True

    def read_object(self, number: int, batch: dict[str, Any]) -> None:
        keys = {names.plain_name(key): key for key in batch}
        if HEADER in keys:
            self.read_header(batch[keys[HEADER]])
        if "type" in keys:
            self.note_rllib(keys)
        wanted = self.log.options.policy_id
        if "policy_batches" not in keys:
            if wanted is not None:
                raise DatasetError("policy_id was given, but this is not a multi-agent batch.")
            self.read_batch(number, batch, None)
            return
        batches = batch[keys["policy_batches"]]
        if type(batches) is not dict or any(type(part) is not dict for part in batches.values()):
            raise DatasetError("'policy_batches' must map each policy to its columns.")
        policies = self.log.policies
        for policy, part in batches.items():
            policies[policy] = None
            if wanted in (None, policy):
                try:
                    self.read_batch(number, part, policy)
                except DatasetError as error:
                    several = wanted is None and len(policies) > 1
                    advice = f" To read one of {list(policies)}, pass policy_id=." * several
                    raise error_at(f"policy {policy!r}", f"{error}{advice}") from error.__cause__

    def note_rllib(self, keys: Collection[str]) -> None:
        if not self.dtypes:
            names.note_rllib(keys, self.log)

    def read_header(self, header: dict[str, Any]) -> None:
        errors = (LookupError, TypeError, ValueError, OverflowError, SyntaxError)
        with reported_as(f"{HEADER!r} is damaged", *errors):
            native.check_version(header["version"])
            self.expected += int(header["transitions"])
            self.dtypes = {tuple(keys): np.dtype(str(dtype)) for keys, dtype in header["dtypes"]}
            if not all(keys and all(type(key) is str for key in keys) for keys in self.dtypes):
                raise ValueError("a column has no name")
        self.log.store_spaces(space_json.decode_both(header))

    def read_batch(
        self,
        number: int | np.ndarray,
        batch: dict[str, Any],
        policy: str | None,
        by_rows: bool = False,
    ) -> None:
        """`by_rows` says that each list has an item for each step, even that of a Tuple."""
        log, fields = self.log, names.assign(batch)
        log.file.names.update(NAMES | fields | {"info": "infos"})
        keys = {names.plain_name(key): key for key in batch}
        if self.log.file.origin is not ActionOrigin.ENV or {"eps_id", "new_obs"} <= keys.keys():
            self.note_rllib(keys)
        if extra_columns.KEY not in keys:
            names.require(fields, NAMES, batch)
        if "rew" in fields and _is_one_step(batch[fields["rew"]]):
            batch, by_rows = {key: [value] for key, value in batch.items()}, True
        rewards = batch.get(fields.get("rew", ""))
        if rewards == [] and all(batch[key] == [] for key in fields.values()):
            return
        count = len(rewards) if type(rewards) is list else -1
        columns: dict[str, Columns] = {}
        for field, key in fields.items():
            converter = _Converter(log, key, count, strict=True, by_rows=by_rows)
            columns[field] = converter.column(batch[key], log.space_of(field), 0)
            if not has_leaves(columns[field]):
                raise DatasetError(f"{key!r} holds no values.")
        info = columns["info"] = {}
        others = columns[names.OTHERS] = {}
        for plain, key in keys.items():
            if plain in names.INFO:
                infos = batch[key] or {}
                if type(infos) is list:  # A null in place of a whole info says that it is empty.
                    infos = [{} if each is None else each for each in infos]
                found = _Converter(log, key, count, strict=False).column(infos, None, 0)
                info.update(found if type(found) is dict else {key: found})
            elif "seq_lens" in keys and plain.startswith(("seq_lens", "state_in_")):
                log.note(f"{log.file.name}: {key!r} is left out, as it is stored by sequence.")
            elif plain not in _BOOKKEEPING and key not in fields.values():
                value = batch[key]
                value = value if type(value) in (list, dict, str) else [value] * count
                others[key] = _Converter(log, key, count, strict=False).column(value, None, 0)
        # RLlib's ids are random, and its episodes go on in the next file. Others count from 0.
        spans_files = "eps_id" in keys and not self.dtypes
        scope = ("RLlib" if spans_files else len(log.files), policy)
        marks = names.standardize(columns, log, scope)
        marks.setdefault("episodes", None if policy is None else log.episode(scope))
        columns = self.typed(columns)
        if extra_columns.KEY in keys:
            with reported_as(f"{extra_columns.KEY!r} is not base64", TypeError, ValueError):
                packed = base64.b64decode(batch[keys[extra_columns.KEY]], validate=True)
            extra_columns.unpack_into(columns, packed)
        log.add(columns, number, exact=bool(self.dtypes), **marks)

    def typed(self, columns: dict[str, Columns]) -> dict[str, Columns]:
        found, result = dict(leaves_with_paths(columns)), dict[str, Columns]()
        for path in self.dtypes.keys() - found.keys():
            raise DatasetError(f"{self.log.field(path)} is missing.")
        for path, values in found.items():
            dtype = self.dtypes.get(path)
            typed = as_meant(self.log, path, values) if dtype is None else narrow(values, dtype)
            put(result, path, typed)
        return result


class _Converter:
    """Makes columns of one JSON value. Unless it is `strict`, rows may differ in form."""

    def __init__(self, log: Log, key: str, count: int, strict: bool, by_rows: bool = False) -> None:
        self.log, self.key, self.count, self.strict = log, key, count, strict
        self.by_rows = by_rows

    def column(self, value: object, space: spaces.Space | None, depth: int) -> Columns:
        if depth > MAX_DEPTH:
            raise DatasetError(f"{self.key!r} is nested more than {MAX_DEPTH} levels deep.")
        if type(value) is str:
            if not self.strict and not pickled.is_packed(value):
                return object_array([value] * self.count)
            try:
                return pickled.unpack(value, self.log.reserve)
            except DatasetError as error:
                raise DatasetError(f"{self.key!r} {error}") from None
        if type(value) is list and isinstance(space, spaces.Tuple):
            value = self.by_position(value, len(space))
        if type(value) is list and (values := _of_one_type(value)) is not None:
            return values
        if type(value) is list and dict in set(map(type, value)):
            value = self.by_key(value)
        if type(value) is dict:
            parts = children(space) or {}
            return {key: self.column(value[key], parts.get(key), depth + 1) for key in value}
        if type(value) is not list:
            fault = f"is {value!r:.80}, but must list a value for each step."
            raise DatasetError(f"{self.key!r} {fault}")
        values = self.array(value)
        is_numeric = space is None or isinstance(space, ArraySpace)
        is_id = self.key == self.log.file.names.get("episode")
        return _unquoted(values) if self.strict and is_numeric and not is_id else values

    def by_position(self, value: list[Any], size: int) -> Any:
        """A Tuple's columns. RLlib lists those; other writers list the rows."""
        could_be_columns = len(value) == size and not self.by_rows
        if could_be_columns and all(type(p) is dict or _has(p, self.count) for p in value):
            return {str(position): part for position, part in enumerate(value)}
        if all(_has(row, size) for row in value):
            return {str(position): [row[position] for row in value] for position in range(size)}
        return value

    def by_key(self, rows: list[Any]) -> Any:
        is_dict = [type(row) is dict for row in rows]
        keys = {key: None for row in rows if type(row) is dict for key in row}
        if self.strict:
            for step, row in enumerate(rows):
                if not is_dict[step] or len(row) != len(keys):
                    fault = f"{self.key!r} lacks some of {list(keys)!r:.200}."
                    raise error_at(f"step {step}", fault)
        elif not all(fits or row is _ABSENT for fits, row in zip(is_dict, rows, strict=True)):
            return rows
        self.log.reserve(8 * len(keys) * len(rows))
        rows = [{} if row is _ABSENT else row for row in rows]
        return {key: [row.get(key, _ABSENT) for row in rows] for key in keys}

    def array(self, rows: list[Any]) -> np.ndarray:
        if not self.strict and _ABSENT in rows:  # It reads as in a buffer: zero among numbers.
            given = [row for row in rows if row is not _ABSENT]
            blank = False if set(map(type, given)) <= {bool, int, float} else None
            rows = [blank if row is _ABSENT else row for row in rows]
        try:
            items = np.array(rows, object)
        except ValueError:
            items = object_array(rows)
        kinds = set(map(type, items.reshape(-1).tolist()))
        if kinds <= {bool, int, float}:
            whole = (np.int64, np.uint64) if int in kinds else (bool,)
            for dtype in (float,) if float in kinds else whole:
                with contextlib.suppress(OverflowError):
                    return items.astype(dtype)
        if kinds & {list, dict} or not self.strict:
            _check_depth(self.key, rows)
        if self.strict and list in kinds:
            forms = [_shape(row) for row in rows]
            usual = max(dict.fromkeys(forms[:100]), key=forms.count)
            step = next((n for n, shape in enumerate(forms) if shape != usual), 0)
            raise error_at(
                f"step {step}",
                f"{self.key!r} is ragged: this row is {rows[step]!r:.80}. If it holds a Tuple, "
                "pass its space.",
            )
        return items if self.strict else object_array(rows)


def _of_one_type(rows: list[Any]) -> np.ndarray | None:
    """The usual column, of like numbers or of vectors of them, made with no array of objects."""
    shape, kinds = [len(rows)], set(map(type, rows))
    if kinds == {list} and len(widths := set(map(len, rows))) == 1:
        shape, rows = [*shape, *widths], list(itertools.chain.from_iterable(rows))
        kinds = set(map(type, rows))
    if len(kinds) == 1 and (dtype := _DTYPES.get(kinds.pop())):
        with contextlib.suppress(OverflowError):
            return np.fromiter(rows, dtype, len(rows)).reshape(shape)
    return None


def _is_one_step(reward: object) -> bool:
    """A batch has a list of rewards, or a compressed column of them."""
    return type(reward) not in (list, dict) and not pickled.is_packed(reward)


def _unquoted(values: np.ndarray) -> np.ndarray:
    """Numbers that were written in quotes, as databases export their decimals."""
    if not values.dtype.hasobject:
        return values
    # Each by itself, so that an error names one that is no number.
    items = [
        json.loads(item) if type(item) is str and _NUMBER.fullmatch(item) else item
        for item in values.reshape(-1).tolist()
    ]
    are_numbers = set(map(type, items)) <= {int, float}
    return (np.array(items) if are_numbers else object_array(items)).reshape(values.shape)


def _has(value: object, size: int) -> bool:
    return type(value) is list and len(value) == size


def _shape(row: object) -> Any:
    return (len(row), frozenset(map(_shape, row))) if type(row) is list else None


def _check_depth(key: str, level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        nested = (list(each.values()) if type(each) is dict else each for each in level)
        level = [part for each in nested if type(each) is list for part in each]
        if not level:
            return
    raise DatasetError(f"{key!r} is nested more than {MAX_DEPTH} levels deep.")

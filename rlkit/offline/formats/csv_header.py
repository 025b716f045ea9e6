"""Find the header of a CSV file, and which of its columns make up each field."""

import csv
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlkit.errors import DatasetError
from rlkit.offline.formats import csv_typed, names
from rlkit.offline.formats.csv_numbers import is_value
from rlkit.offline.formats.dtypes import dtype_at
from rlkit.offline.log import Choice, Log, error_at, errors_at
from rlkit.spaces.columns import Path

NAMES = names.by_field("obs", "next_obs", "action", "reward", "terminated", "truncated")
MAX_TITLE_LINES = 100
_SEPARATORS = ",;\t| "
_WITH_PARTS = [name for key in ("obs", "obs_next", "act", "rew") for name in names.ALIASES[key]]
_PREFIXES = sorted([*_WITH_PARTS, *names.INFO], key=len, reverse=True)
_COMPOUND = re.compile(f"({'|'.join(_PREFIXES).replace('_', '[ _-]+')})([ _.[\\d-].*)?", re.I)
_INDICES = re.compile(r"(?:[ _-]\d{1,9}|\[\d{1,9}\]){1,32}$")
_ABOUT_ACTIONS = re.compile(r"(log_?p|(log_?)?prob(s|abilit(y|ies))?|logits?|dist|masks?)(_\w+)?")
_LABELS = re.compile(r"id|name|time|timestamp|masks?(_\d+)?")
_NO_FIELD = {None, "info"}

Lines = Iterator[tuple[int, str]]
Index = tuple[int, ...] | str
"""A column's place in its array, or the name of a component such as the x of `obs_x`."""


class Header(NamedTuple):
    separator: str
    cells: list[str]
    layout: dict[Path, np.ndarray]
    """For each array of a row, the position of each of its values among the cells."""


def split(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def find(lines: Lines, log: Log) -> tuple[int, Header, Lines]:
    """The header, the number of the line before the rows, and the lines from there on."""
    chosen = log.options.columns or {}
    needed = [listed(chosen.get(field)) for field in ("obs", "act", "rew")]
    if all(choices and all(map(_is_position, choices)) for choices in needed):
        return _find_by_position(lines, log, max(int(each) for part in needed for each in part))
    return *_find_by_name(lines, log), lines


def _find_by_position(lines: Lines, log: Log, last: int) -> tuple[int, Header, Lines]:
    """The rows begin at the first line of values. One above it with as many cells is a header."""
    above: list[str] = []
    for number, line in lines:
        if (found := _as_values(line, last)) is not None:
            with errors_at(f"line {number}"):
                header = _header_above(above, *found, log)
            return number - 1, header, itertools.chain([(number, line)], lines)
        if line.strip():
            above.append(line[: 2**20].strip("\n").removeprefix("# "))
        if len(above) > MAX_TITLE_LINES:
            break
    raise DatasetError("it is in no known format. As CSV, it needs rows of numbers.")


def _header_above(above: list[str], separator: str, cells: list[str], log: Log) -> Header:
    """The header of a first row, from the lines above it. Columns with no name get their number."""
    titles = [_cells(text, separator) for text in above]
    titles = [each for each in titles if len(each) == len(cells)]
    blank = [""] * len(cells)
    header = max(titles, key=lambda each: sum(map(bool, map(field_of, each))), default=blank)
    if len(set(filter(None, header))) < len(list(filter(None, header))):
        header = blank  # such as units
    # The last cell is empty if each line ends in a separator.
    named = [
        name or f"column {n}" * bool(cells[n] or n < len(cells) - 1)
        for n, name in enumerate(header)
    ]
    return Header(separator, named, lay_out(named, log))


def _as_values(line: str, last: int) -> tuple[str, list[str]] | None:
    """The separator and the cells of a line, if it is a row and no title or header."""
    splits = [(each, _cells(line.strip("\n"), each)) for each in _SEPARATORS]
    separator, cells = max(splits, key=lambda pair: sum(map(is_value, pair[1])))
    count, filled = sum(map(is_value, cells)), list(filter(None, cells))
    # pandas numbers the columns that have no names.
    is_numbering = len(filled) > 2 and filled == list(map(str, range(len(filled))))
    if line.startswith("#") or is_numbering or sum(map(bool, map(field_of, cells))) > 1:
        return None
    is_wide = len(cells) > last and (separator != " " or 2 * count > len(filled))
    return (separator, cells) if count > 1 and (is_wide or count == len(filled)) else None


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip(names.PADDING) for cell in next(split([line], separator), [])]
    except csv.Error:
        return []


def _find_by_name(lines: Lines, log: Log) -> tuple[int, Header]:
    """Read up to the first line that names the needed columns, and give its number too."""
    chosen = log.options.columns or {}
    best: tuple[int, int, str, list[str]] = (0, 0, "", [])
    seen: list[tuple[int, str]] = []
    unnamed = {field for field, value in chosen.items() if all(map(_is_position, listed(value)))}
    for number, line in lines:
        line = line.strip("\n").removeprefix("# ")  # As `numpy.savetxt` writes a header.
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            fields = (
                {field_of(cell) for cell in cells} | _chosen_fields(chosen, cells)
            ) - _NO_FIELD
            score = len(fields | unnamed) if fields else 0
            # A title in prose may name the fields, but few of its words do.
            if score > best[0] and (separator != " " or all(map(field_of, cells[:2]))):
                best = (score, number, separator, cells)
        if line.strip():
            seen.append((number, line[: 2**20]))
        if best[0] >= 4 or len(seen) > MAX_TITLE_LINES:
            break
    score, number, separator, cells = best
    if score < 2:
        for earlier, line in seen:
            if (found := _as_values(line, 0)) is not None:
                raise error_at(
                    f"line {earlier}",
                    f"it has {len(found[1])} cells, but no header above it names the columns, such "
                    "as obs_0,obs_1,action,reward,done. Pass their names or their positions, as in "
                    "columns={'obs': [0, 1], 'act': 2, 'rew': 3, 'done': 4} (--column obs=0,1).",
                )
        raise DatasetError(
            "it is in no known format. As CSV, it needs a header that names its columns, such as "
            "obs_0,obs_1,action,reward,terminated,truncated; for other names, pass columns=."
        )
    with errors_at(f"line {number}"):
        header = Header(separator, cells, lay_out(cells, log))
    for earlier, line in seen:
        if earlier < number and _is_data(line, header):
            raise error_at(
                f"line {earlier}",
                f"it looks like a step, but the header is below it, in line {number}. Move the "
                "header to the top, or remove the line.",
            )
    return number, header


def _is_data(line: str, header: Header) -> bool:
    """Whether a line has a number wherever the header has a reward or an action."""
    cells = _cells(line, header.separator)
    arrays = (part for keys, part in header.layout.items() if keys[0] in ("act", "rew"))
    return len(cells) == len(header.cells) and all(
        is_value(cells[position]) for array in arrays for position in array.flat
    )


def listed(value: Choice) -> list[str | int]:
    return [] if value is None else [value] if isinstance(value, str | int) else list(value)


def _is_position(choice: str | int) -> bool:
    """The command line gives positions as text."""
    return isinstance(choice, int) or choice.isdecimal()


def _chosen_fields(chosen: Mapping[str, Choice], cells: list[str]) -> set[str]:
    present = {names.plain_name(cell) for cell in cells}
    pairs = ((field, name) for field, value in chosen.items() for name in listed(value))
    return {field for field, n in pairs if not _is_position(n) and names.plain_name(n) in present}


def field_of(cell: str) -> str | None:
    return _parse(cell)[0]


@functools.lru_cache(4096)
def _parse(cell: str) -> tuple[str | None, str, str]:
    """The field that a name belongs to, the alias that says so, and the rest of the name."""
    plain = names.plain_name(cell)
    if plain in names.FIELD_OF:
        return names.FIELD_OF[plain], plain, ""
    if (match := _COMPOUND.fullmatch(cell)) is None:
        return None, "", ""
    alias, rest = names.plain_name(match[1]), match[2] or ""
    field = names.FIELD_OF.get(alias, "info")
    if field == "obs" and rest.lower().endswith("_next"):
        return "obs_next", alias, rest[:-5]
    return field, alias, rest


def _place(rest: str, space: spaces.Space | None) -> tuple[Path, Index]:
    if rest.startswith("."):
        keys = tuple(rest[1:].split("."))
        if dtype_at(space, keys) is not None:  # The key itself ends in a number.
            return keys, ()
    rest = f"_{rest}" if rest[:1].isdigit() else rest
    match = _INDICES.search(rest)
    index = _indices(match[0]) if match else ()
    stem = rest[: match.start()] if match else rest
    if stem.startswith("."):
        return tuple(stem[1:].split(".")), index
    return (), names.plain_name(rest[1:].rstrip("]")) if stem else index


def lay_out(cells: list[str], log: Log) -> dict[Path, np.ndarray]:
    """Which of the columns with these names make up each array. It serves Parquet too."""
    for name, count in Counter(map(names.plain_name, cells)).items():
        if name and count > 1:
            raise DatasetError(f"{count} columns are named {name!r}. Rename or remove one.")
    chosen = dict(log.options.columns or {})
    layout = _chosen_layout(chosen, cells)
    for position, cell in enumerate(cells):
        if (path := csv_typed.path_of(cell)) is not None:
            layout[csv_typed.FIELD, *path] = np.array(position)
    used = {position for array in layout.values() for position in array.flat}
    groups: dict[str, dict[str, list[tuple[Path, Index, int]]]] = {}
    for position, cell in enumerate(cells):
        field, alias, rest = _parse(cell)
        if field is not None and field not in chosen and position not in used:
            place = _place(rest, log.space_of(field))
            if field != "info" or place[0]:
                groups.setdefault(field, {}).setdefault(alias, []).append((*place, position))
    if not all(map(names.is_fallback, groups.get("obs", ()))):
        after = groups.get("obs_next", {})
        groups["obs_next"] = {name: after[name] for name in after if not names.is_fallback(name)}
    for field, by_alias in groups.items():
        members = _members(field, by_alias, cells, log)
        for keys in dict.fromkeys(keys for keys, _, _ in members):
            own = {index: position for path, index, position in members if path == keys}
            if len(own) < sum(path == keys for path, _, _ in members):
                raise DatasetError(f"two columns stand for the same value of {field!r}.")
            layout[field, *keys] = _arrange(own, cells)
    never_ends = "terminated" in chosen and chosen["terminated"] is None
    try:
        names.require([*(path[0] for path in layout), *["terminated"] * never_ends], NAMES, cells)
    except DatasetError as error:
        raise DatasetError(f"{error} To give its name or position, pass columns=.") from None
    used = {position for array in layout.values() for position in array.flat}
    others = [position for position in range(len(cells)) if position not in used]
    _note_lookalikes([cells[position] for position in others], groups, log)
    return layout | _other_layout(others, cells)


def _note_lookalikes(others: list[str], groups: dict[str, Any], log: Log) -> None:
    """Warn of columns that are named like a part of an observation or action, but are none."""
    found = []
    for cell in others:
        field, alias, rest = _parse(cell)
        name = names.plain_name(rest).strip("_")
        is_outranked = names.is_fallback(alias) and len(groups.get("obs", ())) > 1
        is_known = field == "act" and _ABOUT_ACTIONS.fullmatch(name)
        if field in ("obs", "act") and field in groups and not (is_outranked or is_known):
            found.append(cell)
    if found:
        log.note(
            f"{log.file.name}: {found!r:.200} went under info, and not into the observation "
            "or the action. To settle what those hold, pass columns= to read_dataset."
        )


def _other_layout(positions: list[int], cells: list[str]) -> dict[Path, np.ndarray]:
    """Each other column by itself, but for the flags of a mask."""
    groups: dict[str, dict[tuple[int, ...], int]] = {}
    for position in positions:
        name, index = cells[position] or f"column {position + 1}", tuple[int, ...]()
        match = _INDICES.search(name)
        if match and names.plain_name(name[: match.start()]) in names.MASK_OF:
            name, index = name[: match.start()], _indices(match[0])
        groups.setdefault(name, {})[index] = position
    return {(names.OTHERS, name): _arrange(own, cells) for name, own in groups.items()}


def _indices(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _chosen_layout(chosen: dict[str, Any], cells: list[str]) -> dict[Path, np.ndarray]:
    positions = {names.plain_name(cell): position for position, cell in enumerate(cells)}
    layout: dict[Path, np.ndarray] = {}
    for field, value in chosen.items():
        found = []
        for name in listed(value):
            if isinstance(name, str) and names.plain_name(name) in positions:
                found.append(positions[names.plain_name(name)])
            elif not _is_position(name):
                raise DatasetError(f"the column {name!r} is missing. There are {cells!r:.400}.")
            elif -len(cells) <= int(name) < len(cells):
                found.append(int(name) % len(cells))
            else:
                raise DatasetError(f"there is no column {name}: they are 0 to {len(cells) - 1}.")
        if found:
            layout[(field,)] = np.array(found[0] if isinstance(value, str | int) else found)
    return layout


def _members(
    field: str, by_alias: dict[str, list[Any]], cells: list[str], log: Log
) -> list[tuple[Path, tuple[int, ...], int]]:
    """The columns of a field. Beside `action` or `action_0`, `action_prob` is something else."""
    exact = {a: [m for m in found if type(m[1]) is not str] for a, found in by_alias.items()}
    parts = {} if field == "rew" else by_alias
    named = {a: [m for m in found if _is_component(field, str(m[1]))] for a, found in parts.items()}
    for fallback, kind in ((False, exact), (False, named), (True, exact), (True, named)):
        options = [m for a, m in kind.items() if m and names.is_fallback(a) == fallback]
        if len(options) > 1:
            first, second = (cells[members[0][2]] for members in options[:2])
            raise DatasetError(f"{first!r} and {second!r} mean the same. Pass columns= to choose.")
        if options:
            break
    else:
        return []
    members = options[0]
    if kind is named:
        # The first file and `obs` fix the order of named components, for the others to follow.
        found = [name for _, name, _ in members]
        order = log.components.setdefault(field.removesuffix("_next"), found)
        if sorted(found) != sorted(order):
            raise DatasetError(f"{NAMES[field]!r} has the components {found}, not {order}.")
        return [((), (order.index(name),), position) for _, name, position in members]
    is_numbered = all(len(keys) == 1 and keys[0].isdecimal() and not i for keys, i, _ in members)
    if is_numbered and field != "info" and dtype_at(log.space_of(field), members[0][0]) is None:
        return [((), (int(keys[0][:9]),), position) for keys, _, position in members]
    return members


def _is_component(field: str, name: str) -> bool:
    return not (_LABELS.fullmatch(name) or (field == "act" and _ABOUT_ACTIONS.fullmatch(name)))


def _arrange(own: dict[tuple[int, ...], int], cells: list[str]) -> np.ndarray:
    """Positions in the shape of the array. Indices count from 0 or from 1."""
    named = [cells[position] for position in own.values()]
    if len({len(index) for index in own}) > 1:
        raise DatasetError(f"{named!r:.200} do not make one array. Pass columns= to choose.")
    indices = np.array(list(own), np.int64).reshape(len(own), -1)
    first = np.minimum(indices.min(0), 1)
    shape = (indices.max(0) - first + 1).tolist()
    if math.prod(shape) != len(own):
        places = (tuple(np.add(np.unravel_index(n, shape), first)) for n in range(len(own) + 1))
        gap = next(p for p in places if p not in own) if math.prod(shape) < 2**62 else ()
        name = "_".join(map(str, (_INDICES.sub("", named[0]), *gap)))
        raise DatasetError(f"the column {name!r} is missing among {named!r:.200}.")
    return np.array([own[index] for index in sorted(own)]).reshape(shape)

"""The objects of a JSON file: one on each line, or spread over lines, or listed in arrays."""

import itertools
import json
import re
import statistics
from collections.abc import Iterator
from typing import Any

from rlkit.errors import DatasetError
from rlkit.offline.log import Log, error_at
from rlkit.redaction import hide
from rlkit.spaces.columns import MAX_DEPTH

_BLANK = re.compile(r"[ \t\r\n]*")
_BLANK_OR_COMMA = re.compile(r"[ \t\r\n]*(?:,[ \t\r\n]*)?")
_NEAR = 200

Item = tuple[int, int, dict[str, Any], int]
"""An object's first line, its position in an array or -1, the object, and its text's length."""


def objects(lines: Iterator[tuple[int, str]], log: Log) -> Iterator[Item]:
    is_flat = True
    for number, line in lines:
        if line[-2:] == "}\n" and line[0] == "{":  # By far the most common, so it is made short.
            try:
                value, end = (_UNCHECKED if is_flat else _DECODER).raw_decode(line)
            except (ValueError, RecursionError):
                value, end = {}, 0  # The fault is named below.
            # With a colon for each key and no more, no key can have been given twice.
            if is_flat and line.count(":") != len(value):
                is_flat = False
            elif end == len(line) - 1:
                yield number, -1, value, end
                continue
        start = line.strip()
        if start.startswith("[") or start.endswith(("{", "[", ",")):
            yield from _Document(number, _joined(line, lines, log)).objects()
        elif start:
            yield from _Document(number, line).objects()


def _joined(first: str, lines: Iterator[tuple[int, str]], log: Log) -> str:
    """Where lines do not mark the objects' ends, the rest of the file is parsed as one text."""
    parts, size = [first], len(first)
    for _, line in lines:
        parts.append(line)
        log.reserve(size := size + len(line))
    return "".join(parts)


class _Document:
    """Some text, and how far it has been read."""

    def __init__(self, line: int, text: str) -> None:
        self.text, self.line, self.position = text, line, 0

    def objects(self) -> Iterator[Item]:
        while self._skip(_BLANK_OR_COMMA if self.position else _BLANK):
            if self.text[self.position] != "[":
                yield self._item(-1)
                continue
            self._move(self.position + 1)
            for index in itertools.count():
                if not (following := self._skip(_BLANK_OR_COMMA if index else _BLANK)):
                    fault = "the array has no end, so it seems cut off."
                    raise error_at(f"line {self.line}", fault)
                if following == "]":
                    break
                yield self._item(index)
            self._move(self.position + 1)

    def _skip(self, pattern: re.Pattern[str]) -> str:
        """Move past a pattern that always matches, and give the following character."""
        match = pattern.match(self.text, self.position)
        self._move(match.end() if match else self.position)
        return self.text[self.position : self.position + 1]

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _item(self, index: int) -> Item:
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise self._not_json(error) from None
        except RecursionError:
            fault = f"it is nested more than {MAX_DEPTH} levels deep."
        except DatasetError as error:
            fault = str(error)
        except ValueError as error:
            fault = f"it has a number that is too long ({error!s:.60})."
        else:
            if type(value) is dict:
                item = self.line, index, value, end - self.position
                self._move(end)
                return item
            fault = f"it has a JSON {type(value).__name__} where an object with columns should be."
        raise error_at(f"line {self.line}", fault)

    def _not_json(self, error: json.JSONDecodeError) -> DatasetError:
        position = min(error.pos, len(self.text.rstrip()))
        self._move(position)
        start = self.text.rfind("\n", 0, position) + 1
        is_closing = self.text.startswith(("}", "]"), position)
        if self.text.startswith("```", position):
            cause = "It is a Markdown fence: delete it."
        elif self.text.startswith(("//", "/*", "#"), position):
            cause = "JSON has no comments: delete it."
        elif self.text[start:position].rstrip().endswith(",") and is_closing:
            cause = "JSON allows no comma after the last item: delete it."
        elif self.text.find("\n", position) < 0:
            cause = "It is the last line, and seems cut off. Mend it or remove it."
        else:
            cause = "Each step or batch must be one whole JSON object."
        # What comes before the excerpt tells whether it shows a secret.
        near = hide(self.text[max(start, position - _NEAR) : position + 1])[-30:].strip()
        return error_at(
            f"line {self.line}",
            f"it is not JSON at character {position - start + 1:,}, near {near!r} ({error.msg}). "
            + cause,
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        twice = statistics.mode(key for key, _ in pairs)
        raise DatasetError(f"{twice!r:.80} is given twice.")
    return found


_UNCHECKED = json.JSONDecoder()
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)

"""Lines from a text file, in whichever encoding and with whichever line ends it was saved."""

import codecs
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any
from zipfile import BadZipFile

from rlkit.errors import DatasetError
from rlkit.offline.log import Log, placed

MAX_LINE = 2**28
TEXT_PER_BYTE = 32
"""How many characters may be unpacked for each byte of `max_bytes`."""
ARCHIVE_ERRORS = (BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError)

_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}


def lines(stream: IO[bytes], log: Log) -> Iterator[tuple[int, str]]:
    """Each line with its number and its end. Bytes that are not UTF-8 read as Windows-1252."""
    number, left = 0, TEXT_PER_BYTE * log.max_bytes
    try:
        buffered = io.BufferedReader(stream)  # type: ignore[type-var]
        encoding = _encoding(buffered.peek(4))
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        with io.TextIOWrapper(buffered, encoding, errors) as file:
            while line := file.readline(MAX_LINE + 1):
                number += 1
                left -= len(line)
                if len(line) > MAX_LINE:
                    raise placed(f"line {number}", f"it is over {MAX_LINE:,} characters long.")
                check_size(-left, 0)
                yield number, line if line.isascii() else _mended(line)
    except (*ARCHIVE_ERRORS, UnicodeError) as error:
        raise placed(
            f"after line {number}", f"it is cut off or damaged ({error!s:.200})."
        ) from error


def check_size(size: int, max_bytes: int) -> None:
    if size > TEXT_PER_BYTE * max_bytes:
        raise DatasetError(
            f"its text is more than {TEXT_PER_BYTE} times as long as max_bytes. Raise that limit."
        )


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    zeros: Any = tuple(byte == 0 for byte in start[:4])
    unmarked = {(0, 1, 0, 1): "utf-16-le", (1, 0, 1, 0): "utf-16-be"}
    return unmarked.get(zeros, "utf-8")


def _mended(line: str) -> str:
    line = line.lstrip("\ufeff")  # Files that were joined have one at each seam.
    try:
        line.encode()
    except UnicodeEncodeError:
        return line.encode(errors="surrogateescape").decode("cp1252", "replace")
    return line

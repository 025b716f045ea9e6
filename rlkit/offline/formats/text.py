"""Lines from a text file, with whichever line ends it was saved."""

import io
import zlib
from collections.abc import Iterator
from typing import IO
from zipfile import BadZipFile

from rlkit.errors import DatasetError
from rlkit.offline import decoding
from rlkit.offline.log import Log, error_at

MAX_LINE = 2**28
TEXT_PER_BYTE = 32
"""How many characters may be unpacked for each byte of `max_bytes`."""
ARCHIVE_ERRORS = (BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError)


def lines(stream: IO[bytes], log: Log) -> Iterator[tuple[int, str]]:
    """Each line with its number and its end."""
    number, size, encoding = 0, 0, log.encoding
    try:
        with io.TextIOWrapper(stream, encoding) as file:
            while line := file.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise error_at(f"line {number}", f"it is over {MAX_LINE:,} characters long.")
                if "\0" in line[:4]:  # UTF-16 without a mark is valid UTF-8.
                    raise error_at(f"line {number}", decoding.advice(encoding))
                check_size(size := size + len(line), log.max_bytes)
                yield number, line.lstrip("\ufeff")  # Files that were joined have one at each seam.
    except UnicodeError as error:
        line_number = number + decoding.line_of(error)
        raise error_at(f"line {line_number}", decoding.advice(encoding, error)) from None
    except ARCHIVE_ERRORS as error:
        fault = f"it is cut off or damaged ({error!s:.200})."
        raise error_at(f"after line {number}", fault) from error


def check_size(size: int, max_bytes: int) -> None:
    if size > TEXT_PER_BYTE * max_bytes:
        raise DatasetError(
            f"its text is more than {TEXT_PER_BYTE} times as long as max_bytes. Raise that limit."
        )

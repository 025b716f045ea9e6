"""The lines of the user's code that messages point to."""

import linecache
import traceback
from types import FrameType
from typing import NamedTuple

from rlkit.capture.trace import purity


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}, line {self.number}" + (f": `{text}`" if text else "")


def definition_of(function: object) -> SourceLine | None:
    code = getattr(function, "__code__", None)
    return code and SourceLine(code.co_filename, code.co_firstlineno)


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs other code than that of Python, PyTorch, NumPy or rlkit's networks."""
    module = str(frame.f_globals.get("__name__"))
    return not (purity.is_library(module) or purity.is_pure_for_libraries(module))


def line_of(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's that an exception has passed through."""
    passed = traceback.walk_tb(error.__traceback__)
    lines = [SourceLine(frame.f_code.co_filename, n) for frame, n in passed if is_users(frame)]
    return lines[-1] if lines else None


def located(reason: object, line: SourceLine | None) -> str:
    return f"{reason} ({line})" if line else str(reason)

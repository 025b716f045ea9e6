"""Users' names as C identifiers and comments, which no text can break out of."""

import json
import re
import zlib
from collections.abc import Iterable

_LONGEST = 48  # C99 tells identifiers apart by their first 63 characters.


def _cleaned(name: str) -> str:
    return re.sub("[^A-Za-z0-9]+", "_", name)[:_LONGEST].strip("_")


def prefix_of(stem: str) -> str:
    """What begins the public names of a file. An ending follows it, so it may be a keyword."""
    prefix = _cleaned(stem)
    if not prefix[:1].isalpha():
        prefix = _cleaned(f"policy_{prefix}")
    if stem.isascii() and len(stem) <= _LONGEST:
        return prefix
    return f"{prefix}_{zlib.crc32(ascii(stem).encode()):08x}"  # for the letters that were lost


def members(names: Iterable[str]) -> dict[str, str]:
    """A distinct identifier for each port. All begin with a word of ours, so none is a keyword.

    Of names that clean to the same, the one that lost least keeps it, and others are numbered.
    """
    wanted = {name: _cleaned(name) for name in names}
    given: dict[str, str] = {}
    reserved = set(wanted.values())
    for name in sorted(wanted, key=lambda name: wanted[name] != name.replace(".", "_")):
        identifier, number = wanted[name], 1
        while identifier in given or (number > 1 and identifier in reserved):
            number += 1
            identifier = f"{wanted[name]}_{number}"
        given[identifier] = name
    return {name: identifier for identifier, name in given.items()}


def comment(text: str) -> str:
    """One line of ASCII. Without `*` and `?` it can hold no end of a comment and no trigraph."""
    short = " ".join(text.split())
    escaped = json.dumps(short[:200] + "..." * (len(short) > 200))[1:-1]
    return "/* " + escaped.replace("*", r"\x2a").replace("?", r"\x3f") + " */"

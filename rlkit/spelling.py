"""What a user probably meant by a name that does not exist."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; or nothing."""
    known = list(known)
    # Abbreviations look nothing like their long forms, which other libraries use.
    initials = "".join(word[:1] for word in name.split("_"))
    if len(initials) > 1 and initials in known:
        return offer([initials])
    return offer(difflib.get_close_matches(name, known, n=1))


def offer(names: Iterable[str]) -> str:
    """That sentence, for names that the caller has chosen."""
    listed = " or ".join(map(repr, names))
    return f" Did you mean {listed}?" if listed else ""

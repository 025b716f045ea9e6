"""`LineLog`: the lines of the user's code that a run went through, and which did what."""

import re
from collections.abc import Collection

from rlkit.capture.trace.bytecode import Line
from rlkit.capture.trace.places import Elements, Place
from rlkit.capture.trace.source import SourceLine

_MUTATORS = {"__setitem__", "append", "appendleft", "extend", "insert", "add", "update", "clear"}
_MUTATORS |= {"pop", "popleft", "remove", "setdefault", "step"}
# So many looks at places take about a twentieth of a second. After them, lines are guessed.
_MAX_LOOKS = 150_000


class LineLog:
    def __init__(self) -> None:
        self.definition: SourceLine | None = None
        """Where the first function that ran begins."""
        self.last: SourceLine | None = None
        """The line at which the user's code returned."""
        self._history: list[tuple[SourceLine, Line]] = []
        self._changed_at: dict[Place, SourceLine | None] = {}
        self._looks_left = _MAX_LOOKS

    def add(self, at: SourceLine, line: Line) -> None:
        self._history.append((at, line))

    def blame(self, places: Collection[Place], at: SourceLine | None) -> None:
        """Put what has changed since the last look down to this line, which has just run."""
        self._looks_left -= len(places)
        for place in places if self._looks_left > 0 else ():
            if not isinstance(place, Elements) and place.changed():
                self._changed_at.setdefault(place, at)

    def that_changed(self, place: Place) -> SourceLine | None:
        return self._changed_at.get(place) or self.that_seems_to_change(place.label) or place.line

    def that_names(self, *names: str) -> SourceLine | None:
        """The first line that ran and has one of these among its attributes."""
        named = (at for at, line in self._history if not line.attributes.isdisjoint(names))
        return next(named, None)

    def that_seems_to_change(self, label: str) -> SourceLine | None:
        """The line that ran and most looks as if it changes what has this label."""
        words = re.findall(r"[^\W\d]\w*", label)

        def likeness(line: Line) -> tuple[bool, int, bool]:
            names = line.attributes | {name for name, _ in (*line.globals, *line.cells)}
            mutates = not _MUTATORS.isdisjoint(line.attributes | line.stored)
            shared = len(names.intersection(words))
            return not line.stored.isdisjoint(words[-1:]), shared * mutates, bool(shared)

        best = max(self._history, key=lambda entry: likeness(entry[1]), default=None)
        return best[0] if best and any(likeness(best[1])) else None

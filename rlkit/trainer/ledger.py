"""Tells the checkpoints and videos that a run wrote from the user's files in the same folder."""

import json
import os
import re
import zlib
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from rlkit.atomic import replace_bytes
from rlkit.run_files import CHECKPOINTS, LEDGER, VERSION, check_version, read_json

_STEP_FILE = re.compile(r"step-(\d+)(?:\.(\d+))?\.ckpt")
_USUAL_NAME = re.compile(r"(step-\d{10}|best|evaluating)\.(ckpt|json|mp4|gif)")
_SAMPLED_BYTES = 2**16


class Ledger:
    """The run's list of its own files. No other is ever deleted, moved or overwritten.

    A file is listed with a fingerprint, so one that the user has replaced stops being the run's,
    and a copy of the folder still knows its own.
    """

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir

    def begin(self) -> None:
        """A new run has written nothing."""
        self._store({"written": {}, "left_behind": {}})

    def is_listed(self, path: Path) -> bool:
        """Whether the run wrote a file there, which may since have been damaged."""
        return self._name(path) in self._load()["written"]

    def own(self, paths: list[Path]) -> list[Path]:
        """Those that are still as the run wrote them."""
        written = self._load()["written"]
        files = filter(Path.is_file, paths)
        return [x for x in files if written.get(self._name(x), "") in (None, _fingerprint(x))]

    def place_for(self, path: Path) -> Path:
        """`path`; or, if the user has a file there, the like of best.1.ckpt."""
        places = (path.with_stem(f"{path.stem}.{n}") if n else path for n in count())
        return next(place for place in places if not os.path.lexists(place) or self.own([place]))

    def write(self, path: Path, write: Callable[[Path], object]) -> Path:
        """Have `write` make a file of the run's at the place for `path`, and return that place."""
        place = self.place_for(path)
        # Listed first with no fingerprint, so that a kill in between does not disown it.
        self._note("written", place, None)
        try:
            write(place)
        finally:
            if place.is_file():
                self._note("written", place, _fingerprint(place))
        return place

    def disown(self, path: Path) -> None:
        """The user saves to `path`, so it is theirs even if the bytes stay the same."""
        if path.resolve().is_relative_to(root := self._root.resolve()):
            lists, name = self._load(), path.resolve().relative_to(root).as_posix()
            if lists["written"].pop(name, None) is not None:
                self._store(lists)

    def leave_behind(self, path: Path) -> None:
        """The run has gone back to before this checkpoint of the user's, and will pass it by."""
        self._note("left_behind", path, _fingerprint(path))

    def checkpoints(self) -> list[tuple[int, Path]]:
        """(position, file) of those that the run can go on from, oldest first."""
        left = self._load()["left_behind"]
        found = [
            (int(match[1]), int(match[2] or 0), path)
            for path in (self._root / CHECKPOINTS).glob("step-*")
            if (match := _STEP_FILE.fullmatch(path.name))
            if self._name(path) not in left or left[self._name(path)] != _fingerprint(path)
        ]
        return [(position, path) for position, _, path in sorted(found)]

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _note(self, which: str, path: Path, fingerprint: str | None) -> None:
        lists = self._load()
        present = {name: old for name, old in lists[which].items() if (self._root / name).exists()}
        self._store({**lists, which: {**present, self._name(path): fingerprint}})

    def _load(self) -> dict[str, Any]:
        file = self._root / LEDGER
        try:
            lists = read_json(file)
            known = {which: dict(lists[which]) for which in ("written", "left_behind")}
        except FileNotFoundError:
            # The first release kept no ledger, so its files are known by their names.
            paths = [*self._root.glob(f"{CHECKPOINTS}/*"), *self._root.glob("videos/*")]
            usual = (path for path in paths if _USUAL_NAME.fullmatch(path.name) and path.is_file())
            return {"written": {self._name(x): _fingerprint(x) for x in usual}, "left_behind": {}}
        except (ValueError, KeyError, TypeError):
            # A damaged list is no reason to lose the run. Its files then count as the user's.
            return {"written": {}, "left_behind": {}}
        check_version(file, lists)
        return known

    def _store(self, lists: dict[str, Any]) -> None:
        text = json.dumps({"version": VERSION, **lists}, indent=2) + "\n"
        replace_bytes(self._root / LEDGER, text.encode())


def numbered_checkpoints(run_dir: Path) -> list[tuple[int, Path]]:
    """(position, file), oldest first."""
    return Ledger(run_dir).checkpoints()


def _fingerprint(path: Path) -> str:
    """Its two ends are enough: a checkpoint's header has the checksums of all the rest."""
    with path.open("rb") as file:
        head, size = file.read(_SAMPLED_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _SAMPLED_BYTES))
        return f"{size}:{zlib.crc32(head + file.read()):08x}"

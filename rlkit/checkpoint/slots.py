"""The caller's keyword arguments to `build`: code and objects that a file cannot supply."""

from typing import Any

from rlkit.checkpoint import classes
from rlkit.checkpoint.document import ABSENT
from rlkit.checkpoint.paths import Path, show
from rlkit.errors import CheckpointError


class Slots:
    """A slot is filled by its full path, such as ``"head.act"``, or else by its last name."""

    def __init__(self, given: dict[str, Any] | None) -> None:
        self._in_place = given is None
        self._given = given or {}
        self._users: dict[str, tuple[int | None, Path]] = {}

    def get(self, path: Path, identity: int | None) -> Any:
        """`identity` tells the saved values apart, so that one keyword never replaces two."""
        for name in (show(path), _last_name(path)):
            if name in self._given:
                first, first_path = self._users.setdefault(name, (identity, path))
                if first != identity:
                    raise CheckpointError(
                        f"the slot `{name}` could mean {show(first_path)} or {show(path)}. "
                        f"Pass each by its path, as in **{{{show(path)!r}: ...}}."
                    )
                return self._given[name]
        return ABSENT

    def require(self, path: Path, held: str, identity: int) -> Any:
        if (value := self.get(path, identity)) is not ABSENT:
            return value
        fault = f"the slot {show(path)} is empty: it held {held[:200]}, and code is never saved."
        if self._in_place:
            raise CheckpointError(f"{fault} Give the object that function before loading.")
        raise CheckpointError(f"{fault} Pass it as `{_last_name(path)}=...`.")

    def fill_unsaved(self, obj: object, path: Path) -> None:
        """Start a new object's `_unsaved` attributes from keywords, its class, or None."""
        values = classes.attributes_of(obj)
        for name in sorted(classes.opted_out(type(obj))):
            if (value := self.get((*path, name), None)) is not ABSENT:
                values[name] = value
            elif classes.needs_value(obj, name):
                values[name] = None
        classes.set_attributes(obj, values)

    def check_all_used(self) -> None:
        if unused := [name for name in self._given if name not in self._users]:
            raise CheckpointError(f"it has no slot named `{unused[0]}`.")


def _last_name(path: Path) -> str:
    """The last attribute or key, with any positions after it: ``callbacks[1]``."""
    names = [i for i, step in enumerate(path) if isinstance(step, str)]
    return show(path[names[-1] :] if names else path)

"""Keeps the other learners' copies of callbacks up to date with what only the first one does.

A curriculum may set `self.level` in `on_result`, and read it in `on_episode_start`. What the hooks
of a collector change is each learner's own.
"""

from collections.abc import Sequence
from typing import Any

from rlkit.env.state import fingerprint
from rlkit.trainer.callback_state import CallbackStates
from rlkit.trainer.callbacks import Callback

Changes = dict[tuple[str, str | None], list[object]]
"""By callback and attribute (None for a `state_dict`): its value, or none if it is as at first."""


class CallbackCopies(CallbackStates):
    """The states of the callbacks that every learner has."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        super().__init__(callbacks)
        self._seen: dict[tuple[str, str | None], str] = {}
        self.take_changes()

    def take_changes(self) -> Changes:
        """Those since the last call."""
        values: dict[tuple[str, str | None], Any] = {}
        for key, state in self.read().items():
            values |= {(key, name): value for name, value in state["values"].items()}
            if "own" in state:
                values[key, None] = state["own"]
        before, self._seen = self._seen, {place: fingerprint(x) for place, x in values.items()}
        changed = (each for each in {*before, *values} if before.get(each) != self._seen.get(each))
        return {place: [values[place]] if place in values else [] for place in changed}

    def apply(self, changes: Changes) -> None:
        states = self.read()
        for (key, name), value in changes.items():
            if name is None:
                states[key]["own"] = value[0]
            elif value:
                states[key]["values"][name] = value[0]
            else:
                states[key]["values"].pop(name, None)
        self.write(states)

"""When an env's open episode may be played again, and the record from which it is."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlkit.checks import check_count
from rlkit.env import state
from rlkit.env.rows import detach
from rlkit.redaction import holds_secret

REPLAY_LIMIT = 100_000


class Replay(NamedTuple):
    limit: int
    """How many actions of an episode are kept."""
    is_asked_for: bool
    """Whether the user vouches for the env, so that it need not be a known simulator."""

    @classmethod
    def read(cls, replay: bool | int | None) -> "Replay":
        if replay is None or replay is True:
            return cls(REPLAY_LIMIT, bool(replay))
        return cls(0, False) if replay is False else cls(check_count("replay", replay), True)

    def why_not(self, is_simulator: bool, steps: int) -> str | None:
        if not self.limit:
            return "replay is turned off"
        if not (is_simulator or self.is_asked_for):
            return (
                "its actions are not replayed, as it is not a known simulator. If they touch "
                "nothing real, pass replay=True; or give it state_dict and load_state_dict"
            )
        if steps > self.limit:
            return f"its episode is longer than the {self.limit} steps that are kept for replay"
        return None


@dataclass
class Record:
    """How an episode began, and the actions since."""

    generator: dict[str, Any] | None
    kwargs: dict[str, Any]
    first: dict[str, Any] | None
    """The env's state before its reset, where earlier episodes may have a say in this one."""
    actions: list[Any] = field(default_factory=list)

    def pack(self) -> dict[str, Any] | None:
        """As plain data; None if it is not, or holds a secret."""
        given = [self.kwargs, self.actions]
        if not state.is_plain(given) or holds_secret(given):
            return None
        start = detach((self.generator, self.kwargs))
        return {"start": start, "first": self.first, "actions": _pack(self.actions)}

    @classmethod
    def unpack(cls, tree: dict[str, Any]) -> "Record":
        actions = tree["actions"]
        actions = actions.tolist() if isinstance(actions, np.ndarray) else actions
        actions = list(actions["rows"]) if isinstance(actions, dict) else actions
        generator, kwargs = tree["start"]
        return cls(generator, kwargs, tree.get("first"), actions)


def _pack(actions: list[Any]) -> Any:
    """A long log as one array, where that loses neither type nor shape."""
    if actions and all(type(action) is int for action in actions):
        return np.array(actions)
    numeric = all(isinstance(action, np.generic | np.ndarray) for action in actions)
    if numeric and len({(action.dtype, action.shape) for action in actions}) == 1:
        return {"rows": np.array(actions)}
    return detach(actions)

"""One env's open episode, and its form in a checkpoint."""

from typing import Any

import numpy as np

from rlkit.env.state import is_plain
from rlkit.multiagent.stats import AgentEpisode
from rlkit.multiagent.streams import Stream
from rlkit.spaces import Columns

_EPISODE = ("id", "env_id", "length", "total_reward", "policies", "returns", "metrics", "data")


class Game:
    def __init__(self, episode: AgentEpisode) -> None:
        self.episode = episode
        self.streams: dict[int, Stream] = {}
        """Of the agents that are in the episode, by their number."""
        self.acting: list[Stream] = []
        """Those whose turn it is."""
        self.held: dict[int, list[Columns]] = {}
        """Each agent's rows that await `on_trajectory`."""

    def pack(self) -> dict[str, Any]:
        streams = [
            {name: getattr(stream, name) for name in Stream.__slots__}
            for stream in self.streams.values()
        ]
        for stream in streams:  # An env may put live objects in its info.
            stream["info"] = {k: v for k, v in (stream["info"] or {}).items() if is_plain(v)}
        return {
            "episode": {name: getattr(self.episode, name) for name in _EPISODE},
            "streams": streams,
            "acting": [stream.agent for stream in self.acting],
        }

    @classmethod
    def unpack(cls, tree: dict[str, Any], rng: np.random.Generator) -> "Game":
        game = cls(AgentEpisode(rng=rng, **{name: tree["episode"][name] for name in _EPISODE}))
        for saved in tree["streams"]:
            stream = game.streams[saved["agent"]] = Stream(0, 0, 0, "")
            for name in Stream.__slots__:
                setattr(stream, name, saved[name])
        game.acting = [game.streams[agent] for agent in tree["acting"]]
        return game

"""One env's open episode: who is in it, whose turn it is, and what each has earned."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import isfinite
from typing import Any

import numpy as np

from rlkit.data.collect.info_metrics import InfoReader, read_success
from rlkit.env.agents import Event
from rlkit.env.state import is_plain
from rlkit.multiagent.stats import AgentEpisode
from rlkit.multiagent.streams import Stream, StreamError
from rlkit.run_files import SUCCESS_RATE
from rlkit.spaces import Columns, Fault

_EPISODE = ("id", "env_id", "length", "total_reward", "policies", "returns", "metrics", "data")

Groups = defaultdict[str, dict[Stream, Event]]
"""The events of one step, by policy and by the stream that each is for."""


class Game:
    def __init__(self, episode: AgentEpisode) -> None:
        self.episode = episode
        self.streams: dict[int, Stream] = {}
        """Of the agents that are in the episode, by their number."""
        self.acting: list[Stream] = []
        """Those whose turn it is."""
        self.held: dict[int, list[Columns]] = {}
        """Each agent's rows that await `on_trajectory`."""

    def show(self, events: list[Event], agents: Sequence[Hashable]) -> None:
        """Put these events in the episode that hooks see."""
        episode = self.episode
        named: list[tuple[Any, Event]] = [(agents[event[0]], event) for event in events]
        episode.obs = {agent: event[1] for agent, event in named}
        episode.rew = {agent: event[2] for agent, event in named}
        episode.info = {agent: event[5] or {} for agent, event in named}

    def route(
        self, events: list[Event], agents: Sequence[Hashable], infos: InfoReader, groups: Groups
    ) -> None:
        """Count the events of one step, and add those that belong to a stream to `groups`."""
        episode, self.acting = self.episode, []
        for event in events:
            number, obs, reward, terminated, truncated, info, _ = event
            agent, stream, final = agents[number], self.streams.get(number), terminated or truncated
            episode.returns[agent] = episode.returns.get(agent, 0.0) + reward
            episode.total_reward += reward
            if info and episode.length and (final or infos.names):
                for name, value in infos.read(info, 1).items():
                    episode.metrics[name] = episode.metrics.get(name, 0.0) + float(value[0])
                if final and (success := read_success(info, 1)) is not None:
                    episode.metrics[f"agent/{agent}/{SUCCESS_RATE}"] = float(success[0])
            if stream is None:
                ring = episode.env_id * len(agents) + number
                stream = Stream(episode.env_id, number, ring, episode.policies[agent])
                if final and isfinite(reward):  # It ends without having acted.
                    continue
                self.streams[number] = stream
            if not isfinite(reward):
                raise StreamError(stream, Fault(0, f"reward {reward}", non_finite=True))
            if obs is None:
                if not terminated:
                    raise StreamError(stream, Fault(0, "no observation"))
                event = (number, stream.obs, *event[2:])  # Nothing is bootstrapped from it.
            if final:
                del self.streams[number]
            else:
                self.acting.append(stream)
            groups[stream.policy_id][stream] = event

    def finish(self, agents: Sequence[Hashable], infos: InfoReader) -> None:
        """Complete the episode's metrics. Its success is the mean over those who report theirs."""
        episode, metrics = self.episode, self.episode.metrics
        if left := [agents[number] for number in self.streams]:
            raise ValueError(
                f"The episode of env {episode.env_id} ended, but {left} never saw how. A "
                "turn-based env must give each finished agent one last turn."
            )
        infos.check_seen()
        for name in infos.names:
            metrics.setdefault(name, 0.0)
        names = (f"agent/{agent}/{SUCCESS_RATE}" for agent in episode.returns)
        if successes := [metrics[name] for name in names if name in metrics]:
            metrics.setdefault(SUCCESS_RATE, sum(successes) / len(successes))

    def pack(self) -> dict[str, Any]:
        names = Stream.__slots__
        streams = [{name: getattr(each, name) for name in names} for each in self.streams.values()]
        for stream in streams:  # An env may put live objects in its info.
            stream["info"] = {k: v for k, v in (stream["info"] or {}).items() if is_plain(v)}
        return {
            "episode": {name: getattr(self.episode, name) for name in _EPISODE},
            "streams": streams,
            "acting": [stream.agent for stream in self.acting],
        }

    @classmethod
    def unpack(cls, tree: dict[str, Any], rng: np.random.Generator) -> "Game":
        game = cls(AgentEpisode(rng=rng, **tree["episode"]))
        game.streams = {saved["agent"]: Stream(**saved) for saved in tree["streams"]}
        game.acting = [game.streams[agent] for agent in tree["acting"]]
        return game

"""Which policy plays which agent: by a dict, a function of agent and episode, or `SelfPlay`."""

import copy
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlkit.data import CollectStats
from rlkit.env.agents import AgentSpaces
from rlkit.multiagent.building import member_seed
from rlkit.multiagent.members import Member
from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.stats import AgentEpisode
from rlkit.multiagent.store import PolicyStore
from rlkit.spelling import suggestion

PolicyMapping = Mapping[Any, str] | Callable[..., str] | SelfPlay
Agents = Sequence[Hashable]

TRAINING, EVALUATION = SLOTS = ("policy_mapping", "eval_policy_mapping")
TRIALS = 64
"""How many made-up episodes show what a function maps to."""


class Signature(NamedTuple):
    """What a checkpoint knows of a mapping function. None stands for what is not known."""

    revision: int
    """That of the set when the function was assigned."""
    name: str | None
    seating: int | None
    """A checksum of its answers in the trials, if they repeat."""

    @classmethod
    def of(cls, function: Callable[..., str], agents: Agents, revision: int) -> "Signature":
        first, second = (repr([*map(dict.values, _trials(function, agents))]) for _ in range(2))
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return cls(revision, name, zlib.crc32(first.encode()) if first == second else None)

    def seats_like(self, saved: "Signature") -> bool:
        if saved.seating is None or self.seating is None:
            return saved.name in (None, self.name)
        return saved.seating == self.seating


class Matchmaker:
    """Keeps the mappings of training and of evaluation, and sees that every seat can be filled."""

    def __init__(self, store: PolicyStore, observations: AgentSpaces, actions: AgentSpaces) -> None:
        self.store, self.agents = store, actions.agents
        self.spaces: dict[str, Any] = {"observation_space": observations, "action_space": actions}
        self.mappings: dict[str, PolicyMapping | None] = dict.fromkeys(SLOTS)
        self.signatures: dict[str, Signature] = {}
        """Of the mappings that are functions."""

    def set(self, slot: str, mapping: PolicyMapping | None) -> None:
        """Check a mapping, and use it for new episodes. Evaluation's may be None."""
        if slot == EVALUATION and isinstance(mapping, SelfPlay):
            raise ValueError(
                "A SelfPlay for evaluation would never get snapshots. Leave eval_policy_mapping "
                "out to evaluate against the pool of the training mapping."
            )
        if slot == TRAINING or mapping is not None:
            mapping = _checked(mapping, self.agents, slot)
        for policy_id, agents in seats(mapping, self.agents).items():
            for agent in agents:
                self.check_seat(policy_id, agent)
        self.store.revision += 1
        self.mappings[slot] = mapping
        self.signatures.pop(slot, None)
        if callable(mapping):
            self.signatures[slot] = Signature.of(mapping, self.agents, self.store.revision)

    def seats(self, slot: str = TRAINING) -> dict[str, list[Hashable]]:
        return seats(self.mappings[slot], self.agents)

    def is_mapped(self, policy_id: str) -> bool:
        return any(policy_id in self.seats(slot) for slot in SLOTS)

    def check_seat(self, policy_id: str, agent: Hashable) -> None:
        if policy_id not in (ids := self.store.serials):
            raise ValueError(
                f"The mapping gives {agent!r} the policy {policy_id!r}, but there are only "
                f"{list(ids)}. Add it, or change the mapping.{suggestion(str(policy_id), [*ids])}"
            )
        if misfit := self.misfit(policy_id, agent):
            raise ValueError(
                f"The policy {policy_id!r} cannot play {agent!r}: {misfit}. Give that agent a "
                "policy of its own."
            )

    def misfit(self, policy_id: str, agent: Hashable) -> str | None:
        """How the policy's spaces differ from the agent's, if they do."""
        for name, spaces in self.spaces.items():
            own, needed = self.store.peek(policy_id, name), spaces[self.agents.index(agent)]
            if own is not None and own != needed:
                return f"its {name} is {own}, and the agent's is {needed}"
        return None

    def advance_self_play(
        self, samples: Sequence[CollectStats], steps_before: int, steps: int, seed: int
    ) -> None:
        """After an iteration: record how its games went, and take a snapshot if one is due."""
        league, store = self.mappings[TRAINING], self.store
        if not isinstance(league, SelfPlay):
            return
        for stats in samples:
            league.record(stats.metrics)
        if league.opponent == "losses":  # workers need the new chances
            store.revision += 1
        if steps_before // league.every == steps // league.every:
            return
        league.snapshots += 1
        while (name := f"{league.learner}_v{league.snapshots}") in store.members:
            league.snapshots += 1
        snapshot = copy.deepcopy(store.get(league.learner))
        # Or every snapshot would draw the noise that the learner is about to draw.
        snapshot.rng = np.random.default_rng(own_seed := member_seed(seed, name))
        snapshot.acting_noise.manual_seed(own_seed)
        store.add(name, Member.of(snapshot), train=False)
        league.pool[name] = 0.0, 0.0
        while len(league.pool) > league.pool_size:
            del league.pool[oldest := next(iter(league.pool))]
            if not self.is_mapped(oldest):
                store.remove(oldest)


def own_id(agent: Hashable) -> str:
    """The id of the policy that is named after an agent."""
    return str(agent).replace(".", "_").replace("/", "_")


def or_default(
    ids: Collection[str], agents: Agents, mapping: PolicyMapping | None
) -> PolicyMapping:
    """With no mapping, the only policy plays all agents, or each plays its namesake."""
    if mapping is not None:
        return mapping
    default = {agent: next(iter(ids)) if len(ids) == 1 else own_id(agent) for agent in agents}
    if not set(default.values()) <= set(ids):
        raise ValueError(
            f"Say which of the policies {list(ids)} plays which of the agents {list(agents)}: "
            "give policy_mapping."
        )
    return default


def first_agents(
    ids: Collection[str], agents: Agents, mapping: PolicyMapping | None, eval_mapping: object
) -> dict[str, Hashable]:
    """For each policy that will play, an agent whose spaces to build it for."""
    played: dict[str, list[Hashable]] = {}
    for slot, each in ((EVALUATION, eval_mapping), (TRAINING, or_default(ids, agents, mapping))):
        if each is not None:
            played |= seats(_checked(each, agents, slot), agents)
    return {policy_id: own[0] for policy_id, own in played.items()}


def assign(mapping: PolicyMapping, agents: Agents, episode: AgentEpisode) -> dict[Hashable, str]:
    """The policy of each agent in a new episode."""
    if isinstance(mapping, SelfPlay):
        return dict(zip(agents, mapping.assign(len(agents), episode.rng), strict=True))
    if not callable(mapping):
        return dict(mapping)
    for agent in agents:
        # Filled as it goes, so that the function can see who has the earlier seats.
        policy_id = mapping(agent, episode)
        if not isinstance(policy_id, str):
            raise TypeError(f"policy_mapping gave {policy_id!r:.100} for {agent!r}. Return an id.")
        episode.policies[agent] = str(policy_id)
    return episode.policies


def seats(mapping: PolicyMapping | None, agents: Agents) -> dict[str, list[Hashable]]:
    """The agents that each policy may play. Of a function, those that trials show."""
    if isinstance(mapping, SelfPlay):
        return {policy_id: list(agents) for policy_id in (mapping.learner, *mapping.pool)}
    found: dict[str, dict[Hashable, None]] = {}
    for seating in () if mapping is None else _trials(mapping, agents):
        for agent, policy_id in seating.items():
            found.setdefault(policy_id, {})[agent] = None
    return {policy_id: list(played) for policy_id, played in found.items()}


def _trials(mapping: PolicyMapping, agents: Agents) -> Iterator[dict[Hashable, str]]:
    rng = np.random.default_rng(0)
    for trial in range(TRIALS if callable(mapping) else 1):
        yield assign(mapping, agents, AgentEpisode(trial, 0, rng=rng))


def _checked(mapping: object, agents: Agents, slot: str) -> PolicyMapping:
    if isinstance(mapping, Mapping):
        for agent in mapping:
            if agent not in agents:
                hint = suggestion(str(agent), [str(each) for each in agents])
                raise ValueError(f"{slot} has {agent!r}, but the agents are {list(agents)}.{hint}")
        if missing := [agent for agent in agents if agent not in mapping]:
            raise ValueError(f"{slot} gives no policy for {missing}. Name one for every agent.")
        return dict(mapping)
    if isinstance(mapping, SelfPlay) or (callable(mapping) and not isinstance(mapping, type)):
        return mapping
    raise TypeError(
        f"{slot} is {mapping!r:.100}. Give a dict from agent to policy id, a function "
        "(agent, episode) -> id, or SelfPlay()."
    )

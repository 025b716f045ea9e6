"""The open episodes of envs with many agents, and the loop that moves them on."""

import copy
from collections import defaultdict
from collections.abc import Container, Hashable
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from rlkit.data.collect.episode_stats import EpisodeLog
from rlkit.data.collect.info_metrics import InfoReader
from rlkit.data.collect.options import CollectOptions
from rlkit.env.agents import Event
from rlkit.env.games import GameEnvs
from rlkit.env.rows import RESTARTED
from rlkit.env.successors import take_over
from rlkit.errors import CheckpointError
from rlkit.multiagent.games import Game, Groups
from rlkit.multiagent.matchmaking import EVALUATION, TRAINING, PolicyMapping, assign
from rlkit.multiagent.policy import Evaluators, MultiAgentPolicy
from rlkit.multiagent.recorder import Recorder
from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.stats import AgentEpisode, AgentStats
from rlkit.multiagent.streams import Batcher, Stream, StreamError, transitions
from rlkit.seeding import stream as seeded
from rlkit.spaces.padded import Widths


class Rollout:
    """Joins a set of policies, envs and buffers. An env between episodes has no `Game`."""

    def __init__(
        self, policies: MultiAgentPolicy, envs: GameEnvs, options: CollectOptions, seed: int
    ) -> None:
        self.envs, self.options, self.agents = envs, options, policies.agents
        # Drawing from copies leaves the user's own samples of the spaces as they were.
        seeds = [int(copy.deepcopy(each.np_random).integers(2**63)) for each in envs.action_space]
        self.rngs = [seeded(each, "agents", seed) for each in seeds]
        self.action_rng = seeded(seeds[0], "random actions of agents", seed)
        self.games: list[Game | None] = [None] * len(envs)
        self.stale: list[int] = []
        """The envs whose episodes must be cut before the next step."""
        self.recorder = Recorder(self.agents, policies.roster)
        self.hooks = self.recorder.hooks
        self.started = 0
        self._own_mapping: PolicyMapping | None = None
        self._random_agents: set[int] = set()
        self._infos = InfoReader(options.info_metrics)

    def use(self, policies: MultiAgentPolicy, evaluators: Evaluators | None) -> None:
        """Act with these policies, or with their `evaluators`."""
        self.policies, self.store, self.matchmaker = policies, policies.roster, policies.matchmaker
        self.actors = evaluators or self.store
        self.recorder.store, self.recorder.learns = self.store, evaluators is None
        self.store.rollouts.add(self)
        self.widths: dict[str, Widths] = {}
        """For each policy. Sums round differently at other widths, so they are saved."""
        self.revision = -1

    def seat(self, mapping: PolicyMapping, at_random: Container[Hashable]) -> None:
        self._own_mapping, self.revision = mapping, -1
        self._random_agents = {n for n, agent in enumerate(self.agents) if agent in at_random}

    def playing(self) -> set[str]:
        return {name for game in self.games if game for name in game.episode.policies.values()}

    def run(
        self, quotas: list[int], in_episodes: bool, noisy: bool, random: Container[str]
    ) -> AgentStats:
        """Step each env for its quota of steps or episodes. `random` has ids of policies."""
        started, self._log, self._moves = perf_counter(), EpisodeLog(), 0
        self._noisy, self._random = noisy, random
        self._seat_returns: dict[str, list[float]] = {}
        try:
            while self.stale:
                self.abandon(self.stale.pop())
            while envs := [env for env, left in enumerate(quotas) if left]:
                games = self._open(envs)
                if self.store.limit is not None:
                    games = _fitting(games, self.store.limit)
                ended = self._step(games)
                for game in ended if in_episodes else games:
                    quotas[game.episode.env_id] -= 1
            for game in filter(None, self.games):
                self.recorder.release(game)
        except BaseException:
            # The envs may have moved without the collector seeing where to.
            self.stale = list(range(len(self.games)))
            raise
        self.store.drop_retired()
        stats = self._log.report(perf_counter() - started)
        return AgentStats(stats, self._moves, self._seat_returns)

    def pack(self) -> dict[str, Any]:
        return {
            "envs": self.envs._snapshot(),
            "games": [game and game.pack() for game in self.games],
            "rngs": [*self.rngs, self.action_rng],
            "started": self.started,
            "stale": self.stale,
            **({"widths": self.widths} if any(self.widths.values()) else {}),
        }

    def unpack(self, tree: dict[str, Any], is_resizing: bool) -> dict[int, str]:
        """Load what `pack` gave. Returns the envs that could not be restored, and why."""
        (*rngs, action_rng), count, reasons = tree["rngs"], len(self.games), {}
        if is_resizing:  # No game stays open, so all envs start anew.
            take_over(self.envs, tree["envs"], int(action_rng.integers(2**63)))
            self.games = [None] * count
        elif len(rngs) != count:
            raise CheckpointError(f"it had {len(rngs)} envs, not {count}")
        else:
            pairs = zip(tree["games"], rngs, strict=True)
            games = [game and Game.unpack(game, rng) for game, rng in pairs]
            reasons = self.envs._restore(tree["envs"])
            # The cut waits for the next `run`, as the buffers may be restored later.
            self.games, self.stale = games, sorted({*tree["stale"], *reasons})
        self.rngs, self.action_rng = [*rngs, *self.rngs[len(rngs) :]][:count], action_rng
        self.started, self.revision = tree["started"], -1
        self.widths = {name: dict(each) for name, each in tree.get("widths", {}).items()}
        return reasons

    def abandon(self, env: int) -> None:
        """Break off an episode. A move whose outcome is not yet known is dropped."""
        game, self.games[env] = self.games[env], None
        if game is not None:
            self.recorder.cut(game)

    def _follow(self) -> None:
        """Catch up with changes to the set of policies."""
        store, mappings, learns = self.store, self.matchmaker.mappings, self.recorder.learns
        if self.revision == store.revision:
            return
        self.revision = store.revision
        of_evaluation = None if learns else mappings[EVALUATION]
        self.mapping = self._own_mapping or of_evaluation or mappings[TRAINING]
        self.batchers: dict[str, Batcher] = {}
        self._check_seat = cache(self.matchmaker.check_seat)
        critics = (store.peek(name, "state_space") is not None for name in store.serials)
        self.with_state = learns and any(critics)
        self.recorder.follow(filter(None, self.games))
        # A worker's set loses a removed policy at once.
        for game in filter(None, self.games):
            if not store.members.keys() >= {*game.episode.policies.values()}:
                self.abandon(game.episode.env_id)

    def _open(self, envs: list[int]) -> list[Game]:
        """The games of these envs, which are started where there is none."""
        self._follow()
        while idle := [env for env in envs if self.games[env] is None]:
            self._begin(idle)
            self._follow()  # A hook may have changed the policies.
        return [game for env in envs if (game := self.games[env])]

    def _begin(self, envs: list[int]) -> None:
        if self.mapping is None:
            raise ValueError(
                f"The policies {list(self.policies.ids)} have no mapping. Assign "
                "policy.policy_mapping, or load all the ids that the saved one seats."
            )
        games, arguments = [], []
        for env in envs:
            episode = AgentEpisode(self.started, env, rng=self.rngs[env])
            self.started += 1
            episode.policies = assign(self.mapping, self.agents, episode)
            for agent, policy_id in episode.policies.items():
                self._check_seat(policy_id, agent)
            games.append(Game(episode))
            # PettingZoo has no standard place for an env's generator, so a replay could not set
            # it. With a seed of its own, every episode can be replayed.
            seed = int(episode.rng.integers(2**31))
            options = {"seed": seed, "with_state": self.with_state, "horizon": self.options.horizon}
            arguments.append(options)
        results = self.envs._begin(envs, arguments)
        for env, game in zip(envs, games, strict=True):
            self.games[env] = game
        self._absorb(dict(zip(games, results, strict=True)))
        if self.hooks.on_start is not None:
            for game in games:
                self.hooks.on_start(game.episode)

    def _step(self, games: list[Game]) -> list[Game]:
        """Act in these games, and return those that have ended."""
        envs, actions = [game.episode.env_id for game in games], self._decide(games)
        takes_turns = self.policies.action_space.takes_turns
        moves = [next(iter(actions[env].values())) if takes_turns else actions[env] for env in envs]
        _, results = self.envs._step(moves, envs)
        stepped: dict[Game, list[Event]] = {}
        for game, result in zip(games, results, strict=True):
            episode = game.episode
            if result[4] and RESTARTED in result[4]:
                self.abandon(episode.env_id)
                continue
            episode.length += 1
            self._moves += len(game.acting)
            if self.hooks.follows_episodes:
                own = actions[episode.env_id]
                episode.act = {self.agents[number]: act for number, act in own.items()}
            stepped[game] = result[0]
        self._log.steps += len(stepped)
        self._absorb(stepped)
        if self.hooks.on_step is not None:
            for game in stepped:
                self.hooks.on_step(game.episode)
        ended = [game for game in stepped if not game.acting]
        for game in ended:
            self._finish(game)
        return ended

    def _decide(self, games: list[Game]) -> dict[int, dict[int, object]]:
        groups: dict[tuple[str, bool], list[Stream]] = {}
        actions: dict[int, dict[int, object]] = defaultdict(dict)
        for game in games:
            for stream in game.acting:
                key = stream.policy_id, stream.agent in self._random_agents
                groups.setdefault(key, []).append(stream)
        for (policy_id, at_random), streams in groups.items():
            batcher, policy = self._batcher(streams[0]), self.actors.get(policy_id)
            random = self.action_rng if at_random or policy_id in self._random else None
            chosen = batcher.act(policy, streams, self._noisy, random)
            for stream, action in zip(streams, chosen, strict=True):
                actions[stream.env][stream.agent] = action
        return actions

    def _batcher(self, stream: Stream) -> Batcher:
        if (name := stream.policy_id) not in self.batchers:
            spaces = [each[stream.agent] for each in self.matchmaker.spaces.values()]
            needs = self.recorder.learns, self.options.stores_previous
            self.batchers[name] = Batcher(self.store.get(name), spaces, *needs)
            self.batchers[name].pad_to(self.widths.setdefault(name, {}))
        return self.batchers[name]

    def _absorb(self, games: dict[Game, list[Event]]) -> None:
        """Complete the moves that these events answer, and note who acts next."""
        groups: Groups = defaultdict(dict)
        try:
            for game, events in games.items():
                if self.hooks.follows_episodes:
                    game.show(events, self.agents)
                game.route(events, self.agents, self._infos, groups)
            # Every policy's rows are checked before any is stored.
            seen = [self._batcher(next(iter(group))).read(group) for group in groups.values()]
        except StreamError as error:
            step = next(g.episode.length for g in games if g.episode.env_id == error.stream.env)
            raise error.explained(self.agents[error.stream.agent], step) from None
        for group, rows in zip(groups.values(), seen, strict=True):
            self._advance(group, rows)

    def _advance(self, events: dict[Stream, Event], seen: dict[str, Any]) -> None:
        streams, options = list(events), self.options
        if options.clip_rewards is not None:
            seen["rew"] = options.clip(seen["rew"])
        if self.recorder.wants(streams[0].policy_id):
            for moved, rows in transitions(streams, seen):
                games: list[Any] = [self.games[stream.env] for stream in moved]
                if "episode_id" in options.extra_columns:
                    rows["episode_id"] = np.array([game.episode.id for game in games])
                if "step_index" in options.extra_columns:
                    rows["step_index"] = np.array([stream.steps for stream in moved])
                self.recorder.record(moved, games, rows)
        self._batcher(streams[0]).advance(events, seen)

    def _finish(self, game: Game) -> None:
        episode = game.episode
        game.finish(self.agents, self._infos)
        self.recorder.release(game)
        if isinstance(self.mapping, SelfPlay):
            episode.metrics.update(self.mapping.judge(episode))
        if self.hooks.on_end is not None:
            self.hooks.on_end(episode)
        for agent, total in episode.returns.items():
            for name in (f"agent/{agent}/return", f"policy/{episode.policies[agent]}/return"):
                self._seat_returns.setdefault(name, []).append(total)
        returns, lens = np.array([episode.total_reward]), np.array([episode.length])
        self._log.add(returns, lens, [episode.metrics])
        self.games[episode.env_id] = None


def _fitting(games: list[Game], limit: int) -> list[Game]:
    """The first game, and those that can step with it without a policy leaving memory.

    The others wait, so policies are exchanged about once an episode instead of every step.
    """
    chosen: list[Game] = []
    needed: set[str] = set()
    for game in games:
        joined = needed.union(game.episode.policies.values())
        if not chosen or len(joined) <= max(limit, len(needed)):
            needed = joined
            chosen.append(game)
    return chosen

"""The episodes in flight, and the one routine that moves them on by a step."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from rlkit.data.collect.info_metrics import InfoReader, pad_success, read_success
from rlkit.data.collect.options import CollectOptions
from rlkit.data.collect.random_actions import codec_for
from rlkit.data.collect.rows import take_rows
from rlkit.env.agents import Event
from rlkit.env.rows import RESTARTED
from rlkit.multiagent import matchmaking as mappings
from rlkit.multiagent import streams as stream_rows
from rlkit.multiagent.evaluators import Evaluators
from rlkit.multiagent.games import Game
from rlkit.multiagent.policy import MultiAgentPolicy
from rlkit.multiagent.recorder import Recorder
from rlkit.multiagent.self_play import SelfPlay
from rlkit.multiagent.stats import AgentEpisode
from rlkit.multiagent.streams import Layout, Stream, StreamError
from rlkit.run_files import SUCCESS_RATE
from rlkit.spaces import Fault, take


class Arena:
    """Joins a set of policies, envs and buffers. An env between episodes has no `Game`."""

    def __init__(self, envs: Any, options: CollectOptions, rngs: list[np.random.Generator]) -> None:
        self.envs, self.options = envs, options
        self.agents = envs.single_action_space.agents
        self.takes_turns = envs.single_action_space.takes_turns
        *self.rngs, self.action_rng = rngs
        self.games: list[Game | None] = [None] * len(envs)
        self.recorder = Recorder(self.agents)
        self.hooks = self.recorder.hooks
        self.started = 0
        self.exploration_noise = False
        self.random: Container[str] = ()
        self._own_mapping: dict[Any, str] | None = None
        self._random_agents: set[int] = set()
        self._infos = InfoReader(options.info_metrics)
        self.clear_tally()

    def seat(self, mapping: dict[Any, str], at_random: Container[Any]) -> None:
        self._own_mapping, self.revision = mapping, -1
        self._random_agents = {n for n, agent in enumerate(self.agents) if agent in at_random}

    def use(self, policy: Any) -> None:
        evaluates = isinstance(policy, Evaluators)
        self.policies: MultiAgentPolicy = policy.policies if evaluates else policy
        self.actors = policy if evaluates else policy.roster
        self.recorder.policies, self.recorder.learns = self.policies, not evaluates
        self.revision = -1

    def clear_tally(self) -> None:
        self.steps = self.agent_steps = 0
        self.returns: list[float] = []
        self.lens: list[int] = []
        self.metrics: dict[str, list[float]] = {}

    def follow(self) -> None:
        """Catch up with changes to the set of policies."""
        policies = self.policies
        if self.revision == policies.revision:
            return
        self.revision = policies.revision
        self.mapping = policies._mapping
        if not self.recorder.learns and policies._eval_mapping is not None:
            self.mapping = policies._eval_mapping
        self.mapping = self._own_mapping or self.mapping
        self.layouts: dict[str, Layout] = {}
        self.checked: set[tuple[Any, str]] = set()
        critics = (policies.peek(name, "state_space") is not None for name in policies.ids)
        self.with_state = self.recorder.learns and any(critics)
        self.recorder.follow(game for game in self.games if game is not None)
        # Another copy of the set, as a worker is sent, no longer has the removed policies.
        for env, game in enumerate(self.games):
            if game is not None and not all(map(policies.knows, game.episode.policies.values())):
                self.abandon(env)

    def abandon(self, env: int) -> None:
        """Break off an episode. A move whose outcome is not yet known is dropped."""
        game, self.games[env] = self.games[env], None
        if game is not None:
            self.recorder.cut(game)

    def begin(self, envs: Sequence[int]) -> None:
        self.follow()
        if self.mapping is None:
            raise ValueError(
                f"The policies {list(self.policies.ids)} have no mapping. Assign "
                "policy.policy_mapping, or load all the ids that the saved one seats."
            )
        games, arguments = [], []
        for env in envs:
            episode = AgentEpisode(self.started, env, rng=self.rngs[env])
            self.started += 1
            episode.policies = mappings.assign(self.mapping, self.agents, episode)
            for seat in episode.policies.items():
                if seat not in self.checked:
                    mappings.check_seat(self.policies, seat[1], seat[0])
                    self.checked.add(seat)
            games.append(Game(episode))
            # PettingZoo has no standard place for an env's generator, so a replay could not set
            # it. With a seed of its own, every episode can be replayed.
            seed = int(episode.rng.integers(2**31))
            options = {"seed": seed, "with_state": self.with_state, "horizon": self.options.horizon}
            arguments.append((options,))
        results = self.envs._call("reset", list(envs), arguments)
        for env, game in zip(envs, games, strict=True):
            self.games[env] = game
        self._absorb(games, [events for events, _ in results])
        if self.hooks.on_start is not None:
            for game in games:
                self.hooks.on_start(game.episode)

    def step(self, envs: list[int]) -> list[int]:
        """Act in `envs`, starting episodes where needed. Returns those whose episode ended."""
        self.follow()
        while idle := [env for env in envs if self.games[env] is None]:
            self.begin(idle)
            self.follow()  # A hook may have changed the policies.
        games: list[Any] = [self.games[env] for env in envs]
        actions = self._decide(games)
        moves = [actions[env][0][1] if self.takes_turns else actions[env] for env in envs]
        _, results = self.envs._step(moves, envs)
        if lost := [
            env for env, r in zip(envs, results, strict=True) if r[4] and RESTARTED in r[4]
        ]:
            for env in lost:
                self.abandon(env)
            results = [r for env, r in zip(envs, results, strict=True) if env not in lost]
            games = [game for game in games if game.episode.env_id not in lost]
        for game in games:
            episode = game.episode
            episode.length += 1
            self.agent_steps += len(game.acting)
            if self.hooks.follows_episodes:
                episode.act = {self.agents[agent]: act for agent, act in actions[episode.env_id]}
        self.steps += len(games)
        self._absorb(games, [result[0] for result in results])
        if self.hooks.on_step is not None:
            for game in games:
                self.hooks.on_step(game.episode)
        return [self._finish(game) for game in games if not game.acting]

    def _decide(self, games: list[Game]) -> dict[int, list[tuple[int, Any]]]:
        groups: dict[tuple[str, bool], list[Stream]] = {}
        actions: dict[int, list[tuple[int, Any]]] = {}
        for game in games:
            actions[game.episode.env_id] = []
            for stream in game.acting:
                key = stream.policy_id, stream.agent in self._random_agents
                groups.setdefault(key, []).append(stream)
        for (policy_id, at_random), streams in groups.items():
            layout, policy = self._layout(streams[0]), self.actors.get(policy_id)
            random = self.action_rng if at_random or policy_id in self.random else None
            chosen = stream_rows.decide(policy, layout, streams, self.exploration_noise, random)
            for stream, action in zip(streams, chosen, strict=True):
                actions[stream.env].append((stream.agent, action))
        return actions

    def _layout(self, stream: Stream) -> Layout:
        layout = self.layouts.get(stream.policy_id)
        if layout is None:
            policy = self.policies.roster.get(stream.policy_id)
            action_space = self.envs.single_action_space[stream.agent]
            layout = self.layouts[stream.policy_id] = Layout(
                self.envs.single_observation_space[stream.agent],
                action_space,
                policy.observation_codec,
                codec_for(action_space, policy.mask_key),
                getattr(policy, "state_space", None) if self.recorder.learns else None,
                policy.reads_previous or self.options.stores_previous,
            )
        return layout

    def _absorb(self, games: list[Game], results: list[list[Event]]) -> None:
        """Complete the moves that these events answer, and note who acts next."""
        groups: dict[str, tuple[list[Stream], list[Event]]] = {}
        try:
            for game, events in zip(games, results, strict=True):
                for stream, event in self._route(game, events):
                    group = groups.get(stream.policy_id)
                    if group is None:
                        group = groups[stream.policy_id] = [], []
                    group[0].append(stream)
                    group[1].append(event)
            # Every policy's rows are checked before any is stored.
            seen = [stream_rows.read_events(self._layout(s[0]), s, e) for s, e in groups.values()]
        except StreamError as error:
            step = next(g.episode.length for g in games if g.episode.env_id == error.stream.env)
            raise error.explained(self.agents[error.stream.agent], step) from None
        for (streams, events), rows in zip(groups.values(), seen, strict=True):
            self._advance(streams, events, rows)

    def _route(self, game: Game, events: list[Event]) -> list[tuple[Stream, Event]]:
        episode, routed = game.episode, []
        game.acting = []
        if self.hooks.follows_episodes:
            named = [(self.agents[event[0]], event) for event in events]
            episode.obs = {agent: event[1] for agent, event in named}
            episode.rew = {agent: event[2] for agent, event in named}
            episode.info = {agent: event[5] or {} for agent, event in named}
        for event in events:
            number, obs, reward, terminated, truncated = event[:5]
            agent, stream = self.agents[number], game.streams.get(number)
            episode.returns[agent] = episode.returns.get(agent, 0.0) + reward
            episode.total_reward += reward
            final = terminated or truncated
            if event[5] and episode.length and (final or self._infos.names):
                self._read_info(episode, agent, event[5], final)
            if stream is None:
                ring = episode.env_id * len(self.agents) + number
                stream = Stream(episode.env_id, number, ring, episode.policies[agent])
                if final:  # It ends without having acted.
                    if not np.isfinite(reward):
                        raise StreamError(stream, Fault(0, f"reward {reward}", non_finite=True))
                    continue
                game.streams[number] = stream
            if obs is None:
                if not terminated:
                    raise StreamError(stream, Fault(0, "no observation"))
                event = (number, stream.obs, *event[2:])  # Nothing is bootstrapped from it.
            if final:
                del game.streams[number]
            else:
                game.acting.append(stream)
            routed.append((stream, event))
        return routed

    def _read_info(
        self, episode: AgentEpisode, agent: Any, info: dict[str, Any], final: bool
    ) -> None:
        for name, value in self._infos.read(info, 1).items():
            episode.metrics[name] = episode.metrics.get(name, 0.0) + float(value[0])
        if final and (success := read_success(info, 1)) is not None:
            episode.metrics[f"agent/{agent}/{SUCCESS_RATE}"] = float(success[0])

    def _measure(self, episode: AgentEpisode) -> None:
        """Complete what the infos say of an episode. Success is the mean over those who report."""
        self._infos.check_seen()
        for name in self._infos.names:
            episode.metrics.setdefault(name, 0.0)
        names = (f"agent/{agent}/{SUCCESS_RATE}" for agent in episode.returns)
        if successes := [episode.metrics[name] for name in names if name in episode.metrics]:
            episode.metrics.setdefault(SUCCESS_RATE, sum(successes) / len(successes))
            self.metrics.setdefault(SUCCESS_RATE, [])
        pad_success(self.metrics, len(self.lens))

    def _advance(self, streams: list[Stream], events: list[Event], seen: dict[str, Any]) -> None:
        layout, options = self._layout(streams[0]), self.options
        if options.clip_rewards is not None:
            seen["rew"] = options.clip(seen["rew"])
        mask = seen.get("mask_next")
        # Agents that wait for their turn may have acted in different batches.
        batches: dict[int, list[int]] = {}
        for row, stream in enumerate(streams):
            if stream.move is not None:
                batches.setdefault(id(stream.move[0]), []).append(row)
        if batches and self.recorder.wants(streams[0].policy_id):
            for moved in batches.values():
                after = seen if len(moved) == len(streams) else take_rows(seen, np.array(moved))
                self._record([streams[row] for row in moved], after)
        for row, (stream, event) in enumerate(zip(streams, events, strict=True)):
            if stream.move is not None:
                if layout.keeps_previous:
                    batch, position = stream.move
                    stream.previous = take(batch["act"], position), float(seen["rew"][row])
                stream.move = None
                stream.steps += 1
            stream.obs, stream.info, stream.global_state = event[1], event[5], event[6]
            stream.mask = None if mask is None else mask[row]

    def _record(self, streams: list[Any], after: dict[str, Any]) -> None:
        """Join the two halves of transitions whose first halves come from one batch."""
        rows = take_rows(streams[0].move[0], np.array([stream.move[1] for stream in streams]))
        rows.update(after)
        rows["info"] = {**rows["info"], "env_id": np.array([stream.env for stream in streams])}
        if ("mask" in rows) != ("mask_next" in rows):
            anything = np.ones_like(rows.get("mask", rows.get("mask_next")))
            rows = {"mask": anything, "mask_next": anything, **rows}
        games: list[Any] = [self.games[stream.env] for stream in streams]
        if "episode_id" in self.options.extra_columns:
            rows["episode_id"] = np.array([game.episode.id for game in games])
        if "step_index" in self.options.extra_columns:
            rows["step_index"] = np.array([stream.steps for stream in streams])
        self.recorder.record(streams, games, rows)

    def _finish(self, game: Game) -> int:
        episode = game.episode
        if game.streams:
            agents = [self.agents[number] for number in game.streams]
            raise ValueError(
                f"The episode of env {episode.env_id} ended, but {agents} never saw how. A "
                "turn-based env must give each finished agent one last turn."
            )
        self.recorder.release(game)
        self._measure(episode)
        if isinstance(self.mapping, SelfPlay):
            episode.metrics.update(self.mapping.judge(episode))
        if self.hooks.on_end is not None:
            self.hooks.on_end(episode)
        metrics = self.metrics
        for agent, total in episode.returns.items():
            metrics.setdefault(f"agent/{agent}/return", []).append(total)
            metrics.setdefault(f"policy/{episode.policies[agent]}/return", []).append(total)
        for name, value in episode.metrics.items():
            if not isinstance(value, int | float | np.number | np.bool_):
                raise TypeError(
                    f"episode.metrics[{name!r}] is {value!r}, which is not a number. Keep other "
                    "things in episode.data."
                )
            metrics.setdefault(name, []).append(float(value))
        self.returns.append(episode.total_reward)
        self.lens.append(episode.length)
        self.games[episode.env_id] = None
        return episode.env_id

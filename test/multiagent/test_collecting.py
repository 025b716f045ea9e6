import os
from types import SimpleNamespace

import numpy as np
import pytest

import rlkit
from rlkit.data import Collector, VectorReplayBuffer
from rlkit.env import make_envs
from rlkit.multiagent import MultiAgentCollector
from test.multiagent.envs import Party, Turns, number, tic_tac_toe
from test.multiagent.support import Parity, collector_for, stream

T, F = True, False
TURNS = {
    "a": [(0, 0, 11, 2, F, F), (2, 0, 25, 4, T, F)],
    "b": [(101, 1, 22, 103, F, F), (103, 1, 5, 104, T, F)],
}
PARTY = {
    "host": [(0, 0, 1, 1, F, F), (1, 1, 2, 2, F, F), (2, 0, 3, 3, F, F), (3, 1, 4, 4, F, T)],
    "early": [(10, 0, 10, 11, F, F), (11, 1, 20, 12, T, F)],
    "late": [(22, 0, 300, 23, F, F), (23, 1, 400, 24, F, T)],
}


@pytest.mark.parametrize("vectorize", ["dummy", "subprocess"])
@pytest.mark.parametrize(("env", "expected"), [(Turns, TURNS), (Party, PARTY)])
def test_stored_transitions_are_those_worked_out_by_hand(env, expected, vectorize):
    collector = collector_for(env, {"all": Parity}, 2, env_options={"vectorize": vectorize})
    with collector.env:
        # An odd first call leaves moves open, which the second must complete.
        calls = [collector.collect(6), collector.collect(10)]
    for ring, rows in enumerate([*expected.values()] * 2):
        assert stream(collector, "all", ring) == rows * 2
    assert sum(stats.n_collected_steps for stats in calls) == 16
    assert sum(stats.n_agent_steps for stats in calls) == 4 * sum(map(len, expected.values()))
    returns = {agent: sum(row[2] for row in rows) for agent, rows in expected.items()}
    assert calls[1].returns.tolist() == [sum(returns.values())] * 4
    assert calls[1].lens.tolist() == [4] * 4
    for agent, total in returns.items():
        assert calls[1].metrics[f"agent/{agent}/return"].tolist() == [total] * 4


def test_each_policy_has_its_own_buffer_and_one_forward_pass_a_step():
    mapping = {"host": "one", "early": "two", "late": "two"}
    collector = collector_for(Party, {"one": Parity, "two": Parity}, 3, mapping)
    stats = collector.collect(12)
    assert collector.policy["one"].batches == collector.policy["two"].batches == [3] * 4
    assert [stream(collector, "one", ring) for ring in range(3)] == [PARTY["host"], [], []]
    assert [stream(collector, "two", ring) for ring in (1, 2)] == [PARTY["early"], PARTY["late"]]
    assert stats.metrics["policy/two/return"].tolist() == [30, 700] * 3


def test_a_horizon_truncates_the_agent_that_is_not_on_turn_too():
    collector = collector_for(Turns, {"all": Parity}, horizon=3)
    assert collector.collect(n_episode=1).lens.tolist() == [3]
    assert stream(collector, "all", 0) == [TURNS["a"][0], (2, 0, 30, 3, F, T)]
    assert stream(collector, "all", 1) == [(101, 1, 22, 103, F, T)]


def test_resetting_ends_the_stored_streams_and_drops_open_moves():
    collector = collector_for(Turns, {"all": Parity})
    collector.collect(2)
    collector.reset_env()
    collector.collect(4)
    assert stream(collector, "all", 0) == [(0, 0, 11, 2, F, T), *TURNS["a"]]
    assert stream(collector, "all", 1) == TURNS["b"]


def test_clipping_and_extra_columns_follow_each_agent():
    extra = ["episode_id", "step_index", "prev_act", "prev_rew"]
    collector = collector_for(Turns, {"all": Parity}, clip_rewards=(0, 20), extra_columns=extra)
    assert collector.collect(8).returns.tolist() == [63, 63]
    rows = collector.buffer["all"].buffers[1][:]
    assert rows.rew.tolist() == [20, 5, 20, 5]
    assert [rows[key].tolist() for key in extra] == [
        [0, 0, 1, 1],
        [0, 1, 0, 1],
        [0, 1, 0, 1],
        [0, 20, 0, 20],
    ]


def test_the_global_state_is_stored_from_each_agents_own_turns():
    mappo = ("ppo", {"central_critic": True, "capture": False})
    collector = collector_for(Turns, {"all": mappo})
    collector.collect(4)
    rows = collector.buffer["all"][:]
    assert rows.global_state[:, 0].tolist() == [0, -2, -1, -3]
    assert rows.global_state_next[:, 0].tolist() == [-2, -4, -3, -4]


@pytest.mark.parametrize("policy", ["random", "ppo", "dqn"])
def test_no_illegal_move_in_warm_up_exploration_or_evaluation(policy):
    spec = policy if policy == "random" else (policy, {"capture": False})
    collector = collector_for(tic_tac_toe, {"all": spec}, 4)
    evaluation = MultiAgentCollector(collector.policy.evaluator(), make_envs(tic_tac_toe, 2, 0))
    for stats in (
        collector.collect(80, random=True),
        collector.collect(80),
        evaluation.collect(40),
    ):
        # After an illegal move the returns are -1 and 0.
        assert len(stats.returns) > 2 and not stats.returns.any() and stats.lens.min() >= 5


def test_the_loser_gets_its_final_reward():
    collector = collector_for(tic_tac_toe, {"all": ("ppo", {"capture": False})})
    stats = collector.collect(n_episode=6)
    for ring, agent in enumerate(["player_1", "player_2"]):
        rows = collector.buffer["all"].buffers[ring][:]
        assert rows.rew[rows.done].tolist() == stats.metrics[f"agent/{agent}/return"].tolist()
    assert -1 in collector.buffer["all"][:].rew


class MaskInInfo(Party):
    def reset(self, seed=None, options=None):
        obs, _ = super().reset()
        return obs, {agent: {"action_mask": np.array([0, 1])} for agent in obs}

    def step(self, actions):
        *result, infos = super().step(actions)
        return *result, {agent: {"action_mask": np.array([0, 1])} for agent in infos}


def test_a_mask_in_info_is_obeyed_and_stored():
    collector = collector_for(MaskInInfo, {"all": ("dqn", {"epsilon": 1.0, "capture": False})}, 2)
    collector.collect(16)
    rows = collector.buffer["all"][:]
    assert rows.act.all() and rows.mask.tolist() == rows.mask_next.tolist() == [[F, T]] * 32


@pytest.mark.parametrize("env", [Turns, Party])
@pytest.mark.parametrize(
    "keywords",
    [{"memory": "lstm", "previous_action": True, "previous_reward": True}, {"frame_stack": 2}],
)
def test_replaying_stored_steps_gives_what_acting_gave(env, keywords):
    """With an lr of 0 every ratio is 1, if each agent kept its own memory."""
    settings = {**keywords, "lr": 0.0, "epochs": 1, "capture": False}
    collector = collector_for(env, {"all": ("ppo", settings)}, 2)
    policy = collector.policy["all"]
    policy.stores_log_prob = True
    for parameter in policy.actor.head.parameters():
        parameter.data *= 100
    collector.collect(22)
    assert collector.policy.update(collector.buffer)["all/kl"] == pytest.approx(0, abs=1e-6)
    for ring in collector.buffer["all"].buffers:
        rows = ring[:]
        state = rows.state.memory if policy.memory else rows.state.started[:, None]
        assert state.any(axis=1).tolist() == [False, *~rows.done[:-1]]


def test_the_trajectory_hook_sees_the_other_agents_and_may_edit():
    def share(episode, batch):
        other = episode.trajectories["b" if episode.agent == "a" else "a"]
        batch.rew += other.rew.sum()

    mapping = {"a": "one", "b": "script"}
    policies = {"one": Parity, "script": lambda obs: 0}
    collector = collector_for(
        Turns, policies, 1, mapping, hooks=SimpleNamespace(on_trajectory=share)
    )
    collector.collect(4)
    assert [row[2] for row in stream(collector, "one", 0)] == [11 + 27, 25 + 27]
    assert list(collector.buffer) == ["one"]


def test_a_script_may_return_the_same_array_each_time():
    reused, seen = np.zeros((), np.int64), []

    def script(obs):
        reused[()] = obs[0] >= 10
        return reused

    hooks = SimpleNamespace(on_episode_step=lambda episode: seen.append(episode.act))
    collector_for(Party, {"all": script}, hooks=hooks).collect(1)
    assert seen == [{"host": 0, "early": 1}]


def test_episode_hooks_see_dicts_by_agent():
    seen = []
    hooks = SimpleNamespace(
        on_episode_start=lambda episode: seen.append(list(episode.obs)),
        on_episode_step=lambda episode: seen.append((episode.act, episode.rew)),
        on_episode_end=lambda episode: episode.metrics.update(a=episode.returns["a"]),
    )
    stats = collector_for(Turns, {"all": Parity}, hooks=hooks).collect(4)
    assert seen[:3] == [["a"], ({"a": 0}, {"b": 0}), ({"b": 1}, {"a": 11})]
    assert stats.metrics["a"].tolist() == [36]


def broken(edit):
    class Broken(Party):
        fails = True

        def step(self, actions):
            result = super().step(actions)
            if self.t == 2 and self.fails:
                self.fails = False
                edit(*result)
            return result

    return Broken


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (
            lambda o, r, *_: r.update(early=np.nan),
            rlkit.NonFiniteError,
            "nan for 'early' at step 2",
        ),
        (lambda o, *_: o.update(late=number(np.inf)), rlkit.NonFiniteError, "inf for 'late'"),
        (lambda o, *_: o.update(host=np.zeros(3)), ValueError, r"shape \(3,\).*'host'"),
        (lambda o, *_: o.pop("host"), ValueError, "no observation for 'host'"),
        (lambda o, r, t, *_: t.update(early=False), ValueError, "'early' left"),
        (lambda o, r, *_: r.update(guest=1), ValueError, "'guest' is not among"),
    ],
)
def test_a_fault_names_its_agent_and_the_next_collect_starts_anew(edit, kind, words):
    collector = collector_for(broken(edit), {"all": ("ppo", {"capture": False})})
    with pytest.raises(kind, match=words):
        collector.collect(4)
    collector.collect(4)
    for ring, agent in enumerate(["host", "early"]):
        cut, *rest = stream(collector, "all", ring)
        assert cut[4:] == (F, T)
        assert [row[2:] for row in rest] == [row[2:] for row in PARTY[agent]]


def test_a_dead_env_worker_loses_only_its_episode(tmp_path):
    class Dying(Party):
        def step(self, actions):
            if self.t == 1 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(3)
            return super().step(actions)

    options = {"vectorize": "subprocess", "max_restarts": 1}
    collector = collector_for(Dying, {"all": Parity}, env_options=options)
    with collector.env, pytest.warns(RuntimeWarning, match="replaced"):
        assert collector.collect(n_episode=1).returns.tolist() == [740]
    assert stream(collector, "all", 0) == [(0, 0, 1, 1, F, T), *PARTY["host"]]


def test_parts_for_one_agent_and_for_many_are_not_mixed():
    collector = collector_for(Party, {"all": Parity})
    with pytest.raises(TypeError, match="MultiAgentCollector"):
        Collector(collector.policy["all"], collector.env)
    with pytest.raises(TypeError, match="MultiAgentPolicy"):
        MultiAgentCollector(collector.policy["all"], Party())
    with pytest.raises(TypeError, match="make_buffer"):
        collector.buffer = VectorReplayBuffer(30, 3)
    with pytest.raises(ValueError, match="built for the agents"):
        MultiAgentCollector(collector.policy, Turns())
    with pytest.raises(TypeError, match="whole_episodes"):
        MultiAgentCollector(collector.policy, Party(), whole_episodes=True)


def test_what_a_collector_would_ignore_is_refused():
    collector = collector_for(Turns, {"all": Parity}, horizon=3, clip_rewards="sign")
    assert (collector.horizon, collector.clip_rewards) == (3, "sign")
    for name in ("clip_rewards", "horizon", "info_metrics"):
        with pytest.raises(AttributeError, match=name):
            setattr(collector, name, None)
    with pytest.raises(TypeError, match=r"write \['all'\]"):
        collector.collect(1, random="all")

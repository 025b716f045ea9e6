"""Policies on sets, graphs and texts, and actions that pick among their members."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    OneOf,
    Sequence,
    Text,
)
from pettingzoo import ParallelEnv
from torch import nn

import rlkit
from rlkit.data import Collector
from rlkit.env import Pick, make_envs
from rlkit.errors import NonFiniteError, UnsupportedSpaceError
from rlkit.nn import GraphEncoder, QuantileHead
from rlkit.offline import read_dataset, record, write_dataset
from rlkit.policy import DQN, PPO
from rlkit.spaces import leaves
from rlkit.testing import RandomEnv, assert_close, check_env
from rlkit.testing.padded_check import check_order_and_padding
from rlkit.testing.policy_cases import PADDED

PAIR = Box(-np.inf, np.inf, (2,))
JOBS = Dict(jobs=Sequence(PAIR))
QUICK = {"seed": 0, "capture": False, "progress": False, "eval_every": None, "num_envs": 2}
TINY = {**QUICK, "rollout_steps": 8, "epochs": 1}
OFFLINE = {"capture": False, "progress": False, "iteration_steps": 1, "batch_size": 4}


class Largest(gymnasium.Env):
    """One step, which pays for picking the job whose first number is the largest."""

    observation_space, action_space = JOBS, Pick("jobs", 64)

    def __init__(self, least=2, most=6):
        self.range = least, most + 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = 100 + self.np_random.random((self.np_random.integers(*self.range), 2), "f")
        return {"jobs": tuple(self.jobs)}, {}

    def step(self, action):
        return {"jobs": ()}, float(self.jobs[action, 0] - 100), True, False, {}


def largest(obs):
    return int(np.argmax([job[0] for job in obs["jobs"]]))


def mean_pay(policy):
    """Among 40 jobs, where chance gives 0.5."""
    seen = [Largest(40, 40).reset(seed=seed)[0] for seed in range(50)]
    picked = zip(seen, policy.act(seen)[0], strict=True)
    return np.mean([obs["jobs"][action][0] - 100 for obs, action in picked])


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"rollout_steps": 32, "epochs": 4, "batch_size": 64}),
        ("dqn", {"learning_starts": 200, "train_every": 8, "updates": 1, "dueling": True}),
    ],
)
def test_what_is_learnt_among_few_holds_among_many(algorithm, settings):
    with rlkit.train(algorithm, Largest, 900, **QUICK, **settings, lr=3e-3) as run:
        assert mean_pay(run.policy) > 0.85
        columns = run.collector.buffer._store.table.columns
        assert not any(column.dtype.hasobject for column in leaves(columns))


def test_a_recorded_rule_is_written_read_and_cloned(tmp_path):
    recorded = record(largest, Largest, tmp_path / "jobs.rlkit", episodes=100)
    data = read_dataset(tmp_path / "jobs.rlkit")
    assert data.action_space == Pick("jobs", 64)
    assert_close(data.buffer.obs.jobs[7], recorded.buffer.obs.jobs[7])
    quick = {name: value for name, value in QUICK.items() if name != "num_envs"}
    quick |= {"iteration_steps": 60, "batch_size": 32, "lr": 5e-3}
    with rlkit.train("bc", None, 60, dataset=data, **quick) as run:
        assert mean_pay(run.policy) > 0.85


def test_graphs_and_texts_are_recorded_as_the_env_gave_them(tmp_path):
    env = partial(RandomEnv, Dict(PADDED), Pick("graph"))
    policy = PPO(Pick("graph"), Dict(PADDED), seed=0, capture=False)
    recorded = record(policy, env, tmp_path / "a.rlkit", steps=12, num_envs=2)
    obs = read_dataset(tmp_path / "a.rlkit").buffer.obs
    for key, space in PADDED.items():
        assert all(value in space for value in obs[key])
        assert_close(list(obs[key]), list(recorded.buffer.obs[key]))


@pytest.mark.parametrize("cls", [PPO, partial(DQN, dueling=True)])
def test_order_and_padding_change_nothing(cls):
    for among in ("set", "graph"):
        policy = cls(Pick(among), Dict(PADDED), seed=0, capture=False)
        check_order_and_padding(policy, RandomEnv(Dict(PADDED), Pick(among)))


def test_statistics_are_those_of_the_members_alone():
    space = Dict(jobs=Sequence(PAIR), which=OneOf([Discrete(2), PAIR]))
    policy = PPO(Discrete(2), space, seed=0, capture=False)
    collector = Collector(policy, RandomEnv(space, Discrete(2)), policy.make_buffer(1))
    collector.collect(n_step=40)
    obs = collector.buffer[:].obs
    jobs, second = obs.jobs.value[obs.jobs.present], obs.which.value["1"][obs.which.present[:, 1]]
    for (_, normalizer), members in zip(policy.normalizers, (jobs, second), strict=True):
        normalizer.merge()
        assert normalizer.count == len(members)
        assert_close(normalizer.var.numpy(), members.astype(float).var(0), rtol=1e-5)


def test_a_node_hears_of_others_as_far_as_its_rounds_reach_in_both_directions():
    torch.manual_seed(0)
    nodes, flags = torch.rand(1, 7, 2, requires_grad=True), torch.ones(1, 7, dtype=torch.bool)
    links = torch.tensor([[[n, n + 1] for n in range(6)] + [[0, 3]]])
    edges = {"links": links, "present": torch.arange(7)[None] < 6}
    graph = {"nodes": {"value": nodes, "present": flags}, "edges": edges}
    GraphEncoder(2, rounds=2)(graph)[0, 3].sum().backward()
    assert nodes.grad[0].any(1).int().tolist() == [0, 1, 1, 1, 1, 1, 0]


def test_the_order_of_words_matters_and_their_spacing_does_not():
    policy = PPO(Discrete(2), Text(20), seed=0, capture=False)
    values = policy.act(("red then blue", " red then  blue", "blue then red", ""), details=True)[2]
    assert values.value[0] == pytest.approx(values.value[1], abs=1e-6)
    assert abs(values.value[0] - values.value[2]) > 1e-3
    assert np.isfinite(values.value[3])


class Summing(nn.Module):
    def __init__(self, per_member):
        super().__init__()
        self.per_member, self.layer = per_member, nn.Linear(2, 5)

    def forward(self, jobs):
        self.seen = jobs
        members = self.layer(jobs["value"]) * jobs["present"].unsqueeze(2)
        return members if self.per_member else members.sum(1)


def test_a_users_encoder_gets_the_values_and_their_mask():
    obs = {"jobs": ([1, 2], [3, 4])}
    for action, own in ((Discrete(2), Summing(False)), (Pick("jobs"), Summing(True))):
        assert PPO(action, JOBS, encoder={"jobs": own}, capture=False).act(obs)[0] in (0, 1)
        assert own.seen["value"][0].tolist() == [[1, 2], [3, 4], [0, 0], [0, 0]]
        assert own.seen["present"][0].tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"encoder": {"jobs": Summing(False)}}, ValueError, "as the action picks one"),
        ({"encoder": Summing(True)}, ValueError, "Give `encoder` as a dict"),
        ({"frame_stack": 2}, ValueError, "cannot stack obs.jobs"),
        ({"previous_action": True}, UnsupportedSpaceError, "means nothing by itself"),
        ({"curiosity": "icm"}, UnsupportedSpaceError, 'Use curiosity="rnd"'),
        ({"graph_rounds": 2}, ValueError, "no effect without a Graph"),
        ({"text_key": "jobs"}, ValueError, "vectors of uint8"),
    ],
)
def test_what_cannot_work_is_refused_at_once(settings, error, message):
    with pytest.raises(error, match=message):
        PPO(Pick("jobs"), JOBS, **settings)


def test_a_head_that_knows_nothing_of_picks_works_with_other_actions():
    class Doubled(QuantileHead):
        def atoms(self, features):
            return 2 * super().atoms(features)

        def forward(self, features, mask=None):
            return super().forward(features, mask)

    class Own(DQN):
        def build(self):
            super().build()
            self.actor.head = Doubled(self.actor.body_size, self.action_codec, 3, False)

    assert Own(Discrete(2), JOBS, capture=False).act({"jobs": ()})[0] in (0, 1)


def test_act_takes_one_observation_or_a_batch_and_obeys_masks():
    policy = PPO(Pick(), Sequence(Discrete(5)), seed=0, capture=False)
    assert policy.act((3, 1, 2), mask=[0, 1, 0])[0] == 1
    assert policy.act(((3, 1), (2, 2, 4)), mask=[[0, 1], [0, 0, 1]])[0].tolist() == [1, 2]
    assert {policy.act((3, 1), deterministic=False)[0] for _ in range(30)} == {0, 1}
    with pytest.raises(ValueError, match="forbids every action"):
        policy.act(())
    with pytest.raises(ValueError, match="1 flags for 3 things"):
        policy.act((3, 1, 2), mask=[1])
    with pytest.raises(NonFiniteError, match="in row 1"):
        PPO(Discrete(2), Sequence(PAIR)).act((([0, 0],), ([0, 0], [0, np.nan])))


def test_act_asks_for_a_mask_only_if_the_env_gave_one_in_training():
    env = partial(RandomEnv, JOBS, Pick("jobs"), mask="info")
    with rlkit.train("ppo", env, 16, **TINY) as run, pytest.raises(ValueError, match="with action"):
        run.policy.act({"jobs": ([0, 0],)})


def test_elements_may_have_the_keys_of_padded_arrays():
    space = Sequence(Dict(value=PAIR, present=Discrete(2)), stack=True, seed=0)
    assert PPO(Discrete(2), space, capture=False).act(space.sample())[0] in (0, 1)


def test_another_pick_for_evaluation_is_refused():
    other = partial(RandomEnv, JOBS, Pick("jobs", 99))
    with pytest.raises(ValueError, match="the same Pick"):
        rlkit.train("ppo", Largest, 16, **TINY | {"eval_every": 8}, eval_env=other)


def test_a_set_that_is_empty_at_first_leaves_the_statistics_to_the_collector():
    class Quiet(RandomEnv):
        def step(self, action):
            obs, *rest = super().step(action)
            return {**obs, "jobs": ()}, *rest

        def reset(self, **options):
            obs, info = super().reset(**options)
            return {**obs, "jobs": ()}, info

    env = partial(Quiet, Dict(jobs=Sequence(PAIR), x=PAIR), Discrete(2))
    with rlkit.train("ppo", env, 48, **TINY) as run:
        assert [each.count + each.waiting() for _, each in run.policy.normalizers] == [0, 48]


def test_masks_of_some_steps_are_remembered_from_a_dataset(tmp_path):
    class Sometimes(Largest):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": []} if action else {}

    policy = PPO(Pick("jobs", 64), JOBS, seed=0, capture=False)
    data = record(policy, Sometimes, tmp_path / "a.rlkit", steps=20, deterministic=False, seed=0)
    with rlkit.train("bc", None, 1, dataset=data, **OFFLINE) as run:
        assert run.policy.actor.trained_with_masks


def test_a_runs_padded_buffer_is_written_as_a_dataset_and_learnt_from(tmp_path):
    policy = DQN(Pick("jobs", 64), JOBS, capture=False)
    collector = Collector(policy, Largest(), policy.make_buffer(1))
    collector.collect(n_step=8)
    collector.buffer.save(tmp_path / "buffer.ckpt")
    spaces = {"observation_space": JOBS, "action_space": Pick("jobs", 64)}
    write_dataset(read_dataset(tmp_path / "buffer.ckpt", **spaces), tmp_path / "a.rlkit")
    assert read_dataset(tmp_path / "a.rlkit").buffer.obs == collector.buffer[:].obs
    with rlkit.train("bc", None, 1, dataset=tmp_path / "a.rlkit", **OFFLINE) as run:
        assert run.policy.gradient_steps


def test_a_set_past_the_limit_names_its_env():
    policy = PPO(Pick("jobs", 64), JOBS, capture=False)
    with pytest.raises(ValueError, match=r"env 0 returned obs\.jobs with 4,097 elements"):
        Collector(policy, Largest(4097, 4097))
    report = check_env(Largest(65, 65), steps=5)
    assert not report.ok and "65 things to pick from" in str(report)


def test_check_env_picks_only_what_is_there():
    env = RandomEnv(Dict(PADDED), Pick("graph"), mask="info")
    assert check_env(env, steps=20).findings == check_env(Largest, steps=20).findings == ()


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"memory": "transformer", "curiosity": "rnd", "previous_reward": True}),
        ("ppo", {"critic_only": ["graph"], "vectorize": "subprocess"}),
        ("sac", {"critic_only": ["text"], "memory": "gru", "learning_starts": 8, "hidden": (8,)}),
    ],
)
def test_picking_combines_with(algorithm, settings):
    env = partial(RandomEnv, Dict(PADDED), Pick("set"), mask="obs")
    small = TINY if algorithm == "ppo" else QUICK | {"iteration_steps": 12, "batch_size": 8}
    with rlkit.train(algorithm, env, 12, **small, **settings, graph_rounds=1) as run:
        assert run.policy.gradient_steps
        obs = env().reset(seed=0)[0]
        action, _, details = run.policy.act(obs, details=True)
        assert obs["action_mask"][action] and np.isfinite(details.value)


def test_a_preprocess_fn_sees_what_the_env_gave():
    def keep_one(obs=None, obs_next=None, **_):
        key, seen = ("obs", obs) if obs_next is None else ("obs_next", obs_next)
        return {key: {"jobs": np.fromiter((jobs[:1] for jobs in seen.jobs), object)}}

    policy = PPO(Pick("jobs", 64), JOBS, capture=False)
    collector = Collector(policy, Largest(), policy.make_buffer(1), keep_one)
    collector.collect(n_step=6)
    assert collector.buffer[:].obs.jobs.present.sum(1).tolist() == [1] * 6


class TwoPickers(ParallelEnv):
    possible_agents, metadata, render_mode = ["a", "b"], {}, None

    def __init__(self):
        self.envs = {agent: Largest(2, 9) for agent in self.possible_agents}

    def observation_space(self, agent):
        return JOBS

    def action_space(self, agent):
        return Largest.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        obs = {agent: env.reset(seed=seed)[0] for agent, env in self.envs.items()}
        return obs, {agent: {} for agent in obs}

    def step(self, actions):
        steps, self.agents = {a: env.step(actions[a]) for a, env in self.envs.items()}, []
        return tuple({agent: step[n] for agent, step in steps.items()} for n in range(5))


def test_many_agents_pick_too():
    with rlkit.train("ppo", TwoPickers, 32, **TINY) as run:
        assert run.policy.gradient_steps


class Growing(Largest):
    """Each episode may have one more job than the last."""

    def reset(self, *, seed=None, options=None):
        self.range = 1, min(self.range[1] + 1, 60)
        return super().reset(seed=seed)


class GrowingPickers(TwoPickers):
    def __init__(self):
        self.envs = {"a": Growing(), "b": Largest()}


FULL_RING = {"prioritized": True, "buffer_size": 12, "learning_starts": 8, "batch_size": 4}


@pytest.mark.parametrize("env", [Growing, GrowingPickers])
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", TINY), ("dqn", QUICK | FULL_RING | {"iteration_steps": 16})]
)
def test_a_resume_is_exact_while_widths_grow(algorithm, settings, env):
    run = rlkit.train(algorithm, env, 32, **settings)
    with run, rlkit.load(run.save(), env=env) as resumed:
        for _ in range(2):
            run.step()
            resumed.step()
        assert_close(resumed.policy.state_dict(), run.policy.state_dict(), rtol=0, atol=0)


def test_graph_rounds_sets_how_often_messages_are_passed():
    policy = PPO(Pick("graph"), Dict(graph=Graph(PAIR, None)), capture=False, graph_rounds=3)
    (encoder,) = (each for each in policy.actor.modules() if isinstance(each, GraphEncoder))
    assert len(encoder.rounds) == 3


def test_an_onnx_file_takes_any_width(tmp_path):
    """Export itself holds the file to `policy.act`, at other widths than the traced one."""
    space = Dict(graph=Graph(PAIR, None), text=Text(9))
    policy = PPO(Pick("graph"), space, seed=0, capture=False, graph_rounds=1, hidden=(8,))
    inputs = rlkit.export(policy, tmp_path / "policy.onnx")["inputs"]
    assert inputs["obs.graph.edges.links"]["shape"] == ["batch", "obs.graph.edges", 2]
    obs = {"graph": GraphInstance(np.ones((5, 2)), None, np.array([[0, 1]])), "text": "a"}
    arrays = policy.pad(obs)
    assert {name: x.dtype.name for name, x in arrays.items()} == {
        name: port["dtype"] for name, port in inputs.items()
    }


def test_minigrid_trains_with_no_wrapper_and_both_of_its_forms_read_alike(tmp_path):
    pytest.importorskip("minigrid")
    with rlkit.train("ppo", "minigrid:MiniGrid-Fetch-5x5-N2-v0", 16, **TINY) as run:
        run.policy.save(tmp_path / "policy.ckpt")
        with rlkit.load(run.save()) as resumed:
            resumed.step()
            run.step()
            assert_close(resumed.policy.state_dict(), run.policy.state_dict())
    with make_envs("envpool:MiniGrid-Fetch-5x5-N2-v0", 1, 0) as envs:
        obs, space = envs.reset()[0][0], envs.single_observation_space
    text = bytes(obs["mission"]).partition(b"\0")[0].decode()
    of_text = rlkit.load_policy(tmp_path / "policy.ckpt").pad({**obs, "mission": text})
    assert_close(
        PPO(Discrete(7), space).pad(obs)["obs.mission.value"], of_text["obs.mission.value"]
    )
    assert PPO(Discrete(7), space, text_key="none").pad(obs)["obs.mission"].shape == (1, 96)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_frames_stack_beside_a_text(algorithm):
    env = partial(RandomEnv, Dict(text=PADDED["text"], x=PAIR), Discrete(2))
    small = TINY if algorithm == "ppo" else QUICK | {"iteration_steps": 32, "learning_starts": 8}
    with rlkit.train(algorithm, env, 32, **small, frame_stack=2) as run:
        assert run.policy.gradient_steps

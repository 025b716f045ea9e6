"""Runs on a dataset: alone, mixed into online batches, and going on online."""

import json
import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rlkit
from rlkit.cli import main
from rlkit.data import Batch, Collector, Mixture, ReplayBuffer, Sampler
from rlkit.data.buffers.dataset_columns import buffer_around, columns_of
from rlkit.env import make_envs
from rlkit.errors import CheckpointError, InexactResumeWarning
from rlkit.offline import Dataset, DatasetSource, record, replaying, write_dataset
from rlkit.policy import BC, DQN, IQL, BasePolicy
from rlkit.testing import BanditEnv, RandomEnv, assert_close
from test.policy.support import VECTOR, filled, make, weights

CARTPOLE = "CartPole-v1"


def played(env, steps=60):
    one = gymnasium.make(env) if isinstance(env, str) else env()
    policy = BC(one.action_space, one.observation_space, seed=0, capture=False)
    return record(policy, env, steps=steps, deterministic=False)


def changed(data, **columns):
    buffer = buffer_around(columns_of(data.buffer) | columns)
    return Dataset(buffer, data.observation_space, data.action_space)


def start(algorithm, env=None, steps=0, **keywords):
    small = {"seed": 0, "hidden": (8,), "batch_size": 8, "capture": False, "progress": False}
    if algorithm not in ("gail", "ppo", "es"):
        small["iteration_steps"] = 10
    return rlkit.train(algorithm, env, steps, **{**small, **keywords})


@pytest.fixture(scope="module")
def data():
    return played(CARTPOLE)


@pytest.fixture
def path(data, tmp_path):
    write_dataset(data, tmp_path / "logged.rlkit")
    return tmp_path / "logged.rlkit"


def test_steps_are_gradient_steps_and_the_env_only_evaluates(path, tmp_path):
    folder = tmp_path / "run"
    keywords = {"eval_every": 20, "eval_episodes": 1, "checkpoint_every": 10, "lr": "linear:1e-3,0"}
    trainer = start("bc", CARTPOLE, 30, dataset=path, run_dir=folder, **keywords)
    result = trainer.result
    assert trainer.collector is None
    assert (result["offline_steps"], result["gradient_steps"], result["env_steps"]) == (30, 30, 0)
    assert result["evaluation"]["offline_steps"] == 20
    assert result["schedules"]["lr"] == pytest.approx(1e-3 / 30)
    saved = sorted(int(file.stem[5:]) for file in folder.glob("checkpoints/step-*"))
    assert saved == [10, 20, 30]
    assert json.loads((folder / "checkpoints/best.json").read_text())["offline_steps"] == 20


def test_with_no_env_spaces_are_given_or_the_datasets(data):
    bare = Dataset(data.buffer)
    assert start("bc", dataset=bare).policy.observation_space == bare.observation_space
    assert start("bc", dataset=bare, action_space=Discrete(4)).policy.action_space == Discrete(4)
    with_env = start("bc", dataset=bare, eval_env=CARTPOLE).policy
    assert with_env.observation_space == data.observation_space != bare.observation_space
    with pytest.raises(ValueError, match="no env to evaluate on"):
        start("bc", dataset=bare).evaluate()
    with pytest.raises(ValueError, match="names no env"):
        rlkit.evaluate(start("bc", dataset=bare).save())


def test_a_live_env_evaluates(data):
    trainer = start("bc", gymnasium.make(CARTPOLE), dataset=data, eval_episodes=2)
    assert len(trainer.evaluate().returns) == 2


@pytest.mark.parametrize(
    ("space", "actions"), [(Box(2, 6, (1,)), [[3.0], [5.5]]), (Discrete(3, start=-1), [1, -1])]
)
def test_a_clone_gives_the_envs_actions_and_leaves_the_dataset_alone(space, actions):
    obs, ends = np.array([[100.0], [101.0]], np.float32), np.ones(2, bool)
    buffer = ReplayBuffer.from_data(obs, np.array(actions), np.zeros(2), ends, ~ends, ends, obs)
    data = Dataset(buffer, Box(0, 200, (1,)), space)
    before = replaying.fingerprint(data)
    policy = start("bc", None, 200, dataset=data, lr="linear:2e-2,0").policy
    np.testing.assert_allclose(policy.act(obs)[0], actions, atol=0.1)
    assert policy.normalizers[0][1].mean.item() == 100.5
    assert policy.normalizers[0][1].count == 2
    assert replaying.fingerprint(data) == before


@pytest.mark.parametrize("place", ["obs", "info"])
def test_a_dataset_becomes_the_columns_that_a_collector_writes(place):
    env = partial(RandomEnv, VECTOR, Discrete(3, start=1), length=4, mask=place)
    settings = {"previous_action": True, "previous_reward": True, "frame_stack": 2}
    policy = make(DQN, env().observation_space, env().action_space, **settings)
    options = {"clip_rewards": "sign", "whole_episodes": True}
    own = policy.make_buffer(1)
    Collector(policy, make_envs(env, 1, seed=0), own, **options).collect(n_step=20)
    columns = columns_of(own)
    logged = {k: v for k, v in columns.items() if not k.startswith(("mask", "prev"))}
    logged.update(act=columns["act"] + 1, rew=columns["rew"] * 7)
    data = Dataset(buffer_around(logged), env().observation_space, env().action_space)
    ours, slots = replaying.buffer_for(policy, data, "sign"), np.arange(len(own))
    for key in ("obs", "act", "rew", "prev_act", "prev_rew"):
        assert_close(ours.gather(slots, key), own.gather(slots, key))
    if place == "info":  # that of a reset is not in the data
        first = own.prev(slots) == slots
        assert ours.mask[first].all() and (ours.mask == columns["mask"])[~first].all()
        assert (ours.mask_next == columns["mask_next"]).all()


def test_an_action_that_its_mask_forbids_is_refused(data):
    mask = np.ones((len(data), 2), bool)
    row = data.lengths[0] + 2
    mask[row, data.buffer.act[row]] = False
    with pytest.raises(ValueError, match=r"step 2 of the dataset's episode 1, action is \d"):
        start("bc", dataset=changed(data, mask=mask, mask_next=mask))


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_mixed_batch_gives_each_row_what_its_own_part_would(memory):
    settings = {"memory": memory, "sequence_length": 3, "burn_in": 2} if memory else {}
    policy = make(DQN, batch_size=15, n_step=2, prioritized=True, **settings)
    masked = played(partial(RandomEnv, VECTOR, Discrete(3), mask="info"))
    mixture = Mixture(filled(policy, 40), replaying.buffer_for(policy, masked), 0.4)
    parts = []
    sampler = Sampler(mixture, policy.batch_spec(), policy.learner.inputs, policy.rng)
    batch, slots = sampler.sample(lambda b, _, s: parts.append(b) or b)
    step = policy.captured(lambda view: {"error": policy.td_error(view)}, training=False)
    times = 3 if memory else 1
    apart = [step(part)["error"].reshape(times, -1) for part in parts]
    assert [part.size for part in apart] == [9, 6]
    assert_close(step(batch)["error"].reshape(times, -1), np.hstack(apart), atol=1e-6)
    assert (slots.reshape(times, -1)[:, 9 // times :] == -1).all()


class Counting(BasePolicy):
    """It has no Actor, and reports the share of its batch that has the reward 5."""

    batch_size = 10

    def forward(self, batch, state=None):
        return Batch(act=np.zeros(len(batch.obs), int))

    def learn(self, batch):
        return {"share": np.mean(batch.rew == 5)}


class CountingDQN(DQN):
    def learn(self, batch):
        return {**super().learn(batch), "share": np.mean(batch.rew == 5)}


@pytest.mark.parametrize(("keywords", "share"), [({}, 0.5), ({"dataset_share": 0.2}, 0.2)])
def test_an_online_algorithm_takes_its_share_of_each_batch_from_the_dataset(data, keywords, share):
    keywords = {**keywords, "dataset": changed(data, rew=np.full(len(data), 5.0))}
    dqn = start(
        CountingDQN,
        CARTPOLE,
        batch_size=10,
        learning_starts=2,
        train_every=2,
        n_step=1,
        updates=1,
        scale_rewards=False,
        **keywords,
    )
    own = rlkit.train(Counting, CARTPOLE, 0, iteration_steps=10, **keywords)
    for trainer in (dqn, own):
        result = trainer.step()
        assert result["losses"]["share"] == pytest.approx(share)
        assert result["env_steps"] == 10 and "offline_steps" not in result


def test_a_run_goes_online_after_offline_steps_and_never_acts_at_random(data):
    always_left = changed(data, act=np.zeros(len(data), int))
    keywords = {"dataset": always_left, "offline_steps": 25, "learning_starts": 20, "lr": 0.3}
    trainer = start("iql", CARTPOLE, 55, train_every=2, advantage_scale=0.0, **keywords)
    result = trainer.result
    assert (result["offline_steps"], result["env_steps"], result["gradient_steps"]) == (25, 30, 30)
    assert not trainer.collector.buffer[:].act.any()


def test_a_saved_offline_run_goes_on_online_as_one_that_was_planned_so(path, tmp_path):
    planned = start("awac", CARTPOLE, 50, dataset=path, offline_steps=20, learning_starts=10)
    start("awac", CARTPOLE, 20, dataset=path, run_dir=tmp_path / "run")
    rlkit.load(tmp_path / "run", offline_steps=20, learning_starts=10).run(steps=40)
    resumed = rlkit.load(tmp_path / "run")
    resumed.run(steps=50)
    assert resumed.env_steps == 30
    assert torch.equal(weights(resumed.policy), weights(planned.policy))
    with pytest.raises(ValueError, match="cannot become an offline one"):
        rlkit.load(tmp_path / "run", offline_steps=None)


def test_a_resume_finds_its_dataset_from_any_folder_and_notices_a_change(data, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    unbroken = start("cql", None, 10, dataset=path.name)
    monkeypatch.chdir(path.parent.parent)
    saved = unbroken.save()
    resumed = rlkit.load(saved)
    for trainer in (unbroken, resumed):
        trainer.run(steps=20)
    assert torch.equal(weights(resumed.policy), weights(unbroken.policy))

    rew = data.buffer.rew.copy()
    rew[7] = 0
    write_dataset(changed(data, rew=rew), path, overwrite=True)
    with pytest.raises(CheckpointError, match="has changed since the run was saved"):
        rlkit.load(saved)
    with pytest.warns(InexactResumeWarning, match="dataset is not the one"):
        assert rlkit.load(saved, dataset=path).step()["offline_steps"] == 20
    path.unlink()
    assert rlkit.load_policy(saved).gradient_steps == 10


def test_a_dataset_in_memory_is_a_slot(data):
    with pytest.raises(CheckpointError, match=r"Pass dataset=\.\.\."):
        rlkit.load(start("bc", dataset=data).save())
    with pytest.raises(ValueError, match="cannot gain or lose a dataset"):
        rlkit.load(start("dqn", CARTPOLE).save(), dataset=data)


def test_from_parts(data):
    policy = make(IQL, data.observation_space, data.action_space, updates=2)
    trainer = rlkit.Trainer(policy, DatasetSource(policy, data, iteration_steps=6), progress=False)
    assert trainer.run(steps=12)["gradient_steps"] == 12
    assert repr(trainer) == "<Trainer of IQL at 12 offline steps>"


@pytest.mark.parametrize(
    ("algorithm", "env", "keywords", "message"),
    [
        ("iql", CARTPOLE, {"dataset": None}, "IQL learns from a dataset"),
        ("dqn", None, {"dataset": None}, "Name an env"),
        ("dqn", CARTPOLE, {"dataset": None, "dataset_share": 0.1}, "without a dataset"),
        ("ppo", CARTPOLE, {}, "no use for a dataset"),
        ("gail", None, {}, "needs an env"),
        ("gail", CARTPOLE, {"dataset_share": 0.1}, "dataset_share has no effect"),
        ("bc", CARTPOLE, {"offline_steps": 5}, "cannot go on online"),
        ("iql", None, {"offline_steps": 5}, "no env to go on in"),
        ("iql", CARTPOLE, {"num_envs": 4}, "num_envs has no effect in a run that does not"),
        ("iql", CARTPOLE, {"buffer_size": 100}, "buffer_size has no effect"),
        ("iql", CARTPOLE, {"learning_starts": 0}, "learning_starts has no effect"),
        ("iql", CARTPOLE, {"action_space": Discrete(2)}, "no effect beside an env"),
        ("iql", None, {"eval_every": 10}, "no env to evaluate on"),
        ("iql", None, {"steps": 10, "target_return": 1}, "target_return needs eval_every"),
        ("dqn", CARTPOLE, {"dataset_share": 1.5}, "between 0 and 1"),
        ("iql", "Acrobot-v1", {}, "shape"),
    ],
)
def test_what_cannot_work_is_refused(data, algorithm, env, keywords, message):
    with pytest.raises(ValueError, match=message):
        start(algorithm, env, **{"dataset": data, **keywords})


def test_the_command_line_trains_with_no_env_and_goes_on_online(path, tmp_path, capsys):
    run, small = str(tmp_path / "run"), "--no-capture --no-progress"
    flags = f"--steps 10 --iteration-steps 10 --hidden 8 {small}".split()
    assert not main(["train", "iql", "--dataset", str(path), "--run-dir", run, *flags])
    assert "Trained for 10 offline steps" in capsys.readouterr().out
    flags = f"--env {CARTPOLE} --offline-steps 10 --num-envs 2 --steps 20 {small}".split()
    assert not main(["resume", run, *flags])
    assert "Trained for 10 offline steps and 10 env steps" in capsys.readouterr().out


def bandit_data(env, choose, count=200):
    contexts = np.arange(count) % 2
    obs, ends = np.eye(2, dtype=np.float32)[contexts], np.ones(count, bool)
    act, rew = choose(obs)
    buffer = ReplayBuffer.from_data(obs, act, rew, ends, ~ends, ends, obs)
    return Dataset(buffer, env().observation_space, env().action_space)


@pytest.mark.parametrize("algorithm", ["td3bc", "cql", "iql", "awac", "crr"])
def test_learns_better_actions_than_those_of_random_data(algorithm):
    env = partial(BanditEnv, Box(2, 6, (1,)), contexts=2)

    def at_random(obs):
        act = np.random.default_rng(0).uniform(2, 6, (len(obs), 1))
        return act, -3 * abs(act - env().best_action(obs))[:, 0]

    settings = {"hidden": (16,), "batch_size": 64, "lr": 1e-2, "capture": True}
    if algorithm == "cql":  # its sampled penalty is noisy, and needs smaller steps to settle
        settings |= {"penalty_samples": 1, "penalty_weight": 1.0, "lr": 3e-3, "steps": 2000}
    if algorithm in ("cql", "awac", "crr"):  # rewards so large outweigh cloning
        settings["scale_rewards"] = False
    settings.setdefault("steps", 1000)
    policy = start(algorithm, None, dataset=bandit_data(env, at_random), **settings).policy
    obs = np.eye(2, dtype=np.float32)
    best = env().best_action(obs)
    assert (abs(best - 4) > 0.9).all()  # 4 is what cloning would give
    np.testing.assert_allclose(policy.act(obs)[0], best, atol=0.4)


def test_gail_imitates_actions_that_the_env_does_not_reward():
    env = partial(BanditEnv, Discrete(3), contexts=2)

    def wrong(obs):
        return (env().best_action(obs) + 1) % 3, np.zeros(len(obs))

    settings = {"rollout_steps": 8, "batch_size": 64, "epochs": 2, "lr": 1e-2, "hidden": (16,)}
    keywords = {"dataset": bandit_data(env, wrong), "discriminator_lr": 1e-2, **settings}
    policy, obs = start("gail", env, 1000, **keywords).policy, np.eye(2, dtype=np.float32)
    actions, _, details = policy.act(obs, details=True)
    assert actions.tolist() == wrong(obs)[0].tolist()
    assert (details.log_prob > math.log(0.8)).all()


def test_offline_steps_count_towards_the_limit_when_agent_steps_are_counted(data):
    trainer = start("bc", dataset=data, count_steps_by="agent")
    trainer.run(20, iterations=5)
    assert (trainer.steps, trainer.iteration) == (20, 2)


def log_with_only_done(path, lengths):
    rows = ["obs,action,reward,done,next_obs"]
    for episode, length in enumerate(lengths):
        for step in range(length):
            obs, after = (f"[{episode}.5 {each} 0 0]" for each in (step, step + 1))
            rows.append(f"{obs},{step % 2},1,{int(step == length - 1)},{after}")
    path.write_text("\n".join(rows) + "\n")
    return path


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "mode", [{"offline_steps": None}, {"offline_steps": 0}, {"offline_steps": 0, "num_workers": 1}]
)
def test_ends_at_the_time_limit_of_the_runs_env_are_truncations(tmp_path, mode):
    path = log_with_only_done(tmp_path / "log.csv", [3, 2, 3])
    keywords = {"env_kwargs": {"max_episode_steps": 3}, "dataset": path, **mode}
    with start("dqn", CARTPOLE, **keywords) as first, rlkit.load(first.save()) as second:
        for buffer in (first.source.buffer, second.source.buffer):
            assert np.flatnonzero(buffer.terminated).tolist() == [4]
            assert np.flatnonzero(buffer.truncated).tolist() == [2, 7]


@pytest.mark.parametrize("limit", [2, 4])
def test_another_time_limit_than_the_logs_changes_nothing(tmp_path, limit):
    path = log_with_only_done(tmp_path / "log.csv", [3, 2])
    keywords = {"env_kwargs": {"max_episode_steps": limit}, "offline_steps": None}
    with start("dqn", CARTPOLE, dataset=path, **keywords) as trainer:
        assert np.flatnonzero(trainer.source.buffer.terminated).tolist() == [2, 4]
        assert not trainer.source.buffer.truncated.any()

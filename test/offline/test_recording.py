import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.cli import main
from rlkit.offline import read_dataset, record
from rlkit.policy.acting.step import ActingStep
from rlkit.testing import RecallEnv
from test.offline.samples import content
from test.trainer.toys import Ticks


def untrained(env, **options):
    return rlkit.train("ppo", env, steps=0, num_envs=1, capture=False, progress=False, **options)


@pytest.fixture(scope="module")
def trainer():
    return untrained("Pendulum-v1", env_kwargs={"max_episode_steps": 6}, seed=0)


def test_the_dataset_holds_what_the_env_saw_and_gave(trainer):
    seen = []

    class Watched(gymnasium.Wrapper):
        def step(self, action):
            obs, rew, *rest = super().step(action)
            seen.append((action.tolist(), rew, obs.tolist()))
            return obs, rew, *rest

    env = Watched(gymnasium.make("Pendulum-v1", max_episode_steps=6))
    dataset = record(trainer.policy, env, steps=15, deterministic=False, clip_rewards="sign")
    buffer = dataset.buffer
    assert list(zip(buffer.act.tolist(), buffer.rew, buffer.obs_next.tolist(), strict=True)) == seen
    assert np.flatnonzero(buffer.truncated).tolist() == [5, 11, 14]
    assert dataset.action_space == env.action_space


@pytest.mark.parametrize("env", ["Pendulum-v1", "envpool:Pendulum-v1"])
def test_counts_are_exact_and_envs_do_not_mix(trainer, env):
    options = {"num_envs": 3, "env_kwargs": {"max_episode_steps": 6}}
    assert record(trainer.policy, env, episodes=4, **options).lengths.tolist() == [6] * 4
    buffer = record(trainer.policy, env, steps=25, **options).buffer
    inside = np.flatnonzero(~buffer.done)
    assert len(buffer) == 25 and (buffer.obs_next[inside] == buffer.obs[inside + 1]).all()


def test_masks_and_dict_observations_of_a_recurrent_policy_are_kept(tmp_path):
    policy = untrained(RecallEnv, memory="gru", previous_reward=True).policy
    dataset = record(policy, RecallEnv, tmp_path / "a-v0", episodes=3, deterministic=False)
    assert dataset.buffer.mask[np.arange(len(dataset)), dataset.buffer.act].all()
    assert content(read_dataset(tmp_path / "a-v0")) == content(dataset)


def test_the_policy_reads_clipped_rewards_but_zero_before_an_episodes_first(monkeypatch):
    policy, read = untrained(Ticks, previous_reward=True, clip_rewards=(2, 3)).policy, []
    view = ActingStep.view

    def watched(*arguments):
        columns, rows = view(*arguments)
        read.extend(columns["prev_rew"].tolist())
        return columns, rows

    monkeypatch.setattr(ActingStep, "view", watched)
    dataset = record(policy, lambda: Ticks(3), steps=6, num_envs=1)
    assert read == [0, 2, 2, 0, 2, 2] and dataset.buffer.rew.tolist() == [1] * 6


class Counts:
    """A `preprocess_fn` that puts the number of its calls in place of observations."""

    def __init__(self):
        self.calls = 0

    def __call__(self, **columns):
        self.calls += 1
        key = "obs_next" if "obs_next" in columns else "obs"
        return {key: np.full_like(columns[key], self.calls)}


def test_a_preprocess_fn_goes_on_from_what_it_kept_in_training():
    trained = Counts()
    trainer = untrained(Ticks, preprocess_fn=trained, rollout_steps=4, batch_size=4, epochs=1)
    trainer.step()
    dataset = record(trainer.policy, Ticks, steps=2, num_envs=1, preprocess_fn=Counts())
    assert dataset.buffer.obs[:, 0].tolist() == [trained.calls + 1, trained.calls + 2]


def test_a_bad_target_is_refused_before_any_step(trainer, tmp_path):
    (tmp_path / "a.rlkit").write_text("precious")
    for name, error in (
        ("a.rlkit", FileExistsError),
        ("a.zip", ValueError),
        ("a.rlkit/b", OSError),
    ):
        with pytest.raises(error):
            record(trainer.policy, lambda: pytest.fail("played"), tmp_path / name, episodes=1)


def test_the_commands_record_inspect_and_convert(trainer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trainer.save("run.ckpt")
    words = "record run.ckpt a.jsonl --episodes 3 --seed 4 --no-deterministic --no-capture"
    assert main(words.split()) == 0
    options = {"env_kwargs": {"max_episode_steps": 6}, "deterministic": False}
    expected = record(trainer.policy, "Pendulum-v1", episodes=3, seed=4, **options)
    capsys.readouterr()
    assert main(["inspect", "a.jsonl", "--env", "Pendulum-v1", "--write", "b.rlkit"]) == 0
    shown = capsys.readouterr().out
    assert "3 (0 terminated, 3 truncated)" in shown and f"{expected.returns.mean():.2f}" in shown
    assert content(read_dataset("b.rlkit")) == content(expected)
    assert main(["inspect", "run.ckpt"]) == 1
    assert "checkpoint of a run" in capsys.readouterr().err
    assert main(["inspect", "a.jsonl", "--env", "CartPole-v1"]) == 1
    assert "'obs' has the shape (3,), which does not fit" in capsys.readouterr().err

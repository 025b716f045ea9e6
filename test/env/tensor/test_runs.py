"""Tensor envs in whole runs."""

import numpy as np
import pytest
import torch

import rlkit
from rlkit.cli import main
from rlkit.env import make_envs
from rlkit.errors import InexactResumeWarning
from rlkit.multiagent import MultiAgentCollector, MultiAgentPolicy, SelfPlay
from rlkit.testing import assert_close
from test.env.tensor.toys import Corridor, changed

SMALL = {"num_envs": 4, "rollout_steps": 8, "batch_size": 32, "epochs": 1, "hidden": (8,)}
SMALL |= {"seed": 0, "lr": 1e-2, "progress": False, "eval_every": None, "capture": False}


@pytest.mark.parametrize(
    ("env", "keywords"),
    [
        (Corridor, {"capture": True}),
        (Corridor, {"wrappers": ["RecordEpisodeStatistics"], "num_envs": 1}),
        (Corridor, {"num_workers": 1}),
        ("tensor:ConnectFour-v0", {"policy_mapping": SelfPlay(every=32)}),
    ],
)
def test_resumed_run_equals_an_unbroken_one(tmp_path, env, keywords):
    is_game = isinstance(env, str)
    with rlkit.train("ppo", env, 64, run_dir=tmp_path / "run", **SMALL | keywords) as whole:
        if not is_game:
            whole.set_env_attr("prize", 3.0)
        whole.save(tmp_path / "half.ckpt")
        whole.run(steps=160)
        slots = {} if is_game else {"env": env}
        with rlkit.load(tmp_path / "half.ckpt", capture=whole.policy.capture, **slots) as resumed:
            resumed.run(steps=160)
            assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
            if not is_game:
                ours, theirs = resumed.collector.env, whole.collector.env
                assert ours.get_env_attr("wins") == theirs.get_env_attr("wins")
                assert set(ours.get_env_attr("prize")) == {3.0}


def test_run_goes_on_with_another_number_of_envs(tmp_path):
    with rlkit.train("ppo", Corridor(prize=2.0), 64, run_dir=tmp_path, **SMALL) as trainer:
        wins = trainer.collector.env.get_env_attr("wins")
        assert "eager" in trainer.collector.env.capture_report()["step"]
    with pytest.warns(InexactResumeWarning):
        trainer = rlkit.load(tmp_path, env=Corridor(prize=2.0), num_envs=6, capture=False)
    with trainer:
        assert trainer.collector.env.get_env_attr("wins") == [*wins, *wins[:2]]
        trainer.run(steps=128)


def test_evaluations_repeat_and_ignore_the_curriculum():
    with rlkit.train("ppo", "tensor:CartPole-v1", 32, **SMALL) as trainer:
        first = trainer.evaluate(12).returns
        trainer.set_env_attr("gravity", 1000.0)
        assert not np.array_equal(trainer.evaluate(12, seed=1).returns, first)
        np.testing.assert_array_equal(trainer.evaluate(12).returns, first)


def test_command_line_trains_evaluates_and_films(tmp_path):
    run, film = str(tmp_path / "run"), tmp_path / "film.gif"
    flags = ["--steps", "16", "--num-envs", "2", "--rollout-steps", "8", "--no-capture"]
    short = ["--env-kwargs", '{"max_episode_steps": 3}']
    assert not main(["train", "ppo", "tensor:KeyDoor", "--run-dir", run, *flags, *short])
    assert not main(["eval", run, "--video", str(film), "--episodes", "1"])
    assert film.stat().st_size and not main(["check-env", "tensor:MountainCar", "--steps", "3"])


def test_each_agent_of_a_game_gets_all_it_earned_between_its_turns():
    def step(self, state, action):
        count = state["count"] + 1
        reward = torch.stack([count, 10 * count], dim=1)
        return {"count": count, "turn": 1 - state["turn"]}, reward, False

    game = changed(
        agents=("first", "second"),
        max_episode_steps=3,
        reset=lambda _, n: {"count": torch.zeros(n), "turn": torch.zeros(n).long()},
        observe=lambda _, state: (state["count"] + 100 * state["turn"])[:, None],
        step=step,
    )
    envs = make_envs(game, 2, capture=False)
    spaces = {"observation_space": envs.single_observation_space}
    spaces["action_space"] = envs.single_action_space
    specs = dict.fromkeys(game.agents, ("ppo", {"capture": False}))
    policies = MultiAgentPolicy(specs, policy_mapping={name: name for name in specs}, **spaces)
    buffers = policies.make_buffer(2)
    MultiAgentCollector(policies, envs, buffers).collect(n_episode=1)
    expected = {"first": [(0, 3, 2, False), (2, 3, 3, True)], "second": [(101, 50, 103, True)]}
    for name, moves in expected.items():
        rows = buffers[name][buffers[name].sample_indices(0)]
        assert [*zip(rows.obs[:, 0], rows.rew, rows.obs_next[:, 0], rows.truncated)] == moves  # noqa: B905

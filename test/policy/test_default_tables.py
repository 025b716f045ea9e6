"""What the default tables turn on: `center_returns`, `clip_apart` and `min_cnn_side`."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlkit
from rlkit.nn import Adam
from rlkit.policy import BC, DQN, PPO
from rlkit.testing import RandomEnv, assert_close
from test.policy.support import buffer_of, filled, make, set_linear, weights

NUMBER, GRID = Box(-10, 10, (1,)), Box(0, 10, (7, 7, 3), np.uint8)
CENTERED = {"normalize_returns": True, "center_returns": True}
RUN = {"seed": 0, "progress": False, "eval_every": None, "capture": False, "num_envs": 2}
RUN |= {"rollout_steps": 8, "batch_size": 8, "epochs": 1}
grid_env = partial(RandomEnv, GRID, Discrete(3), length=6)


def centered_after(*rewards, **settings):
    """The critic's output is the observation, 1, and each return is one reward."""
    policy = make(PPO, NUMBER, hidden=(), gamma=0.0, lr=0, **CENTERED, **settings)
    set_linear(policy.critic.output, 1.0, 0.0)
    rows = [{"obs": [1.0], "obs_next": [1.0], "rew": each} for each in rewards]
    return policy, policy.update(buffer_of(*rows))


def test_centered_values_are_the_mean_plus_so_many_spreads():
    policy, metrics = centered_after(7.0, 13.0)
    spread = np.sqrt(9 + 1e-4 * 100)
    assert_close(policy.act([2.0], details=True)[2].value, 10 + 2 * spread)
    # The targets are ±3 / spread, so the mean of (1 - target)² is 1 + target².
    assert metrics["critic_loss"] == pytest.approx(1 + 9 / spread**2)


def test_equal_returns_have_a_unit_of_a_hundredth_of_their_size():
    policy, _ = centered_after(-500.0, -500.0)
    assert_close(policy.act([2.0], details=True)[2].value, -500 + 2 * 5)


def test_a_central_critic_is_centered_too():
    policy = make(PPO, NUMBER, hidden=(), central_critic=True, state_space=NUMBER, **CENTERED)
    set_linear(policy.critic.output, [[1.0, 10]], 0.0)
    policy.return_statistics.var.fill_(0), policy.return_statistics.mean.fill_(300)
    view = {"obs": torch.ones(1, 1), "global_state": torch.full((1, 1), 2.0), "act": torch.zeros(1)}
    assert_close(policy.assess(view)["value"], [300 + 3 * 21])


def test_a_centered_critics_weights_do_not_load_as_plain_ones():
    state = make(PPO, **CENTERED).state_dict()
    make(PPO, **CENTERED).load_state_dict(state)
    with pytest.raises(RuntimeError, match="center_returns = True, but here it is False"):
        make(PPO, normalize_returns=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("apart", "expected"), [(False, [3 / 13, 4 / 13, 12 / 13]), (True, [0.6, 0.8, 1])]
)
def test_gradients_are_clipped_together_or_apart(apart, expected):
    owner = nn.ParameterDict({"act": torch.zeros(2), "actor": torch.zeros(1)})
    loss = 3 * owner.act[0] + 4 * owner.act[1] + 12 * owner.actor[0]
    assert_close(Adam(owner, "act", "actor").gradient(loss, 1.0, apart), expected, atol=1e-5)


def test_clipped_apart_a_critics_huge_error_leaves_the_actors_step_alone():
    def actor_moment(**settings):
        policy = make(PPO, max_grad_norm=0.1, **settings)
        policy.update(filled(policy))
        return policy.optimizer.first[: len(weights(policy.actor))]

    usual = actor_moment(value_weight=0.0)
    assert_close(actor_moment(value_weight=1e4, clip_apart=True), usual)
    assert actor_moment(value_weight=1e4).norm() < usual.norm() / 100


def test_a_small_grid_is_a_vector_of_its_frames():
    trunk = make(PPO, GRID, min_cnn_side=8, frame_stack=2).actor.trunk
    frames = torch.randint(11, (1, 2, *GRID.shape), dtype=torch.uint8)
    assert_close(trunk({"obs": frames}), frames.flatten(1) / 10)
    assert make(PPO, GRID, min_cnn_side=7).actor.trunk.size == 128  # the CNN's features
    assert make(PPO, Box(0, 10, (5, 9, 3), np.uint8), min_cnn_side=9).actor.trunk.size == 128


def test_a_small_grid_is_standardised_entry_by_entry():
    policy = make(DQN, GRID, min_cnn_side=9, normalize_obs=True, frame_stack=2)
    buffer = filled(policy)
    policy.update(buffer)
    ((_, normalizer),) = policy.normalizers
    assert_close(normalizer.mean, buffer[buffer.sample_indices(0)].obs[:, -1].mean(0))


def test_an_own_encoder_and_a_global_state_keep_their_image():
    encoder = nn.Sequential(nn.Conv2d(3, 4, 7), nn.Flatten())
    policy = make(PPO, GRID, min_cnn_side=9, encoder=encoder, central_critic=True, state_space=GRID)
    assert (policy.actor.trunk.size, policy.critic.encoder.size) == (4, 128)


def test_the_default_table_resumes_and_exports_a_stack_of_grids(tmp_path):
    trainer = rlkit.train("ppo", grid_env, 16, frame_stack=2, **RUN)
    policy = trainer.policy
    assert (policy.center_returns, policy.clip_apart, policy.min_cnn_side) == (True, True, 9)
    resumed = rlkit.load(trainer.save(), env=grid_env)
    trainer.run(steps=48), resumed.run(steps=48)
    assert policy.gradient_steps == 6 and torch.equal(weights(resumed.policy), weights(policy))
    rlkit.export(policy, tmp_path / "policy.pt2")  # which compares the file with `act`


@pytest.mark.parametrize(
    "source",
    [
        partial(make, PPO, GRID),  # as a checkpoint from before these settings loads
        partial(make, PPO, GRID, min_cnn_side=9, **CENTERED),
        partial(make, DQN, GRID, min_cnn_side=9),
        partial(BC, Discrete(3), GRID, previous_reward=True),
    ],
)
def test_a_run_reads_grids_as_the_source_of_its_weights_did(source):
    source = source()
    algorithm = "dqn" if isinstance(source, DQN) else "ppo"
    policy = rlkit.train(algorithm, grid_env, 0, init_from=source, progress=False).policy
    view = {"obs": torch.full((1, *GRID.shape), 3, dtype=torch.uint8), "prev_rew": torch.ones(1)}
    assert torch.equal(policy.actor(view).scores, source.actor(view).scores)
    if isinstance(source, PPO):
        assert policy.center_returns == source.center_returns

import shutil

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.cli import main
from rlkit.offline import record
from rlkit.testing import RandomEnv

pytestmark = pytest.mark.filterwarnings("ignore:The run stopped within its warm-up")

QUIET = {"seed": 0, "progress": False, "capture": False, "eval_every": None, "preset": "default"}
SMALL = {
    "ppo": {"num_envs": 2, "rollout_steps": 16, "batch_size": 32, "epochs": 1},
    "sac": {"learning_starts": 16, "iteration_steps": 16, "batch_size": 8, "critic_hidden": (8,)},
    "td3": {"learning_starts": 16, "iteration_steps": 16, "batch_size": 8},
    "dqn": {"learning_starts": 16, "iteration_steps": 16, "batch_size": 8},
}
OBS = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)


def start(algorithm, steps=0, env="Pendulum-v1", **keywords):
    return rlkit.train(algorithm, env, steps, **QUIET | SMALL.get(algorithm, {}) | keywords)


def actions(policy):
    return policy.act(OBS)[0]


def weights(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()])


@pytest.fixture(scope="module")
def clone():
    data = record(lambda obs: np.clip(4 * obs[1:2], -2, 2), "Pendulum-v1", steps=600, horizon=20)
    shape = {"hidden": (16,), "activation": "tanh", "normalize_obs": True}
    return start("bc", 150, dataset=data, lr=0.02, iteration_steps=150, **shape).policy


@pytest.mark.parametrize("path", ["ppo", "sac", "td3", "sac ppo", "td3 sac sac"])
def test_a_clone_acts_the_same_in_any_algorithm_and_after_loading(clone, path):
    assert abs(actions(clone)).max() > 1.9
    policy = clone
    for algorithm in path.split():
        trainer = start(algorithm, init_from=policy)
        policy = rlkit.load_policy(trainer.save())
        assert (trainer.steps, policy.gradient_steps, policy.hidden) == (0, 0, (16,))
        assert np.allclose(actions(policy), actions(clone), atol=0.021)


def test_a_squashing_source_acts_the_same_in_a_plain_head():
    source = start("sac", hidden=(8,)).policy
    source.actor.head.leaves[0].output.weight.data *= 10
    policy = start("ppo", init_from=source, capture=True).policy
    assert np.allclose(actions(policy), actions(source), atol=1e-5)


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_only_critics_learn_in_the_warm_up(clone, algorithm):
    trainer = start(algorithm, init_from=clone, warmup_steps=64)
    policy = trainer.policy
    actor, critic = weights(policy.actor), policy.critic if algorithm == "ppo" else policy.critics
    before = weights(critic)
    trainer.run(64)
    assert torch.equal(weights(policy.actor), actor)
    assert not torch.equal(weights(critic), before)
    assert np.allclose(actions(policy), actions(clone), atol=0.1)
    trainer.run(96)
    assert not torch.equal(weights(policy.actor), actor)


def test_a_short_run_is_not_all_warm_up(clone):
    assert start("ppo", 128, init_from=clone).warmup_steps == 32


def test_the_first_off_policy_steps_are_the_policys_own(clone):
    buffer = start("td3", 16, init_from=clone, action_noise=0.0).collector.buffer
    assert np.allclose(2 * buffer.act[:16], clone.act(buffer.obs[:16])[0], atol=0.03)


def test_critics_are_shown_stretches_of_random_actions_in_the_warm_up(clone):
    buffer = start("td3", 144, init_from=clone, action_noise=0.0, warmup_steps=999).collector.buffer
    is_own = abs(2 * buffer.act[:144] - clone.act(buffer.obs[:144])[0])[:, 0] < 0.1
    assert is_own[:70].all() and is_own[100:].all()
    assert is_own[70:100].mean() < 0.3


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3"])
def test_a_run_resumes_exactly_in_its_warm_up_without_the_source(clone, algorithm, tmp_path):
    clone.save(tmp_path / "source.ckpt")
    trainer = start(algorithm, 32, init_from=tmp_path / "source.ckpt", warmup_steps=40)
    shutil.rmtree(tmp_path)
    resumed = rlkit.load(trainer.save(), capture=False)
    trainer.run(128), resumed.run(128)
    assert torch.equal(weights(resumed.policy), weights(trainer.policy))


def test_the_same_algorithm_keeps_its_critics_and_the_source_is_left_alone():
    source = start("sac", 32, hidden=(8,), num_critics=3)
    before = weights(source.policy)
    tuned = start("sac", init_from=source, env_kwargs={"g": 5})
    assert torch.equal(weights(tuned.policy.critics), weights(source.policy.critics))
    assert torch.equal(weights(tuned.policy.target_critics), weights(source.policy.critics))
    assert torch.isclose(tuned.policy.alpha(), source.policy.alpha())
    tuned.run(32)
    assert torch.equal(weights(source.policy), before)


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_critic_is_kept_only_if_its_outputs_mean_the_same(is_centred):
    source = start("ppo", 32, normalize_returns=True, center_returns=True).policy
    tuned = start("ppo", init_from=source, center_returns=is_centred).policy
    assert torch.equal(weights(tuned.critic), weights(source.critic)) == is_centred


def test_a_q_learner_goes_on_with_the_last_epsilon_of_its_preset():
    source = start("dqn", 32, "CartPole-v1", hidden=(8,), dueling=True)
    policy = start("dqn", 0, "CartPole-v1", init_from=source).policy
    assert torch.equal(weights(policy.actor), weights(source.policy.actor))
    assert policy.epsilon <= 0.1


def test_wrappers_and_their_statistics_come_along():
    source = start("ppo", 64, wrappers=["NormalizeObservation"])
    tuned = start("ppo", init_from=source.save())
    assert tuned.recipe["wrappers"] == [{"wrapper": "NormalizeObservation"}]
    assert np.allclose(actions(tuned.policy), actions(source.policy), atol=1e-3)
    bare = start("ppo", 32, init_from=source.policy, warmup_steps=32)
    assert np.allclose(actions(rlkit.load(bare.save()).policy), actions(source.policy), atol=1e-3)


def test_the_users_encoder_is_copied_or_refilled():
    source = start("ppo", 32, encoder=nn.Linear(3, 5))
    copied = start("sac", init_from=source).policy
    assert copied.encoder is not source.policy.encoder
    refilled = start("ppo", init_from=source.save(), encoder=nn.Linear(3, 5)).policy
    for policy in (copied, refilled):
        assert np.allclose(actions(policy), actions(source.policy), atol=1e-5)


def test_the_command_line_starts_from_a_run_folder(tmp_path):
    source = start("ppo", 32, hidden=(8,), run_dir=tmp_path / "a")
    flags = ["--init-from", str(tmp_path / "a"), "--run-dir", str(tmp_path / "b"), "--steps", "1"]
    flags += ["--no-capture", "--rollout-steps", "8", "--warmup-steps", "99", "--no-progress"]
    assert not main(["train", "ppo", "Pendulum-v1", *flags])
    assert torch.equal(
        weights(rlkit.load_policy(tmp_path / "b").actor), weights(source.policy.actor)
    )


def test_a_source_that_does_not_fit_is_refused(clone):
    with pytest.raises(ValueError, match="hidden is"):
        start("ppo", init_from=clone, hidden=(64,))
    with pytest.raises(ValueError, match="init_from observes"):
        start("ppo", env="MountainCarContinuous-v0", init_from=clone)
    with pytest.raises(ValueError, match="init_from acts in"):
        start("ppo", init_from=clone, wrappers=lambda e: gymnasium.wrappers.RescaleAction(e, 0, 1))
    with pytest.raises(ValueError, match="another meaning"):
        start("dqn", env="CartPole-v1", init_from=start("ppo", env="CartPole-v1"))
    with pytest.raises(ValueError, match="cannot be changed"):
        rlkit.load(start("ppo").save(), init_from=clone)


@pytest.mark.parametrize("other", ["td7", "crossq"])
def test_hidden_layers_of_another_kind_are_refused_with_the_way_round(other):
    small = {"hidden": (8, 8), "buffer_size": 100}
    for first, second in ((other, "sac"), ("sac", other)):
        with pytest.raises(ValueError, match=r"hidden layers of another kind\. Record the source"):
            start(second, init_from=start(first, **small), buffer_size=100)


def test_a_run_that_ends_in_its_warm_up_says_so(clone):
    with pytest.warns(UserWarning, match="within its warm-up of 8,000 steps"):
        start("ppo", None, init_from=clone, iterations=1)


def test_the_sources_wrappers_for_evaluation_come_along_and_its_code_is_asked_for():
    source = start("ppo", wrappers={"wrapper": "ClipReward", "min_reward": 0}, eval_wrappers=[])
    assert start("ppo", init_from=source, eval_horizon=5).evaluate(1).returns[0] < 0
    with pytest.raises(ValueError, match="Give wrappers again"):
        start("ppo", init_from=start("ppo", wrappers=lambda env: env))


def test_a_preset_file_that_names_its_source_keeps_its_own_wrappers_and_epsilon(tmp_path):
    start("dqn", 0, "CartPole-v1", wrappers="FlattenObservation").save(tmp_path / "a.ckpt")
    lines = [f"init_from = '{tmp_path / 'a.ckpt'}'", "wrappers = []", "epsilon = 'linear:0.5,0'"]
    (tmp_path / "a.toml").write_text("\n".join(["[default]", *lines]))
    trainer = start("dqn", 0, "CartPole-v1", preset=tmp_path / "a.toml")
    assert (trainer.recipe["wrappers"], trainer.policy.epsilon) == ((), 0.5)


def test_choices_of_another_dtype_are_the_same_actions():
    def env(dtype, sizes=(2, 3)):
        actions = gymnasium.spaces.MultiDiscrete(sizes, dtype)
        return lambda: RandomEnv(gymnasium.spaces.Box(-1, 1, (3,)), actions)

    source = start("ppo", env=env(np.int64), seed=1).policy
    policy = start("ppo", env=env(np.int32), init_from=source).policy
    np.testing.assert_array_equal(actions(policy), actions(source))
    with pytest.raises(ValueError, match="init_from acts in"):
        start("ppo", env=env(np.int32, (3, 2)), init_from=source)

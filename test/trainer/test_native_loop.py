"""Rollouts, epochs and off-policy stretches as native calls, against the same runs in Python."""

import copy
import signal
import sys
from collections import Counter
from contextlib import contextmanager

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlkit
from rlkit.data import Collector
from rlkit.data.collect.rollout import Rollout
from rlkit.env import TensorEnv, make_envs
from rlkit.errors import NonFiniteError
from rlkit.policy import DQN, PPO, BasePolicy, learner
from rlkit.policy.learn_calls import LearnCalls
from rlkit.testing import assert_close
from rlkit.trainer import Callback
from rlkit.trainer.sources.stretch import Stretches

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")

SMALL = {"seed": 0, "preset": "default", "progress": False, "eval_every": None, "steps": 0}
SMALL |= {"hidden": (), "num_envs": 4, "batch_size": 16, "schedule_steps": 2000}
REPLAY = SMALL | {"learning_starts": 40, "iteration_steps": 400, "buffer_size": 300}
Q = REPLAY | {"train_every": 3, "target_every": 7, "dueling": False, "layer_norm": False}
ROLLOUTS = SMALL | {"rollout_steps": 50, "epochs": 2}


class Walk(TensorEnv):
    """Has a Dict observation, a mask, infos, noise in its steps, and both kinds of end."""

    observation_space = spaces.Dict(x=spaces.Box(-9, 9, (1,)), side=spaces.Discrete(2))
    action_space = spaces.Discrete(3)
    max_episode_steps = 9
    fails_at = -1

    def reset(self, num_envs):
        return {"x": torch.rand(num_envs) - 0.5, "t": torch.randint(1, 2, (num_envs,))}

    def observe(self, state):
        return {"x": state["x"][:, None], "side": state["x"] > 0}

    def action_masks(self, state):
        return torch.arange(3) != state["t"][:, None] % 3

    def step(self, state, action):
        x = state["x"] + (action - 1) * torch.rand(len(action))
        fails = (state["t"] == self.fails_at) & (torch.arange(len(x)) == 2)
        reward = torch.where(fails, torch.nan, 3 * x)
        return {"x": x, "t": state["t"] + 1}, reward, x.abs() > 1, {"success": x > 1, "x": x}


@contextmanager
def in_python():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rollout, "loop", lambda self: None)
        patch.setattr(Stretches, "run", lambda *_: 0)
        patch.setattr(learner, "Minibatches", None)
        yield


@contextmanager
def python_calls():
    calls = Counter()
    sys.setprofile(lambda frame, event, _: calls.update([frame.f_code.co_name] * (event == "call")))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def stored(buffer):
    return buffer[buffer.sample_indices(0)] if len(buffer) else None


def outcome(trainer, iterations=3):
    """All that a run has made, but for its timings."""
    results = [dict(trainer.step()) for _ in range(iterations)]
    for result in results:
        del result["time"], result["steps_per_second"], result["since_restore"]
    policy, collector = trainer.policy, trainer.collector
    waiting = [normalizer.recorded for _, normalizer in policy.normalizers]
    now = collector._save_state()["now"]
    return [
        results,
        policy.state_dict(),
        stored(collector.buffer),
        now,
        waiting,
        policy.rng.random(),
    ]


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("dqn", Walk, Q),
        ("dqn", Walk, Q | {"prioritized": True}),
        ("dqn", Walk, Q | {"train_every": 11, "updates": 3}),
        (
            "td3",
            "tensor:Pendulum-v1",
            REPLAY | {"ou_noise": True, "train_every": 2, "hidden": (2,)},
        ),
        ("ppo", Walk, ROLLOUTS),
        ("ppo", "tensor:Pendulum-v1", ROLLOUTS | {"noise_correlation": 0.8}),
        ("ppo", Walk, ROLLOUTS | {"target_kl": 1e-5}),
    ],
)
def test_a_native_run_equals_the_same_run_in_python(algorithm, env, options):
    with in_python():
        expected = outcome(rlkit.train(algorithm, env, **options))
    assert_equal(outcome(rlkit.train(algorithm, env, **options)), expected)


def walkers(capture=True, **attributes):
    policy = rlkit.train("ppo", Walk, **ROLLOUTS, capture=capture).policy
    envs = make_envs(Walk, 4, seed=1, capture=capture, **attributes)
    return Collector(policy, envs, rlkit.data.VectorReplayBuffer(20_000, 4))


def test_the_native_loop_stores_the_transitions_of_eager_pytorch():
    collectors = [walkers(capture) for capture in (True, False)]
    with in_python():
        expected = collectors[1].collect(n_step=400)
    stats = collectors[0].collect(n_step=400)
    assert_close(*(stored(each.buffer) for each in collectors), atol=1e-6)
    assert_close([stats.returns, stats.lens], [expected.returns, expected.lens], atol=1e-5)
    assert_equal(stats.metrics, expected.metrics)
    assert 0 < stats.metrics["success_rate"].mean() < 1 and stats.lens.max() == 9


def test_results_do_not_depend_on_where_a_rollout_is_cut():
    whole, cut = walkers(), walkers()
    returns = whole.collect(n_step=12_000).returns
    parts = [cut.collect(n_step=steps).returns for steps in (4, 8, 400, 4, 11_584)]
    assert len(returns) > 1100  # more than the table keeps at once
    assert_equal([np.concatenate(parts), stored(cut.buffer)], [returns, stored(whole.buffer)])


def test_a_rollout_its_epochs_and_a_stretch_of_updates_call_no_python():
    collector = walkers()
    collector.collect(n_step=200)
    with python_calls() as calls:
        collector.collect(n_step=800)
    assert calls["step"] == calls["act"] == calls["restart"] == calls["write"] == 0

    trainer = rlkit.train("ppo", Walk, **ROLLOUTS)
    trainer.step()
    with python_calls() as calls:
        trainer.step()
    assert (
        calls["__next__"] == calls["_keep_in_python"] == 0 and trainer.policy.gradient_steps == 52
    )

    class OwnDQN(DQN):
        def learn(self, batch):
            if self.gradient_steps % self.target_every == 3:
                self.captured(self.update_target)({})
            return self.captured(self.gradient_step)(batch)

    trainer = rlkit.train(OwnDQN, Walk, **Q | {"normalize_obs": False, "scale_rewards": False})
    before = trainer.step()["gradient_steps"]
    with python_calls() as calls:
        assert trainer.step()["gradient_steps"] == before + 133
    assert calls["collect"] == calls["sample"] == calls["learn"] == calls["restart"] == 0


def test_an_env_that_changes_what_updates_read_is_heard_at_once():
    def run():
        class Meddling(gymnasium.Wrapper):
            def step(self, action):
                if trainer.env_steps > 500 and trainer.env_steps % 100 < 4:
                    trainer.policy.target_every = trainer.env_steps // 100
                    trainer.policy.gamma = 500 / trainer.env_steps
                obs, reward, *ends, info = super().step(action)
                return obs, reward, *ends, {"new": 1.0} if trainer.env_steps > 650 else info

        trainer = rlkit.train("dqn", lambda: Meddling(gymnasium.make("CartPole-v1")), **Q)
        return outcome(trainer)

    with in_python():
        expected = run()
    assert_equal(run(), expected)


def test_whole_episodes_are_those_that_python_plays():
    native, other = walkers(), walkers()
    with in_python():
        expected = other.collect(n_episode=40, equal_share=True)
    stats = native.collect(n_episode=40, equal_share=True)
    assert_equal([stats.returns, stored(native.buffer)], [expected.returns, stored(other.buffer)])


def test_tensor_envs_that_have_played_their_share_count_for_nothing():
    class Staggered(Walk):
        def step(self, state, action):
            t = state["t"] + 1
            return {**state, "t": t}, 1.0, t > 2 * torch.arange(1, 5)

    collector = Collector(walkers().policy, make_envs(Staggered, 4, seed=1))
    for _ in range(2):
        stats = collector.collect(n_episode=6, equal_share=True)
        assert stats.lens.tolist() == stats.returns.tolist() == [2, 2, 4, 6, 4, 8]
        assert stats.n_collected_steps == 26


def test_hooks_see_every_step_and_update():
    class Count(Callback):
        steps = updates = 0

        def on_episode_step(self, trainer, episode):
            self.steps += 1

        def on_update_end(self, trainer, losses):
            self.updates += 1

    trainer = rlkit.train("dqn", Walk, **Q, callbacks=(count := Count()))
    results, weights, *_ = outcome(trainer)
    assert (count.steps, count.updates) == (1200, trainer.policy.gradient_steps)
    assert_equal(outcome(rlkit.train("dqn", Walk, **Q))[:2], [results, weights])


def test_a_resumed_or_copied_run_equals_an_unbroken_one(tmp_path):
    trainer = rlkit.train("dqn", Walk, **Q)
    outcome(trainer, 2)
    trainer.save(tmp_path / "run.ckpt")
    resumed = rlkit.train("dqn", Walk, **Q)
    outcome(resumed, 1)  # its tables are made, over arrays that loading replaces
    resumed.restore(tmp_path / "run.ckpt")
    copy.deepcopy(trainer.source._stretches)
    assert_equal(outcome(resumed), outcome(trainer))


def test_a_fault_in_a_stretch_names_its_env_and_step_and_is_not_stored():
    trainer = rlkit.train("dqn", Walk, **Q)
    trainer.step()
    trainer.set_env_attr("fails_at", 4)
    with pytest.raises(NonFiniteError, match="env 2 returned reward nan at step 4 of its episode"):
        trainer.step()
    assert np.isfinite(trainer.collector.buffer.rew).all()
    trainer.set_env_attr("fails_at", -1)
    assert trainer.step()["gradient_steps"] == (trainer.env_steps - 40) // 3


def test_an_action_that_the_env_lacks_is_refused_in_the_native_loop_too():
    class Narrow(Walk):
        action_space = spaces.Discrete(2)
        action_masks = TensorEnv.action_masks

    policy = rlkit.train("dqn", Walk, **Q).policy.eval()
    bias = [*policy.actor.head.parameters()][-1].data
    bias[:2] = 1e3
    collector = Collector(policy, make_envs(Narrow, 4, seed=1))
    collector.collect(n_step=200)
    bias[2] = 1e4
    with pytest.raises(ValueError, match=r"Got the action 2, not one of Discrete\(2\)"):
        collector.collect(n_step=200)


def test_a_diverged_update_ends_a_stretch_and_leaves_the_episodes_open():
    trainer = rlkit.train("dqn", Walk, **Q)
    steps = trainer.step()["gradient_steps"]
    next(trainer.policy.actor.head.parameters()).data.fill_(3e38)
    with pytest.raises(NonFiniteError, match="changed no weights"):
        trainer.step()
    assert trainer.policy.gradient_steps == steps and trainer.collector._stale is None


def test_a_signal_interrupts_a_native_rollout():
    collector = walkers()
    collector.collect(n_step=200)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        with pytest.raises(KeyboardInterrupt):
            collector.collect(n_step=10**12)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert collector.collect(n_step=8).n_collected_steps == 8


def calls_of(learn, steps):
    attributes = {"learn": learn, "a": lambda self: 0, "b": lambda self: 0, "every": 3, "rate": 0.5}
    attributes["is_due"] = property(lambda self: True)
    reader = LearnCalls(policy := type("Policy", (), attributes)())
    names = {policy.a: "a", policy.b: "b"}
    found = map(reader.at, steps)
    return [n if n is None else "".join(names[c.method] for c in reader.found[n]) for n in found]


def test_the_calls_of_learn_follow_the_count_of_gradient_steps():
    def learn(self, batch):
        if (self.gradient_steps + 1) % self.every == 0 and self.gradient_steps % 2:
            self.captured(self.b)({})
        return self.captured(self.a)(batch)

    assert calls_of(learn, range(13)) == ["ba" if n in (5, 11) else "a" for n in range(13)]


def _counts(self, batch):
    self.every += 1
    return self.captured(self.a)(batch)


def _catches(self, batch):
    try:
        return self.captured(self.a)(batch)
    except:  # noqa: E722
        return None


@pytest.mark.parametrize(
    "learn",
    [
        _counts,
        _catches,
        lambda self, batch: print(end="") or self.captured(self.a)(batch),
        lambda self, batch: self.b() or self.captured(self.a)(batch),
        lambda self, batch: self.captured(self.a if self.gradient_steps < 9 else self.b)(batch),
        lambda self, batch: self.captured(self.a if self.gradient_steps == 9 else self.b)(batch),
        lambda self, batch: self.captured(self.a if self.rate > 0 else self.b)(batch),
        lambda self, batch: self.captured(self.a)(batch) | {"more": 1},
        lambda self, batch: self.captured(self.a)(batch) and self.captured(self.b)(batch),
        lambda self, batch: self.captured(self.a)({"obs": batch.obs}),
        lambda self, batch, seen=[]: seen.append(1) or self.captured(self.a)(batch),
        lambda self, batch: self.captured(self.a if self.is_due else self.b)(batch),
        BasePolicy.learn,
        PPO.learn,
    ],
)
def test_a_learn_that_does_more_is_left_to_python(learn):
    assert calls_of(learn, [0, 1]) == [None, None]

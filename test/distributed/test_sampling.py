"""What workers hand over, and what they are told."""

import os
import threading
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

import rlkit
from rlkit.data import Batch, Collector, VectorReplayBuffer
from rlkit.distributed import RolloutWorkers, WorkerCollector
from rlkit.env import make_envs
from rlkit.policy import A2C, DQN, BasePolicy
from rlkit.testing import assert_close
from test.distributed.toys import Counter, small_policy, small_run


def test_workers_fill_a_buffer_just_as_one_process_would():
    envs = make_envs("CartPole-v1", 3, seed=7)
    policy = small_policy(envs, memory="gru").eval()
    options = {"horizon": 9, "extra_columns": ["step_index"]}
    alone = Collector(policy, envs, VectorReplayBuffer(120, 3), **options)
    with RolloutWorkers("CartPole-v1", 2, num_envs=3, seed=7) as workers:
        shared = WorkerCollector(policy, workers, VectorReplayBuffer(120, 3), **options)
        for _ in range(3):
            expected, stats = alone.collect(36), shared.collect(36)
            assert stats.n_collected_steps == 36
            assert sorted(stats.returns) == sorted(expected.returns)
    assert_close(shared.buffer[:], alone.buffer[:], atol=1e-6)


def test_each_env_knows_its_place_and_has_its_own_seed_and_variables():
    with RolloutWorkers(Counter, 2, 3, seed=10, worker_variables={"RLKIT_TOY": "1"}) as workers:
        collector = WorkerCollector(small_policy(workers), workers)
        found = collector.foreach_env(lambda env: (*env.place, env.first_seed, env.steps))
        assert found == [(1, 0, 10, 0), (1, 1, 11, 0), (2, 0, 12, 0)]
        assert workers.foreach_worker(lambda worker: os.environ["RLKIT_TOY"]) == ["1", "1"]
    assert "RLKIT_TOY" not in os.environ
    assert make_envs(Counter, 2).get_env_attr("place") == [(0, 0), (0, 1)]


def test_workers_without_a_seed_draw_different_numbers():
    with RolloutWorkers(Counter, 2) as workers:
        WorkerCollector(small_policy(workers), workers)
        first, second = workers.foreach_worker(
            lambda w: (np.random.rand(), torch.rand(1, generator=w.policy.acting_noise).item())
        )
    assert first[0] != second[0] and first[1] != second[1]


def test_spawned_workers_sample_what_forked_ones_do():
    def sample(context):
        with RolloutWorkers("CartPole-v1", 1, seed=0, context=context) as workers:
            collector = WorkerCollector(small_policy(workers), workers, VectorReplayBuffer(20, 1))
            collector.collect(20)
            return collector.buffer[:]

    assert_close(sample("spawn"), sample(None), rtol=0, atol=0)


@pytest.mark.parametrize(("whole_episodes", "steps"), [(False, 7), (True, 10)])
def test_fragments_have_a_fixed_length_or_whole_episodes_and_unique_ids(whole_episodes, steps):
    options = {"fragment_steps": 7, "whole_episodes": whole_episodes, "horizon": 20}
    with RolloutWorkers(Counter, 2, 4) as workers:
        fragments = WorkerCollector(small_policy(workers), workers, **options).sample(50)
    assert [each.worker_index for each in fragments] == [1, 2, 1, 2]
    assert [each.stats.n_collected_steps for each in fragments] == [2 * steps] * 4
    assert len({each.id for each in fragments}) == 4
    assert fragments[0].rows.columns["terminated"][-2:].all() == whole_episodes


def test_episode_ids_are_unique_across_workers():
    with small_run("dqn", Counter, extra_columns=("episode_id",), fragment_steps=20) as trainer:
        trainer.step()
        assert np.unique(trainer.collector.buffer[:].episode_id, return_counts=True)[1].max() == 5


def test_weights_schedules_and_the_global_step_reach_the_workers():
    def seen(worker):
        return worker.env_steps, worker.policy.epsilon

    def parameters(holder):
        return [p.detach().numpy() for p in holder.policy.actor.parameters()]

    settings = {"epsilon": "linear:1,0", "schedule_steps": 128, "fragment_steps": 16}
    with small_run("dqn", Counter, **settings) as trainer:
        trainer.run(iterations=3)
        assert trainer.collector.env.foreach_worker(seen) == [(64, 0.5)] * 2
        assert_close(trainer.collector.foreach_worker(parameters), [parameters(trainer)] * 2)


class Offset(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.amount, self.weight = 0, torch.nn.Parameter(torch.zeros(()))


class Tabular(BasePolicy):
    """Notes with each action what it read from everything that it keeps."""

    def __init__(self, *spaces, **settings):
        super().__init__(*spaces, **settings)
        self.table, self.config = {}, SimpleNamespace(levels=[0])
        self.offset, self.tensor = Offset(), torch.zeros(())
        self.layers, self.dice = [self.offset], np.random.default_rng(0)
        self.optimizers = [torch.optim.SGD(self.parameters())]

    def forward(self, batch, state=None):
        read = [self.table.get("key", 0), self.config.levels[-1], self.tensor.item()]
        read += [self.offset.amount, self.layers[0].weight.item()]
        return Batch(act=[0], policy={"read": [read], "roll": [self.dice.random()]})


def test_workers_follow_whatever_a_users_policy_keeps_but_draw_their_own_numbers():
    with RolloutWorkers(Counter, 2, seed=0) as workers:
        policy = Tabular(workers.single_action_space, seed=0)
        collector = WorkerCollector(policy, workers, VectorReplayBuffer(6, 2))
        for value in range(3):
            policy.table["key"] = policy.offset.amount = value
            policy.config.levels.append(value)
            policy.tensor.fill_(value)
            policy.offset.weight.data.fill_(value)
            collector.collect(2)
            policy.lock = threading.Lock()
    stored = collector.buffer[:].policy
    assert stored.read.tolist() == [[value] * 5 for value in (0, 1, 2, 0, 1, 2)]
    assert len(set(stored.roll)) == 6


def test_the_targets_of_a_users_algorithm_reach_the_workers():
    def target(holder):
        return [each.numpy() for each in holder.policy.target.state_dict().values()]

    with RolloutWorkers(Counter, 1) as workers:
        collector = WorkerCollector(small_policy(workers, type("Own", (DQN,), {})), workers)
        next(collector.policy.target.module.parameters()).add_(1)
        assert_close(collector.foreach_worker(target), [target(collector)], rtol=0, atol=0)


def test_a_replaced_network_reaches_the_workers():
    with small_run("ppo") as trainer:
        trainer.step()
        body = trainer.policy.actor.body
        trainer.policy.actor.body = torch.nn.Sequential(body, torch.nn.Softsign())
        trainer.step()
        kinds = trainer.collector.env.foreach_worker(lambda w: type(w.policy.actor.body[1]))
    assert kinds == [torch.nn.Softsign] * 2


@pytest.mark.parametrize("background", [False, True])
def test_normalisers_count_each_observation_once_and_go_back_out(background):
    def statistics(holder):
        normalizer = holder.policy.normalizers[0][1]
        return int(normalizer.count), normalizer.mean.numpy(), normalizer.var.numpy()

    with small_run("dqn", normalize_obs=True, num_envs=3, background=background) as trainer:
        trainer.run(iterations=4)
        obs = trainer.collector.buffer[:].obs.astype(float)
        expected = trainer.env_steps, obs.mean(0), obs.var(0)
        assert_close(statistics(trainer), expected, rtol=1e-12, atol=1e-12)
        assert_close(trainer.collector.foreach_worker(statistics), [expected] * 2, rtol=1e-12)


def test_background_workers_run_one_fragment_ahead_and_the_lag_is_reported():
    with small_run("impala", Counter, num_workers=1, background=True) as trainer:
        assert [trainer.step()["workers"]["lag"] for _ in range(3)] == [0, 1, 1]
        assert trainer.result["data_age"] == 1
        assert trainer.collector.foreach_env(lambda env: env.steps) == [32, 32]
        assert trainer.env_steps == 48


def test_ppo_in_the_background_learns_from_the_probabilities_that_it_acted_with():
    with small_run("ppo", num_workers=1, background=True, lr=0.1) as trainer:
        policy, collector = trainer.policy, trainer.collector
        acted = rlkit.load_policy(trainer.save())
        trainer.step()
        collector.collect(16)
        rows = collector.buffer[:]
        old, new = (
            each.actor({"obs": torch.as_tensor(rows.obs)}).log_prob(torch.as_tensor(rows.act))
            for each in (acted, policy)
        )
        assert not torch.allclose(old, new, atol=1e-3)
        learnt = []
        policy.learn = lambda batch: learnt.append(batch.log_prob)
        policy.update(collector.buffer)
    assert_close(learnt[0], old, atol=1e-6)


def test_workers_explore_at_their_own_level_and_give_first_priorities():
    settings = {"num_workers": 3, "num_envs": 3, "learning_starts": 1000, "fragment_steps": 12}
    with small_run("apex-dqn", scale_rewards=False, **settings) as trainer:
        trainer.step()
        levels = trainer.collector.foreach_worker(lambda worker: worker.policy.epsilon)
        assert levels == pytest.approx([0.4, 0.4**4.5, 0.4**8])
        buffer = trainer.collector.buffer
        slots = buffer.sample_indices(0)
        errors = trainer.policy.learner.priorities(buffer, slots)
        assert errors.std() > 0
        assert_close(buffer.weight[slots], errors**0.6, rtol=1e-4)


def test_a_gradient_from_a_worker_is_the_update_of_a2c():
    same = {"num_workers": 1, "normalize_obs": True}
    with small_run("a3c", iteration_steps=16, **same) as a3c, small_run("a2c", **same) as a2c:
        a3c.run(iterations=3)
        a2c.run(iterations=3)
        assert a3c.policy.gradient_steps == 3 and a3c.collector.buffer is None
        assert_close(a3c.policy.state_dict(), a2c.policy.state_dict(), atol=1e-6)


@pytest.mark.parametrize("method", ["gradient_step", "post_process_fn"])
def test_an_override_that_gradients_from_workers_would_skip_is_refused(method):
    own = type("Own", (A2C,), {method: lambda *arguments: {}})
    with pytest.raises(ValueError, match=rf"Own\.{method} would never be called"):
        rlkit.train(own, "CartPole-v1", 0, num_workers=1, worker_gradients=True)


class Diagonal(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.MultiDiscrete([3, 3])

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": np.eye(3, dtype=bool)}

    def step(self, action):
        obs, info = self.reset()
        return obs, 0.0, False, False, info


def test_gradients_from_workers_tell_the_learner_that_masks_are_joint():
    settings = {"num_workers": 1, "iteration_steps": 1, "capture": False, "progress": False}
    with rlkit.train("a3c", Diagonal, 1, **settings) as trainer:
        assert trainer.policy.actor.trained_with_masks and trainer.policy.actor.masks_are_joint


@pytest.mark.parametrize("algorithm", ["es", "ars"])
def test_population_workers_follow_by_seeds_and_returns_and_get_weights_only_if_astray(algorithm):
    with small_run(algorithm, normalize_obs=True) as trainer:
        trainer.run(iterations=3)
        assert trainer.collector.weights_sent == 0
        assert int(trainer.policy.normalizers[0][1].count) == trainer.env_steps
        with torch.no_grad():
            next(trainer.policy.actor.parameters()).add_(0.1)
        trainer.run(iterations=5)
        assert trainer.collector.weights_sent == 2


def test_episode_callbacks_run_in_the_workers_and_reach_the_result():
    class Watch(rlkit.Callback):
        samples = 0

        def on_episode_end(self, trainer, episode):
            episode.metrics["worker"] = episode.obs[0]
            trainer.add_metric("began_at", trainer.env_steps)
            if trainer.env_steps:
                trainer.stop()

        def on_sample_end(self, trainer, stats):
            self.samples += stats.n_collected_steps

    with small_run("ppo", Counter, callbacks=[watch := Watch()]) as trainer:
        result = trainer.run(iterations=10)
    assert result["metrics"] == {"worker": 1.5, "began_at": 16}
    assert (result["episodes"], result["return_mean"], watch.samples) == (6, 5, 32)
    expected = {"healthy": 2, "restarts": 0, "lost_episodes": 0, "fragments": 2, "lag": 0}
    assert result["workers"] == expected


def test_envpool_runs_inside_workers():
    pytest.importorskip("envpool")
    with small_run("ppo", "envpool:CartPole-v1", num_envs=4) as trainer:
        assert trainer.run(iterations=6)["episodes"] > 0
        assert trainer.env_steps == 6 * 32


@pytest.mark.parametrize(
    ("algorithm", "settings", "error", "words"),
    [
        ("a2c", {"background": True}, ValueError, "older ones"),
        ("es", {"background": True}, ValueError, "background has no effect"),
        ("ppo", {"num_workers": 0, "backend": "ray"}, ValueError, "without num_workers"),
        ("ppo", {"num_workers": -1}, ValueError, "at least 0"),
        ("ppo", {"num_workers": 3}, ValueError, "without an env"),
        ("ppo", {"backend": "mpi"}, ValueError, "'local' or 'ray'"),
        ("ppo", {"address": "127.0.0.1:1"}, ValueError, "no effect on local"),
        ("ppo", {"fragment_steps": 4}, ValueError, "share of one rollout"),
        ("ppo", {"worker_gradients": True}, ValueError, "compute_gradient"),
        ("ppo", {"exploration_spread": 7}, ValueError, "neither epsilon"),
        ("dqn", {"exploration_spread": 7, "epsilon": 0}, ValueError, "with epsilon=0"),
        ("dqn", {"worker_priorities": True}, ValueError, "prioritized=True"),
        ("apex-dqn", {"worker_gradients": True}, ValueError, "worker_priorities has no effect"),
        ("ppo", {"worker_variables": {"A": 1}}, TypeError, "dict of strings"),
        ("ppo", {"worker_timeout": 0}, ValueError, "positive"),
        ("ppo", {"env": Counter(0, 0)}, TypeError, "make their own envs"),
        ("ppo", {"env": partial(Counter, trap=threading.Lock())}, TypeError, "cannot be pickled"),
        ("ppo", {"env": "CartPol-v1"}, ValueError, "Did you mean"),
    ],
)
def test_settings_that_cannot_work_are_refused(algorithm, settings, error, words):
    with pytest.raises(error, match=words):
        small_run(algorithm, **settings)


def test_a_buffer_with_too_few_rings_is_refused():
    with RolloutWorkers(Counter, 2) as workers, pytest.raises(ValueError, match="make_buffer"):
        WorkerCollector(small_policy(workers, DQN), workers, VectorReplayBuffer(10, 1))


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"background": True}, 32),
        ({"fragment_steps": 20}, 40),
        ({"whole_episodes": True, "horizon": 5}, 24),
    ],
)
def test_a_rollout_that_would_overwrite_itself_is_refused(settings, size):
    with RolloutWorkers(Counter, 2) as workers:
        policy = small_policy(workers, rollout_steps=8)
        collector = WorkerCollector(policy, workers, policy.make_buffer(2), **settings)
        with pytest.raises(ValueError, match=rf"VectorReplayBuffer\({size}, 2\)"):
            collector.collect(16)
        collector.buffer = VectorReplayBuffer(size, 2)
        assert collector.collect(16).n_collected_steps == len(collector.buffer)


@pytest.mark.parametrize("algorithm", ["ars", "es", "a3c"])
def test_weights_that_are_frozen_later_are_frozen_in_the_workers(algorithm):
    def is_trained(holder):
        return [weight.requires_grad for weight in holder.policy.actor.parameters()]

    with small_run(algorithm) as trainer:
        trainer.step()
        frozen = next(trainer.policy.actor.parameters()).requires_grad_(False)
        before = frozen.clone()
        trainer.run(iterations=3)
        assert trainer.collector.foreach_worker(is_trained) == [is_trained(trainer)] * 2
        assert torch.equal(frozen, before)

"""Runs with many agents over workers."""

import os
import signal

import pytest

pytest.importorskip("pettingzoo")

import rlkit
from rlkit.multiagent import SelfPlay
from rlkit.testing import assert_close
from test.distributed.toys import process_ids, small_run
from test.multiagent.envs import Copies, Party, Turns, tic_tac_toe
from test.multiagent.support import all_weights, same


def test_each_stream_reaches_its_own_ring_as_it_would_in_one_process():
    def streams(**settings):
        policies = {"policies": ["host", "early", "late"], "learning_starts": 1000}
        with small_run("dqn", Party, num_envs=3, iteration_steps=24, **policies, **settings) as run:
            result = run.step()
            stored = {name: run.collector.buffer[name][:] for name in run.policy.ids}
        columns = ("obs", "obs_next", "rew", "terminated", "truncated", "info")
        kept = {name: {key: rows[key] for key in columns} for name, rows in stored.items()}
        return kept, result["env_steps"], result["agent_steps"], result["metrics"]

    assert_close(streams(fragment_steps=2), streams(num_workers=0))


@pytest.mark.parametrize(("unit", "env_steps"), [("env", 16), ("agent", 8)])
def test_fragments_count_env_steps_or_the_agents_moves(unit, env_steps):
    with small_run("dqn", Party, fragment_steps=8, iteration_steps=1, count_steps_by=unit) as run:
        result = run.step()
    assert (result["env_steps"], result["agent_steps"]) == (env_steps, 2 * env_steps)


def test_workers_follow_new_members_and_mappings():
    with small_run("ppo", Turns) as trainer:
        trainer.step()
        trainer.policy.add("guest", "random")
        trainer.policy.policy_mapping = {"a": "shared", "b": "guest"}
        assert trainer.step()["metrics"]["policy/guest/return"] == 27
        trainer.policy.policy_mapping = {"a": "guest", "b": "shared"}
        assert trainer.step()["metrics"]["policy/guest/return"] == 36


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
@pytest.mark.parametrize("mixed", [False, True])
def test_self_play_and_mixed_algorithms_resume_bit_for_bit(mixed):
    replay = {"learning_starts": 8, "train_every": 8, "hidden": (8,), "normalize_obs": True}
    env, settings = tic_tac_toe, {"policy_mapping": SelfPlay(32, "losses", pool_size=1)}
    if mixed:
        env, settings = Copies, {"policies": {"agent_0": "ppo", "agent_1": ("dqn", replay)}}
    with small_run("ppo", env, **settings) as unbroken:
        unbroken.run(iterations=2)
        saved = unbroken.save()
        unbroken.run(iterations=5)
    with rlkit.load(saved, env=env, capture=False) as resumed:
        for _ in range(2):
            resumed.run(iterations=5)
            assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
            assert resumed.result["metrics"] == unbroken.result["metrics"]
            resumed.restore(saved)


def test_a_killed_worker_has_the_streams_of_its_agents_cut():
    with small_run("dqn", Party, fragment_steps=1, iteration_steps=2) as trainer:
        trainer.step()
        os.kill(process_ids(trainer.collector)[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 2"):
            trainer.step()
        rows = trainer.collector.buffer["shared"][:]
    assert rows.obs_next[rows.truncated].ravel().tolist() == [1, 11]
    assert rows.info.env_id[rows.truncated].tolist() == [1, 1]


def test_only_off_policy_members_learn_from_the_background():
    with pytest.raises(ValueError, match="Leave background off"):
        small_run("ppo", Party, background=True)
    with small_run("dqn", Party, background=True, fragment_steps=4) as trainer:
        assert trainer.run(iterations=3)["workers"]["lag"] > 0


def by_lot(agent, episode):
    return f"p{episode.rng.integers(3)}"


def lottery(**settings):
    """Three policies whose normalisers, noise and schedules must all survive the disk."""
    policies = {"policies": ["p0", "p1", "p2"], "policy_mapping": by_lot, "normalize_obs": True}
    return small_run("ppo", Turns, lr="linear:1e-2,0", epochs=1, **policies, **settings)


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
def test_policies_on_disk_learn_as_those_in_memory_do_and_resume_exactly():
    with lottery() as roomy:
        roomy.run(iterations=3)
    with lottery(max_policies_in_memory=2) as cached:
        cached.run(iterations=1)
        saved = cached.save()
        cached.run(iterations=3)
        in_workers = cached.collector.foreach_worker(lambda worker: len(worker.policy.in_memory))
    assert [len(cached.policy.in_memory), *in_workers] == [2, 2, 2]
    assert cached.result["workers"]["lag"] == 0
    with rlkit.load(saved, env=Turns, policy_mapping=by_lot, capture=False) as resumed:
        resumed.run(iterations=3)
    for run in (cached, resumed):
        assert same(all_weights(run), all_weights(roomy))


def test_a_killed_workers_successor_gets_the_policies_on_disk():
    def weights_of_all(worker):
        return {name: worker.policy[name].actor.state_dict() for name in worker.policy}

    with lottery(max_policies_in_memory=2) as trainer:
        trainer.step()
        os.kill(process_ids(trainer.collector)[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 2"):
            trainer.step()
        for theirs in trainer.collector.foreach_worker(weights_of_all):
            assert_close(theirs, weights_of_all(trainer), rtol=0, atol=0)


@pytest.mark.filterwarnings("error::rlkit.errors.InexactResumeWarning")
def test_a_policy_that_returns_under_its_id_resumes_with_the_noise_of_an_unbroken_run():
    def seat_guest(trainer):
        trainer.policy.add("guest", "random")
        trainer.policy.policy_mapping = {"player_1": "shared", "player_2": "guest"}
        trainer.step()

    def dismiss_guest(trainer):
        trainer.policy.policy_mapping = {"player_1": "shared", "player_2": "shared"}
        trainer.policy.remove("guest")
        trainer.step()
        return trainer.save()

    def noise(trainer):
        return trainer.collector.foreach_worker(
            lambda w: w.policy["guest"].acting_noise.get_state()
        )

    with small_run("ppo", tic_tac_toe, num_workers=1) as unbroken:
        seat_guest(unbroken)
        first = unbroken.save()
        dismiss_guest(unbroken)
        seat_guest(unbroken)
        expected = noise(unbroken)
        unbroken.restore(first)
        second = dismiss_guest(unbroken)
        unbroken.restore(second)
        seat_guest(unbroken)
        assert_close(noise(unbroken), expected, rtol=0, atol=0)

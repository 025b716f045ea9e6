"""Workers that die, hang or raise."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

import rlkit
from rlkit.errors import EnvWorkerError
from rlkit.testing import assert_close
from test.distributed.toys import Counter, is_running, process_ids, small_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def trap(tmp_path):
    return tmp_path / "trap"


def trapped(trap, algorithm="dqn", **settings):
    if algorithm == "dqn":
        settings = {"fragment_steps": 8, "iteration_steps": 16, **settings}
    return small_run(algorithm, partial(Counter, trap=str(trap)), **settings)


def assert_no_episode_runs_into_another(buffer):
    slots = buffer.sample_indices(0)
    going_on = slots[~buffer.ends(slots)]
    assert np.array_equal(buffer.obs_next[going_on], buffer.obs[buffer.next(going_on)])


@pytest.mark.parametrize(("fault", "cause"), [("die", "SIGKILL"), ("hang", "did not answer")])
def test_a_lost_worker_is_replaced_with_current_weights_and_its_episodes_are_cut(
    trap, fault, cause
):
    def state(holder):
        return {name: v.numpy() for name, v in holder.policy.actor.state_dict().items()}

    with trapped(trap, normalize_obs=True) as trainer:
        trainer.run(iterations=3)
        workers, before = trainer.collector.env, process_ids(trainer.collector.env)
        expected = {name: value.copy() for name, value in state(trainer).items()}
        workers.pool.timeout = 3.0 if fault == "hang" else None
        trap.write_text(fault)
        with pytest.warns(RuntimeWarning, match=f"Worker 2 .*{cause}.*episodes are lost"):
            report = trainer.step()["workers"]
        assert (report["healthy"], report["restarts"], report["lost_episodes"]) == (2, 1, 1)
        assert_close(workers.foreach_worker(state), [expected] * 2, rtol=0, atol=0)
        assert process_ids(workers)[0] == before[0] and not is_running(before[1])
        assert len(set(workers.foreach_env(lambda env: env.first_seed))) == 2
        rows = trainer.collector.buffer[:]
        assert rows.obs_next[rows.truncated].tolist() == [[2, 0, 4]]
        assert_no_episode_runs_into_another(trainer.collector.buffer)
        assert int(trainer.policy.normalizers[0][1].count) == trainer.env_steps == 64


@pytest.mark.parametrize("algorithm", ["impala", "a3c", "apex-dqn", "es"])
def test_a_run_survives_the_killing_of_a_worker(algorithm):
    with small_run(algorithm, background=algorithm != "es") as trainer:
        trainer.run(iterations=2)
        os.kill(process_ids(trainer.collector)[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 1 was killed"):
            trainer.run(iterations=6)
            survivors = process_ids(trainer.collector)
        report = trainer.step()["workers"]
        assert (report["healthy"], report["restarts"]) == (2, 1)
    assert not any(map(is_running, survivors))


def test_a_restart_after_a_resume_repeats_no_seed_of_an_earlier_one():
    def seed_of_successor(trainer):
        os.kill(process_ids(trainer.collector)[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="restart 1 of 3"):
            trainer.step()
        return trainer.collector.foreach_env(lambda env: env.first_seed)[0]

    def places(trainer):
        return trainer.collector.foreach_worker(lambda worker: worker.place)

    with small_run("dqn", Counter) as trainer:
        earlier = seed_of_successor(trainer)
        saved, before = trainer.save(), places(trainer)
    with rlkit.load(saved, env=Counter) as resumed:
        assert places(resumed) == before
        assert seed_of_successor(resumed) != earlier


def test_one_death_too_many_is_an_error_that_leaves_nothing_running(trap):
    with trapped(trap, worker_restarts=0) as trainer:
        workers = process_ids(trainer.collector)
        trap.write_text("die")
        with pytest.raises(EnvWorkerError, match=r"Worker 2 .*SIGKILL.*worker_restarts=0"):
            trainer.step()
        assert not any(map(is_running, workers))


def test_an_envs_error_comes_with_its_traceback_and_the_lost_round_joins_no_episodes(trap):
    with trapped(trap) as trainer:
        trainer.step()
        trap.write_text("raise")
        with pytest.raises(KeyError, match="broken") as caught:
            trainer.step()
        assert "worker 2" in caught.value.__notes__[0] and "_spring" in caught.value.__notes__[0]
        assert trainer.step()["workers"]["restarts"] == 0
        assert trainer.collector.buffer[:].truncated.sum() == 2
        assert_no_episode_runs_into_another(trainer.collector.buffer)


def test_an_env_restarted_inside_a_worker_cuts_an_episode_of_the_last_fragment(trap):
    with trapped(trap, vectorize="subprocess", max_restarts=1) as trainer:
        trainer.step()
        trap.write_text("die")
        with pytest.warns(RuntimeWarning, match="Worker 2: The worker of env 0"):
            trainer.step()
        rows = trainer.collector.buffer[:]
        assert rows.obs_next[rows.truncated].tolist() == [[2, 0, 3]]


ORPHANS = """
import os, signal
from rlkit.distributed import RolloutWorkers
workers = RolloutWorkers("CartPole-v1", 2)
print(*workers.foreach_worker(lambda worker: os.getpid()), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_exit_when_the_learner_is_killed_outright():
    done = subprocess.run([sys.executable, "-c", ORPHANS], capture_output=True, timeout=300)
    workers = list(map(int, done.stdout.split()))
    assert len(workers) == 2, done.stderr
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, workers))


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda trainer: trainer.collector.foreach_env(lambda env: setattr(env, "length", 2)),
        lambda trainer: trainer.set_env_attr("length", 2),
    ],
    ids=["foreach_env", "set_env_attr"],
)
def test_a_change_to_the_envs_outlasts_their_worker(change, is_resumed):
    trainer = small_run("ppo", Counter)
    change(trainer)
    trainer.step()
    if is_resumed:
        with trainer:
            trainer = rlkit.load(trainer.save(), env=Counter)
    with trainer:
        os.kill(process_ids(trainer.collector)[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="It is replaced"):
            trainer.step()
        assert trainer.collector.env.get_env_attr("length") == [2, 2]
        saved = trainer.save()
    with rlkit.load(saved, env=Counter) as resumed:
        assert resumed.collector.env.get_env_attr("length") == [2, 2]


def test_a_restore_takes_an_attribute_back_from_later_successors_too():
    with small_run("ppo", Counter) as trainer:
        saved = trainer.save()
        trainer.set_env_attr("length", 2)
        trainer.restore(saved)
        os.kill(process_ids(trainer.collector)[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="It is replaced"):
            assert trainer.collector.env.get_env_attr("length") == [5, 5]


def test_a_setting_that_workers_would_not_hear_of_cannot_be_assigned():
    with small_run("a2c", Counter, num_workers=1, horizon=3) as trainer:
        collector = trainer.collector
        assert collector.horizon == 3
        for name in ("policy", "preprocess_fn", "exploration_noise", "clip_rewards", "horizon"):
            with pytest.raises(AttributeError, match=f"{name} is fixed"):
                setattr(collector, name, None)
        collector.background = True
        with pytest.raises(ValueError, match="older ones"):
            collector.sample(16)

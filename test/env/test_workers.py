import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from rlkit.env import DummyVectorEnv, ShmemVectorEnv, SubprocVectorEnv, VectorEnvWrapper
from rlkit.env.adapting import as_columnar
from rlkit.errors import EnvWorkerError
from test.env.toys import Counter, Faulty, Gated, Scripted

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ROOT = Path(__file__).parents[2]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("context", multiprocessing.get_all_start_methods())
def test_lambdas_and_shared_memory_work_under_every_start_method(context):
    scale = 3
    env_fns = [lambda: Scripted(lambda t: np.full((99, 99), t * scale))] * 2
    with ShmemVectorEnv(env_fns, context=context, envs_per_worker=2) as envs:
        envs.reset()
        assert np.array_equal(envs.step([0, 0])[0], np.full((2, 99, 99), 3))


def test_forked_workers_do_not_share_the_global_generator():
    with SubprocVectorEnv([lambda: Scripted(lambda t: np.random.rand(1))] * 2) as envs:
        first, second = envs.reset()[0]
    assert first != second


def test_error_comes_with_the_workers_traceback_and_the_envs_go_on():
    with SubprocVectorEnv([lambda: Faulty("raise")] * 2) as envs:
        envs.reset()
        with pytest.raises(KeyError, match="no such door") as caught:
            envs.step([0, 1])
        assert "env 1" in caught.value.__notes__[0] and "toys.py" in caught.value.__notes__[0]
        assert envs.step([0, 0])[0].tolist() == [[2], [1]]


def test_error_that_cannot_be_rebuilt_still_arrives():
    class PickyError(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def fail():
        raise PickyError(1, 2)

    before = multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="PickyError: 1 and 2"):
        SubprocVectorEnv([Counter, fail])
    assert set(multiprocessing.active_children()) <= set(before)


def test_info_that_cannot_be_pickled_arrives_as_text():
    with SubprocVectorEnv([lambda: Scripted(info=lambda t: {"a": threading.Lock(), "t": t})]) as e:
        e.reset()
        info = e.step([0])[4][0]
    assert info["t"] == 1 and "lock" in info["a"]


@pytest.mark.parametrize(("fault", "cause"), [("exit", "exit code 7"), ("kill", "SIGKILL")])
def test_dead_worker_is_named_with_its_cause(fault, cause):
    envs = ShmemVectorEnv([lambda: Faulty(fault)] * 2)
    envs.reset()
    with pytest.raises(EnvWorkerError, match=f"env 1 .*{cause}"):
        envs.step([0, 1])
    assert envs.is_closed
    envs.close()


def test_hung_worker_is_warned_of_and_then_counts_as_dead():
    envs = SubprocVectorEnv([lambda: Faulty("hang")] * 2, step_timeout=1.5)
    envs.reset()
    with (
        pytest.warns(RuntimeWarning, match="step of env 0 has taken"),
        pytest.raises(EnvWorkerError, match=r"env 0 did not answer within step_timeout=1\.5"),
    ):
        envs.step([1, 0])


@pytest.mark.parametrize("wrap", [lambda envs: envs, VectorEnvWrapper])
def test_restart_cuts_the_episodes_of_the_dead_worker_only(wrap):
    with SubprocVectorEnv([lambda: Faulty("kill")] * 3, envs_per_worker=2, max_restarts=1) as envs:
        columnar, ids = as_columnar(wrap(envs)), np.arange(3)
        envs.set_env_attr("length", 50)
        columnar.reset(ids)
        columnar.step(np.array([0, 0, 0]), ids)
        with pytest.warns(RuntimeWarning, match="envs 0, 1 was killed .* replaced"):
            step = columnar.step(np.array([1, 0]), np.array([0, 2]))
        assert step.real.tolist() == [False, True] and step.obs.tolist() == [[0], [2]]
        assert step.rew.tolist() == [0, 20] and not step.truncated.any()
        step = columnar.step(np.array([0, 0, 0]), ids)
        assert step.real.tolist() == [True, False, True] and step.obs.tolist() == [[1], [0], [3]]
        assert envs.get_env_attr("length") == [50] * 3
        with pytest.raises(EnvWorkerError, match="used up"):
            columnar.step(np.array([1, 0, 0]), ids)


def test_successor_gets_no_attribute_that_a_restore_took_back():
    with SubprocVectorEnv([lambda: Faulty("kill")], max_restarts=1) as envs:
        first, saved = envs.get_env_attr("length"), envs._snapshot()
        envs.set_env_attr("length", 50)
        envs._restore(saved)
        os.kill(envs.foreach_env(lambda env: os.getpid())[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="replaced"):
            assert envs.get_env_attr("length") == first


def test_worker_that_died_while_idle_is_replaced_on_reset():
    with SubprocVectorEnv([lambda: Faulty("kill")], max_restarts=1) as envs:
        os.kill(envs.get_env_attr("pid")[0], signal.SIGTERM)
        with pytest.warns(RuntimeWarning, match="SIGTERM"):
            envs.reset()
        assert envs.step([0])[4][0] == {"t": 1, "env_id": 0}


@pytest.mark.parametrize("option", [{"wait_num": 1}, {"timeout": 0.01}])
def test_async_step_returns_the_envs_that_are_ready(tmp_path, option):
    gate = tmp_path / "gate"
    with SubprocVectorEnv([lambda: Gated(gate), lambda: Counter(9)], **option) as envs:
        assert envs.is_async
        envs.reset()
        assert [info["env_id"] for info in envs.step([0, 0])[4]] == [1]
        with pytest.raises(ValueError, match="env 0 has not been returned"):
            envs.step([0], 0)
        assert envs.step([0], 1)[0].tolist() == [[2]]
        gate.touch()
        assert envs.get_env_attr("t") == [1, 2]
        assert list(envs.step(None)[4]) == [{"t": 1, "env_id": 0}]
        with pytest.raises(ValueError, match="nothing to wait for"):
            envs.step(None)


def test_reset_discards_a_step_in_flight(tmp_path):
    gate = tmp_path / "gate"
    with SubprocVectorEnv([lambda: Gated(gate), Counter], wait_num=1) as envs:
        columnar, ids = as_columnar(envs), np.arange(2)
        columnar.reset(ids, options={"start": 1})
        assert columnar.step(np.zeros(2, int), ids).ids.tolist() == [1]
        gate.touch()
        assert columnar.reset(ids)[0].tolist() == [[0], [0]]
        step = columnar.step(np.zeros(1, int), ids[:1])
        assert step.ids.tolist() == [0] and step.obs.tolist() == [[1]]


def test_async_dummy_has_every_env_ready():
    envs = DummyVectorEnv([Counter] * 2, wait_num=1)
    envs.reset()
    assert envs.is_async and [info["env_id"] for info in envs.step([0, 0])[4]] == [0, 1]


@linux_only
@pytest.mark.parametrize("forgotten", [False, True])
def test_no_process_or_shared_memory_is_left(forgotten):
    envs = ShmemVectorEnv([lambda: Faulty("hang")] * 2, wait_num=1)
    pids = envs.get_env_attr("pid")
    envs.reset()
    envs.step([0, 0 if forgotten else 1])
    if not forgotten:
        envs.close()
    del envs
    gc.collect()
    assert not any(map(is_running, pids))
    links = [os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.is_symlink()]
    assert not [link for link in links if "rlkit-child" in link]


PARENT = """
import signal, sys, time
from rlkit.env import ShmemVectorEnv
from test.env.toys import Faulty
envs = ShmemVectorEnv([lambda: Faulty("hang")] * 2, wait_num=1)
envs.reset()
pids = envs.get_env_attr("pid")
signal.signal(signal.SIGTERM, signal.default_int_handler)
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.default_int_handler)
try:
    envs.step([0, 1])
    print(*pids, flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    print(envs.step([0], 0)[0].item(), flush=True)
"""


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_workers_outlive_a_signal_to_the_group_but_not_their_parent(name):
    sent = signal.Signals[name]
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True) as run:
        pids = [int(pid) for pid in run.stdout.readline().split()]
        os.killpg(run.pid, sent)
        if sent != signal.SIGKILL:
            assert run.stdout.readline() == b"2.0\n"
        run.wait(60)
    for _ in range(600):
        if not any(map(is_running, pids)):
            break
        time.sleep(0.05)
    assert len(pids) == 2 and not any(map(is_running, pids))


@linux_only
@pytest.mark.parametrize("inherited", [lambda *_: None, signal.SIG_IGN])
def test_a_worker_drops_the_parents_sighup_handler_but_keeps_nohup(inherited):
    previous = signal.signal(signal.SIGHUP, inherited)
    try:
        with SubprocVectorEnv([Counter], context="fork") as envs:
            handlers = envs.foreach_env(lambda env: signal.getsignal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert handlers == [signal.SIG_DFL if callable(inherited) else signal.SIG_IGN]


@linux_only
def test_a_forked_worker_collects_its_own_garbage_but_never_the_parents(tmp_path):
    class Connection:
        def __init__(self, name):
            self.name, self.cycle = name, self

        def __del__(self):
            (tmp_path / f"{self.name} in {os.getpid()}").touch()

    def collect(env):
        Connection("own")
        gc.collect()
        return os.getpid(), gc.isenabled()

    gc.collect()
    gc.disable()
    try:
        Connection("inherited")
        with SubprocVectorEnv([Counter], context="fork") as envs:
            [(pid, is_enabled)] = envs.foreach_env(collect)
        assert [file.name for file in tmp_path.iterdir()] == [f"own in {pid}"]
        assert is_enabled and not gc.isenabled()
    finally:
        gc.enable()


def test_env_can_use_torch_after_the_parent_ran_it_on_threads():
    code = """
import torch
from rlkit.env import SubprocVectorEnv
from test.env.toys import Scripted
torch.set_num_threads(2)
work = lambda t: (torch.ones(500, 500) + 1).sum().item()
work(0)
with SubprocVectorEnv([lambda: Scripted(work)], context="fork", step_timeout=30) as envs:
    print(envs.reset()[0].item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"500000.0\n"

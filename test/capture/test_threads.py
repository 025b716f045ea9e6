"""Large steps on several threads: the same bits as on one, and threads that keep out of the way."""

import ctypes
import multiprocessing
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rlkit
from rlkit.capture import CapturedStep, backend, require
from rlkit.capture.cpu import choice, executable, groups, pool, stages
from rlkit.capture.cpu.pool import Task, thread_pool
from rlkit.capture.program import FIRST_CHECKS
from rlkit.capture.settings import torch_threads
from rlkit.capture.table import Table
from rlkit.nn.reward_scale import summarize
from rlkit.policy.families.natural import natural_step
from test.capture.test_random_programs import check

pytestmark = pytest.mark.filterwarnings("error::rlkit.errors.CaptureWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

X = np.random.default_rng(0).standard_normal((250, 300), np.float32)


class NeverRests(choice.ThreadChoice):
    def before_run(self):
        self.is_resting = False
        super().before_run()


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    """Steps get the threads that they ask for, whatever else is running."""
    monkeypatch.setattr(backend, "spare_cores", lambda: 8)
    monkeypatch.setattr(executable, "ThreadChoice", NeverRests)


def warm(function, threads, owner=None, **inputs):
    """A step that is past its first checks."""
    step = CapturedStep(function, owner or nn.Module(), threads=threads)
    for _ in range(FIRST_CHECKS + 1):
        step(inputs or {"x": X})
    assert "native" in step.report()
    return step


def gram(inputs):
    return {"y": (inputs["x"] @ inputs["x"].T).tanh()}


def test_one_two_and_three_threads_train_the_same_weights():
    weights = []
    for threads in (1, 2, 3):
        options = {"hidden": (200, 150), "batch_size": 250, "learning_starts": 20}
        options |= {"threads": threads, "seed": 0, "progress": False, "eval_every": None}
        trainer = rlkit.train("sac", "Pendulum-v1", steps=50, iteration_steps=10, **options)
        assert trainer.policy.gradient_steps > 20
        assert trainer.policy.capture_report()["gradient_step"].startswith("native")
        assert thread_pool().threads == threads
        weights.append(nn.utils.parameters_to_vector(trainer.policy.parameters()))
    assert torch.equal(weights[0], weights[1]) and torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_eager_call_that_makes_an_optimisers_state_does_not_round_by_the_threads(compiled):
    def trained(threads):
        torch.manual_seed(0)
        owner = nn.Linear(300, 300)
        owner.optimizer = torch.optim.SGD(owner.parameters(), 1.0, momentum=0.5)

        def update(inputs):
            owner.optimizer.zero_grad()
            y = owner(inputs["x"])
            (y.square().mean() * y.mean()).backward()  # PyTorch's threads would share these sums
            owner.optimizer.step()
            return {}

        step = rlkit.compile(update) if compiled else CapturedStep(update, owner, threads=threads)
        with torch_threads(threads):
            for _ in range(2):
                step({"x": torch.from_numpy(X) if compiled else X})
        assert step.report().startswith("native")
        return owner.weight

    assert trained(1).equal(trained(3))


def test_long_sums_outside_steps_are_numpys_own_and_not_those_of_a_threaded_blas():
    for x in np.random.default_rng(0).random((5, 50_001)):
        squares = (x * x).sum()
        assert summarize(x)[0] == squares
        assert (natural_step(lambda v: v, x, 0.5, 1) == x * np.sqrt(1 / squares)).all()


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_program_cut_into_the_smallest_tasks_equals_eager(monkeypatch, seed):
    for name, value in {"THREAD_CYCLES": 1, "SHARED_CYCLES": 1, "TASK_CYCLES": 1}.items():
        monkeypatch.setattr(stages, name, value)
    monkeypatch.setattr(stages, "SUM_BLOCK", 5)
    monkeypatch.setattr(groups, "MIN_ELEMENTS", 2)
    with torch_threads(3):
        check(seed)
    assert thread_pool().threads == 3


def test_threads_follow_the_keyword_then_pytorch_within_the_spare_cores(monkeypatch):
    default, chosen = warm(gram, None), warm(gram, 2)
    for setting, cores, counts in [(1, 8, (1, 2)), (3, 8, (3, 2)), (3, 2, (2, 2)), (3, 1, (1, 1))]:
        monkeypatch.setattr(backend, "spare_cores", lambda cores=cores: cores)
        for step, count in zip((default, chosen), counts, strict=True):
            with torch_threads(setting):
                step({"x": X})
            assert thread_pool().threads == count


def test_a_small_step_stays_on_one_thread(monkeypatch):
    monkeypatch.setattr(pool.ThreadPool, "add_stage", None)
    warm(gram, 4, x=X[:64, :64])


def test_eager_steps_keep_within_the_usable_cores(monkeypatch):
    monkeypatch.setattr(backend, "usable_cores", lambda: 2)
    step = CapturedStep(
        lambda _: {"threads": torch.get_num_threads()}, nn.Linear(300, 300), capture=False
    )
    with torch_threads(4):
        assert step({"x": X})["threads"] == 2


def test_a_step_has_threads_only_while_they_make_it_faster(monkeypatch):
    now, counts = 0.0, []
    monkeypatch.setattr(choice, "perf_counter", lambda: now)
    chooser = choice.ThreadChoice(lambda: 2, counts.append)

    def mean_seconds(alone, together):
        nonlocal now
        start = now
        for _ in range(20_000):
            chooser.before_run()
            now += alone if counts[-1] == 1 else together
            chooser.after_run()
        return (now - start) / 20_000

    assert mean_seconds(0.001, 0.0005) < 0.00051
    assert mean_seconds(0.002, 0.01) < 0.00206  # other programs have taken the cores
    assert mean_seconds(0.001, 0.0005) < 0.00055
    assert mean_seconds(0.0004, 0.0006) < 0.00046  # a time on one thread that was once true


def test_steps_run_on_where_the_system_refuses_threads(monkeypatch):
    step, seats = warm(gram, 2), thread_pool()._seats
    want = step({"x": X})["y"]
    monkeypatch.setattr(pool, "_start_thread", lambda *_: -1)
    monkeypatch.setattr(backend, "spare_cores", lambda: seats + 1)
    np.testing.assert_array_equal(warm(gram, seats + 1)({"x": X})["y"], want)
    assert thread_pool().threads == seats


def test_a_failure_stops_a_step_where_eager_pytorch_would_stop():
    owner = nn.Module()
    owner.register_buffer("early", torch.zeros(X.shape))
    owner.register_buffer("late", torch.zeros(X.shape))

    def function(inputs):
        owner.early.add_(1)
        y = gram(inputs)["y"]
        picked = y.gather(1, inputs["index"])
        require(y.isfinite().all(), lambda: ValueError("not finite"))
        owner.late.add_(1)  # nothing but the order of the lines holds this back
        return {"picked": picked}

    index = np.zeros((250, 250), np.int64)
    step = warm(function, 2, owner, x=X, index=index)
    want = step({"x": X, "index": index})["picked"]
    for row in range(0, 250, 25):
        bad = index.copy()
        bad[row, 7] = 250
        with pytest.raises(IndexError, match="out of range"):
            step({"x": X * np.nan, "index": bad})
        with pytest.raises(ValueError, match="not finite"):
            step({"x": X * np.nan, "index": index})
    assert (owner.early == FIRST_CHECKS + 22).all() and (owner.late == FIRST_CHECKS + 2).all()
    np.testing.assert_array_equal(step({"x": X, "index": index})["picked"], want)


def test_helpers_flush_subnormal_numbers_when_the_caller_does():
    step = warm(lambda inputs: {"y": inputs["x"] @ inputs["x"].T}, 2)
    tiny = {"x": np.full_like(X, 1e-21)}
    assert step(tiny)["y"].all()
    torch.set_flush_denormal(True)
    try:
        kept = [step(tiny)["y"].any() for _ in range(100)]
    finally:
        torch.set_flush_denormal(False)
    assert not any(kept)


def test_python_threads_share_the_helpers():
    steps = [warm(gram, threads) for threads in (1, 2, 3)]
    inputs = [{"x": X * np.float32(scale)} for scale in (0.01, 0.02, 0.03, 0.04)]
    want = [steps[0](each)["y"] for each in inputs]
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(lambda n: steps[n % 3](inputs[n % 4])["y"], range(120))
        assert all(np.array_equal(got, want[n % 4]) for n, got in enumerate(results))


@linux
def test_a_step_runs_on_after_ctrl_c():
    step = warm(gram, 2)
    want = step({"x": X})["y"]
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.003)
                while True:
                    step({"x": X})
            np.testing.assert_array_equal(step({"x": X})["y"], want)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@linux
def test_a_step_with_a_large_convolution_uses_pytorchs_threads_alone_and_survives_a_fork(
    monkeypatch,
):
    monkeypatch.setattr(pool.ThreadPool, "add_stage", None)
    owner = nn.Conv1d(300, 300, 1)

    def function(inputs):
        y = gram({"x": owner(inputs["x"].T[None])[0].T / 20})["y"]
        return {"y": y.gather(1, inputs["index"])}

    inputs = {"x": X, "index": np.tile(np.arange(250), (250, 1))}
    step = warm(function, 2, owner, **inputs)
    assert step.report().startswith("partly native") and thread_pool().threads == 2
    want = CapturedStep(function, owner, capture=False, threads=1)(inputs)["y"]
    with pytest.raises(IndexError, match="out of range"):
        step(inputs | {"index": inputs["index"] + 1})

    def compare():
        np.testing.assert_allclose(step(inputs)["y"], want, atol=1e-5)

    compare()
    with torch_threads(1):
        in_a_fork(compare)


@linux
def test_a_forked_child_gets_helpers_of_its_own_which_sleep_while_idle_and_wake_for_work():
    step = warm(gram, 3)
    want = step({"x": X})["y"]

    def states():
        return sorted(
            path.read_text().rpartition(")")[2].split()[0]
            for path in Path("/proc/self/task").glob("*/stat")
        )

    def child():
        assert np.array_equal(step({"x": X})["y"], want)
        # The caller's task waits for the next, which only a helper can then take.
        libc, semaphore, table = ctypes.CDLL(None), (ctypes.c_int64 * 8)(), Table()
        libc.sem_init(semaphore, 0, 0)
        codes = (ctypes.cast(f, ctypes.c_void_p).value for f in (libc.sem_wait, libc.sem_post))
        tasks = [Task(code, ctypes.addressof(semaphore), 0, 1) for code in codes]
        thread_pool().add_stage(table, tasks, tasks, RuntimeError)
        for _ in range(3):
            while states() != ["R", "S", "S"]:
                time.sleep(0.01)
            table.runner()()

    in_a_fork(child)
    np.testing.assert_array_equal(step({"x": X})["y"], want)

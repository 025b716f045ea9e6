"""No GPU is needed: a child only shows which ones it would see."""

import os
from contextlib import closing

import pytest

from rlkit.process.child import Call
from rlkit.process.local import LocalLauncher
from rlkit.process.pool import Pool
from rlkit.process.resources import VISIBLE_GPUS, Resources
from rlkit.process.serving import Program, Server

was_inherited = False


class Witness(Server):
    def report(self):
        return os.environ.get(VISIBLE_GPUS), os.environ.get("OMP_NUM_THREADS"), was_inherited


def start(pool, **amounts):
    return pool.start(Program("the toy", Witness, resources=Resources(**amounts)))


@pytest.mark.parametrize(
    ("gpus", "count", "expected"),
    [
        (0.5, 2, [[0], [1], [0], [1]]),
        (0.4, 2, [[0], [1], [0], [1]]),
        (0.1, 1, [[0]] * 10),
        (2, 5, [[0, 1], [2, 3]]),
        (1, 0, []),
    ],
)
def test_children_take_the_least_used_gpus_until_none_has_room(gpus, count, expected):
    resources, taken = Resources(gpus=gpus, role="learner"), []
    for chosen in expected:
        shares = resources.choose_gpus(count, taken)
        assert list(shares) == chosen
        taken += shares.items()
    with pytest.raises(ValueError, match=f"learner_gpus={gpus} .* sees {count} GPUs"):
        resources.choose_gpus(count, taken)


def test_a_new_python_sees_its_own_gpu_and_threads_and_leaves_the_gpu_to_the_next(monkeypatch):
    monkeypatch.setenv(VISIBLE_GPUS, "5, 7")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setitem(globals(), "was_inherited", True)
    with closing(Pool(LocalLauncher(gpus=2))) as pool:
        first, second = start(pool, gpus=1), start(pool, gpus=1)
        with pytest.raises(ValueError, match="have taken 2"):
            start(pool, gpus=0.5)
        second.kill()
        calls = [each.submit(Call("report")) for each in (first, start(pool, cpus=3, gpus=1))]
        assert pool.results(calls) == [("5", "1", False), ("7", "3", False)]


@pytest.mark.parametrize(
    ("amounts", "message"),
    [
        ({"cpus": 0.5}, "worker_cpus=0.5 has no effect on this machine"),
        ({"cpus": 2}, "cannot be forked"),
        ({"cpus": -1}, "worker_cpus must be finite and at least 0"),
        ({"gpus": 1.5}, "fraction of one GPU or a whole number"),
    ],
)
def test_what_a_child_cannot_have_is_refused(amounts, message):
    with closing(Pool(LocalLauncher("fork"))) as pool, pytest.raises(ValueError, match=message):
        start(pool, **amounts)

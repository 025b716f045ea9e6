"""The supervisor that envs, rollout workers, evaluation and sweeps share."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from rlkit.process.child import Call, Lost
from rlkit.process.local import InterpreterLauncher, LocalLauncher
from rlkit.process.pool import Pool
from rlkit.process.serving import Program, Server
from rlkit.process.shipping import Packed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
ROOT = Path(__file__).parents[2]


def program(closed=None, **options):
    class Runner(Server):
        def run(self, function, *arguments):
            return function(*arguments)

        def close(self):
            if closed is not None:
                closed.touch()

    return Program("the toy", Runner, **options)


def ask(pool, child, function, *arguments):
    return pool.results([child.submit(Call("run", function, *arguments))])[0]


@pytest.fixture
def pool():
    with closing(Pool(LocalLauncher("fork"), grace=0.1)) as pool:
        yield pool


@pytest.mark.parametrize("launcher", [partial(LocalLauncher, "fork"), InterpreterLauncher])
def test_a_child_answers_warns_fails_and_closes(launcher, tmp_path):
    options = {"variables": {"TOY": "1"}, "shares_memory": True, "relays_warnings": True}
    with closing(Pool(launcher())) as pool:
        child = pool.start(program(tmp_path / "closed", **options))
        large = [np.arange(10_000) + shift for shift in range(3)]
        calls = [child.submit(Call("run", np.negative, each)) for each in large]
        assert np.array_equal(pool.results(calls), np.negative(large))
        assert ask(pool, child, os.getenv, "TOY") == "1"
        with pytest.warns(FutureWarning, match="The toy: mind"):
            ask(pool, child, warnings.warn, "mind", FutureWarning)
        with pytest.raises(ZeroDivisionError, match="Raised in the toy:\nTraceback"):
            ask(pool, child, lambda: 1 / 0)
        with pytest.raises(TypeError, match="must be picklable"):
            ask(pool, child, lambda: threading.Lock())
        pid = ask(pool, child, os.getpid)
    assert (tmp_path / "closed").exists() and not Path(f"/proc/{pid}").exists()


def test_a_message_that_cannot_be_unpickled_fails_its_call_alone(pool):
    class Broken:
        def __reduce__(self):
            return int, ("many",)

    child = pool.start(program())
    with pytest.raises(ValueError, match="While unpickling the run of the toy"):
        ask(pool, child, Broken)
    with pytest.raises(ValueError, match="Raised in the toy"):
        ask(pool, child, id, Broken())
    assert ask(pool, child, abs, -1) == 1


def test_a_death_is_noticed_although_a_grandchild_holds_the_pipe(pool):
    held, release = os.pipe()

    def die():
        os.close(release)
        if not os.fork():
            os.read(held, 1)
        os._exit(3)

    class Dying(Server):
        run = staticmethod(die)

    child = pool.start(Program("the toy", Dying))
    calls = [child.submit(Call("run")) for _ in range(2)]
    try:
        with pytest.raises(Lost, match="exit code 3"):
            pool.results(calls)
    finally:
        os.close(release)
        os.close(held)
    assert isinstance(calls[1].outcome, Lost)


@pytest.mark.parametrize("interrupts", [False, True])
def test_closing_ends_a_busy_child_and_may_first_let_it_save(interrupts, tmp_path):
    with closing(Pool(LocalLauncher("fork"), 60 if interrupts else 0.1, interrupts)) as pool:
        child = pool.start(program(tmp_path / "closed"))
        ask(pool, child, lambda: signal.signal(signal.SIGTERM, lambda *_: sys.exit()))
        child.submit(Call("run", time.sleep, 600))
    assert (tmp_path / "closed").exists() == interrupts
    assert not multiprocessing.active_children()


UNGUARDED = """
import os, signal, time
from rlkit.process.child import Call
from rlkit.process.local import InterpreterLauncher
from rlkit.process.pool import Pool
from rlkit.process.serving import Program, Server

class Sleeper(Server):
    pid, sleep = staticmethod(os.getpid), staticmethod(time.sleep)

pool = Pool(InterpreterLauncher())
child = pool.start(Program("the toy", Sleeper))
print(*pool.results([child.submit(Call("pid"))]), flush=True)
child.submit(Call("sleep", 600))
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_new_interpreter_needs_no_main_guard_and_ends_with_its_parent(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    # The child holds the output open, so this returns only once it has gone.
    done = subprocess.run([sys.executable, script], env=variables, capture_output=True, timeout=120)
    assert len(done.stdout.split()) == 1, done.stderr


def test_packed_code_refers_to_the_receivers_objects():
    mine, theirs = object(), object()
    packed = Packed({"held": [mine], "twice": lambda x: 2 * x}, lambda x: 0 if x is mine else None)
    opened = packed.open([theirs])
    assert opened["held"] == [theirs] and opened["twice"](2) == 4

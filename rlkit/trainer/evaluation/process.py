"""Runs evaluations in another process while training goes on.

The child is a plain subprocess, so the user's script needs no `__main__` guard. Messages are
pickles on its standard streams, between two processes of one run and never from a file.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from typing import Any

import cloudpickle

from rlkit import checkpoint
from rlkit.data import CollectStats
from rlkit.errors import EnvWorkerError
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.evaluator import Evaluation

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from rlkit.trainer.evaluation.process import serve; serve()"
)
_SECONDS_TO_EXIT = 1.0


class EvaluationProcess:
    """One evaluation at a time: `start`, then `result` once `is_ready` or to wait for it."""

    def __init__(self, evaluation: Evaluation, policy: Any) -> None:
        env = evaluation.env
        self._greeting = pickle.dumps(sys.path) + pickle.dumps(
            cloudpickle.dumps((evaluation, policy, _registration(env)))
        )
        # A session of its own keeps a Ctrl-C in the terminal from reaching it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._exchange = threading.Thread()
        self._reply: Any = None

    def start(self, policy: Any, callbacks: EvaluationCallbacks | None = None) -> None:
        """Evaluate the policy's present weights, with what its wrappers have learnt by now."""
        request = checkpoint.save(policy), policy.input_transforms, cloudpickle.dumps(callbacks)
        message = self._greeting + pickle.dumps(request)
        self._greeting, self._reply = b"", None
        # Writing blocks until the child has started up, which training should not wait for.
        self._exchange = threading.Thread(target=self._talk, args=(message,), daemon=True)
        self._exchange.start()

    def is_ready(self) -> bool:
        return not self._exchange.is_alive()

    def result(self) -> CollectStats:
        self._exchange.join()
        if self._reply is None:
            self.close()
            code = self._process.returncode
            cause = f"signal {-code}" if code < 0 else f"exit code {code}"
            raise EnvWorkerError(f"The evaluation process ended with {cause}.")
        stats, failure, notices = self._reply
        for notice in notices:
            warnings.warn(notice, stacklevel=2)
        if failure is not None:
            raise EnvWorkerError(f"Evaluation failed in its own process:\n{failure}")
        return stats

    def close(self) -> None:
        process = self._process
        if self._exchange.is_alive():
            process.kill()
            self._exchange.join(_SECONDS_TO_EXIT)
        if process.stdin is not None:
            with suppress(OSError):
                process.stdin.close()
        try:
            process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        if process.stdout is not None and not self._exchange.is_alive():
            process.stdout.close()

    def _talk(self, message: bytes) -> None:
        requests, replies = self._process.stdin, self._process.stdout
        if requests is not None and replies is not None:
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                requests.write(message)
                requests.flush()
                self._reply = pickle.load(replies)


def _registration(env: Any) -> Any:
    """What Gymnasium knows of an id, which the user's script may have registered itself."""
    import gymnasium

    return gymnasium.registry.get(env) if isinstance(env, str) else None


def serve() -> None:
    """The child's side."""
    import gymnasium

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # an env that prints must not write into the replies
    stream, sys.stdin = sys.stdin.buffer, open(os.devnull)  # noqa: SIM115
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(stream))
        os._exit(0)  # the parent has closed the pipe or died, maybe in mid-evaluation

    threading.Thread(target=listen, daemon=True).start()
    greeting, loaded = requests.get(), None
    while True:
        weights, transforms, callbacks = requests.get()
        stats = failure = None
        with warnings.catch_warnings(record=True) as notices:
            try:
                evaluation, policy, spec = loaded = loaded or pickle.loads(greeting)
                if spec is not None:
                    gymnasium.registry[spec.id] = spec
                checkpoint.read(weights).restore(policy)
                policy.input_transforms = transforms
                stats = evaluation.run(policy, callbacks=pickle.loads(callbacks))
            except Exception:
                failure = traceback.format_exc()
        pickle.dump((stats, failure, [str(notice.message) for notice in notices]), replies)
        replies.flush()

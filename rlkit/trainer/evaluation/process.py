"""Runs evaluations in another process while training goes on."""

from typing import Any

import gymnasium
import torch

from rlkit import checkpoint
from rlkit.data import CollectStats
from rlkit.errors import EnvWorkerError
from rlkit.policy.protocol import Trainable
from rlkit.process.child import Call, Lost
from rlkit.process.local import InterpreterLauncher
from rlkit.process.pool import Pool
from rlkit.process.serving import Program, Server
from rlkit.process.shipping import Failure, Packed
from rlkit.trainer.evaluation.callbacks import EvaluationCallbacks
from rlkit.trainer.evaluation.evaluator import Evaluation


class EvaluationProcess:
    """One evaluation at a time: `start`, then `result` once `is_ready` or to wait for it."""

    def __init__(self, evaluation: Evaluation, policy: Trainable) -> None:
        # The user's script may have registered the id itself.
        spec = gymnasium.registry.get(evaluation.env) if isinstance(evaluation.env, str) else None
        self._setup: Packed[Any] | None = Packed((evaluation, policy, spec))
        self._pool = Pool(InterpreterLauncher(), grace=1.0, interrupts=True)
        # Through shared memory, a request need not wait for the child to start up.
        self._child = self._pool.start(
            Program("the evaluation process", _Server, shares_memory=True, relays_warnings=True)
        )

    def start(self, policy: Trainable, callbacks: EvaluationCallbacks | None = None) -> None:
        """Evaluate the policy's present weights, with what its wrappers have learnt by now."""
        present = Packed((checkpoint.save(policy), policy.input_transforms, callbacks))
        self._call = self._child.submit(Call("evaluate", self._setup, present))
        self._setup = None

    def is_ready(self) -> bool:
        self._pool.poll(0.0)
        return not self._child.calls

    def result(self) -> CollectStats:
        """Raises `EnvWorkerError` if the evaluation raised, or its process died."""
        self._pool.wait([self._call])
        if isinstance(outcome := self._call.outcome, Lost):
            raise EnvWorkerError(f"The evaluation process {outcome}.")
        if isinstance(outcome, Failure):
            raise EnvWorkerError(f"Evaluation failed. {outcome.note}")
        return outcome

    def close(self) -> None:
        self._pool.close()


class _Server(Server):
    def __init__(self) -> None:
        torch.set_num_threads(1)  # the other cores are the learner's

    def evaluate(self, setup: Packed[Any] | None, present: Packed[Any]) -> CollectStats:
        if setup is not None:
            self._evaluation, self._policy, spec = setup.open()
            if spec is not None:
                gymnasium.registry[spec.id] = spec
        weights, transforms, callbacks = present.open()
        checkpoint.read(weights).restore(self._policy)
        self._policy.input_transforms = transforms
        return self._evaluation.run(self._policy, callbacks=callbacks)

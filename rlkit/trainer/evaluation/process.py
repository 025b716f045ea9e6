"""Runs evaluations in another process: while training goes on, or where the envs are."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rlkit import checkpoint
from rlkit.data import CollectStats
from rlkit.distributed.shipping import portable
from rlkit.distributed.site import LoneWorker, WorkerSite
from rlkit.distributed.weights import layout
from rlkit.errors import EnvWorkerError
from rlkit.multiagent import MultiAgentPolicy
from rlkit.multiagent.members import policy_on_cpu
from rlkit.policy.placement import available
from rlkit.policy.protocol import Trainable
from rlkit.process.child import Call, Lost
from rlkit.process.local import InterpreterLauncher
from rlkit.process.pool import Pool
from rlkit.process.serving import Program, Server
from rlkit.process.shipping import Failure, Packed
from rlkit.trainer.evaluation.evaluator import Evaluation


class EvaluationProcess:
    """Calls the methods of a copy of an `Evaluation`, in a child that starts at the first call.

    That is a worker at `site` or, with none, a new Python on this machine.
    """

    def __init__(self, evaluation: Evaluation, site: WorkerSite | None = None) -> None:
        self._evaluation, self._site = evaluation, site
        self._pool: Pool | None = None
        self._sent: list[object] = []
        """Tells the policy that the child has from one that its weights would not fit."""

    def start(self, method: str, policy: Trainable, *arguments: object, **keywords: object) -> Call:
        """With the policy's present weights, and what its wrappers have learnt by now."""
        (pool, unsent), evaluation = self._pool_for(policy), self._evaluation
        settings = Packed((evaluation, portable(evaluation.env)))
        present = checkpoint.save(policy), policy.input_transforms, arguments, keywords
        packed = Packed(present, lambda part: 0 if part is policy else None)
        return pool.children[0].submit(Call("play", method, settings, packed, unsent))

    def is_done(self, call: Call) -> bool:
        if self._pool is not None and not call.is_done:
            self._pool.poll(0.0)
        return call.is_done

    def wait(self, call: Call) -> Call:
        if self._pool is not None:
            self._pool.wait([call])
        return call

    def stats(self, call: Call) -> CollectStats:
        """Wait for them. Raises `EnvWorkerError` if the evaluation raised, or its process died."""
        if isinstance(outcome := self.wait(call).outcome, Lost):
            raise EnvWorkerError(f"The evaluation process {outcome}.")
        if isinstance(outcome, Failure):
            raise EnvWorkerError(f"Evaluation failed. {outcome.note}")
        return outcome

    def close(self) -> None:
        """End the child. The next call starts another."""
        pool, self._pool, self._sent = self._pool, None, []
        if pool is not None:
            pool.close()

    def _pool_for(self, policy: Any) -> tuple[Pool, Packed[Any] | None]:
        """Also the policy, if the child has yet to get it."""
        # Weights are sent as a checkpoint, but a new member or network may bring new code.
        is_set, pool, site = isinstance(policy, MultiAgentPolicy), self._pool, self._site
        version = [policy, policy.revision] if is_set else layout(policy)
        if pool is not None and not pool.is_closed:
            if version == self._sent:
                return pool, None
            pool.wait(list(pool.children[0].calls))
        self.close()
        if site is None:
            unsent, pool = Packed(policy), Pool(InterpreterLauncher(), grace=1.0, interrupts=True)
            self._pool = pool
            # Through shared memory, a request need not wait for the child to start up.
            options: dict[str, Any] = {"shares_memory": True, "relays_warnings": True}
            pool.start(Program("the evaluation process", _Server, **options))
        else:
            unsent, server = None, partial(_Server, site.resources.threads, site.device)
            pool = LoneWorker(site, "the evaluation worker", server, Packed(_on_cpu(policy)))
            self._pool = pool
            pool.wait(list(pool.children[0].calls))  # or a call would wait for the next poll
        self._sent = version
        return pool, unsent


class _Server(Server):
    def __init__(self, threads: int = 1, device: str | None = None) -> None:
        torch.set_num_threads(threads)  # the other cores are the learner's
        self._device = None if device is None else available(device)
        self._settings: Packed[Any] | None = None

    def set_up(self, policy: Packed[Any]) -> None:
        self._policy = policy.open()

    def play(
        self, method: str, settings: Packed[Any], present: Packed[Any], policy: Packed[Any] | None
    ) -> object:
        if policy is not None:
            self.set_up(policy)
        if settings != self._settings:
            self._follow(settings)
        weights, transforms, arguments, keywords = present.open([self._policy])
        checkpoint.read(weights).restore(self._policy)
        self._policy.input_transforms = transforms
        if self._device not in (None, self._policy.device):
            self._policy.device = self._device
        action = self._film if method == "film" else getattr(self._evaluation, method)
        return action(self._policy, *arguments, **keywords)

    def _follow(self, settings: Packed[Any]) -> None:
        """Take new settings, and keep the steps that have been compiled."""
        evaluation, find_env = settings.open()
        evaluation.env = find_env()
        if self._settings is None:
            self._evaluation: Evaluation = evaluation
        vars(self._evaluation).update(evaluation.settings())
        self._settings = settings

    def _film(
        self, policy: Trainable, suffix: str, *arguments: Any, **keywords: Any
    ) -> tuple[CollectStats, bytes]:
        """The video comes back as bytes, since the machines may share no folder."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "video" + suffix)
            return self._evaluation.film(policy, file, *arguments, **keywords), file.read_bytes()


def _on_cpu(policy: Any) -> object:
    """The policy or set itself, or a copy for a machine that may lack its device."""
    moved: object = policy_on_cpu(policy)
    if moved is not policy and isinstance(moved, MultiAgentPolicy):
        store = moved.roster
        store.members = {name: member.on_cpu() for name, member in store.members.items()}
        store.placement.pop("device", None)
    return moved

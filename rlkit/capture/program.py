"""One trace of a step, for one layout of inputs: its native code, and its check against eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.capture.expr import Unsupported
from rlkit.capture.guards import Guards, noting_reads
from rlkit.capture.lowering import Lowering
from rlkit.capture.snapshot import Snapshot
from rlkit.capture.trace import NeedsValues, Tracer, memory_of
from rlkit.capture.watcher import Watcher

FIRST_CHECKS = 3
CHECK_EVERY = 1000

Step = Callable[[Sequence[Tensor]], dict[str, Any]]


def map_tree(function: Callable[[Any], Any], tree: Any) -> dict[str, Any]:
    return {
        key: map_tree(function, value) if hasattr(value, "items") else function(value)
        for key, value in type(tree).items(tree)
    }


def _leaves(tree: dict[str, Any]) -> list[Any]:
    return [x for v in tree.values() for x in (_leaves(v) if isinstance(v, dict) else [v])]


def to_numpy(outputs: dict[str, Any]) -> dict[str, Any]:
    """A step's outputs as fresh arrays, and scalars as Python numbers."""

    def convert(value: Any) -> Any:
        tensor = torch.as_tensor(value).detach()
        return tensor.cpu().numpy().copy() if tensor.ndim else tensor.item()

    return map_tree(convert, outputs)


class Mismatch(Unsupported):
    """The check failed. The step has run eagerly in its place, with these outputs."""

    def __init__(self, reason: str, outputs: dict[str, Any]) -> None:
        super().__init__(reason)
        self.outputs = outputs


class Program:
    """Traces `step` without changing anything. If that fails, `declined` says why."""

    def __init__(
        self,
        step: Step,
        owner: nn.Module,
        arrays: Sequence[np.ndarray],
        sets_mode: bool = False,
        back_end: Callable[[dict[str, Tensor]], Tracer] = Lowering,
    ) -> None:
        self.calls, self._back_end = 0, back_end
        self._unguarded = {"training"} if sets_mode else set()
        self.declined: Unsupported | None = None
        self._step, self._owner, self.attributes = step, owner, vars(owner)
        self.inputs = [np.array(array, order="C") for array in arrays]
        names = [name for name, value in vars(owner).items() if type(value) is float]
        while True:
            try:
                self._trace(names)
                return
            except NeedsValues as needed:
                names = [name for name in names if name not in needed.names]
            except Unsupported as reason:
                self.declined = reason.with_traceback(None)
                return
            except Exception:
                if not names:
                    raise
                names = []  # the step may only work with true floats

    def _trace(self, names: list[str]) -> None:
        # The owner's floats are inputs, so that a schedule needs no new trace.
        self._cells = {n: torch.tensor(self.attributes[n], dtype=torch.float32) for n in names}
        self._keep_floats(names)
        tracer, random_state = self._back_end(self._cells), torch.get_rng_state()
        reads: dict[tuple[int, str], nn.Module] = {}
        try:
            with self._floats_as_tensors():
                snapshot, tensors = Snapshot(self._owner), self._tensors()
                try:
                    with noting_reads(reads), tracer.watching():
                        outputs = self._step(tensors)
                finally:
                    assigned = snapshot.undo(reads)
        finally:
            tracer.undo()
            torch.set_rng_state(random_state)
            reads = {key: module for key, module in reads.items() if key[1] not in self._unguarded}
            self.guards = Guards(self._owner, reads, set(names))
        self._keep_floats([name for name in names if (id(self._owner), name) in reads])
        whole = [t if t._base is None else t._base for t in tracer.external.values()]
        self.guards.watch(whole, tracer.escapes.differentiates)
        if tracer.failure:
            raise tracer.failure
        if self.guards.hooked:
            raise Unsupported(f"{self.guards.hooked} has a hook")
        if assigned:
            raise Unsupported(f"it changes `{assigned}` in Python; return the value instead")

        def output(value: Any) -> np.ndarray:
            tensor = torch.as_tensor(value)
            array: np.ndarray = torch.empty(tensor.shape, dtype=tensor.dtype).numpy()
            tracer.deliver(tensor, array)
            return array

        self.outputs = map_tree(output, outputs)
        self._fingerprint, self.draws = tracer.fingerprint, tracer.draws
        self._memory = {address: memory_of(tensor) for address, tensor in tracer.external.items()}
        changing = tracer.written() - {array.ctypes.data for array in self.inputs}
        self._state = [memory for address, memory in self._memory.items() if address in changing]
        self.executable = tracer.finish()

    def _tensors(self) -> list[Tensor]:
        """New for each run, since a step may change their shapes or ask for their gradients."""
        return [torch.from_numpy(array) for array in self.inputs]

    def _keep_floats(self, names: list[str]) -> None:
        self._cells = {name: self._cells[name] for name in names}
        self.floats = {name: cell.numpy() for name, cell in self._cells.items()}

    @contextmanager
    def _floats_as_tensors(self) -> Iterator[None]:
        values = {name: self.attributes[name] for name in self._cells}
        self.attributes.update(self._cells)
        try:
            yield
        finally:
            self.attributes.update(values)

    def outdated(self) -> str | None:
        """What has changed since the trace, if anything. Brings the owner's floats up to date."""
        for name, cell in self.floats.items():
            value = self.attributes.get(name)
            if not isinstance(value, float | int) or isinstance(value, bool):
                return f"`{name}`"
            cell[()] = value
        return self.guards.broken()

    def _fill(self, arrays: Sequence[np.ndarray]) -> None:
        for destination, array in zip(self.inputs, arrays, strict=True):
            destination[...] = array

    def run(self, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
        self._fill(arrays)
        for draw in self.draws:
            draw()
        self.executable.run()
        return map_tree(lambda array: array.copy() if array.ndim else array.item(), self.outputs)

    def _save(self) -> list[Tensor]:
        return [*(memory.clone() for memory in self._state), torch.get_rng_state()]

    def _restore(self, saved: list[Tensor]) -> None:
        for memory, values in zip(self._state, saved[:-1], strict=True):
            memory.copy_(values)
        torch.set_rng_state(saved[-1])

    def run_checked(self, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
        """The same results and effects as `run`, if eager PyTorch agrees with them."""
        before = self._save()
        outputs = self.run(arrays)
        after = self._save()
        self._restore(before)
        # The first check runs the step as `capture=False` does. Later ones compare operations too.
        expected = self._eager(arrays) if self.calls <= 1 else self._eager_as_traced(arrays)
        if not _agree(outputs, expected, before, after, self._save()):
            eager = self._save()
            # Rounding can tip a tie, at a maximum or a clip, either way. Nearby inputs cannot.
            if not any(self._agrees_nearby(arrays, before, seed) for seed in range(3)):
                self._restore(eager)
                raise Mismatch("its captured results differ from eager PyTorch's", expected)
        self._restore(after)
        return outputs

    def _eager(self, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
        self._fill(arrays)
        return to_numpy(self._step(self._tensors()))

    def _eager_as_traced(self, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
        self._fill(arrays)
        watcher, tensors = Watcher(), self._tensors()
        with self._floats_as_tensors(), watcher.watching():
            outputs = self._step(tensors)
        if watcher.fingerprint != self._fingerprint:
            raise Mismatch(
                "it depends on a value outside its modules, such as a global or a closure, that "
                "has changed. Calls since the last check used the old value. Keep such values as "
                "attributes of the policy",
                to_numpy(outputs),
            )
        return to_numpy(outputs)

    def _agrees_nearby(self, arrays: Sequence[np.ndarray], before: list[Tensor], seed: int) -> bool:
        rng = np.random.default_rng(seed)
        nearby = [
            a * rng.uniform(0.99, 1.01, a.shape) if a.dtype.kind == "f" else a for a in arrays
        ]
        self._restore(before)
        outputs, after = self.run(nearby), self._save()
        self._restore(before)
        return _agree(outputs, self._eager(nearby), before, after, self._save())


def _agree(
    outputs: dict[str, Any],
    expected: dict[str, Any],
    before: list[Tensor],
    after: list[Tensor],
    expected_after: list[Tensor],
) -> bool:
    if outputs.keys() != expected.keys():
        return False
    for got, want in zip(_leaves(outputs), _leaves(expected), strict=True):
        if np.array_equal(got, want):
            continue
        size = np.abs(np.nan_to_num(np.asarray(want, float), posinf=0, neginf=0))
        slack = 1e-4 * (1 + np.median(size)) if size.size else 0
        if np.shape(got) != size.shape or not np.allclose(got, want, 1e-3, slack, equal_nan=True):
            return False
    # Adam turns the rounding noise of a zero gradient into a real step, so weights are compared as
    # a whole, against the size of the update.
    floating = [tensor.is_floating_point() for tensor in after]
    for is_float, got, want in zip(floating, after, expected_after, strict=True):
        if not is_float and not torch.equal(got, want):
            return False
    if not any(floating):
        return True
    old, got, want = (
        torch.cat([t.cpu() for t in compress(tensors, floating)])
        .double()
        .nan_to_num(0, 1e30, -1e30)
        for tensors in (before, after, expected_after)
    )
    return bool((got - want).norm() <= 0.02 * (want - old).norm() + 1e-6 * want.norm())

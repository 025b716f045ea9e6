"""One step of acting, for one observation, as the compiler's statements."""

import sys
from collections.abc import Callable

import numpy as np
import torch

from rlkit.capture.backend import CpuBackend
from rlkit.capture.ir.expr import Unsupported
from rlkit.capture.ir.fusion import fuse
from rlkit.capture.ir.graph import Call, CostRule, Graph
from rlkit.capture.lower.lowering import Lowering
from rlkit.capture.noise import fill_of
from rlkit.capture.trace.recording import memory_of
from rlkit.exporting.c.validity import require_no_nan, require_valid
from rlkit.exporting.signature import Arrays, Port, Signature
from rlkit.exporting.step import Step

# There is no PyTorch to leave large operations to.
_COSTS = CostRule(
    max_convolution_multiply_adds=sys.maxsize, few_pairs=sys.maxsize, max_edges=sys.maxsize
)
_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64", "float16": "float32"}
_NOISE = {
    "uniform_": ("noise.uniform", "fresh random numbers, uniform in [0, 1)"),
    "normal_": ("noise.normal", "fresh random numbers, standard normal"),
}


def _widened(dtype: np.dtype) -> np.dtype:
    """A type that statements have, and that holds the values of `dtype`."""
    return np.dtype(_WIDER.get(dtype.name, dtype))


def _with_memory(ports: dict[str, Port]) -> dict[str, tuple[Port, np.ndarray]]:
    wide = {name: port._replace(dtype=_widened(port.dtype)) for name, port in ports.items()}
    return {name: (port, port.zeros(1)) for name, port in wide.items()}


class Program:
    """Traces `step` on the first row of `example`.

    Attributes:
        inputs: By name, each port with the memory that the statements read. `outputs` likewise.
        constants: All other memory that they read, by its address.

    Raises:
        Unsupported: If the step does what statements cannot express.
    """

    def __init__(self, step: Step, signature: Signature, example: Arrays) -> None:
        self.signature, self._backend = signature, CpuBackend(torch.device("cpu"), threads=1)
        self.inputs, self.outputs = _with_memory(signature.inputs), _with_memory(signature.outputs)
        for name, (_, memory) in self.inputs.items():
            memory[...] = example[name][:1]
        tracer = self._trace(step)
        self.statements = fuse(tracer.graph.statements)
        names = dict.fromkeys(f"`{s.name}`" for s in self.statements if isinstance(s, Call))
        if names:
            raise Unsupported(f"it calls {', '.join(names)} in a form that only PyTorch runs")
        if tracer.written() & tracer.external.keys():
            raise Unsupported("it changes a tensor that it keeps, and that is no part of `state`")
        self._draws = tracer.draws
        for draw in self._draws:
            self._add_noise(draw)
        self.constants = {at: memory_of(tensor).numpy() for at, tensor in tracer.external.items()}
        self._table = self._backend.schedule(self.statements).table

    def _trace(self, step: Step) -> Lowering:
        tracer = Lowering({}, Graph(_COSTS), self._backend.schedule)
        given = {name: torch.from_numpy(memory) for name, (_, memory) in self.inputs.items()}
        wanted = {name: torch.from_numpy(memory) for name, (_, memory) in self.outputs.items()}
        step.dtypes = [wanted[leaf.name].dtype for leaf in self.signature.actions.leaves]
        try:
            with torch.no_grad(), tracer.watching():
                require_valid(self.signature, given)
                # Copies, since a user's module may write to its input. Fusion removes them.
                results = step({name: tensor.clone() for name, tensor in given.items()})
                results = {name: results[name].to(like.dtype) for name, like in wanted.items()}
                require_no_nan(results)
        finally:
            tracer.undo()
        if tracer.failure:
            raise tracer.failure
        for name, (_, memory) in self.outputs.items():
            if (shape := tuple(results[name].shape)) != memory.shape:
                raise Unsupported(f"its {name} has the shape {shape}, not {memory.shape}")
            tracer.deliver(results[name], memory)
        return tracer

    def _add_noise(self, draw: Callable[..., object]) -> None:
        """C has no generator worth the name, so exploration's noise is an input."""
        noise, method, args = fill_of(draw) or (None, "", ())
        name, meaning = _NOISE.get(method, ("", ""))
        if noise is None or args or not name or name in self.inputs or not self.signature.explore:
            raise Unsupported("it draws noise of its own")
        if noise.shape[:1] != (1,):
            raise Unsupported("it draws noise of its own, with no axis of rows")
        memory = noise.numpy()
        self.inputs[name] = Port(memory.shape[1:], memory.dtype, meaning), memory

    def run(self, inputs: Arrays) -> Arrays:
        """The statements' results for each row, from rlkit's own kernels and no C compiler."""
        count, table = len(next(iter(inputs.values()))), self._table
        outputs = {name: port.zeros(count) for name, port in self.signature.outputs.items()}
        for row in range(count):
            for name in self.signature.inputs:
                self.inputs[name][1][0] = inputs[name][row]
            for draw in self._draws:
                draw()
            table.raise_error(table.runner()())
            for name, values in outputs.items():
                values[row] = self.outputs[name][1][0]
        return outputs

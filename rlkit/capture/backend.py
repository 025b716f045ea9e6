"""`Backend`: what one kind of device decides about a step."""

from itertools import chain

import torch
from torch import Tensor, nn

from rlkit.capture.cpu.executable import link
from rlkit.capture.cpu.products import lay_out
from rlkit.capture.cuda.driver import CudaGraphs
from rlkit.capture.cuda.tape import TapeRecorder
from rlkit.capture.ir.epilogues import attach
from rlkit.capture.ir.fusion import fuse
from rlkit.capture.ir.graph import CostRule, Graph, Statement
from rlkit.capture.lower.lowering import Lowering
from rlkit.capture.trace.recording import Replay, Tracer


class Backend:
    """The cost rule, threads and scheduling of a device. All are fixed rules, never timings.

    This base class serves the devices on which steps only run eagerly.
    """

    compiles = False
    single_thread_work = 20_000_000
    """Parameters times rows below which more threads make an eager step slower."""
    trace_threads = 1
    """PyTorch's threads while a step is traced or checked."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def eager_threads(self, owner: nn.Module, rows: int) -> int | None:
        """PyTorch's threads for an eager step on so many rows. None keeps its own setting."""
        weights = sum(p.numel() for p in owner.parameters() if not nn.parameter.is_lazy(p))
        return 1 if rows * weights < self.single_thread_work else None

    def tracer(self, floats: dict[str, Tensor]) -> Tracer:
        """What records one run of a step whose inputs include these floats."""
        raise NotImplementedError


class CpuBackend(Backend):
    """Native kernels, run in order on one thread."""

    compiles = True
    costs = CostRule()

    def tracer(self, floats: dict[str, Tensor]) -> Tracer:
        return Lowering(floats, Graph(self.costs), self.schedule)

    def schedule(self, statements: list[Statement]) -> Replay:
        """Merge a step's statements into kernels, and put those in a table."""
        return link(attach(lay_out(fuse(statements))))


class CudaBackend(Backend):
    """PyTorch's own kernels, replayed as CUDA graphs."""

    compiles = True

    def tracer(self, floats: dict[str, Tensor]) -> Tracer:
        return TapeRecorder(floats, CudaGraphs(self.device))


BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_of(owner: nn.Module) -> Backend:
    """That of the device on which a module's state lives."""
    first = next(chain(owner.parameters(), owner.buffers()), None)
    device = torch.device("cpu") if first is None else first.device
    return BACKENDS.get(device.type, Backend)(device)

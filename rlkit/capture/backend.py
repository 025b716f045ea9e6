"""`Backend`: what one kind of device decides about a step."""

from itertools import chain

import torch
from torch import Tensor, nn

from rlkit.capture.cpu.executable import Threads, link
from rlkit.capture.cpu.processor import host
from rlkit.capture.cpu.products import lay_out
from rlkit.capture.cpu.stages import in_blocks
from rlkit.capture.cpu.sums import join_products
from rlkit.capture.cuda.driver import CudaGraphs
from rlkit.capture.cuda.tape import TapeRecorder
from rlkit.capture.ir.epilogues import attach
from rlkit.capture.ir.fusion import fuse
from rlkit.capture.ir.graph import CostRule, Graph, Statement
from rlkit.capture.ir.narrowing import narrow_products
from rlkit.capture.lower.lowering import Lowering
from rlkit.capture.trace.recording import Replay, Tracer
from rlkit.process.cores import usable_cores
from rlkit.process.local import spare_cores


class Backend:
    """The cost rule, threads and scheduling of a device. No timing ever decides a result.

    This base class serves the devices on which steps only run eagerly.

    Args:
        threads: The most that a step may use. By default, PyTorch's setting.
    """

    compiles = False
    single_thread_work = 20_000_000
    """Parameters times rows below which more threads make an eager step slower."""
    trace_threads = 1
    """PyTorch's threads while a step is traced or checked."""

    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        self.device, self.threads = device, threads
        self.torch_threads = threads or min(torch.get_num_threads(), usable_cores())
        """For PyTorch's own large operations, whose rounding can depend on it."""

    def eager_threads(self, owner: nn.Module, rows: int) -> int | None:
        """PyTorch's threads for an eager step on so many rows. None keeps its own setting."""
        weights = sum(p.numel() for p in owner.parameters() if not nn.parameter.is_lazy(p))
        if self.threads is None and rows * weights < self.single_thread_work:
            return 1
        return self.threads or (
            usable_cores() if self.torch_threads < torch.get_num_threads() else None
        )

    def tracer(self, floats: dict[str, Tensor]) -> Tracer:
        """What records one run of a step whose inputs include these floats."""
        raise NotImplementedError


class CpuBackend(Backend):
    """Native kernels, whose results are the same on any number of threads."""

    compiles = True
    costs = CostRule()

    def tracer(self, floats: dict[str, Tensor]) -> Tracer:
        return Lowering(floats, Graph(self.costs), self.schedule)

    def schedule(self, statements: list[Statement]) -> Replay:
        """Merge a step's statements into kernels, and put those in a table."""
        fused = narrow_products(fuse(join_products(statements)))
        merged = attach(lay_out(in_blocks(fused), host()))
        given = self.threads
        setting = (lambda: given) if given else torch.get_num_threads
        return link(merged, host(), Threads(setting, self.native_threads, self.torch_threads))

    def native_threads(self) -> int:
        """The most that kernels may use now."""
        wanted = self.threads or torch.get_num_threads()
        return 1 if wanted == 1 else min(wanted, spare_cores())


class CudaBackend(Backend):
    """PyTorch's own kernels, replayed as CUDA graphs."""

    compiles = True

    def tracer(self, floats: dict[str, Tensor]) -> Tracer:
        return TapeRecorder(floats, CudaGraphs(self.device))


BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_on(device: torch.device, threads: int | None = None) -> Backend:
    return BACKENDS.get(device.type, Backend)(device, threads)


def backend_of(owner: nn.Module, threads: int | None = None) -> Backend:
    """That of the device on which a module's state lives."""
    first = next(chain(owner.parameters(), owner.buffers()), None)
    return backend_on(torch.device("cpu") if first is None else first.device, threads)


def lacks_optimizer_state(owner: nn.Module) -> bool:
    """Whether one of its modules holds a `torch.optim` optimiser that has yet to make its state."""
    held = (value for module in owner.modules() for value in vars(module).values())
    return any(
        not each.state and (type(each) is not torch.optim.SGD or each.defaults["momentum"])
        for each in held
        if isinstance(each, torch.optim.Optimizer)
    )

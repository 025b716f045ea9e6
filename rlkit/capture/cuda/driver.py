"""All that replaying a tape asks of CUDA: graphs, and copies through pinned memory."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from rlkit._garbage import without_collection
from rlkit.capture.ir.expr import Unsupported


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        gc.collect()  # outdated traces are cycles, and hold their graphs' memory until this
        # The graphs of one step run in the order of their recording, so they can share memory.
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """What launches the kernels that `work` asks for. Recording runs none of them."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as one that samples, may go on using the device.
        recording = torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local")
        try:
            # A collection could free an old graph or a tensor, which CUDA forbids while it records.
            with torch.cuda.device(self.device), without_collection(), recording:
                work()
        except RuntimeError as error:
            raise Unsupported(f"CUDA cannot record it ({str(error).splitlines()[0]})") from error
        return graph.replay

    def pinned_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

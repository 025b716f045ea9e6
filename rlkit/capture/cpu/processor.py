"""`Processor`: what the kernels are written and compiled for."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm
import torch


@dataclass(frozen=True)
class Processor:
    """In LLVM's terms. `features` is a list such as "+avx2,-avx512f"."""

    triple: str
    name: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        """16 is what SSE and Arm's NEON have."""
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @property
    def registers(self) -> int:
        """How many vectors it holds."""
        return 16 if self.triple.startswith("x86") and not self._has("avx512f") else 32

    def lanes(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


@functools.cache
def host() -> Processor:
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

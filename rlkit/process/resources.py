"""The CPUs and GPUs of one child, and how the GPUs of this machine are shared out."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass

from rlkit.checks import check_number

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Resources:
    """What one child may use. Ray reserves it; on this machine it sets threads and visible GPUs.

    Raises:
        TypeError, ValueError: An amount is not a number, is negative, or is a broken number of
            GPUs above one.
    """

    cpus: float = 1
    gpus: float = 0
    role: str = "worker"
    """Users give the amounts as `ROLE_cpus` and `ROLE_gpus`."""

    def __post_init__(self) -> None:
        check_number(f"{self.role}_cpus", self.cpus, 0)
        if check_number(f"{self.role}_gpus", self.gpus, 0) > 1 and self.gpus % 1:
            raise ValueError(
                f"{self.role}_gpus must be a fraction of one GPU or a whole number, not "
                f"{self.gpus}."
            )

    @property
    def threads(self) -> int:
        """For PyTorch and OpenMP: one for each whole CPU, and at least one."""
        return max(1, int(self.cpus))

    def check_local(self) -> None:
        """Raises `ValueError` if only a cluster could honour these amounts."""
        if self.cpus != self.threads:
            raise ValueError(
                f"{self.role}_cpus={self.cpus:g} has no effect on this machine, which reserves no "
                f"cores: any number of {self.role}s share them. Give a whole number of threads, "
                "or add backend='ray'."
            )

    def choose_gpus(
        self, count: int, taken: Iterable[tuple[int, float]], first: int = 0
    ) -> dict[int, float]:
        """The share to take of each of the least used among `count` GPUs.

        Args:
            taken: Each GPU that a child uses, with its share of that one.
            first: Of those that are equally used, the first to take, counting round.

        Raises:
            ValueError: Too few have room.
        """
        free = [1.0] * count
        for gpu, used in taken:
            free[gpu] -= used
        share, wanted = min(self.gpus, 1), math.ceil(self.gpus)
        # Ten shares of 0.1 must fit, however their sum rounds.
        roomy = [gpu for gpu in range(count) if free[gpu] > share - 1e-9]
        if len(roomy) < wanted:
            raise ValueError(
                f"{self.role}_gpus={self.gpus:g} for each {self.role} is more than there is: this "
                f"process sees {count} GPUs, of which other {self.role}s have taken "
                f"{count - sum(free):g}. Ask for less, such as a fraction, or add backend='ray'."
            )
        roomy.sort(key=lambda gpu: (-free[gpu], (gpu - first) % count))
        return dict.fromkeys(roomy[:wanted], share)

    def variables(self, gpus: Iterable[int]) -> dict[str, str]:
        """What holds a local child to its threads, and to these of the GPUs that we see."""
        found = {"OMP_NUM_THREADS": str(self.threads)} if self.threads > 1 else {}
        if self.gpus:
            ours = os.environ.get(VISIBLE_GPUS)
            names = (ours.split(",")[gpu].strip() if ours else str(gpu) for gpu in gpus)
            found[VISIBLE_GPUS] = ",".join(names)
        return found

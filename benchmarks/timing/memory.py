"""`python -m timing.memory FILE`: resident memory per stored transition."""

import ctypes
import gc
import os
import sys
import weakref
from pathlib import Path

import rlkit
from timing import results

# By row: the env, and pairs of the number of envs and the buffer's size.
CASES = {
    "CartPole": ("envpool:CartPole-v1", [(64, 100_000), (640, 100_000), (64, 1_000_000)]),
    "Pong": ("envpool:Pong-v5", [(4, 20_000)]),
    "Breakout": ("envpool:Breakout-v5", [(4, 20_000)]),  # short lives, so many final frames
}


def resident() -> int:
    """Bytes, without those that the allocator only holds for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def bytes_per_transition(env: str, num_envs: int, size: int) -> float:
    """What the process gives back with the buffer of DQN's preset, full of random play."""
    with rlkit.train("dqn", env, steps=0, seed=0, num_envs=num_envs, buffer_size=size) as trainer:
        collector = trainer.collector
        collector.collect(n_step=size, random=True)
        stored, full = len(collector.buffer), resident()
        buffer, collector.buffer = weakref.ref(collector.buffer), None
        freed = full - resident()
        if buffer() is not None:
            raise RuntimeError("Something still holds the buffer, so its memory was not counted.")
        return freed / stored


def main(path: Path) -> None:
    for row, (env, sizes) in CASES.items():
        figures = {
            f"{num_envs} envs, {size:,} slots": {"bytes": bytes_per_transition(env, num_envs, size)}
            for num_envs, size in sizes
        }
        results.merge(path, row, figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

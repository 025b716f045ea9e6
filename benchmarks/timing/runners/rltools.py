"""RLtools through its Python interface: compiled for these sizes, with OpenBLAS, not evaluating."""

import ctypes.util
import re
import sys
import tempfile
from typing import Any

import gymnasium
import numpy as np

from timing import workloads as w
from timing.runners import Job

PACKAGES = ("rltools", "gymnasium", "numpy")
_PROBES = 50
_NOTE = (
    "it shows only its actor and has no counter, so gradient steps are counted before the timing, "
    "by how often the actor changes"
)


class _Counted(gymnasium.wrappers.RescaleAction):
    """RLtools needs actions in [-1, 1]."""

    steps = 0

    def action(self, action: np.ndarray) -> np.ndarray:
        _Counted.steps += 1
        return self.func(action)


def _make_env(name: str) -> gymnasium.Env:
    env = _Counted(gymnasium.make(name), np.float32(-1), np.float32(1))
    env.reset(seed=0)
    return env


def _probe_updates(state: Any) -> float:
    obs = np.float32([0.6, 0.8, 0.1])
    actions = [state.action(obs).item()]
    for _ in range(_PROBES):
        state.step()
        actions.append(state.action(obs).item())
    return np.count_nonzero(np.diff(actions)) / _PROBES


def _count_weights(state: Any, width: int) -> int:
    arrays = re.findall(r"memory\[\] = \{(.*?)\}", state.export_policy())
    actor = sum(len(array.split(",")) for array in arrays)
    # A critic is given the actor's sizes. It has one input more, and one output fewer.
    critic = actor + width - (width + 1)
    return actor + 2 * critic + 1


def build(workload: w.Workload, variant: str) -> Job:
    if not ctypes.util.find_library("openblas"):
        sys.exit("RLtools is ten times slower without OpenBLAS. Run: apt install libopenblas-dev")
    tempfile.tempdir = sys.prefix  # where it keeps what it has compiled
    import rltools

    (width,) = set(workload.hidden)
    sizes = {
        "BATCH_SIZE": workload.batch_size,
        "HIDDEN_DIM": width,
        "NUM_LAYERS": len(workload.hidden) + 1,
        "TRAINING_INTERVAL": workload.train_every,
    }
    state = rltools.SAC(
        lambda: _make_env(workload.env),
        enable_evaluation=False,
        GAMMA=w.GAMMA,
        OPTIMIZER_ALPHA=w.LR,
        CRITIC_POLYAK=1 - w.TAU,
        ALPHA=1.0,
        N_WARMUP_STEPS=w.LEARNING_STARTS,
        REPLAY_BUFFER_CAP=w.BUFFER_SIZE,
        STEP_LIMIT=10**9,
        **{f"{net}_{name}": size for net in ("ACTOR", "CRITIC") for name, size in sizes.items()},
    ).State(0)
    for _ in range(w.LEARNING_STARTS):
        state.step()
    updates_per_step = _probe_updates(state)

    def advance() -> None:
        for _ in range(workload.chunk):
            state.step()

    return Job(
        advance,
        work=lambda: _Counted.steps,
        updates=lambda: round((_Counted.steps - w.LEARNING_STARTS) * updates_per_step),
        parameters=_count_weights(state, width),
        note=lambda: _NOTE,
    )

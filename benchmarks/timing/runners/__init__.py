"""One module per library, each with `build(workload, variant) -> Job` and its `PACKAGES`."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Job(NamedTuple):
    """A workload, set up in one library. Counts are read from the library, never assumed."""

    advance: Callable[[], Any]
    """Do the next chunk of work."""
    work: Callable[[], int]
    """Env steps so far, or calls of a buffer."""
    updates: Callable[[], int] = lambda: 0
    parameters: int = 0
    note: Callable[[], str] = lambda: ""
    close: Callable[[], Any] = lambda: None


def repeat(call: Callable[[], Any], times: int, worth: int = 1) -> Job:
    """A job of plain calls, each of which counts as `worth`."""
    done = 0

    def advance() -> None:
        nonlocal done
        for _ in range(times):
            call()
        done += times * worth

    return Job(advance, lambda: done)


def make_pool(env: str, num_envs: int) -> Any:
    import envpool

    return envpool.make_gymnasium(env, num_envs=num_envs, seed=0, num_threads=1)


def adam_steps(optimizer: Any) -> int:
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


def count_weights(*optimizers: Any) -> int:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return sum(weights.numel() for weights in {p for group in groups for p in group["params"]})

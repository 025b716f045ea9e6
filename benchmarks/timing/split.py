"""Where rlkit's time goes: a timer interrupts the job, and each stack counts for one part."""

import signal
from collections import Counter
from time import perf_counter
from types import FrameType
from typing import Any

from timing.runners import Job

PARTS = ("env", "acting", "storing", "sampling", "updating", "other")
_INTERVAL = 0.00197
_UPDATING = ("policy/learner.py", "policy/replay.py", "policy/rollouts.py")
_SAMPLING = ("data/sampling/", "data/buffers/")
_STORING = ("data/collect/writer.py", "data/collect/recorder.py", "data/buffers/")


def part_of(files: str) -> str:
    """`files` holds the paths of a stack's frames, from the package `rlkit` on, innermost first."""
    if any(name in files for name in _UPDATING):
        is_sampling = "capture/" not in files and any(name in files for name in _SAMPLING)
        return "sampling" if is_sampling else "updating"
    if "env/" in files:
        return "env"
    if "policy/" in files or "capture/" in files:
        return "acting"
    return "storing" if any(name in files for name in _STORING) else "other"


def _files(frame: FrameType | None, package: str) -> str:
    paths = []
    while frame is not None:
        if (path := frame.f_code.co_filename).startswith(package):
            paths.append(path[len(package) :])
        frame = frame.f_back
    return " ".join(paths)


def profile(job: Job, package: str, seconds: float) -> dict[str, Any]:
    """The share of each part, and that of arithmetic: native calls of steps, or eager steps."""
    stacks: Counter[str] = Counter()
    counted = 0

    def sample(number: int, frame: FrameType | None) -> None:
        # Python handles a signal only after a native call returns, so a long call counts for
        # every tick of the timer that it spanned.
        nonlocal counted
        before, counted = counted, int((perf_counter() - start) / _INTERVAL)
        stacks[_files(frame, package)] += counted - before

    signal.signal(signal.SIGALRM, sample)
    work, start = job.work(), perf_counter()
    signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)
    while perf_counter() - start < seconds:
        job.advance()
    signal.setitimer(signal.ITIMER_REAL, 0)
    rate = (job.work() - work) / (perf_counter() - start)
    is_eager = "is eager" in job.note()
    ticks = dict.fromkeys((*PARTS, "arithmetic"), 0)
    for files, count in stacks.items():
        ticks[part_of(files)] += count
        ticks["arithmetic"] += count * (
            "capture/step.py" in files if is_eager else files.startswith("/capture/bound.py")
        )
    return {"rate": rate, "shares": {name: round(n / counted, 4) for name, n in ticks.items()}}

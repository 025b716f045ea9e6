"""`python -m timing.long_run FILE`: memory and time per step through a run of 10M steps."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

from timing import results
from timing.memory import resident
from timing.runners.rlkit import make_trainer
from timing.workloads import ROWS

ROW = "ppo-64"
STEPS = 10_000_000
EVERY = 250_000  # between evaluations, and between checkpoints


def main(path: Path) -> None:
    tenths = []
    with (
        TemporaryDirectory() as folder,
        make_trainer(ROWS[ROW], run_dir=folder, eval_every=EVERY, checkpoint_every=EVERY) as run,
    ):
        for steps in range(STEPS // 10, STEPS + 1, STEPS // 10):
            before, cpu = run.env_steps, process_time()
            run.run(steps=steps)
            tenths.append(
                {
                    "steps": steps,
                    "cpu_per_step": (process_time() - cpu) / (run.env_steps - before),
                    "resident": resident(),
                    "load": round(os.getloadavg()[0], 1),
                }
            )
    results.merge(path, ROW, {"rlkit": {"tenths": tenths}})


if __name__ == "__main__":
    main(Path(sys.argv[1]))

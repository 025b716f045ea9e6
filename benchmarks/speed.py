"""Time rlkit beside Stable-Baselines3, SBX and Tianshou. Linux only; use a quiet machine.

Every library gets the same env, network, batch size and number of gradient steps, which is checked
by counting. Each runs in its own process, and they take turns on one core with one thread. Warm-up
is left out, and start-up has rows of its own. The peers are installed under .peers/ on first use.
"""

import argparse
import sys
from pathlib import Path
from time import perf_counter

from timing import report, results
from timing.measure import measure
from timing.process import BenchmarkError
from timing.venvs import python_for
from timing.workloads import WORKLOADS

FIRST_STEP = "first-step"


def parse() -> argparse.Namespace:
    entrants = list(dict.fromkeys(e for workload in WORKLOADS.values() for e in workload.entrants))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="ROW",
        choices=[*WORKLOADS, FIRST_STEP],
        default=list(WORKLOADS),
        help=f"of {', '.join(WORKLOADS)}; {FIRST_STEP} is every row with a first-step target",
    )
    parser.add_argument(
        "--libraries",
        nargs="+",
        metavar="NAME",
        choices=entrants,
        default=entrants,
        help=f"of {', '.join(entrants)}; the others keep their earlier figures",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns for each library (5)")
    parser.add_argument("--seconds", type=float, help="the least length of a turn (1.5)")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(__file__).parent / "results" / "speed.json",
        help="the file that figures are merged into (benchmarks/results/speed.json)",
    )
    parser.add_argument("--report", action="store_true", help="only print the saved figures")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not (arguments.seconds is None or arguments.seconds > 0):
        parser.error("--rounds and --seconds must be positive")
    return arguments


def main() -> int:
    arguments = parse()
    rows = [
        row
        for row, workload in WORKLOADS.items()
        if row in arguments.only or (FIRST_STEP in arguments.only and workload.first_step)
    ]
    plan = {
        row: entrants
        for row in ([] if arguments.report else rows)
        if (entrants := [e for e in WORKLOADS[row].entrants if e in arguments.libraries])
    }
    for entrant in {entrant for entrants in plan.values() for entrant in entrants}:
        python_for(entrant)  # so that nothing is installed during a timing
    status = 0
    for row, entrants in plan.items():
        began = perf_counter()
        try:
            figures = measure(WORKLOADS[row], entrants, arguments.rounds, arguments.seconds)
        except BenchmarkError as error:
            print(f"{row} failed: {error}", file=sys.stderr)
            rows.remove(row)  # or its earlier figures would pass for new ones
            status = 1
        else:
            results.merge(arguments.results, row, figures)
            print(f"{row} took {perf_counter() - began:.0f} s.", file=sys.stderr)
    saved = results.read(arguments.results)
    if not saved.keys() & rows:
        print("There are no figures for these rows and libraries.", file=sys.stderr)
        return 1
    print(report.table(saved, rows))
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Time rlkit beside Stable-Baselines3, SBX, Tianshou, rejax and RLtools, on a quiet Linux machine.

    python benchmarks/speed.py                    every part, and then the docs
    python benchmarks/speed.py rows --only dqn    one workload

rows      the workloads beside the peers, and beside their envs and arithmetic alone
tensor    some of them on tensor envs, beside rejax
rich      an env with infos, a Dict observation and a mask, beside the same env plain
sizes     three of them at other widths and batch sizes
updates   every algorithm's update, captured and eager
compiling updates written with torch.optim, through rlkit.compile and eager
growth    time per step with ten times the envs, or the buffer
memory    bytes per stored transition
long-run  memory and time per step through 10M steps
solve     time to solve four tasks; it goes on from the seeds that are saved
docs      rewrite the tables and the chart of docs/speed.md and README.md from the results

The peers are installed under .peers/ on first use. docs/speed.md has the method.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

from command_line import add_names, make_parser
from timing import pages, results, solving
from timing.measure import measure
from timing.process import BenchmarkError, output_of
from timing.tasks import TASKS
from timing.venvs import python_for
from timing.workloads import RESIZED, RICH, ROWS, TENSOR, WORKLOADS

IN_ROUNDS = ("updates", "compiling", "growth")
PARTS = ("rows", "tensor", "rich", "sizes", *IN_ROUNDS, "memory", "long-run", "solve", "docs")
CHOOSABLE = {"rows": ROWS, "tensor": TENSOR, "rich": RICH, "sizes": RESIZED, "solve": TASKS}


def parse() -> argparse.Namespace:
    rows = WORKLOADS | TASKS
    entrants = list(dict.fromkeys(entrant for row in rows.values() for entrant in row.entrants))
    parser = make_parser(__doc__)
    add_names(parser, "part", PARTS)
    parser.add_argument(
        "--only", nargs="+", metavar="ROW", choices=list(rows), help=f"of {', '.join(rows)}"
    )
    parser.add_argument(
        "--libraries",
        nargs="+",
        metavar="NAME",
        choices=entrants,
        default=entrants,
        help=f"of {', '.join(entrants)}; the others keep their earlier figures",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns for each entrant (5)")
    parser.add_argument("--seconds", type=float, help="the least length of a turn of a workload")
    parser.add_argument("--again", action="store_true", help="solve saved seeds anew")
    parser.add_argument(
        "--results",
        type=Path,
        default=results.FOLDER,
        help="the folder that figures are merged into (benchmarks/results/speed)",
    )
    parser.add_argument("--report", action="store_true", help="only print the saved figures")
    arguments = parser.parse_args()
    if any(value is not None and value <= 0 for value in (arguments.rounds, arguments.seconds)):
        parser.error("--rounds and --seconds must be positive")
    if arguments.only:
        holding = [part for part, held in CHOOSABLE.items() if held.keys() & arguments.only]
        if stray := [part for part in holding if part not in (arguments.parts or holding)]:
            parser.error(f"--only names a row of the part {stray[0]!r}; name that part too")
        arguments.parts = arguments.parts or holding
    arguments.parts = [part for part in PARTS if part in (arguments.parts or PARTS)]
    arguments.only = arguments.only or list(rows)
    arguments.results = arguments.results.resolve()
    return arguments


def time_row(row: str, entrants: list[str], arguments: argparse.Namespace) -> None:
    figures = measure(WORKLOADS[row], entrants, arguments.rounds, arguments.seconds)
    results.merge(arguments.results / "rows.json", row, figures)


def write_docs(folder: Path) -> None:
    for path, text in pages.render(folder).items():
        path.write_text(text, "utf-8")


def plan(part: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[], object]]]:
    path = arguments.results / f"{part}.json"
    if part == "docs":
        yield part, partial(write_docs, arguments.results)
    elif part not in CHOOSABLE:
        command = [sys.executable, "-m", f"timing.{part.replace('-', '_')}", str(path)]
        command += [str(arguments.rounds)] * (part in IN_ROUNDS)
        yield part, partial(output_of, command, [max(os.sched_getaffinity(0))])
    for name, row in CHOOSABLE.get(part, {}).items():
        entrants = [entrant for entrant in row.entrants if entrant in arguments.libraries]
        if name in arguments.only and entrants:
            for entrant in entrants:
                python_for(entrant)
            if part == "solve":
                yield name, partial(solving.run, path, row, entrants, arguments.again)
            else:
                yield name, partial(time_row, name, entrants, arguments)


def main() -> int:
    arguments, failed = parse(), []
    # The whole plan comes first, so that nothing is installed during a timing.
    jobs = [] if arguments.report else [j for p in arguments.parts for j in plan(p, arguments)]
    for name, job in jobs:
        began = perf_counter()
        try:
            job()
        except BenchmarkError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
        else:
            print(f"{name} took {perf_counter() - began:.0f} s.", file=sys.stderr)
    for name in pages.TABLES:
        if ("rows" if name in ("limits", "cores") else name) in arguments.parts:
            print(f"{pages.table(name, arguments.results)}\n")
    if failed:
        print(f"{', '.join(failed)} failed. Any figures for them are older.", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

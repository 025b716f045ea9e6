"""The command line `run|table|docs` of a benchmark whose rows each have a file of results."""

import fnmatch
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from command_line import make_parser, resumable


def run_rows(
    description: str,
    rows: Sequence[Any],
    run: Callable[..., None],
    table: Callable[[Sequence[Any], Path], str],
    write_docs: Callable[[Sequence[Any], Path], None],
    **folders: Path,
) -> None:
    """Do as the command line says with the rows that it names, and print their table.

    Each of `folders`, among which is `results`, is a flag's default and a keyword of `run`.
    """
    parser = make_parser(description)
    parser.add_argument("command", choices=["run", "table", "docs"])
    parser.add_argument("rows", nargs="*", help="algorithms, or patterns of the rows' names")
    for name, default in folders.items():
        parser.add_argument(f"--{name}", type=Path, default=default)
    options = parser.parse_args()
    chosen = _select(rows, options.rows, parser.error)
    with resumable():
        for row in chosen if options.command == "run" else ():
            run(row, **{name: getattr(options, name) for name in folders})
    if options.command == "docs":
        write_docs(chosen, options.results)
    print(table(chosen, options.results))


def _select(rows: Sequence[Any], patterns: Sequence[str], fail: Callable[[str], Any]) -> list[Any]:
    """The rows of those algorithms, or with names like those; all if none is asked for."""
    chosen = [] if patterns else list(rows)
    for pattern in patterns:
        found = [r for r in rows if pattern == r.algorithm or fnmatch.fnmatch(r.name, pattern)]
        if not found:
            fail(f"no row matches {pattern!r}; there are {', '.join(r.name for r in rows)}")
        chosen += [row for row in found if row not in chosen]
    return chosen

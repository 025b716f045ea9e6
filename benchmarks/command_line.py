"""What the command lines of all benchmarks share."""

import argparse
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager


def make_parser(description: str) -> argparse.ArgumentParser:
    """Its help shows the script's docstring as it is laid out."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_names(parser: argparse.ArgumentParser, kind: str, names: Collection[str]) -> None:
    """Take any number of `names`, under the plural of `kind`."""
    listed = ", ".join(names)

    # With `choices`, Python 3.11 would refuse a command that names none.
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"there is no {kind} {name!r}; there are {listed}")
        return name

    parser.add_argument(f"{kind}s", nargs="*", type=known, help=f"any of {listed}; by default all")


@contextmanager
def resumable() -> Iterator[None]:
    """For work that keeps what it has finished: Ctrl-C says so, with no traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")

"""`rlkit report`."""

import os

from rlkit import reporting
from rlkit.cli.parsing import Parser, UsageError
from rlkit.reporting.figures import FIGURES
from rlkit.reporting.tables import TABLES


def report(arguments: list[str]) -> None:
    parser = Parser("report DIR...", "Compare runs over their seeds.", arguments, imports=False)
    doc = "a run, or a folder with runs anywhere under it; NAME=DIR names their method"
    parser.add_argument("folders", nargs="+", metavar="DIR", help=doc)
    doc = "the page (.html), a figure (.png, .pdf, .svg) or a table (.csv); by default, none"
    parser.add_argument("--out", metavar="FILE", help=doc)
    doc = f"which figure ({', '.join(FIGURES)}) or table ({', '.join(TABLES)}), if not the first"
    parser.add_argument("--part", metavar="NAME", help=doc)
    doc = "a metric such as success_rate, or evaluation or training; by default the runs' own score"
    parser.add_argument("--score", help=doc)
    values = parser.read()
    if "part" in values and "out" not in values:
        raise UsageError("--part has no effect without --out.")
    named: dict = {}
    for name, folder in map(_split, values["folders"]):
        named.setdefault(name, []).append(folder)
    print(result := reporting.report(named, score=values.get("score")))
    if "out" in values:
        result.save(values["out"], values.get("part"))
        print(f"Wrote {values['out']}.")


def _split(word: str) -> tuple[str | None, str]:
    """Names and folders both may hold "=", so the longest part that is a folder is taken as one."""
    if not os.path.isdir(word):
        for place, character in enumerate(word):
            if character == "=" and os.path.isdir(os.path.expanduser(word[place + 1 :])):
                return word[:place] or None, word[place + 1 :]
    return None, word

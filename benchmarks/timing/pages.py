"""The tables and the chart of docs/speed.md and README.md."""

from pathlib import Path

from doc_tables import filled
from files import DOCS, ROOT, read_json
from timing import report
from timing.chart import chart

# By mark: the results file, and what makes a table of it.
TABLES = {
    "headline": ("rows", report.headline),
    "rows": ("rows", report.workloads),
    "tensor-headline": ("rows", report.tensor_headline),
    "tensor": ("rows", report.tensor),
    "cores": ("rows", report.cores),
    "limits": ("rows", report.limits),
    "rich": ("rows", report.rich),
    "sizes": ("rows", report.sizes),
    "updates": ("updates", report.updates),
    "compiling": ("compiling", report.compiling),
    "growth": ("growth", report.growth),
    "memory": ("memory", report.memory),
    "long-run": ("long-run", report.long_run),
    "solve": ("solve", report.solve),
}


def table(name: str, folder: Path) -> str:
    file, make = TABLES[name]
    return make(read_json(folder / f"{file}.json")) or "Not measured."


def render(folder: Path) -> dict[Path, str]:
    """What each file should hold, given the results in `folder`."""
    pages = {path: path.read_text("utf-8") for path in (ROOT / "README.md", DOCS / "speed.md")}
    for path, page in pages.items():
        for name in (name for name in TABLES if f"<!-- {name} -->" in page):
            pages[path] = filled(pages[path], name, table(name, folder) + "\n")
    image = chart(read_json(folder / "rows.json"))
    return {**pages, DOCS / "images" / "speed.svg": image}

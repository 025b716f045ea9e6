"""Markdown tables, and their places in the docs: from `<!-- MARK -->` up to the next comment."""

import re
from collections.abc import Iterable, Sequence

from files import DOCS


def table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown(head: Sequence[str], rows: Iterable[Iterable[object]] = ()) -> str:
    """With no rows it is the head, under which each `table_row` can be printed as it is ready."""
    return "\n".join([table_row(head), "|---" * len(head) + "|", *map(table_row, rows)])


def filled(page: str, mark: str, text: str) -> str:
    """The page with `text` under that mark. Raises `ValueError` if it has no such place."""
    place = re.search(rf"(?s)<!-- {re.escape(mark)} -->\n(.*?)<!-- ", page)
    if place is None:
        raise ValueError(f"The page has no <!-- {mark} --> with a comment after it. Put them back.")
    return f"{page[: place.start(1)]}{text}\n{page[place.end(1) :]}"


def publish(name: str, mark: str, text: str) -> None:
    """Put `text` under that mark in the page docs/NAME."""
    page = DOCS / name
    page.write_text(filled(page.read_text("utf-8"), mark, text), "utf-8")

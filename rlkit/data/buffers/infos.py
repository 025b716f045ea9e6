"""Stored infos, in the form that a reward function of many rows reads them."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from rlkit.spaces import Columns


class Infos(np.ndarray):
    """An array with one dict per row. `infos["key"]` and `infos.get("key")` give a whole column.

    So a function that was written for one info, or for a list of them, reads these unchanged.
    """

    @classmethod
    def of(cls, columns: np.ndarray | dict[str, Columns], count: int) -> Self:
        infos = np.empty(count, object).view(cls)
        infos[:] = _rows(columns, count)
        return infos

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return super().__getitem__(index)
        values = [info[index] for info in self.tolist()]
        column = np.array(values)
        return column.view(Infos) if values and isinstance(values[0], dict) else column

    def __contains__(self, key: object) -> bool:
        return len(self) > 0 and key in self[0]

    def get(self, key: str, default: object = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)


def takes_info(function: Callable[..., Any]) -> bool:
    """Whether a reward function has a third parameter that is meant for the infos."""
    parameters = list(inspect.signature(function).parameters.values())
    return any(
        third.kind in (third.POSITIONAL_ONLY, third.POSITIONAL_OR_KEYWORD)
        and (third.default is third.empty or third.name.strip("_") in ("info", "infos"))
        for third in parameters[2:3]
    )


def _rows(columns: np.ndarray | dict[str, Columns], count: int) -> list[Any]:
    if not isinstance(columns, dict):
        return list(columns)
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in columns.items():
        for row, value in zip(rows, _rows(column, count), strict=True):
            row[key] = value
    return rows

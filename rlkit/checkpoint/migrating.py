"""The saved attributes of one object, as the dict that its class's `_migrate` edits."""

from collections.abc import Callable
from typing import Any

import torch

from rlkit.checkpoint import classes, versions
from rlkit.checkpoint.document import Document, Given
from rlkit.checkpoint.encode import Node
from rlkit.checkpoint.paths import Path

Decode = Callable[[Any, Path], Any]


class Part:
    """A saved tensor, module, generator or other object, which is loaded after the migration.

    A migration may move it to another name or drop it. `load` gives a copy of a tensor.
    """

    def __init__(self, encoded: object, table: str, load: Callable[[], Any]) -> None:
        self.encoded, self.table, self.load = encoded, table, load


def migrate_node(document: Document, decode: Decode, node: Node, obj: object, path: Path) -> None:
    """Rewrite `node` as the present version of `obj`'s class would have saved it."""
    if (migrate := versions.migration(type(obj), node.get("versions", {}), path)) is None:
        return

    def open_up(table: str, name: str, item: object) -> Any:
        part = Part(item, table, lambda: decode(item, (*path, name)))
        return part.load() if document.is_data(item) else part

    tables = node["tables"]
    homes = {name: table for table, items in tables.items() for name in items}
    state = {name: open_up(table, name, tables[table][name]) for name, table in homes.items()}
    migrate(obj, state)
    homes |= {name: table for table, items in classes.state_of(obj).items() for name in items}
    node["tables"] = {table: {} for table in tables}
    node["versions"] = versions.declared(type(obj))
    for name, value in state.items():
        table = homes.get(name) or _table_for(value, obj)
        node["tables"][table][name] = value.encoded if isinstance(value, Part) else Given(value)


def _table_for(value: object, obj: object) -> str:
    if isinstance(value, Part):
        return value.table
    if isinstance(obj, torch.nn.Module) and isinstance(value, torch.nn.Module | torch.nn.Parameter):
        return "modules" if isinstance(value, torch.nn.Module) else "parameters"
    return "attributes"

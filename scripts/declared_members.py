"""Keeps the API reference to the members that test/test_public_api.py pins."""

import ast
from typing import Any

import griffe


class DeclaredMembers(griffe.Extension):
    """Drops the attributes that only `__init__` assigns. The class body declares a public one."""

    def on_class_members(self, *, node: Any, cls: griffe.Class, **_: Any) -> None:
        declared = set()
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                declared.add(statement.name)
            else:
                declared.update(n.id for n in ast.walk(statement) if isinstance(n, ast.Name))
        for name in cls.members.keys() - declared:
            del cls.members[name]

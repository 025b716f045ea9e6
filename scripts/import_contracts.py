"""A contract for import-linter: no file imports itself through any chain of others.

The built-in `acyclic_siblings` misses a circle through a package's own `__init__.py`, and refuses
two folders that use each other even where no file is in a circle.
"""

from graphlib import CycleError, TopologicalSorter

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class AcyclicFiles(Contract):
    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        importers = {m: graph.find_modules_that_directly_import(m) for m in sorted(graph.modules)}
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["circle"]))

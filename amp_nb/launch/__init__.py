"""Runs a cell in several processes."""

from typing import Any

from amp_nb.engine.context import Cell
from amp_nb.plan import Plan


def run_cell(plan: Plan, cell: Cell, namespace: dict[str, Any]) -> Any:
    raise NotImplementedError

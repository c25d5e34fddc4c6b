"""Runs a cell in several processes."""

from importlib.util import find_spec
from typing import Any

from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.state.cells import Cell


def run_cell(plan: Plan, cell: Cell, namespace: dict[str, Any]) -> Any:
    """Returns the cell's last value. Raises AmpError before anything starts, and RankError afterwards."""
    if find_spec("cloudpickle") is None:
        raise AmpError("--nproc needs cloudpickle. Run %pip install cloudpickle.")
    from amp_nb.distributed.launch import launch

    return launch(plan, cell, namespace)

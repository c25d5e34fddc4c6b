"""Runs the export's passes in order."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import libcst as cst

from amp_nb.export.borrowing import borrow, missing, remember_originals
from amp_nb.export.checks import check_cell, check_ipython
from amp_nb.export.distributed import Distribution
from amp_nb.export.edits import Edits
from amp_nb.export.effects import Effects
from amp_nb.export.names import Names
from amp_nb.export.outputs import return_fp32
from amp_nb.export.parsed_cell import ParsedCell
from amp_nb.export.placement import Placement, autocast_for
from amp_nb.export.reach import Reach
from amp_nb.export.rewrite import rewrite
from amp_nb.export.scaling import Scaling
from amp_nb.export.steps import mark_xla_steps
from amp_nb.export.switches import SWITCHES, add_switches
from amp_nb.export.values import Imported, Live, Role, package, path
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan

_HELPERS = ("to_fp32", "without_autocast", "prepared", "fused", "with_workers")


def convert(
    source: str, plan: Plan, namespace: Mapping[str, Any], to_file: bool, first_line: int
) -> tuple[str, list[str]]:
    """The exported code, and what the user should know about it."""
    cell = ParsedCell(source, first_line, plan.precision)
    if not cell.module.body:
        raise AmpError("The cell has no code to export. Write the training code below %%amp export.")
    several = plan.request.nproc > 1
    check_ipython(cell, to_file or several)
    borrow(cell, namespace, everything=to_file or several)
    lacking = missing(cell) if to_file or several else {}
    if lacking and several:
        name, node = next(iter(lacking.items()))
        raise AmpError(
            f"{cell.place(node)} uses {name}, which a new process will not have. Move the code that makes "
            f"{', '.join(lacking)} into this cell, or run it with %%amp --nproc {plan.request.nproc}."
        )
    names = Names(cell, namespace)
    edits = Edits(cell, (name for name, value in namespace.items() if not _is_ours(names, name, value)))
    if lacking:
        edits.notes.append(
            f"The file uses {', '.join(lacking)} from earlier cells. Add the code that makes them."
        )
    _add_settings(edits, plan)
    _remove_amp_nb(names, edits, plan)
    effects = Effects(names, fp32_outputs=plan.autocast and plan.request.outputs == "fp32")
    if plan.request.scope == "auto" and effects.fp32_outputs:
        effects.start_16_bits_at_weights()
    if any(getattr(plan.request, switch) for switch in SWITCHES):
        add_switches(Reach(effects), edits, plan)
    if plan.autocast or several or plan.device == "xla":
        _add_precision(effects, edits, plan)
    if (
        edits.imports
        or edits.setup
        or edits.changes
        or edits.inside
        or edits.hoisted
        or "torch" in names.scopes.free
    ):
        edits.imports.insert(0, "import torch")
    autocast = partial(autocast_for, effects, plan)
    code = rewrite(edits, autocast, keep_borrowed=to_file or several)
    remember_originals(cell.module, code)
    return code, edits.notes


def _add_precision(effects: Effects, edits: Edits, plan: Plan) -> None:
    check_cell(effects.names, plan)
    reach = Reach(effects)
    if plan.request.nproc > 1:
        Distribution(reach, edits, plan).add()
    if plan.autocast:
        Placement(reach, edits, plan).place()
    if effects.fp32_outputs:
        return_fp32(reach, edits)
    if plan.loss_scale != "off":
        Scaling(reach, edits, plan).add()
    if plan.device == "xla":
        mark_xla_steps(reach, edits)
    cell = effects.names.cell
    if (
        plan.dtype == "bfloat16"
        and any(name.value == "numpy" for name in cell.all(cst.Name))
        and _has_own_product(cell)
    ):
        edits.notes.append("NumPy has no bf16. Put .float() before a .numpy() that follows a matrix product.")
    if plan.autocast and plan.device != "cpu" and not _reaches_device(effects.names, plan.device):
        edits.notes.append(
            f"Autocast for {plan.device} leaves tensors on other devices in fp32, and this cell moves "
            "none there. Move the model and the data with .to(device)."
        )


def _has_own_product(cell: ParsedCell) -> bool:
    names = {name.value for name in cell.all(cst.Name)}
    return bool(list(cell.all(cst.MatrixMultiply)) or names & {"mm", "bmm", "matmul", "einsum", "linear"})


def _reaches_device(names: Names, device: str) -> bool:
    models = [each for node in names.scopes.reads for each in names.having(Role.MODULE, node)]
    weights = [p for each in models if isinstance(each, Live) for p in each.target.parameters()]
    moves = any(name.value in ("to", "cuda", "device") for name in names.cell.all(cst.Name))
    return moves or any(weight.device.type == device for weight in weights)


def _is_ours(names: Names, name: str, value: object) -> bool:
    """Whether an earlier export left this name in the kernel, so that this one may use it again."""
    is_helper = name in _HELPERS and getattr(value, "__name__", None) == name
    return is_helper or names.role(Live(value)) is Role.SCALER


def _add_settings(edits: Edits, plan: Plan) -> None:
    request = plan.request
    lines = [f"os.environ[{json.dumps(name)}] = {value!r}" for name, value in request.env]
    if lines:
        edits.imports.append("import os")
    if request.tf32:
        lines += ["torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cudnn.allow_tf32 = True"]
    if request.cudnn_benchmark:
        lines.append("torch.backends.cudnn.benchmark = True")
    if lines:
        edits.setup.append("\n".join(lines))
        edits.notes.append(
            "The magic undoes its settings when the cell ends; the exported code leaves them set."
        )


def _remove_amp_nb(names: Names, edits: Edits, plan: Plan) -> None:
    cell = names.cell
    for alias in cell.all(cst.ImportAlias):
        statement: Any = cell.parent[alias]
        source = statement.module if isinstance(statement, cst.ImportFrom) else alias.name
        if source is None or cell.code(source).partition(".")[0] != "amp_nb":
            continue
        if isinstance(statement, cst.ImportFrom) or len(statement.names) == 1:
            edits.removed.add(statement)
        else:
            edits.changes[statement].append(_without_amp_nb)
    for node in names.scopes.reads:
        if not any(isinstance(value, Imported) and package(value) == "amp_nb" for value in names.of(node)):
            continue
        use: cst.CSTNode = cell.parent[node] if isinstance(cell.parent[node], cst.Attribute) else node
        call = cell.parent[use]
        if (
            {path(value) for value in names.of(use)} != {"amp_nb.device"}
            or not isinstance(call, cst.Call)
            or call.args
        ):
            cell.refuse(cell.statement(node), "needs amp_nb", "Move it to another cell")
        device = plan.request.device if plan.request.nproc == 1 and plan.request.device else plan.device
        plain = "torch_xla.device()" if plan.device == "xla" else f'torch.device("{device}")'
        edits.imports += ["import torch_xla"] if plan.device == "xla" else []
        edits.changes[call].append(lambda _, plain=plain: cst.parse_expression(plain))  # type: ignore[misc]


def _without_amp_nb(statement: cst.Import) -> cst.Import:
    kept = [alias for alias in statement.names if alias.evaluated_name.partition(".")[0] != "amp_nb"]
    return statement.with_changes(names=[*kept[:-1], kept[-1].with_changes(comma=cst.MaybeSentinel.DEFAULT)])

"""Refuses what the magic handles at run time and plain code would get wrong."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import libcst as cst
import torch

from amp_nb.compat.hook_presence import has_gradient_hooks
from amp_nb.export import vocabulary
from amp_nb.export.names import Names
from amp_nb.export.parsed_cell import ParsedCell, argument, method_name
from amp_nb.export.scaling import without_scaler
from amp_nb.export.values import Live, Made, Role, Value, last_name, live_class, package, path
from amp_nb.spec.plan import Plan
from amp_nb.state.carried import carried_by
from amp_nb.state.containers import HALVES, short_name

_RUNS_CODE = re.compile(r"(.*=\s*)?%%?(time|timeit|prun|run|debug|capture|amp|lprun|memit)\b")
_HARMLESS_HEADS = ("%%time", "%%capture")
_FILLS = {"masked_fill": 1, "masked_fill_": 1, "index_fill": 2, "index_fill_": 2}
_TRAINING_NAMES = ("grad", "backward", "step")
_BUFFERS = re.compile(r"(new_)?(zeros|empty|ones|full)(_like)?")


def check_ipython(cell: ParsedCell, to_file: bool) -> None:
    for node in cell.all(cst.Name):
        line = cell.ipython_lines.get(node.value)
        if line and to_file:
            cell.refuse(node, "is IPython syntax, which a file cannot hold", "Remove it")
        if line and _RUNS_CODE.match(line) and not line.startswith(_HARMLESS_HEADS):
            cell.refuse(node, "runs code that the export cannot see", "Write the code without the magic")
    for waiting in cell.all(cst.Await):
        if to_file and not cell.enclosing(waiting, cst.FunctionDef):
            cell.refuse(waiting, "is a top-level await, which a file cannot hold", "Leave out -o")


def check_cell(names: Names, plan: Plan) -> None:
    cell = names.cell
    for node in (*cell.all(cst.Call), *names.scopes.reads):
        for value in _with_layers(names.of(node)):
            _check_value(names, node, value, plan)
    for call in cell.all(cst.Call):
        _check_call(names, call, plan)
    if plan.autocast:
        for target in cell.all(cst.AssignTarget):
            _check_indexed_assignment(names, target)


def _with_layers(values: frozenset[Value]) -> Iterator[Value]:
    for value in values:
        is_module = isinstance(value, Live) and isinstance(value.target, torch.nn.Module)
        yield from map(Live, value.target.modules()) if is_module else [value]  # type: ignore[union-attr]


def _check_value(names: Names, node: cst.CSTNode, value: Value, plan: Plan) -> None:
    refuse = names.cell.refuse
    role, kind = names.role(value), live_class(value)
    is_trainer = package(value) == "transformers" and last_name(value).endswith("Trainer")
    if is_trainer or (package(value) in vocabulary.FRAMEWORKS and isinstance(node, cst.Call) and not role):
        refuse(node, f"leaves the loop to {package(value)}", "Use that framework's own precision setting")
    if role is Role.SCALER:
        refuse(node, "is the cell's own mixed precision", "Use the cell with no export")
    if not plan.autocast:
        return
    if package(value) in vocabulary.THREADS and re.search("Thread|Pool|Process$|Parallel", last_name(value)):
        refuse(
            node,
            "runs code in other threads or processes, which autocast does not reach",
            "Run it in the loop",
        )
    if isinstance(value, Live) and isinstance(value.target, torch.nn.Module):
        _check_layer(names, node, value.target, plan)
    if kind and issubclass(kind, torch.nn.BCELoss):
        _refuse_bce(names, node)
    if kind and issubclass(kind, torch.nn.LSTM) and plan.device == "cpu":
        refuse(
            node, "holds an LSTM, which fails under plain autocast on many CPUs", "Export for --device cuda"
        )
    if plan.loss_scale != "off" and isinstance(value, Live) and has_gradient_hooks(value.target):
        refuse(
            node,
            "has a gradient hook, which would see scaled values",
            without_scaler(plan),
        )


def _check_layer(names: Names, node: cst.CSTNode, layer: torch.nn.Module, plan: Plan) -> None:
    """The magic changes such a layer as it runs, and plain autocast would silently compute something else."""
    keep = "Keep the cell in `with amp_nb.amp(...)`"
    for cure in carried_by(layer).cures if plan.request.heal else ():
        if cure.dtype == plan.policy.compute:
            what = f"uses a model whose {type(layer).__name__} was moved to fp32, because {cure.reason}"
            names.cell.refuse(node, what, f"{keep}, or add --no-heal and switch autocast off in that module")
    for weight in layer.parameters(recurse=False):
        if weight.dtype in HALVES and (weight.requires_grad or weight.dtype != getattr(torch, plan.dtype)):
            what = f"uses a model with {short_name(weight.dtype)} weights, which the magic converts or backs with fp32"
            names.cell.refuse(node, what, f"{keep}, or call .float() on the model")


def _refuse_bce(names: Names, node: cst.CSTNode) -> None:
    names.cell.refuse(
        node, "is unsafe under plain autocast, which rounds the sigmoid before it", "Use BCEWithLogitsLoss"
    )


def _check_call(names: Names, call: cst.Call, plan: Plan) -> None:
    cell = names.cell
    called = {last_name(each) for each in names.of(call.func)} | {method_name(call)}
    if any(path(each) in ("builtins.exec", "builtins.eval") for each in names.of(call.func)):
        cell.refuse(call, "runs code that the export cannot see", "Write that code in the cell")
    if "autocast" in called and not _is_switched_off(cell, call):
        cell.refuse(call, "is the cell's own mixed precision", "Use the cell with no export")
    if not plan.autocast:
        return
    if "binary_cross_entropy" in called:
        _refuse_bce(names, call)
    if plan.loss_scale != "off" and called & vocabulary.GRADIENT_HOOKS:
        cell.refuse(call, "would see scaled gradients", without_scaler(plan))
    if "getattr" in called and len(call.args) > 1 and cell.code(call.args[1].value)[1:-1] in _TRAINING_NAMES:
        cell.refuse(call, "hides a part of training from the export", "Write it with a dot")
    if method_name(call) in _FILLS:
        fill = _number(cell, argument(call, _FILLS[method_name(call)], "value"))
        if torch.finfo(getattr(torch, plan.dtype)).max < abs(fill) < float("inf"):
            cell.refuse(call, f"fills with a value that {plan.precision} cannot hold", 'Write float("-inf")')


def _is_switched_off(cell: ParsedCell, call: cst.Call) -> bool:
    enabled = argument(call, 2, "enabled")
    return enabled is not None and cell.code(enabled) == "False"


def _number(cell: ParsedCell, node: Any) -> float:
    text = cell.code(node) if node else "0"
    if re.search(r"finfo\(torch\.float(32)?\)\.m(in|ax)", text):
        return torch.finfo(torch.float32).max
    try:
        return float(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError):
        return 0.0


def _check_indexed_assignment(names: Names, target: cst.AssignTarget) -> None:
    """`buffer[mask] = layer(x)` raises when the two differ in dtype. Slices and plain numbers are fine."""
    cell, place = names.cell, target.target
    if not isinstance(place, cst.Subscript):
        return
    made = [each.maker for each in names.of(place.value) if isinstance(each, Made)]
    if not any(package(maker) == "torch" and _BUFFERS.fullmatch(last_name(maker)) for maker in made):
        return
    counters = {
        node.value
        for loop in cell.all(cst.For)
        for node in cell.walk(loop.target)
        if isinstance(node, cst.Name)
    }
    indexes = [each.slice.value for each in place.slice if isinstance(each.slice, cst.Index)]
    by_tensor = any(
        not re.fullmatch(r"-?\d+|\.\.\.", text) and text not in counters for text in map(cell.code, indexes)
    )
    value = cell.parent[target].value  # type: ignore[attr-defined]
    from_layer = isinstance(value, cst.Call) and cell.code(value.func).startswith("self.")
    from_product = isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.MatrixMultiply)
    if by_tensor and (from_layer or from_product) and method_name(value) not in ("to", "float", "type_as"):
        cell.refuse(
            cell.parent[target],
            "puts 16-bit values into an fp32 tensor by index, which plain autocast rejects",
            f"End the line with .to({cell.code(place.value)}.dtype)",
        )

"""Writes a cell as plain PyTorch AMP: the standard loop is rewritten, and any other cell gets a preamble."""

import ast
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from amp_nb.export import preamble, refusals
from amp_nb.export.additions import Additions
from amp_nb.export.borrowing import borrow
from amp_nb.export.fp32_modules import Fp32Patterns, fp32_patterns
from amp_nb.export.script import add_script
from amp_nb.export.source import Source
from amp_nb.export.standard_loop import NotStandard, StandardLoop
from amp_nb.export.switches import add_settings, add_switches
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Report
from amp_nb.state.cells import describe_cell
from amp_nb.state.reachable import CannotRepeat, Variables, reachable


@dataclass(frozen=True)
class Export:
    code: str
    notes: tuple[str, ...] = ()


def export(
    text: str,
    plan: Plan,
    namespace: dict[str, Any] | None = None,
    *,
    to_file: bool = False,
    first_line: int = 1,
    from_default: Container[str] = (),
    history: Sequence[Report] = (),
) -> Export:
    """`text` as plain PyTorch. `namespace` tells what its names are; nothing in it is called or changed.

    `from_default` names the options that the kernel's default has set, and the user has not typed here.
    """
    refusals.check_options(plan, from_default)
    namespace, to_file = namespace or {}, to_file or plan.request.nproc > 1
    # What the hardware here is slow at says nothing of the machine that will run the code.
    notes = [finding.message for finding in plan.findings if finding.code != "slow-hardware"]
    source = Source(text, first_line, plan.precision)
    if not source.tree.body:
        raise AmpError("The cell has no code to export. Write the training code below %%amp export.")
    if to_file:
        refusals.check_fits_a_file(source)
        borrowed, lacking = borrow(source.code, namespace, dict(plan.request.env).values())
        notes += _about_lacking(lacking, plan)
        source = Source(borrowed + text, first_line - borrowed.count("\n"), plan.precision)
    additions = Additions(source, plan, namespace)
    _remove_amp_nb(source, additions, plan)
    add_settings(additions, plan)
    fp32 = Fp32Patterns()
    if plan.autocast:
        fp32 = _examine_models(source, additions, plan, namespace, _runs_of(text, plan, history))
    wrapper = add_switches(additions, plan)
    if plan.request.nproc > 1:
        wrapper = add_script(source, additions, plan, bool(fp32.whole or fp32.own_code))
    if plan.autocast or wrapper or plan.device == "xla":
        try:
            StandardLoop(source, namespace).rewrite(additions, plan, wrapper)
        except NotStandard:
            preamble.add_preamble(additions, plan, wrapper)
            if plan.loss_scale != "off":
                preamble.add_loss_scaling(additions, plan)
    return Export(additions.assembled(to_file), (*notes, *additions.notes))


def _about_lacking(names: list[str], plan: Plan) -> list[str]:
    if names and plan.request.nproc > 1:
        raise AmpError(
            f"A new process will not have {', '.join(names)}. Move the code that makes them into this cell, "
            f"or run it with %%amp --nproc {plan.request.nproc}."
        )
    note = f"The file uses {', '.join(names)} from earlier cells. Add the code that makes them."
    return [note] if names else []


def _runs_of(text: str, plan: Plan, history: Sequence[Report]) -> list[Report]:
    """The runs in this precision of this very cell, or of any cell if it has been edited since."""
    runs = [run for run in history if plan.precision in (run.precision, run.requested)]
    digest = describe_cell(dict, text, "").digest
    return [run for run in runs if run.cell == digest] or runs


def _examine_models(
    source: Source, additions: Additions, plan: Plan, namespace: dict[str, Any], runs: list[Report]
) -> Fp32Patterns:
    """Writes the modules that stay in fp32, and refuses models that plain autocast would train differently."""
    reached = list(_reached_by(Variables(source.code, namespace)))
    words = {word for _, value in reached if type(value) is Variables for word in value.names}
    refusals.check_precision(source, plan, reached, words)
    models = _outermost_models(reached, namespace)
    related = [run for run in runs if not models or models.keys() & {each.model for each in run.modules}]
    run = related[-1] if related else None
    if run and plan.request.heal and run.check.status == "failed":
        raise AmpError(
            f"This cell's last run in {plan.precision} failed its check: {run.check.message}. Run it under "
            "%%amp until it passes, or add --no-heal to export it as it is."
        )
    if run is None and plan.request.heal:
        additions.notes.append(
            f"Run the cell under %%amp {plan.precision} first, and the export also writes which modules need fp32."
        )
    fp32 = fp32_patterns(plan, models, run)
    if fp32.whole or fp32.own_code:
        preamble.add_fp32_modules(additions, fp32.whole, fp32.own_code)
    weights = [value for _, value in reached if issubclass(type(value), nn.Parameter)]
    is_there = words & {"to", "cuda", "device"} or any(w.device.type == plan.device for w in weights)
    if plan.device != "cpu" and not is_there:
        additions.notes.append(
            f"Autocast for {plan.device} leaves tensors on other devices in fp32, and this cell moves "
            "none there. Move the model and the data with .to(device)."
        )
    return fp32


def _reached_by(cell: Variables) -> Iterator[tuple[str, Any]]:
    """Each object with the variable that leads to it. Models come first, so that a weight is named by its model."""
    yield "", cell
    seen: dict[int, Any] = {}
    for name, root in sorted(
        cell.values().items(), key=lambda each: not issubclass(type(each[1]), nn.Module)
    ):
        with suppress(CannotRepeat):  # a data set
            yield from ((name, value) for value, _ in reachable([root], seen=seen))


def _outermost_models(reached: list[tuple[str, Any]], namespace: Mapping[str, Any]) -> dict[str, nn.Module]:
    """By the variable that holds each, or else by the name of its class."""
    modules = [value for _, value in reached if issubclass(type(value), nn.Module)]
    inner = {id(child) for module in modules for child in module.children()}
    variables = {id(value): name for name, value in namespace.items() if not name.startswith("_")}
    models = (each for each in modules if id(each) not in inner and list(each.parameters()))
    return {variables.get(id(each), type(each).__name__): each for each in models}


def _remove_amp_nb(source: Source, additions: Additions, plan: Plan) -> None:
    """`amp_nb.device()` has a plain form, and nothing else of amp_nb has."""
    spellings = {"amp_nb": "amp_nb.device()"}
    imports: list[ast.Import | ast.ImportFrom] = [*source.all(ast.Import), *source.all(ast.ImportFrom)]
    for statement in imports:
        module = getattr(statement, "module", None)
        ours = [each for each in statement.names if (module or each.name).partition(".")[0] == "amp_nb"]
        for alias in ours:
            name = alias.asname or alias.name
            spellings[name] = f"{name}.device()" if not module else f"{name}()" * (alias.name == "device")
        if ours:
            kept = [each for each in statement.names if each not in ours]
            source.replace(statement, ast.unparse(ast.Import(kept)) if kept else "import torch")
    device = plan.request.device if plan.request.nproc == 1 and plan.request.device else plan.device
    for node in source.all(ast.Name):
        if node.id in spellings:
            call = source.enclosing(node, ast.Call)
            if call is None or ast.unparse(call) != spellings[node.id]:
                source.refuse(node.lineno, "needs amp_nb", "Move it to another cell")
            additions.imports.add("torch_xla" if plan.device == "xla" else "torch")
            source.replace(
                call, "torch_xla.device()" if plan.device == "xla" else f'torch.device("{device}")'
            )

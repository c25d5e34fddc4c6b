"""Writes the speed switches as small helper functions, applied where a model, optimizer or loader is used."""

import libcst as cst

from amp_nb.export.edits import Edits, call_of
from amp_nb.export.effects import Effect
from amp_nb.export.outputs import is_fp32_loss
from amp_nb.export.parsed_cell import method_name
from amp_nb.export.reach import Reach
from amp_nb.export.values import Live, Made, Role
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import Plan

SWITCHES = ("channels_last", "recompute", "compile", "fused", "workers")
_PREPARED = '''\
@functools.lru_cache(maxsize=8)
def prepared(model):
    """The model with its speed settings, which are applied at its first call."""
{steps}    return {result}
'''
_CHANNELS_LAST = """\
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(
                lambda _, args: args[0].to(memory_format=torch.channels_last) if args[0].dim() == 4 else None
            )
"""
_RECOMPUTE = """\
    parents = [] if getattr(model, "supports_gradient_checkpointing", False) else [model]
    if not parents:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for parent in parents:
        kinds = [type(child) for child in parent.children()]
        for child in parent.children():
            if kinds.count(type(child)) > 1 and list(child.children()) and not isinstance(child, torch.nn.ModuleList):
                child.forward = functools.partial(checkpoint, type(child).forward, child, use_reentrant=False)
            else:
                parents.append(child)
"""
_FUSED = '''\
def fused(optimizer):
    """The optimizer, set to take its whole step in one kernel."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        for group in optimizer.param_groups:
            if not group.get("fused"):
                group["fused"], group["foreach"] = True, False
                for weight in group["params"]:
                    if "step" in (state := optimizer.state.get(weight, {})):
                        state["step"] = state["step"].to(weight.device)
    return optimizer
'''
_WITH_WORKERS = '''\
def with_workers(loader):
    """The loader, set to prepare its batches ahead of the loop."""
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        loader.num_workers, loader.prefetch_factor = {workers}, loader.prefetch_factor or 2
{pin}    return loader
'''


def add_switches(reach: Reach, edits: Edits, plan: Plan) -> None:
    request = plan.request
    if request.channels_last or request.recompute or request.compile:
        _prepare_models(reach, edits, plan)
    if request.fused:
        for step in (call for call in reach.calls if Effect.STEP in reach.effects.own(call)):
            if method_name(step) == "step":
                edits.wrap(step.func.value, edits.helper("fused", _FUSED))  # type: ignore[attr-defined]
    if request.workers:
        _give_workers(reach, edits, plan)


def _prepare_models(reach: Reach, edits: Edits, plan: Plan) -> None:
    request = plan.request
    steps = _CHANNELS_LAST * request.channels_last + _RECOMPUTE * request.recompute
    source = _PREPARED.format(steps=steps, result="torch.compile(model)" if request.compile else "model")
    edits.imports += [
        "import functools",
        *["from torch.utils.checkpoint import checkpoint"] * request.recompute,
    ]
    for call in reach.calls:
        modules = reach.names.having(Role.MODULE, call.func)
        if Effect.MODULE in reach.effects.own(call) and not all(map(is_fp32_loss, modules)):
            edits.wrap(call.func, edits.helper("prepared", source))
    if request.channels_last:
        edits.notes.append("A .view of a channels-last tensor raises an error. Write .reshape in its place.")
    if request.recompute:
        edits.notes.append(
            "A BatchNorm inside a recomputed block updates its running statistics twice a step."
        )


def _give_workers(reach: Reach, edits: Edits, plan: Plan) -> None:
    names = reach.names
    pin = "        loader.pin_memory = True\n" * (plan.device == "cuda")
    helper = edits.helper("with_workers", _WITH_WORKERS.format(workers=plan.request.workers, pin=pin))
    earlier = [
        name
        for name, node in names.scopes.free.items()
        if any(isinstance(each, Live) for each in names.having(Role.LOADER, node))
    ]
    made = {
        each.call
        for call in reach.cell.all(cst.Call)
        for each in names.having(Role.LOADER, call)
        if isinstance(each, Made)
    }
    if not earlier and not made:
        raise AmpError("--workers found no DataLoader that this cell names or makes. Leave it out.")
    edits.after_helpers += [f"{helper}({name})" for name in earlier]
    for call in made:
        edits.changes[call].append(lambda new: call_of(helper, new))
    edits.notes.append("Workers draw random augmentation differently, and they start anew in each epoch.")

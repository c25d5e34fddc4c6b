"""Writes the options that are not about precision: torch's settings, and the speed switches."""

from amp_nb.export.additions import Additions
from amp_nb.spec.environment import is_secret
from amp_nb.spec.plan import Plan

_PREPARED = '''\
@functools.lru_cache(maxsize=8)
def prepared(model):
    """The model with its speed settings, which are applied at its first call."""
$steps    return $result
'''
_CHANNELS_LAST = """\
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(
                lambda _, args: args[0].to(memory_format=torch.channels_last) if args[0].dim() == 4 else None
            )
"""
_RECOMPUTE = """\
    from torch.utils.checkpoint import checkpoint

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
def fuse_steps():
    """Set Adam, AdamW and SGD to take their whole step in one kernel."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def fuse(optimizer, args, kwargs):
        for group in optimizer.param_groups:
            if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD) and not group["fused"]:
                group["fused"], group["foreach"] = True, False
                for weight in group["params"]:
                    if "step" in (state := optimizer.state.get(weight, {})):
                        state["step"] = state["step"].to(weight.device)

    return register_optimizer_step_pre_hook(fuse)
'''
_WORKERS = '''\
def load_with_workers(workers):
    """Set each DataLoader to prepare its batches ahead of the loop."""
    plain_iter = torch.utils.data.DataLoader.__iter__

    def start(loader):
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            loader.num_workers, loader.prefetch_factor = workers, loader.prefetch_factor or 2
        return plain_iter(loader)

    return unittest.mock.patch.object(torch.utils.data.DataLoader, "__iter__", start)
'''


def add_settings(additions: Additions, plan: Plan) -> None:
    request = plan.request
    lines = [f'os.environ["{name}"] = {value!r}' for name, value in request.env if not is_secret(name)]
    if secrets := [name for name, _ in request.env if is_secret(name)]:
        additions.notes.append(
            f"The code does not set {', '.join(secrets)}, which may be secret. Set it yourself."
        )
    if request.tf32:
        lines += ["torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cudnn.allow_tf32 = True"]
    if request.cudnn_benchmark:
        lines.append("torch.backends.cudnn.benchmark = True")
    if lines:
        additions.imports.update(line.partition(".")[0] for line in lines)
        additions.setup.append("\n".join(lines))
        additions.notes.append("The magic undoes its settings when the cell ends; this code leaves them set.")


def add_switches(additions: Additions, plan: Plan) -> str | None:
    """Returns the name of the function that a model must go through, if there is one."""
    request, notes = plan.request, additions.notes
    if request.fused:
        additions.change_torch(_FUSED)
    if request.workers:
        additions.change_torch(_WORKERS, str(request.workers))
        notes.append("Workers draw random augmentation differently, and they start anew in each epoch.")
    if request.channels_last:
        notes.append("A .view of a channels-last tensor raises an error. Write .reshape in its place.")
    if request.recompute:
        notes.append("A BatchNorm inside a recomputed block updates its running statistics twice a step.")
    if not (request.channels_last or request.recompute or request.compile):
        return None
    steps = _CHANNELS_LAST * request.channels_last + _RECOMPUTE * request.recompute
    return additions.define(
        _PREPARED, steps=steps, result="torch.compile(model)" if request.compile else "model"
    )

"""Mixed precision for a cell of any shape: functions that change torch until the cell ends."""

from collections.abc import Sequence

from amp_nb.export.additions import Additions
from amp_nb.spec.plan import Plan

TO_FP32 = '''\
def to_fp32(value):
    """The value, with its 16-bit tensors in fp32."""
    if torch.is_tensor(value):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if isinstance(value, tuple):
        items = [to_fp32(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (list, dict)):
        for key in value if isinstance(value, dict) else range(len(value)):
            value[key] = to_fp32(value[key])
    elif hasattr(value, "__dataclass_fields__"):
        for key in value.__dataclass_fields__:
            object.__setattr__(value, key, to_fp32(getattr(value, key)))
    return value
'''

_AUTOCAST = '''\
def autocast_models():
    """Call each model under autocast. Losses, metrics and all other code stay in fp32."""
    plain_call = torch.nn.Module.__call__

    def in_autocast_block():
        if torch.compiler.is_compiling():
            return $is_traced_inside
        torch.autocast_increment_nesting()
        return torch.autocast_decrement_nesting() > 0

    def call(module, /, *args, **kwargs):
        if in_autocast_block() or not any(True for _ in module.parameters()):
            return plain_call(module, *args, **kwargs)
        with torch.autocast("$device", $options):
            output = plain_call($model, *args, **kwargs)
$sync        return $output

    return unittest.mock.patch.object(torch.nn.Module, "__call__", call)
'''
_SYNC_EVALUATION = """\
        if not torch.is_grad_enabled():
            torch_xla.sync()
"""
_SYNC_STEPS = '''\
def sync_after_steps():
    """Without it, XLA's graph grows with every step."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    return register_optimizer_step_post_hook(lambda *_: torch_xla.sync())
'''

# A GradScaler would show scaled gradients to clipping, closures and hand-written updates.
_SCALING = '''\
@contextlib.contextmanager
def scale_losses(scale, dynamic):
    """Scale each backward pass, unscale its gradients, and skip the next step if they overflowed."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    plain_backward, good_passes = torch.Tensor.backward, 0
    modules, weights, spoiled = weakref.WeakSet(), weakref.WeakValueDictionary(), set()

    def note_weights(module, args):  # FSDP and a reentrant checkpoint hide them from the graph
        if module not in modules:
            modules.add(module)
            weights.update({id(weight): weight for weight in module.parameters()})

    def leaves_of(loss):
        nodes, seen = [loss.grad_fn], {None}
        for node in nodes:
            if node not in seen:
                seen.add(node)
                nodes += [parent for parent, _ in node.next_functions]
        return {*(node.variable for node in seen if hasattr(node, "variable")), *weights.values()}

    def backward(loss, *args, **kwargs):
        nonlocal scale, good_passes
        leaves = leaves_of(loss)
        for leaf in leaves:
            if leaf.grad is not None:
                leaf.grad.detach().mul_(scale)
        plain_backward(loss * scale, *args, **kwargs)
        gradients = [leaf.grad.detach().div_(scale) for leaf in leaves if leaf.grad is not None]
        total = sum(($gradient.sum() for gradient in gradients), loss.new_zeros(()))
$agree        good_passes = good_passes + 1 if total.isfinite() else 0
        if not good_passes:
            spoiled.update(map(id, leaves))
            for gradient in gradients:
                gradient.zero_()
        if dynamic and good_passes % 2000 == 0:
            scale = scale * 2 if good_passes else max(scale / 2, 2.0**-24)

    def skip_if_spoiled(optimizer, args, kwargs):
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if id(weight) in spoiled:
                spoiled.remove(id(weight))
                weight.grad = None

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(note_weights),
        register_optimizer_step_pre_hook(skip_if_spoiled),
        unittest.mock.patch.object(torch.Tensor, "backward", backward),
    ):
        yield
'''
_AGREE = "        torch.distributed.all_reduce(total)\n"

_FP32_MODULES = '''\
def keep_in_fp32(whole=(), own_code=()):
    """Run these modules in fp32: whole, or only their own code, with their children still in 16 bits."""
    plain_call, in_16_bits = torch.nn.Module.__call__, weakref.WeakKeyDictionary()

    def named(model, pattern):
        roots = [("", model), (type(model).__name__, model), *globals().items()]
        roots = [(name, root) for name, root in roots if isinstance(root, torch.nn.Module) and model in root.modules()]
        names = [(path, module) for name, root in roots for path, module in root.named_modules(prefix=name)]
        names += [(kind.__name__, module) for module in model.modules() for kind in type(module).mro()[:-2]]
        for text in (pattern, f"*.{pattern}"):
            found = [module for name, module in names if fnmatch.fnmatchcase(name.replace("._orig_mod", ""), text)]
            if found:
                break
        return found

    def sort_modules(model):
        parents = [module for pattern in own_code for module in named(model, pattern)]
        kept = [inner for pattern in whole for module in named(model, pattern) for inner in module.float().modules()]
        children = [child for parent in parents for child in parent.children()]
        for child in children:
            children += child.children() if isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict)) else []
        for modules, choice in ((model.modules(), None), (children, True), (parents + kept, False)):
            in_16_bits.update(dict.fromkeys(modules, choice))

    def call(module, /, *args, **kwargs):
        if module not in in_16_bits:
            sort_modules(module)
        if in_16_bits[module] is None:
            return plain_call(module, *args, **kwargs)
        with torch.autocast("$device", dtype=torch.$dtype, enabled=in_16_bits[module]):
            if in_16_bits[module]:
                return $to_fp32(plain_call(module, *args, **kwargs))
            return plain_call(module, *$to_fp32(args), **$to_fp32(kwargs))

    return unittest.mock.patch.object(torch.nn.Module, "__call__", call)
'''


def add_fp32_modules(additions: Additions, whole: Sequence[str], own_code: Sequence[str]) -> None:
    given = {"whole": list(whole), "own_code": list(own_code)}
    arguments = ", ".join(f"{keyword}={patterns!r}" for keyword, patterns in given.items() if patterns)
    additions.change_torch(_FP32_MODULES, arguments, to_fp32=additions.define(TO_FP32))


def add_preamble(additions: Additions, plan: Plan, wrapper: str | None) -> None:
    """`wrapper` names the function that a model goes through before each call."""
    is_xla, request = plan.device == "xla", plan.request
    is_metric = 'type(module).__module__.startswith("torchmetrics")'
    widens = plan.autocast and request.outputs == "fp32"
    additions.change_torch(
        _AUTOCAST,
        options=f"dtype=torch.{plan.dtype}, enabled=not {is_metric}" if plan.autocast else "enabled=False",
        is_traced_inside=f'torch.is_autocast_enabled("{plan.device}")' if plan.autocast else "True",
        model=f"{wrapper}(module)" if wrapper else "module",
        sync=_SYNC_EVALUATION * is_xla,
        output=f"{additions.define(TO_FP32)}(output)" if widens else "output",
    )
    if is_xla:
        additions.change_torch(_SYNC_STEPS)
    if plan.autocast:
        additions.notes.append(
            "This is not the standard training loop, so the cell is unchanged, below a preamble that calls each "
            "model under autocast. Products outside any module stay in fp32."
        )


def add_loss_scaling(additions: Additions, plan: Plan) -> None:
    is_dynamic, is_sharded = plan.loss_scale == "dynamic", plan.request.strategy == "fsdp"
    several = plan.request.nproc > 1
    additions.change_torch(
        _SCALING,
        f"{65536.0 if is_dynamic else plan.loss_scale}, dynamic={is_dynamic}",
        gradient='getattr(gradient, "to_local", gradient.detach)()' if several and is_sharded else "gradient",
        agree=_AGREE * several,
    )

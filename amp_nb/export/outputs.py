"""Returns each outermost module call to fp32, as the magic does."""

import re

import libcst as cst

from amp_nb.export.edits import Edits
from amp_nb.export.effects import Effect
from amp_nb.export.parsed_cell import FUNCTIONS, method_name
from amp_nb.export.reach import Reach
from amp_nb.export.values import Live, Made, Role, Value, last_name, live_class, package

_TO_FP32 = '''\
def to_fp32(output):
    """A module's output, with its 16-bit tensors in fp32."""
    if torch.is_tensor(output):
        return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output
    if isinstance(output, (tuple, list)):
        items = [to_fp32(item) for item in output]
        return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
    if isinstance(output, dict):
        for key in output:
            output[key] = to_fp32(output[key])
    elif hasattr(output, "__dataclass_fields__"):
        for key in output.__dataclass_fields__:
            object.__setattr__(output, key, to_fp32(getattr(output, key)))
    return output
'''
_ONE_TENSOR = re.compile(r"(Lazy)?(Linear|Conv\w*|\w*Norm\w*)|Embedding|Sigmoid|Tanh|\w*(ELU|eLU|Softmax)")
_FP32_LOSS = re.compile(r"(CrossEntropy|MSE|L1|NLL|SmoothL1|Huber|KLDiv|BCEWithLogits)Loss")
_TORCH_LOSS = re.compile(r"_loss$|cross_entropy|softmax$")
_WIDER = re.compile(r"float64|complex\d*|cfloat|DoubleTensor")


def return_fp32(reach: Reach, edits: Edits) -> None:
    names = reach.names
    calls = {
        call: names.having(Role.MODULE, call.func)
        for call in reach.calls
        if reach.effects.own(call) & Effect.MODULE
    }
    # `.float()` reads best, but is right only for one tensor of at most 32 bits.
    all_narrow = not any(_widens(reach, name) for name in reach.cell.all(cst.Name))
    single = {module for call, modules in calls.items() if _feeds_a_loss(reach, call) for module in modules}
    for call, modules in calls.items():
        if all(map(is_fp32_loss, modules)) or _is_cast(reach, call):
            continue
        if all_narrow and all(
            _is_narrow(m) and (m in single or _gives_one_tensor(reach, m)) for m in modules
        ):
            edits.changes[call].append(_float)
        else:
            edits.wrap(call, edits.helper("to_fp32", _TO_FP32))


def _widens(reach: Reach, name: cst.Name) -> bool:
    parent = reach.cell.parent[name]
    if name.value == "double" and isinstance(parent, cst.Attribute):
        return reach.cell.code(parent) == "torch.double" or bool(
            reach.names.having(Role.MODULE, parent.value)
        )
    return bool(_WIDER.fullmatch(name.value))


def _float(call: cst.Call) -> cst.Call:
    bare = call.with_changes(lpar=[], rpar=[])
    return cst.Call(cst.Attribute(bare, cst.Name("float")), lpar=call.lpar, rpar=call.rpar)


def _stock_name(module: Value) -> str:
    kind = live_class(module)
    return kind.__name__ if kind and kind.__module__.startswith("torch.nn.") else ""


def is_fp32_loss(module: Value) -> bool:
    return bool(_FP32_LOSS.fullmatch(_stock_name(module)))


def _is_narrow(module: Value) -> bool:
    return not isinstance(module, Live) or all(p.element_size() <= 4 for p in module.target.parameters())


def _is_cast(reach: Reach, call: cst.Call) -> bool:
    parent = reach.cell.parent[call]
    return isinstance(parent, cst.Attribute) and parent.attr.value in ("float", "item")


def _gives_one_tensor(reach: Reach, module: Value) -> bool:
    if _stock_name(module) != "Sequential":
        return bool(_ONE_TENSOR.fullmatch(_stock_name(module)))
    if isinstance(module, Live):
        return len(module.target) > 0 and _gives_one_tensor(reach, Live(module.target[-1]))
    last = reach.names.of(module.call.args[-1].value) if isinstance(module, Made) and module.call.args else ()
    return bool(last) and all(each != module and _gives_one_tensor(reach, each) for each in last)


def _feeds_a_loss(reach: Reach, call: cst.Call) -> bool:
    """Whether the output is used as only a floating-point tensor can be."""
    cell, names = reach.cell, reach.names
    uses: list[cst.CSTNode] = [call]
    parent = cell.parent[call]
    if isinstance(parent, cst.Assign) and isinstance(target := parent.targets[0].target, cst.Name):
        uses = []
        for node in cell.nodes[cell.order[call] :]:
            if isinstance(node, cst.Name) and node.value == target.value:
                if names.scopes.is_bound_here(node) or cell.enclosing(node, *FUNCTIONS) is not cell.enclosing(
                    call, *FUNCTIONS
                ):
                    break
                uses.append(node)
    for use in uses:
        user = cell.parent[cell.parent[use]]
        if not isinstance(user, cst.Call):
            continue
        if (
            method_name(user) in ("softmax", "log_softmax", "sigmoid", "mean")
            and cell.parent[use] is user.func
        ):
            return True
        if user.args and user.args[0].value is use and any(map(_takes_one_tensor, names.of(user.func))):
            return True
    return False


def _takes_one_tensor(callee: Value) -> bool:
    return is_fp32_loss(callee) or (
        package(callee) == "torch" and bool(_TORCH_LOSS.search(last_name(callee)))
    )

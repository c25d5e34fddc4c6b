"""What each part of a cell does, as far as mixed precision cares."""

import inspect
import re
from enum import Flag, auto
from functools import reduce
from operator import or_

import libcst as cst
import torch

from amp_nb.export import vocabulary
from amp_nb.export.names import Names
from amp_nb.export.parsed_cell import BLOCKS, argument, method_name, receiver
from amp_nb.export.values import (
    Defined,
    Imported,
    Live,
    Made,
    Part,
    Role,
    Value,
    is_item,
    last_name,
    live_class,
    package,
    path,
)
from amp_nb.export.weight_flow import WeightFlow


class Effect(Flag):
    NONE = 0
    COMPUTES = auto()  # may differ under autocast
    LOWERS = auto()  # may leave a 16-bit tensor in the cell's hands
    WIDENS = auto()  # differs under autocast only when given a 16-bit tensor
    MODULE = auto()  # calls a module
    BACKWARD = auto()
    GRAD = auto()  # torch.autograd.grad
    STEP = auto()
    ZERO = auto()  # clears gradients
    READ = auto()  # reads or edits gradients
    FETCH = auto()  # starts a DataLoader or takes a batch from one
    SUSPENDS = auto()  # yields, which would carry an open autocast block into the caller
    STAYS_FP32 = auto()  # would be lowered by autocast, but --scope auto keeps it in fp32


TRAINS = Effect.BACKWARD | Effect.GRAD | Effect.STEP
OUTSIDE = TRAINS | Effect.FETCH | Effect.SUSPENDS  # must not run under autocast
UNKNOWN = Effect.COMPUTES | Effect.LOWERS
DEFINITIONS = (cst.FunctionDef, cst.ClassDef)

_LOSS = re.compile(r"_loss$|cross_entropy|kl_div")
_NO_MODULE = re.compile(r"(?i)token|processor|transform|augment")
_LEAVES_MODULES_ALONE = re.compile(
    r"(builtins\.(?!map$|filter$)|copy\.|_?pickle\.|torch\.(optim|nn\.(init|utils)|serialization)\.)"
    r"|.*(schedule\w*|\.compile|\.append|\.format)$"
)
_ITERATES = ("iter", "next", "list", "tuple", "enumerate", "zip", "tqdm", "tqdm_notebook", "cycle", "islice")


class Effects:
    def __init__(self, names: Names, fp32_outputs: bool) -> None:
        self.names, self.cell = names, names.cell
        self.fp32_outputs = fp32_outputs
        self._own: dict[cst.CSTNode, Effect] = {}
        self._summaries: dict[cst.CSTNode, Effect] = {}

    def start_16_bits_at_weights(self) -> None:
        """--scope auto: beside a model, only the products that a weight reaches are cast."""
        effects = {node: self.own(node) for node in self.reached(self.cell.module)}
        if not any(effect & (Effect.MODULE | TRAINS) for effect in effects.values()):
            return
        products = {node for node, effect in effects.items() if effect == UNKNOWN}
        flow = WeightFlow(self.names, products.__contains__)
        self._own.update({node: Effect.STAYS_FP32 for node in products if not flow.reaches(node)})
        self._summaries.clear()

    def own(self, node: cst.CSTNode) -> Effect:
        """The effect of this node alone, without its operands or the cell's functions that it calls."""
        if node not in self._own:
            self._own[node] = self._of_call(node) if isinstance(node, cst.Call) else self._of_syntax(node)
        return self._own[node]

    def running(self, node: cst.CSTNode, header: bool = False) -> list[cst.CSTNode]:
        """The nodes that run when `node` does. `header` leaves out a compound statement's bodies."""
        if isinstance(node, DEFINITIONS) or isinstance(getattr(node, "value", None), cst.Lambda):
            return []
        return list(self.cell.walk(node, (*DEFINITIONS, *(BLOCKS if header else ()))))

    def within(self, node: cst.CSTNode, header: bool = False) -> Effect:
        return reduce(or_, map(self.at, self.running(node, header)), Effect.NONE)

    def at(self, node: cst.CSTNode) -> Effect:
        """`own`, with what the cell's functions that this node calls ask of their caller."""
        effect = self.own(node)
        for function in self.callees(node):
            inner = self.summary(function) & ~Effect.SUSPENDS
            effect |= inner & ~(Effect.COMPUTES | Effect.WIDENS) if self.has_blocks(function) else inner
        return effect

    def transforms(self, node: cst.CSTNode) -> bool:
        """Whether this calls an image transform, which the magic treats as data loading."""
        callees = self.names.of(node.func) if isinstance(node, cst.Call) else ()
        return any(map(self._is_transform, callees))

    def _is_transform(self, value: Value) -> bool:
        layers = [value]
        if live_class(value) is torch.nn.Sequential and isinstance(value, Live):
            layers = [Live(layer) for layer in value.target]
        elif live_class(value) is torch.nn.Sequential and isinstance(value, Made):
            layers = [layer for arg in value.call.args for layer in self.names.of(arg.value)]
        return bool(layers) and all(
            path(each).startswith("torchvision.transforms") and self.names.role(each) is Role.MODULE
            for each in layers
        )

    def callees(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        if not isinstance(node, cst.Call):
            return []
        found = self.names.functions(node)
        if Effect.STEP in self.own(node):
            closures = self.names.of(argument(node, 0, "closure"))
            found = [each for each in closures if isinstance(each, Defined)]
        return sorted((each.node for each in found), key=self.cell.order.__getitem__)

    def summary(self, function: cst.CSTNode) -> Effect:
        if function not in self._summaries:
            self._summaries[function] = Effect.NONE  # ends recursion
            self._summaries[function] = self.within(function.body)  # type: ignore[attr-defined]
        return self._summaries[function]

    def has_blocks(self, function: cst.CSTNode) -> bool:
        """Whether a function gets autocast blocks of its own. Any other runs in its caller's block."""
        return isinstance(function, cst.FunctionDef) and bool(
            self.summary(function) & (OUTSIDE | Effect.MODULE)
        )

    def reached(self, *roots: cst.CSTNode) -> list[cst.CSTNode]:
        """The nodes that run with `roots`, through any depth of calls."""
        found = dict.fromkeys(node for root in roots for node in self.running(root))
        pending = list(found)
        for node in pending:
            for function in self.callees(node):
                new = [each for each in self.running(function.body) if each not in found]  # type: ignore[attr-defined]
                found.update(dict.fromkeys(new))
                pending += new
        return pending

    def _of_syntax(self, node: cst.CSTNode) -> Effect:
        if isinstance(node, cst.MatrixMultiply | cst.MatrixMultiplyAssign):
            return UNKNOWN
        if isinstance(node, cst.Power):
            return Effect.WIDENS
        if isinstance(node, cst.GeneratorExp) and isinstance(self.cell.parent[node], cst.Assign | cst.Return):
            if Effect.COMPUTES in self.within(node.elt):
                self.cell.refuse(node, "computes later, outside any autocast block", "Make it a list")
        elif isinstance(node, cst.Yield):
            return Effect.SUSPENDS
        if isinstance(node, cst.For | cst.CompFor) and self.names.having(Role.LOADER, node.iter):
            return Effect.FETCH
        if isinstance(node, cst.Attribute) and node.attr.value == "grad":
            parent = self.cell.parent[node]
            if isinstance(parent, cst.Call) and parent.func is node:
                return Effect.NONE
            if isinstance(parent, cst.Comparison) and self.cell.code(parent).endswith(" None"):
                return Effect.NONE
            statement = self.cell.statement(node)
            cleared = isinstance(parent, cst.AssignTarget) and self.cell.code(statement).endswith("None")
            return Effect.ZERO if cleared else Effect.READ
        return Effect.NONE

    def _of_call(self, call: cst.Call) -> Effect:
        names, method = self.names, method_name(call)
        callees = names.of(call.func)
        if method == "step" and names.having(Role.OPTIMIZER, receiver(call)):
            return Effect.STEP
        if self.transforms(call):
            return Effect.FETCH
        if names.having(Role.MODULE, call.func):
            leaves_16_bits = Effect.NONE if self.fp32_outputs else Effect.LOWERS
            return Effect.MODULE | Effect.COMPUTES | leaves_16_bits
        if (callees and all(isinstance(each, Defined) for each in callees)) or names.functions(call):
            if not names.functions(call) and not any(map(names.class_role, callees)):
                self._check_arguments(call, "")  # a class with no __init__ to follow, such as a dataclass
            return Effect.NONE
        if method in ("backward", "zero_grad"):
            return Effect.BACKWARD if method == "backward" else Effect.ZERO
        if method in vocabulary.CLIPPERS or (
            isinstance(call.func, cst.Name) and call.func.value in vocabulary.CLIPPERS
        ):
            return Effect.READ
        if not callees:
            if not method:
                self._refuse_unknown(call)
            self._check_arguments(call, f"?.{method}")
            return self._by_name(method)
        return reduce(or_, (self._of_callee(call, callee) for callee in callees))

    def _of_callee(self, call: cst.Call, callee: Value) -> Effect:
        name, dotted = last_name(callee), path(callee)
        if dotted.startswith("torch.autograd.") and name in ("grad", "backward"):
            return Effect.GRAD if name == "grad" else Effect.BACKWARD
        if name in vocabulary.CLIPPERS:
            return Effect.READ
        if name == "optimizer_step" and package(callee) == "torch_xla":
            return Effect.STEP
        if isinstance(callee, Part) and not is_item(callee):
            role = self.names.role(callee.owner)
            if role is Role.MODULE:
                return self._of_module_method(call, name)
            if role is Role.OPTIMIZER and name == "step":
                self.cell.refuse(call, "steps an optimizer under another name", "Write optimizer.step()")
            if role in (Role.OPTIMIZER, Role.SCHEDULER):
                return Effect.NONE
            kinds = self.names.lineage(callee.owner.maker) if isinstance(callee.owner, Made) else []
            if kinds and all(isinstance(kind, Defined) for kind in kinds):
                self._refuse_unknown(call)  # an attribute of the cell's own class, set to something unknown
        if self.names.class_role(callee) or self.names.role(Made(callee, call)):
            return Effect.NONE
        if self.names.is_opaque(callee) or is_item(callee):
            self._refuse_unknown(call, dotted)
        self._check_outside_code(call, callee)
        self._check_arguments(call, dotted or f"?.{name}")
        if any(self.names.having(Role.LOADER, arg.value) for arg in call.args) and name != "len":
            if package(callee) not in vocabulary.PLAIN_PACKAGES and name not in _ITERATES:
                self.cell.refuse(call, "hands a DataLoader to code outside this cell", "Write the loop here")
            return Effect.FETCH
        is_tensor_method = isinstance(callee, Part) and name[0] != "_" and hasattr(torch.Tensor, name)
        is_plain = package(callee) in vocabulary.PLAIN_PACKAGES or dotted.startswith(
            vocabulary.PLAIN_TORCH_PREFIXES
        )
        if is_plain and not is_tensor_method and package(callee) != "functools":
            return Effect.NONE
        if package(callee) == "torchvision" and name[:1].isupper() and not isinstance(callee, Made):
            return Effect.NONE
        return self._by_name(name) if is_tensor_method or package(callee) in ("torch", "") else UNKNOWN

    def _by_name(self, name: str) -> Effect:
        if name in vocabulary.INERT:
            return Effect.NONE
        if name in vocabulary.WIDENED:
            return Effect.WIDENS
        return Effect.COMPUTES if _LOSS.search(name) else UNKNOWN

    def _of_module_method(self, call: cst.Call, name: str) -> Effect:
        if (hasattr(torch.nn.Module, name) and name != "forward") or name.endswith("_pretrained"):
            return Effect.NONE
        if self.fp32_outputs:
            self.cell.refuse(
                call,
                "may call modules whose outputs the export cannot return to fp32",
                "Call the module itself, or add --outputs raw",
            )
        return UNKNOWN

    def _refuse_unknown(self, call: cst.Call, origin: str = "") -> None:
        if self.fp32_outputs and not _NO_MODULE.search(self.cell.code(call.func) + origin):
            self.cell.refuse(
                call,
                "calls something that may or may not be a module",
                "Define it in an earlier cell and run that first",
            )

    def _check_arguments(self, call: cst.Call, callee: str) -> None:
        if _LEAVES_MODULES_ALONE.match(callee):
            return
        for arg in call.args:
            for role, word in ((Role.OPTIMIZER, "an optimizer"), (Role.MODULE, "a module")):
                if self.names.having(role, arg.value):
                    self.cell.refuse(
                        call,
                        f"hands {word} to code that the export cannot rewrite",
                        "Write that code in this cell",
                    )

    def _check_outside_code(self, call: cst.Call, callee: Value) -> None:
        """Refuse a function or an object from elsewhere that shows signs of training."""
        owner = callee.owner if isinstance(callee, Part) else callee
        if isinstance(owner, Imported) or not isinstance(owner, Live) or package(owner) == "torch":
            return
        code = (
            getattr(inspect.unwrap(owner.target), "__code__", None)
            if inspect.isroutine(owner.target)
            else None
        )
        is_object = not (inspect.ismodule(owner.target) or inspect.isclass(owner.target))
        held = getattr(owner.target, "__dict__", {}).values() if is_object else ()
        holds_model = any(isinstance(each, torch.nn.Module | torch.optim.Optimizer) for each in held)
        if (code and "backward" in code.co_names) or (holds_model and package(owner) != "torchvision"):
            self.cell.refuse(call, "runs a model in code outside this cell", "Write that code in this cell")

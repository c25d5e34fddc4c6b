"""Refuses a decision that rests on one process's data: the processes would part ways, and hang or drift."""

import libcst as cst

from amp_nb.export.effects import TRAINS, Effect
from amp_nb.export.parsed_cell import LOOPS, method_name, receiver
from amp_nb.export.reach import Reach
from amp_nb.export.scopes import Key
from amp_nb.export.values import Role, last_name, path


def saves(reach: Reach) -> list[cst.Call]:
    return [
        call
        for call in reach.calls
        if method_name(call) == "save_pretrained"
        or any(path(each) == "torch.serialization.save" for each in reach.names.of(call.func))
    ]


def check_lockstep(reach: Reach, sharded: list[cst.For]) -> None:
    _Lockstep(reach, sharded).check()


class _Lockstep:
    """Follows values from the sharded batches through assignments, in source order."""

    def __init__(self, reach: Reach, sharded: list[cst.For]) -> None:
        self.effects, self.names, self.cell = reach.effects, reach.names, reach.cell
        self.sharded = sharded
        self.saves = set(saves(reach))
        self.nodes = sorted(reach.nodes, key=self.cell.order.__getitem__)
        self.local: set[Key] = set()  # the variables whose values differ between processes
        self.passed: set[Key] = set()  # parameters and results of functions that do

    def check(self) -> None:
        # A function stands above its callers, so what they pass it is known only on a later round.
        for _ in range(3):
            self.local = set(self.passed)
            for node in self.nodes:
                self._visit(node)

    def _visit(self, node: cst.CSTNode) -> None:
        if isinstance(node, cst.For):
            target = node.target
            counts = isinstance(node.iter, cst.Call) and "enumerate" in self.cell.code(node.iter)
            if counts and isinstance(target, cst.Tuple):
                self._assign(target.elements[0], False)
                target = target.elements[-1].value  # type: ignore[assignment]
            self._assign(target, node in self.sharded or self._differs(node.iter))
        elif isinstance(node, cst.Assign):
            for each in node.targets:
                self._assign(each.target, self._differs(node.value))
        elif isinstance(node, cst.AugAssign) and self._differs(node.value):
            self._assign(node.target, True)
        elif isinstance(node, cst.Return) and node.value and self._differs(node.value):
            self.passed.add((self.cell.enclosing(node, cst.FunctionDef), "return"))
        elif isinstance(node, cst.If | cst.While) and self._differs(node.test):
            if any(self._must_be_shared(each) for each in self.effects.reached(node)):
                self._refuse(node)
        elif isinstance(node, cst.Call) and any(self._differs(arg.value) for arg in node.args):
            self._pass(node)

    def _pass(self, call: cst.Call) -> None:
        if method_name(call) == "step" and self.names.having(Role.SCHEDULER, receiver(call)):
            self._refuse(call)
        if method_name(call) in ("append", "extend"):
            self._assign(receiver(call), True)
        for function in self.names.functions(call):
            parameters = function.node.params.params[function.bound :]  # type: ignore[union-attr]
            for parameter, arg in zip(parameters, call.args, strict=False):
                if self._differs(arg.value):
                    self.passed.add((function.node, (arg.keyword or parameter.name).value))

    def _assign(self, target: cst.CSTNode, differs: bool) -> None:
        for node in self.cell.walk(target):
            if not isinstance(node, cst.Name) or isinstance(self.cell.parent[node], cst.Index):
                continue
            if differs and not any(map(self.names.role, self.names.of(node))):
                self.local.add(self.names.scopes.key(node))
            elif self.names.scopes.is_bound_here(node):
                self.local.discard(self.names.scopes.key(node))

    def _differs(self, expression: cst.CSTNode) -> bool:
        own = {
            self.names.scopes.key(node) for node in self.cell.walk(expression) if isinstance(node, cst.Name)
        }
        results = {(f, "return") for node in self.cell.walk(expression) for f in self.effects.callees(node)}
        return bool(own & self.local or results & self.passed)

    def _must_be_shared(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Break | cst.Continue):
            return bool(self.effects.within(self.cell.enclosing(node, *LOOPS)) & TRAINS)
        if isinstance(node, cst.Return):
            return bool(self.effects.summary(self.cell.enclosing(node, cst.FunctionDef)) & TRAINS)
        gathers = isinstance(node, cst.Call) and any(
            last_name(each) == "state_dict" for each in self.names.of(node.func)
        )
        return node in self.saves or gathers or bool(self.effects.own(node) & (TRAINS | Effect.MODULE))

    def _refuse(self, node: cst.CSTNode) -> None:
        self.cell.refuse(
            node,
            "decides on a value that differs between processes, so they would part ways",
            "Decide on a step count or on an evaluation's result",
        )

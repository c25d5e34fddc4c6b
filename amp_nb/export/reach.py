"""Finds the code that runs outside every module, which is the code that the export rewrites."""

import libcst as cst

from amp_nb.export.effects import OUTSIDE, TRAINS, Effect, Effects
from amp_nb.export.parsed_cell import FUNCTIONS
from amp_nb.export.values import Defined, Role


class Reach:
    def __init__(self, effects: Effects) -> None:
        self.effects, self.names, self.cell = effects, effects.names, effects.cell
        from_top = effects.reached(self.cell.module)
        called = {function for node in from_top for function in effects.callees(node)}
        self._inner = self._run_by_torch(called)
        mentioned = {
            value.node
            for node in (*self.names.scopes.reads, *self.cell.all(cst.Attribute))
            for value in self.names.of(node)
            if isinstance(value, Defined)
        }
        # Defined here for a later cell to call, or run in a way that shows no call, as a property is.
        self.entries = [
            function
            for function in self.cell.all(cst.FunctionDef)
            if function not in called | self._inner
            and not self._is_borrowed(function)
            and (
                function not in mentioned or any("property" in self.cell.code(d) for d in function.decorators)
            )
        ]
        self.nodes = effects.reached(self.cell.module, *(function.body for function in self.entries))
        self.calls = [node for node in self.nodes if isinstance(node, cst.Call)]
        called = {*self.entries, *(function for call in self.calls for function in effects.callees(call))}
        self.functions = [f for f in self.cell.all(cst.FunctionDef) if f in called and effects.has_blocks(f)]
        self._check_functions()
        self._check_callbacks()

    def having(self, effect: Effect) -> list[cst.CSTNode]:
        return [node for node in self.nodes if self.effects.own(node) & effect]

    def _is_borrowed(self, function: cst.CSTNode) -> bool:
        return any(each in self.cell.borrowed for each in (function, *self.cell.ancestors(function)))

    def _run_by_torch(self, called: set[cst.CSTNode]) -> set[cst.CSTNode]:
        """The methods of modules, data sets and optimizers, and the functions that they call."""
        found: list[cst.CSTNode] = []
        for function in self.cell.all(cst.FunctionDef):
            owner = self.cell.enclosing(function, cst.ClassDef, *FUNCTIONS)
            role = self.names.class_role(Defined(owner)) if isinstance(owner, cst.ClassDef) else None
            trains = role is Role.MODULE and ".backward(" in self.cell.code(function)
            if role and (function.name.value == "forward" or not (function in called or trains)):
                found.append(function)
        for each in found:
            for node in self.cell.walk(each):
                if isinstance(node, cst.Call):
                    found += [f.node for f in self.names.functions(node) if f.node not in found]
                    owner = self.cell.enclosing(node, cst.ClassDef)
                    if owner and self.cell.code(node.func).startswith("self."):
                        members = self.names.attribute(Defined(owner), self.cell.code(node.func)[5:])
                        found += [m.node for m in members if isinstance(m, Defined) and m.node not in found]
        return set(found)

    def _check_functions(self) -> None:
        for call in self.calls:
            for function in self.effects.callees(call):
                if function in self._inner and function in self.functions:
                    self.cell.refuse(
                        call,
                        "runs code that a module or a data set also runs, where it must stay as it is",
                        "Call the module itself, or give the loop a function of its own",
                    )
        for node in self.nodes:
            if isinstance(node, cst.Lambda) and self.effects.summary(node) & TRAINS:
                self.cell.refuse(node, "trains inside a lambda", "Write it with def")

    def _check_callbacks(self) -> None:
        """Nothing tells when, or how often, other code calls a function that it is given."""
        for call in self.calls:
            if self.effects.callees(call):
                continue
            for arg in call.args:
                for value in self.names.of(arg.value):
                    if not isinstance(value, Defined) or not isinstance(value.node, cst.FunctionDef):
                        continue
                    if self.effects.summary(value.node) & (OUTSIDE | Effect.MODULE) & ~Effect.SUSPENDS:
                        self.cell.refuse(
                            call,
                            f"hands {value.node.name.value}, which runs a model, to other code",
                            "Call it from a loop in this cell",
                        )

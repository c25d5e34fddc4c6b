"""Adds a GradScaler, after following every path to check that the cell would see only true gradients."""

from enum import Enum
from typing import Any, NamedTuple

import libcst as cst

from amp_nb.export.edits import Edits, call_of
from amp_nb.export.effects import DEFINITIONS, Effect
from amp_nb.export.ownership import Ownership
from amp_nb.export.parsed_cell import LOOPS, argument, method_name, receiver, statements
from amp_nb.export.reach import Reach
from amp_nb.export.steps import step_ends
from amp_nb.export.values import Live, Role, Value, package
from amp_nb.spec.advice import wider_range
from amp_nb.spec.plan import Plan
from amp_nb.spec.request import format_scale
from amp_nb.state.optimizer_state import weights_of


class Gradients(Enum):
    EMPTY = "empty"
    SCALED = "scaled"
    TRUE = "true"
    MIXED = "mixed"  # of different scales, so no division recovers them


class State(NamedTuple):
    """One optimizer, on one path through the cell."""

    optimizer: Value
    gradients: Gradients = Gradients.EMPTY
    done: str = ""  # unscale_ or step: what the scaler has done with it since its last update


States = frozenset[State]
_CHANGES = Effect.BACKWARD | Effect.STEP | Effect.ZERO


def without_scaler(plan: Plan) -> str:
    return f"Export {wider_range(plan.runtime)}, which needs no scaler"


class Scaling:
    def __init__(self, reach: Reach, edits: Edits, plan: Plan) -> None:
        self.reach, self.edits, self.plan = reach, edits, plan
        self.effects, self.names, self.cell = reach.effects, reach.names, reach.cell
        self.steps = reach.having(Effect.STEP)
        self.ownership = Ownership(self.names, (each for step in self.steps for each in self._stepped(step)))
        self.ends = step_ends(reach)
        self.unscaled: dict[cst.CSTNode, dict[Value, bool]] = {}  # by the statement that reads gradients
        self._left: dict[type, set[State]] = {cst.Break: set(), cst.Continue: set(), cst.Return: set()}
        self._calling: list[cst.CSTNode] = []

    def add(self) -> None:
        backwards = self.reach.having(Effect.BACKWARD)
        self._check(backwards)
        if not backwards:
            return
        start = frozenset(State(optimizer) for optimizer in self.ownership.optimizers)
        self._block(self.cell.module, start)
        for function in self.reach.entries:
            self._call(function, self._call(function, start))
        self._edit(backwards)

    def _stepped(self, step: cst.CSTNode) -> list[Value]:
        return list(self.names.having(Role.OPTIMIZER, receiver(step)))

    def _check(self, backwards: list[Any]) -> None:
        refuse = self.cell.refuse
        for node in self.reach.having(Effect.GRAD):
            refuse(node, "takes gradients that a GradScaler does not scale", without_scaler(self.plan))
        for call in self.reach.calls:
            if method_name(call) == "step" and not call.args and not self.effects.callees(call):
                owners = self.names.of(receiver(call))
                if all(
                    self.names.is_opaque(each) or (not package(each) and not self.names.role(each))
                    for each in owners
                ):
                    refuse(call, "may or may not step an optimizer", "Run the cell that defines it first")
        for step in self.steps:
            if step.args:  # type: ignore[attr-defined]
                refuse(step, "has a closure, which a GradScaler cannot drive", without_scaler(self.plan))
            if not isinstance(self.cell.parent[step], cst.Expr):
                refuse(step, "is part of a longer expression", "Give it a line of its own")
            if not backwards:
                refuse(step, "steps on gradients that this cell does not compute", "Move the backward here")
        for call in backwards:
            if any(isinstance(each, Live) for each in self.names.of(call.func)):
                refuse(call, "is not a tensor's own backward", "Write loss.backward()")
            if not self.steps:
                refuse(call, "has no optimizer step to unscale its gradients", without_scaler(self.plan))

    def _block(self, block: cst.CSTNode, states: States) -> States:
        for statement in statements(block):
            states = self._statement(statement, states)
            if statement in self.ends:
                states = frozenset(map(self._updated, states))
        return states

    def _statement(self, statement: Any, states: States) -> States:
        if isinstance(statement, DEFINITIONS):
            return states
        effect = self.effects.within(statement)
        if Effect.READ in effect and not effect & _CHANGES:
            states = self._read(statement, states)
        elif Effect.READ in self.effects.within(statement, header=True) and self._reads_here(statement):
            states = self._read(statement, states, header=True)
        if effect & _CHANGES:
            for node in reversed(self.effects.running(statement, header=True)):
                states = self._event(node, states)
        if type(statement) in self._left:
            self._left[type(statement)] |= states
            return frozenset()
        if isinstance(statement, cst.Raise):
            return frozenset()
        if isinstance(statement, LOOPS):
            return self._loop(statement, states, repeats=Effect.BACKWARD in effect)
        blocks = list(self.cell.blocks(statement))
        if isinstance(statement, cst.Try | cst.TryStar):
            return self._try(statement, states)
        last = statement
        while isinstance(getattr(last, "orelse", None), cst.If):
            last = last.orelse
        certain = isinstance(statement, cst.With) or isinstance(getattr(last, "orelse", None), cst.Else)
        return (frozenset() if certain else states).union(*(self._block(block, states) for block in blocks))

    def _reads_here(self, statement: cst.CSTNode) -> bool:
        return any(
            Effect.READ in self.effects.own(node) for node in self.effects.running(statement, header=True)
        )

    def _try(self, statement: Any, states: States) -> States:
        done = self._block(statement.body, states)
        handled = [self._block(handler.body, states | done) for handler in statement.handlers]
        states = (self._block(statement.orelse.body, done) if statement.orelse else done).union(*handled)
        return self._block(statement.finalbody.body, states) if statement.finalbody else states

    def _loop(self, loop: Any, states: States, repeats: bool) -> States:
        """A loop is taken to run at least once. One with no backward goes over optimizers or weights."""
        outer: dict[type, set[State]] = {kind: self._left[kind] for kind in (cst.Break, cst.Continue)}
        self._left.update({cst.Break: set(), cst.Continue: set()})
        ended: States = frozenset()
        while True:
            again = self._block(loop.body, states | ended) | self._left[cst.Continue]
            settled, ended = again <= ended, ended | again
            if settled or not repeats:
                break
        broken = self._left[cst.Break]
        self._left.update(outer)
        return (self._block(loop.orelse.body, ended) if loop.orelse else ended) | broken

    def _call(self, function: Any, states: States) -> States:
        if function in self._calling or not self.effects.summary(function) & _CHANGES:
            return states
        if isinstance(function, cst.Lambda):
            return states
        self._calling.append(function)
        outer, self._left[cst.Return] = self._left[cst.Return], set()
        states = self._block(function.body, states) | self._left[cst.Return]
        self._left[cst.Return] = outer
        self._calling.pop()
        return states

    def _event(self, node: cst.CSTNode, states: States) -> States:
        effect = self.effects.own(node)
        if Effect.BACKWARD in effect:
            fresh = (Gradients.EMPTY, Gradients.SCALED)
            return frozenset(
                state._replace(gradients=Gradients.SCALED if state.gradients in fresh else Gradients.MIXED)
                for state in states
            )
        if Effect.STEP in effect:
            stepped = self._stepped(node)
            return frozenset(
                self._step(node, state) if state.optimizer in stepped else state for state in states
            )
        if Effect.ZERO in effect:
            values = self.names.of(node.value if isinstance(node, cst.Attribute) else receiver(node))
            cleared = [*values, *(self.ownership.owners(values) or []), *self.ownership.inside(values)]
            return frozenset(
                state._replace(gradients=Gradients.EMPTY) if state.optimizer in cleared else state
                for state in states
            )
        functions = self.effects.callees(node)
        return frozenset().union(*(self._call(each, states) for each in functions)) if functions else states

    def _step(self, node: cst.CSTNode, state: State) -> State:
        self._check_unmixed(node, state)
        if state.done == "step" or (state.gradients is Gradients.TRUE and not state.done):
            self.cell.refuse(
                node,
                "may step twice on one backward, which a GradScaler does not allow",
                without_scaler(self.plan),
            )
        if state.done and state.gradients is Gradients.SCALED:
            self._refuse_unfinished(node)
        empty = state.gradients is Gradients.EMPTY
        return state._replace(gradients=state.gradients if empty else Gradients.TRUE, done="step")

    def _updated(self, state: State) -> State:
        outdated = state.gradients is Gradients.SCALED and self.plan.loss_scale == "dynamic"
        return state._replace(gradients=Gradients.MIXED if outdated else state.gradients, done="")

    def _check_unmixed(self, node: cst.CSTNode, state: State) -> None:
        if state.gradients is Gradients.MIXED:
            self.cell.refuse(
                node,
                "may use gradients that were added up across a step or an unscaling, at different scales",
                "Call zero_grad() before each step's first backward, and clip only just before the step",
            )

    def _refuse_unfinished(self, node: cst.CSTNode) -> None:
        self.cell.refuse(
            node, "may follow an unscaling that no step finished", "Step whenever you read gradients"
        )

    def _read(self, statement: cst.CSTNode, states: States, header: bool = False) -> States:
        readers: dict[Value, cst.CSTNode] = {}
        nodes = self.effects.running(statement, header) if header else self.effects.reached(statement)
        for node in nodes:
            if Effect.READ not in self.effects.own(node):
                continue
            subject = argument(node, 0, "parameters") if isinstance(node, cst.Call) else node.value  # type: ignore[attr-defined]
            owners = self.ownership.owners(self.names.of(subject))
            if owners is None:
                self.cell.refuse(
                    node,
                    "uses gradients that no optimizer is known to hold, so they would stay scaled",
                    "Use the parameters that the optimizer was given",
                )
            readers = dict.fromkeys(owners, node) | readers
        for owner, node in readers.items():
            states = self._unscale(statement, node, owner, states)
        return states

    def _unscale(self, statement: cst.CSTNode, node: cst.CSTNode, owner: Value, states: States) -> States:
        own = {state for state in states if state.optimizer == owner}
        for state in own:
            self._check_unmixed(node, state)
        kinds = {state.gradients for state in own} - {Gradients.EMPTY}
        if not kinds:
            return states
        needed = Gradients.SCALED in kinds
        if len(kinds) > 1 or self.unscaled.setdefault(statement, {}).setdefault(owner, needed) != needed:
            self.cell.refuse(
                node, "sees scaled gradients on some paths only", "Move it to just before the step"
            )
        if not needed:
            return states
        if any(state.done for state in own):
            self._refuse_unfinished(node)
        return (states - own) | {State(owner, Gradients.TRUE, "unscale_")}

    def _spelling(self, optimizer: Value, statement: cst.CSTNode) -> str:
        """How the code around `statement` names an optimizer."""
        for step in sorted(self.steps, key=lambda step: self.cell.order[step] < self.cell.order[statement]):
            name = receiver(step)
            root = next(node for node in self.cell.walk(name) if isinstance(node, cst.Name))
            scope = self.names.scopes.key(root)[0]
            loop = self.cell.enclosing(step, cst.For)
            own_loop = (
                loop
                and self.cell.code(loop.target) == root.value
                and loop not in self.cell.ancestors(statement)
            )
            if optimizer in self._stepped(step) and scope in self.cell.ancestors(statement) and not own_loop:
                return self.cell.code(name)
        self.cell.refuse(
            statement, "reads gradients where their optimizer has no name", "Move it beside the step"
        )

    def _may_be_frozen(self, optimizer: Value) -> bool:
        if isinstance(optimizer, Live) and not any(
            each.requires_grad for each in weights_of(optimizer.target)
        ):
            return True
        return any(name.value in ("requires_grad", "requires_grad_") for name in self.cell.all(cst.Name))

    def _edit(self, backwards: list[cst.CSTNode]) -> None:
        edits, scaler = self.edits, self.edits.shared("scaler")
        fixed = format_scale(self.plan.loss_scale) if isinstance(self.plan.loss_scale, float) else ""
        fixed += ".0" if fixed.isdigit() else ""
        start = f", init_scale={fixed}" if fixed else ""
        edits.setup.append(f'{scaler} = torch.amp.GradScaler("{self.plan.device}"{start})')
        for call in backwards:
            edits.changes[call].append(
                lambda new: new.with_changes(
                    func=new.func.with_changes(value=call_of(f"{scaler}.scale", new.func.value))
                )
            )
        for step in self.steps:
            edits.changes[step].append(lambda new: call_of(f"{scaler}.step", new.func.value))
            if len(self.steps) > 1 and any(map(self._may_be_frozen, self._stepped(step))):
                # GradScaler refuses to step an optimizer that has no gradient.
                groups = f"for group in {self.cell.code(receiver(step))}.param_groups"
                edits.guards[self.cell.statement(step)] = (
                    f'any(p.grad is not None {groups} for p in group["params"])'
                )
        for statement in self.ends:
            edits.after[statement].append(f"{scaler}.update({fixed})")
        for statement, decided in self.unscaled.items():
            spellings = [self._spelling(each, statement) for each, needed in decided.items() if needed]
            edits.before[statement] += [f"{scaler}.unscale_({each})" for each in dict.fromkeys(spellings)]
        if not fixed:
            edits.notes.append(
                "GradScaler starts at 65536 and skips steps until its scale fits, while the magic "
                "calibrates its scale; torch may then warn once about a scheduler's order. "
                "Add --loss-scale N for equal weights."
            )

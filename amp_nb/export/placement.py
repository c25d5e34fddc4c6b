"""Decides which statements run under autocast."""

import libcst as cst
import torch

from amp_nb.export.edits import Edits
from amp_nb.export.effects import DEFINITIONS, OUTSIDE, TRAINS, Effect, Effects
from amp_nb.export.outputs import is_fp32_loss
from amp_nb.export.parsed_cell import LOOPS, argument, method_name, receiver, statements
from amp_nb.export.reach import Reach
from amp_nb.export.values import Live, Made, Role, Value, live_class
from amp_nb.spec.plan import Plan

_CONDITIONAL = (cst.IfExp, cst.BooleanOperation, cst.BaseComp, cst.Lambda)
_SPLIT = "Put the two on lines of their own"
_WITHOUT_AUTOCAST = '''\
def without_autocast(loader):
    """A loader's batches, with autocast kept out of its transforms."""
    with torch.autocast("{device}", enabled=False):
        batches = iter(loader)
    while True:
        with torch.autocast("{device}", enabled=False):
            batch = next(batches, batches)
        if batch is batches:
            return
        yield batch
'''


def autocast_for(effects: Effects, plan: Plan, block: list[cst.CSTNode]) -> str:
    """The call that opens a block.

    Uses of a weight that share autocast's cached copy add their gradients in 16 bits. In the magic only the
    uses within one module call, or one unrolled loop, do, so
    the cache stays on only where no other use can meet them.
    """
    nodes = [node for statement in block for node in effects.running(statement)]
    calls = [node for node in nodes if isinstance(node, cst.Call) and Effect.MODULE in effects.own(node)]
    modules = [each for call in calls for each in effects.names.having(Role.MODULE, call.func)]
    weighted = [each for each in modules if not is_fp32_loss(each)]
    elsewhere = any(effects.at(node) & (Effect.LOWERS | Effect.MODULE) for node in nodes if node not in calls)
    repeats = any(isinstance(node, (*LOOPS, cst.BaseComp, cst.Lambda)) for node in nodes)
    unrolled = any(_unrolls(effects, statement) for statement in block)
    shared = elsewhere or (repeats and not unrolled) or len(set(weighted)) < len(weighted)
    cache = ", cache_enabled=False" if shared else ""
    return f'torch.autocast("{plan.device}", dtype=torch.{plan.dtype}{cache})'


def _unrolls(effects: Effects, loop: cst.CSTNode) -> bool:
    """Whether a loop feeds a module its own output. With no cache, each turn would copy the weights."""
    if not isinstance(loop, cst.For) or effects.within(loop) & OUTSIDE:
        return False

    def names_in(*roots: cst.CSTNode) -> set[str]:
        return {
            node.value for root in roots for node in effects.cell.walk(root) if isinstance(node, cst.Name)
        }

    lines = statements(loop.body)
    return not any(isinstance(line, cst.BaseCompoundStatement) for line in lines) and any(
        isinstance(line, cst.Assign)
        and isinstance(line.value, cst.Call)
        and Effect.MODULE in effects.own(line.value)
        and names_in(*line.targets) & names_in(*line.value.args)
        for line in lines
    )


class Placement:
    def __init__(self, reach: Reach, edits: Edits, plan: Plan) -> None:
        self.reach, self.edits, self.device, self._dtype = reach, edits, plan.device, plan.dtype
        self._cast_alone: set[cst.CSTNode] = set()
        self.effects, self.names, self.cell = reach.effects, reach.names, reach.cell
        # With fp32 everywhere between the modules, a sum or a softmax is the same on either side.
        self.needs = Effect.COMPUTES | (Effect.WIDENS if reach.having(Effect.LOWERS) else Effect.NONE)

    def place(self) -> None:
        for block in (self.cell.module, *(function.body for function in self.reach.functions)):
            for statement in statements(block):
                self._place(statement)

    def _place(self, statement: cst.CSTNode) -> None:
        if isinstance(statement, DEFINITIONS):
            return
        if isinstance(statement, cst.BaseCompoundStatement):
            self._place_compound(statement)
            return
        effect = self.effects.within(statement)
        if self._stays_outside(effect):
            self._cast_only_the_modules(self.effects.running(statement))
        elif not effect & self.needs:
            if isinstance(statement, cst.Assign | cst.AugAssign) and not effect & (OUTSIDE | Effect.READ):
                self.edits.either.add(statement)
        elif effect & (TRAINS | Effect.SUSPENDS):
            self._split(statement)
        else:
            self._shield_loaders(statement)
            if isinstance(statement, cst.Expr) and statement is statements(self.cell.module)[-1]:
                self._hoist(statement.value, "result")  # a notebook shows only a top-level last expression
            else:
                self.edits.inside.add(statement)

    def _place_compound(self, statement: cst.CSTNode) -> None:
        header = self.effects.within(statement, header=True)
        if isinstance(statement, cst.With):
            if any(self.names.having(Role.AUTOCAST, item.item) for item in statement.items):
                self._check_switched_off(statement)
                return
            header = header if header & Effect.MODULE else Effect.NONE
        if self._stays_outside(header):
            self._cast_only_the_modules(self.effects.running(statement, header=True))
            header = Effect.NONE
        is_castable = not self._stays_outside(self.effects.within(statement))
        if is_castable and _unrolls(self.effects, statement):
            self.edits.inside.add(statement)
            return
        if header & self.needs:
            if is_castable and not self.effects.within(statement) & OUTSIDE:
                self.edits.inside.add(statement)
                return
            first = statement.test if isinstance(statement, cst.If) else getattr(statement, "iter", None)
            rest = set(self.effects.running(statement, header=True)) - set(self.cell.walk(first or statement))
            if (
                not first
                or any(self._computes(node) for node in rest)
                or self.effects.within(first) & OUTSIDE
            ):
                self.cell.refuse(
                    statement, "computes in the head of a block that trains", "Assign that value first"
                )
            self._hoist(first, "value")
        for block in self.cell.blocks(statement):
            for each in statements(block):
                self._place(each)

    def _stays_outside(self, effect: Effect) -> bool:
        return Effect.STAYS_FP32 in effect and Effect.LOWERS not in effect

    def _cast_only_the_modules(self, nodes: list[cst.CSTNode]) -> None:
        """For a line that calls a model and also multiplies in fp32. autocast can decorate a single call."""
        for node in nodes:
            lambdas = [each for each in self.effects.callees(node) if isinstance(each, cst.Lambda)]
            nodes += [x for each in lambdas for x in self.effects.running(each.body) if x not in nodes]
            if (
                isinstance(node, cst.Call)
                and Effect.MODULE in self.effects.own(node)
                and node not in self._cast_alone
            ):
                self._cast_alone.add(node)
                if not all(map(is_fp32_loss, self.names.having(Role.MODULE, node.func))):
                    self.edits.wrap(node.func, f'torch.autocast("{self.device}", dtype=torch.{self._dtype})')

    def _check_switched_off(self, statement: cst.CSTNode) -> None:
        for node in self.effects.running(statement):
            if any(map(self.effects.has_blocks, self.effects.callees(node))):
                self.cell.refuse(node, "would switch autocast on again", "Move the block into the function")

    def _computes(self, node: cst.CSTNode) -> bool:
        return bool(self.effects.at(node) & self.needs)

    def _split(self, statement: cst.CSTNode) -> None:
        """Compute the operands of a backward, a gradient or a yield on a line before it."""
        nodes = self.effects.running(statement)
        outer = next(node for node in nodes if self.effects.at(node) & (TRAINS | Effect.SUSPENDS))
        operands = [arg.value for arg in outer.args] if isinstance(outer, cst.Call) else [outer.value]  # type: ignore[attr-defined]
        if method_name(outer):
            operands.insert(0, receiver(outer))
        computed = [each for each in operands if each and self.effects.within(each) & self.needs]
        covered = {node for each in computed for node in self.cell.walk(each)}
        if (
            any(self._computes(node) for node in nodes if node not in covered)
            or any(self.effects.within(each) & OUTSIDE & ~Effect.FETCH for each in computed)
            or any(isinstance(each, _CONDITIONAL) for each in self.cell.ancestors(outer))
        ):
            self.cell.refuse(statement, "mixes work under autocast with work outside it", _SPLIT)
        for each in computed:
            self._shield_loaders(each)
            if method_name(outer) == "backward" and each is operands[0]:
                self.edits.hoisted[each] = (self.edits.shared("loss"), True)
            else:
                self._hoist(each, "value")

    def _hoist(self, node: cst.CSTNode, wish: str) -> None:
        self.edits.hoisted[node] = (self.edits.fresh(wish), True)

    def _shield_loaders(self, statement: cst.CSTNode) -> None:
        """A comprehension or a `next` fetches its batches in the middle of the computation."""
        for node in self.effects.running(statement):
            if not self.effects.at(node) & Effect.FETCH:
                continue
            if isinstance(node, cst.Call) and self.effects.transforms(node):
                self.edits.wrap(node.func, f'torch.autocast("{self.device}", enabled=False)')
                continue
            if self.effects.callees(node):
                self.cell.refuse(statement, "computes with the result of a function that loads data", _SPLIT)
            given = [node.iter] if isinstance(node, cst.CompFor) else [arg.value for arg in node.args]  # type: ignore[attr-defined]
            for source in given:
                loaders = self.names.having(Role.LOADER, source)
                if not all(map(self._only_indexes, loaders)) and not self.effects.at(source) & Effect.FETCH:
                    helper = _WITHOUT_AUTOCAST.format(device=self.device)
                    self.edits.wrap(source, self.edits.helper("without_autocast", helper))

    def _only_indexes(self, loader: Value) -> bool:
        data = torch.utils.data
        if isinstance(loader, Live):
            stock = loader.target.collate_fn is data.default_collate
            return stock and type(loader.target.dataset) is data.TensorDataset
        if not isinstance(loader, Made) or argument(loader.call, 6, "collate_fn"):
            return False
        kinds = {live_class(each) for each in self.names.of(argument(loader.call, 0, "dataset"))}
        return kinds == {data.TensorDataset}

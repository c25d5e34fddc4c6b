"""Finds where a training step ends: after the last of the optimizers that share one backward."""

import libcst as cst

from amp_nb.export.edits import Edits
from amp_nb.export.effects import Effect
from amp_nb.export.parsed_cell import LOOPS, statements
from amp_nb.export.reach import Reach


def step_ends(reach: Reach) -> set[cst.CSTNode]:
    """The statements after which the scale is updated, or the XLA graph is run."""
    effects, cell = reach.effects, reach.cell
    ends: set[cst.CSTNode] = set()
    seen: set[cst.CSTNode] = set()

    def descend(statement: cst.CSTNode) -> None:
        called = [f.body for node in effects.running(statement, header=True) for f in effects.callees(node)]  # type: ignore[attr-defined]
        for block in (*cell.blocks(statement), *called):
            if block not in seen and not isinstance(block, cst.BaseExpression):
                seen.add(block)
                search(block)

    def close(run: list[cst.CSTNode]) -> None:
        if len(run) == 1 and not isinstance(run[0], LOOPS) and not steps_here(run[0]):
            descend(run[0])
        elif run:
            ends.add(run[-1])
        run.clear()

    def steps_here(statement: cst.CSTNode) -> bool:
        return any(Effect.STEP in effects.own(node) for node in effects.running(statement, header=True))

    def search(block: cst.CSTNode) -> None:
        run: list[cst.CSTNode] = []
        for statement in statements(block):
            effect = effects.within(statement)
            if Effect.BACKWARD in effect and not steps_here(statement):
                close(run)
                descend(statement)
            elif Effect.STEP in effect:
                run.append(statement)
        close(run)

    for block in (cell.module, *(function.body for function in reach.entries)):
        search(block)
    return ends


def mark_xla_steps(reach: Reach, edits: Edits) -> None:
    """Without a mark, XLA's graph grows with every iteration and is compiled anew at each read."""
    effects, cell = reach.effects, reach.cell
    marks = step_ends(reach)
    for loop in reach.nodes:
        if not isinstance(loop, LOOPS):
            continue
        inner = [node for node in effects.reached(loop.body) if isinstance(node, LOOPS)]
        work = Effect.MODULE | Effect.BACKWARD
        is_batch_loop = effects.within(loop.body) & work and not any(
            effects.within(each) & work for each in inner
        )
        over_layers = not effects.within(loop.body) & Effect.BACKWARD and _chains_outputs(reach, loop)
        always_marked = any(
            node in marks and cell.enclosing(node, cst.If) not in set(cell.walk(loop))
            for node in effects.reached(loop.body)
        )
        if is_batch_loop and not always_marked and not over_layers:
            marks.add(statements(loop.body)[-1])
    for statement in marks:
        leaves = isinstance(statement, cst.Return | cst.Break | cst.Continue)
        (edits.before if leaves else edits.after)[statement].append("torch_xla.sync()")
    if marks:
        edits.imports.append("import torch_xla")


def _chains_outputs(reach: Reach, loop: cst.CSTNode) -> bool:
    """A loop over layers or time steps, inside one training step, which must stay one graph."""
    around = reach.cell.enclosing(loop, *LOOPS, cst.FunctionDef)
    return around is not None and any(
        Effect.BACKWARD in reach.effects.own(node)
        and reach.cell.enclosing(node, *LOOPS, cst.FunctionDef) is around
        for node in reach.effects.running(around.body)
    )

"""Finds the expressions that a weight reaches outside any module, as --scope auto starts 16 bits only there."""

from collections.abc import Callable, Iterator, Sequence

import libcst as cst
import torch

from amp_nb.compat.function_modes import is_weight
from amp_nb.export.names import Names
from amp_nb.export.parsed_cell import argument, method_name
from amp_nb.export.values import Live, Made, Part, Role, Value, last_name, lists_parameters


class WeightFlow:
    """It follows variables by name, and errs towards saying that a weight is there."""

    def __init__(self, names: Names, is_product: Callable[[cst.CSTNode], bool]) -> None:
        self._names, self._cell = names, names.cell
        self._lowered: set[str] = set()  # variables that may hold the 16-bit result of a product
        assignments: list[tuple[cst.CSTNode, Sequence[cst.CSTNode]]]
        assignments = [(each.value, each.targets) for each in self._cell.all(cst.Assign)]
        assignments += [(each.value, [each.target]) for each in self._cell.all(cst.AugAssign)]
        known = -1
        while known < len(self._lowered):
            known = len(self._lowered)
            for value, targets in assignments:
                nodes = list(self._outside_module_calls(value))
                if any(self._is_lowered(x) or (is_product(x) and self.reaches(x)) for x in nodes):
                    roots = (node for target in targets for node in self._cell.walk(target))
                    self._lowered |= {node.value for node in roots if isinstance(node, cst.Name)}

    def reaches(self, product: cst.CSTNode) -> bool:
        """Whether a call or an @ has a weight, or the result of a product with one, among its operands."""
        expression = product if isinstance(product, cst.Call) else self._cell.parent[product]
        return any(self._is_lowered(x) or self._is_weight(x) for x in self._outside_module_calls(expression))

    def _outside_module_calls(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """A model's output is fp32, whatever went into it."""
        if not (isinstance(node, cst.Call) and self._names.having(Role.MODULE, node.func)):
            yield node
            for child in node.children:
                yield from self._outside_module_calls(child)

    def _is_lowered(self, node: cst.CSTNode) -> bool:
        return isinstance(node, cst.Name) and node.value in self._lowered

    def _is_weight(self, node: cst.CSTNode) -> bool:
        return isinstance(node, cst.Name | cst.Attribute) and any(
            map(self._stands_for_one, self._names.of(node))
        )

    def _stands_for_one(self, value: Value) -> bool:
        if isinstance(value, Live):
            return isinstance(value.target, torch.Tensor) and is_weight(value.target)
        if isinstance(value, Made):
            asks_for_grad = (
                argument(value.call, 99, "requires_grad") or method_name(value.call) == "requires_grad_"
            )
            return bool(asks_for_grad) or last_name(value.maker) == "Parameter" or lists_parameters(value)
        if isinstance(value, Part):
            of_module = self._names.role(value.owner) is Role.MODULE and value.name in ("weight", "bias")
            return of_module or lists_parameters(value.owner)
        return False

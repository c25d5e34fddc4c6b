"""Notes that a cell multiplies matrices beside its model, where 16 bits can spoil a metric with no sign.

It reads the code, because an evaluation after the training is long past the steps whose ops are watched.
"""

import ast
import re
import textwrap
from collections.abc import Iterator, Mapping
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from amp_nb.core.context import Part
from amp_nb.diagnose.trace import kind_of
from amp_nb.state.cells import covered_source
from amp_nb.state.containers import is_readable, short_name
from amp_nb.state.libraries import PRODUCTS, multiplies
from amp_nb.state.sources import codes_in, is_users_file

CODE = "products-outside-model"


def _outside_classes(tree: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, ast.ClassDef):
            yield node
            yield from _outside_classes(node)


def _place_of_a_product(source: str, variables: Mapping[str, Any]) -> str | None:
    try:
        nodes = list(_outside_classes(ast.parse(textwrap.dedent(source))))
    except (SyntaxError, ValueError, RecursionError):
        return None
    if any(isinstance(node, ast.MatMult) or getattr(node, "attr", "") in PRODUCTS for node in nodes):
        return "this cell"
    names = list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))
    for name in names:
        value = variables.get(name)
        code = getattr(unwrap(value), "__code__", None) if type(value) is FunctionType else None
        for each in codes_in(code) if code and is_users_file(code.co_filename) else ():
            if multiplies(each):
                return f"{name}()"
            names += [inner for inner in each.co_names if inner not in names]
    return None


def _overflowed_variable(source: str, variables: Mapping[str, Any]) -> str | None:
    for name in dict.fromkeys(re.findall(r"\w+", source)):
        value: Any = variables.get(name)
        is_fp16 = type(value) is Tensor and value.dtype is torch.float16 and is_readable(value)
        if is_fp16 and kind_of(value) in ("NaN", "inf"):
            return name
    return None


class OutsideProducts(Part):
    _has_looked = False

    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        if self._has_looked or isinstance(error, RuntimeError) or not run.models.with_weights():
            return
        self._has_looked = True
        source, variables = covered_source(run.cell), run.cell.variables()
        if (place := _place_of_a_product(source, variables)) is None:
            return
        cause = f"The matrix products or convolutions in {place} run in {short_name(run.dtype)} too"
        cure = "Add --scope model to the %%amp line to cast only inside modules."
        if not run.fault_explained and (name := _overflowed_variable(source, variables)):
            run.findings.warn(CODE, f"{cause}, and {name} holds inf or NaN. {cure}")
        else:
            run.findings.note(
                CODE, f"{cause}, which can spoil a hand-written metric, distance or SSIM. {cure}"
            )

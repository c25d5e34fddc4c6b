"""Reads HLO text: its ops by dtype, its converts, and what each module's forward ops computed in."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

PRODUCTS = ("dot", "convolution")
FLOATS = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
# These hold or rearrange values, and compute none.
PLUMBING = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "reshape",
    "broadcast",
    "transpose",
    "iota",
}
# XLA's autocast rules, which are not CUDA's, under the names that the ops have once they are traced.
POLICY = {
    "bf16": "addmm mm matmul baddbmm einsum convolution relu prelu max_pool2d",
    "fp32": "native_batch_norm softmax log_softmax nll_loss nll_loss2d mse_loss binary_cross_entropy prod pow",
    "widest": "cat stack",
}
_RULES = {op: rule for rule, ops in POLICY.items() for op in ops.split()}
_INSTRUCTION = re.compile(r" +(?:ROOT )?%\S+ = (\(.*?\)|\S+) ([a-z][a-z-]*)\((.*)")
_DTYPE = re.compile(r"([a-z]+[0-9]*)\[")
_OP_NAME = re.compile(r'op_name="([^"]*)"')


class Instruction(NamedTuple):
    op: str
    shape: str
    rest: str

    @property
    def dtype(self) -> str:
        return _first_dtype(self.shape)


def _first_dtype(text: str) -> str:
    found = _DTYPE.search(text)
    return FLOATS.get(found[1], found[1]) if found else ""


def instructions(text: str) -> list[Instruction]:
    """Those of the entry computation. The others are the scalar bodies of reductions."""
    matches = map(_INSTRUCTION.match, text.partition("\nENTRY ")[2].splitlines())
    return [Instruction(found[2], found[1], found[3]) for found in matches if found]


def count_products(text: str) -> int:
    return sum(text.count(f" {op}(") for op in PRODUCTS)


def summarise(text: str, modules: Collection[str]) -> dict[str, Any]:
    """Plain data for the view. `modules` are the names that were given to `torch_xla_api.named_ops`."""
    ops: Counter[tuple[str, str]] = Counter()
    converts: Counter[tuple[str, str]] = Counter()
    forward: dict[tuple[str, str], Counter[str]] = {}
    for each in instructions(text):
        if each.op == "convert":
            if (source := _first_dtype(each.rest)) != each.dtype:
                converts[source, each.dtype] += 1
        elif each.op not in PLUMBING:
            ops[each.op, each.dtype] += 1
            place = _place(each, modules)
            if place and each.dtype in FLOATS.values():
                forward.setdefault(place, Counter())[each.dtype] += 1
    return {
        "ops": [{"op": op, "dtype": dtype, "count": n} for (op, dtype), n in ops.most_common()],
        "converts": [{"from": a, "to": b, "count": n} for (a, b), n in converts.most_common()],
        "forward": [
            {"module": module, "op": op, "dtypes": list(dtypes), "rule": _RULES.get(op)}
            for (module, op), dtypes in forward.items()
        ],
    }


def _place(instruction: Instruction, modules: Collection[str]) -> tuple[str, str] | None:
    """The innermost module and the torch op, from a name like `model.1/model.fc.2/aten__addmm`."""
    found = _OP_NAME.search(instruction.rest)
    *scopes, op = found[1].split("/") if found else [""]
    names = [name for scope in scopes if (name := scope.rpartition(".")[0]) in modules]
    if not names or not op.startswith("aten__"):
        return None
    return names[-1], op.removeprefix("aten__").strip("_").removesuffix("_overrideable")

"""Reads from a function's bytecode whether it multiplies matrices with the @ operator."""

import dis
from types import CodeType

_MATMUL = next(
    (x.opcode, x.arg or 0) for x in dis.get_instructions(lambda a, b: a @ b) if x.opname.startswith("BINARY")
)


def uses_matmul_operator(code: CodeType) -> bool:
    raw = code.co_code
    return _MATMUL in zip(raw[::2], raw[1::2], strict=True)

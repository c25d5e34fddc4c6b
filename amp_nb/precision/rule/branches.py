"""Tells whether one call of a module shows all the ops that it can run."""

import dis
import inspect
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from amp_nb.compat.modules import forward_hooks_of
from amp_nb.state.sources import codes_in, is_users_file

# Once nothing watches them, they take a fused path in evaluation that autocast does not fit.
_WITH_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def users_code(function: Any) -> CodeType | None:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return code if isinstance(code, CodeType) and is_users_file(code.co_filename) else None


def users_hooks(module: nn.Module) -> list[Any]:
    return [x for x in forward_hooks_of(module) if users_code(x) or users_code(type(x).__call__)]


def has_users_hook(module: nn.Module) -> bool:
    return bool(users_hooks(module))


def is_all_library(model: nn.Module) -> bool:
    kinds = {type(each) for each in model.modules()}
    return not any(users_code(inspect.getattr_static(kind, "forward", None)) for kind in kinds)


def may_run_other_ops(module: nn.Module) -> bool:
    """A library's module is trusted to repeat itself for one kind of call. The user's is if it has no branch."""
    if isinstance(module, _WITH_FAST_PATH) and not module.training:
        return True
    return has_users_hook(module) or bool(users_code(vars(module).get("forward"))) or _has_branch(module)


def has_users_branch(model: nn.Module) -> bool:
    return any(map(_has_branch, {type(each): each for each in model.modules()}.values()))


def _has_branch(module: nn.Module) -> bool:
    forward = inspect.getattr_static(type(module), "forward", None)
    return type(forward) is FunctionType and _reaches_branch(forward, type(module).__mro__)


@lru_cache(maxsize=256)
def _reaches_branch(forward: FunctionType, classes: tuple[type, ...]) -> bool:
    """In `forward`, or in the user's methods and functions that it names."""
    functions: list[Any] = [forward]
    for function in functions:
        if (code := users_code(function)) is None:
            continue
        codes = list(codes_in(code))
        if any(
            "JUMP" in each.opname and "IF" in each.opname for x in codes for each in dis.get_instructions(x)
        ):
            return True
        names = {name for each in codes for name in each.co_names}
        places = (inspect.unwrap(function).__globals__, *map(vars, classes))
        named = (
            getattr(x := place[name], "__func__", x) for place in places for name in names & place.keys()
        )
        functions += [each for each in named if type(each) is FunctionType and each not in functions]
    return False

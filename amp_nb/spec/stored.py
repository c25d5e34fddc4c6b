"""Reads stored JSON data back into dataclasses, and checks every value against its field's type."""

import math
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

_KINDS = {bool: "true or false", int: "a whole number of 0 or more", float: "a finite number", str: "text"}
_DEEPEST = 32  # far more than a report needs, and far less than would exhaust the stack
_types_of = cache(partial(get_type_hints, include_extras=True))
# JSON stores a NaN or an infinity as null, and it comes back as NaN.
MaybeNan = Annotated[float, "NaN"]
Amount = Annotated[float, "0 or more"]


class Damaged(Exception):
    """Its message says which value is wrong, and what belongs there."""


def _refuse(value: object, where: str, expected: str) -> Damaged:
    huge = type(value) is int and abs(value) > sys.float_info.max  # Python may refuse to print it
    return Damaged(f"{where} is {'too large' if huge else reprlib.repr(value)}, where {expected} belongs")


def revived(kind: Any, value: Any, where: str) -> Any:
    """`value` as the type `kind`. Keys that a dataclass does not know come from a later release, and are left out."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None and NoneType in arguments else revived(arguments[0], value, where)
    if origin is Annotated:
        return _number(kind, value, where)
    if origin is Literal:
        if value not in arguments:
            raise _refuse(value, where, f"one of {', '.join(arguments)}")
        return value
    if origin in (tuple, set):
        return origin(_members(arguments if origin is tuple else (*arguments, ...), value, where))
    if origin is Mapping or is_dataclass(kind):
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise _refuse(value, where, "a dict")
        if origin is None:
            return _record(kind, value, where)
        return {key: revived(arguments[1], each, f"{where}[{key!r}]") for key, each in value.items()}
    return _shallow(value, where, _DEEPEST) if kind is Any else _scalar(kind, value, where)


def _shallow(value: Any, where: str, levels: int) -> Any:
    if not levels:
        raise Damaged(f"{where} is nested too deeply")
    for each in (
        value.values() if isinstance(value, Mapping) else value if type(value) in (list, tuple) else ()
    ):
        _shallow(each, where, levels - 1)
    return value


def _members(kinds: tuple[Any, ...], value: object, where: str) -> list[Any]:
    any_length = kinds[-1] is ...
    if not isinstance(value, list | tuple) or not (any_length or len(value) == len(kinds)):
        raise _refuse(value, where, "a list" if any_length else f"a list of {len(kinds)}")
    return [revived(kinds[0 if any_length else at], each, f"{where}[{at}]") for at, each in enumerate(value)]


def _record(kind: Any, value: Mapping[str, Any], where: str) -> Any:
    given = {}
    for field in fields(kind):
        path = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            given[field.name] = revived(_types_of(kind)[field.name], value[field.name], path)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise Damaged(f"it has no {path}")
    return kind(**given)


def _number(kind: object, value: object, where: str) -> float:
    if kind == MaybeNan and (value is None or (isinstance(value, float) and not math.isfinite(value))):
        return math.nan
    number = _scalar(float, value, where)
    if kind == Amount and number < 0:
        raise _refuse(value, where, "a number of 0 or more")
    return number


def _scalar(kind: type, value: Any, where: str) -> Any:
    if kind in (bool, str):
        fits = isinstance(value, kind)
    else:
        fits = (
            isinstance(value, int | float)
            and not isinstance(value, bool)
            and abs(value) <= sys.float_info.max
        )
        fits = fits and (kind is float or (0 <= value < 2**80 and value == int(value)))
    if not fits:
        raise _refuse(value, where, _KINDS[kind])
    return kind(value)

"""Which modules a --keep-fp32 pattern means."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from amp_nb.compat.compiler import unwrapped
from amp_nb.core.context import Context
from amp_nb.spec.request import Pattern
from amp_nb.state.models import named_modules

Named = list[tuple[str, nn.Module]]


def matching_modules(run: Context, module: nn.Module) -> Named:
    """The modules inside an outermost one that --keep-fp32 names, with their paths inside it.

    All that lies inside a match runs in fp32 too. The path is empty when `module` itself is kept.
    """
    patterns = run.plan.request.keep_fp32
    kept = {id(each) for pattern in patterns for _, each in matches(run, module, pattern)}
    return [(path, each) for path, each in named_modules(module) if id(each) in kept] if kept else []


def matches(run: Context, module: nn.Module, pattern: Pattern, through_parents: bool = True) -> Named:
    """What one pattern names inside an outermost module. A module inside a named one may count as named."""
    place = run.models.place(module)
    # The whole model is searched: a cell may call model.encoder(x) and keep model.
    tree = list(named_modules(place.owner))
    if isinstance(pattern, type):
        found = [each for _, each in tree if isinstance(unwrapped(each), pattern)]
    else:
        variables = {**run.models.in_variables(), place.variable: place.owner}
        found = [each for text in _readings(pattern) for each in _named_by(text, tree, variables)]
    chosen = {id(each) for each in found}
    inside = list(named_modules(module))
    ancestors = (each for each in found if each is not module and _holds(each, module))
    if through_parents and next(ancestors, None) is not None:
        chosen.add(id(module))
    return [(path, each) for path, each in inside if id(each) in chosen]


def _holds(outer: nn.Module, inner: nn.Module) -> bool:
    return any(each is inner for each in outer.modules())


def _readings(pattern: str) -> Iterable[str]:
    """A pattern as typed, as a list with commas, and with blocks[0] for blocks.0."""
    pieces = [pattern, *(piece.strip() for piece in pattern.split(",") if piece.strip())]
    return dict.fromkeys([*pieces, *(re.sub(r"\[(\d+)\]", r".\1", piece) for piece in pieces)])


def _named_by(text: str, tree: Named, variables: dict[str, nn.Module]) -> list[nn.Module]:
    def fits(name: str) -> bool:
        return name == text or fnmatchcase(name, text)

    # A path inside the model wins over a variable, and both over the end of a path.
    found = [each for path, each in tree if path and fits(path)]
    if not found or any(sign in text for sign in "*?"):
        in_tree = {id(each) for _, each in tree}
        for variable, held in variables.items():
            if id(held) in in_tree:
                found += [each for path, each in named_modules(held, variable) if fits(path)]
    if not found:
        found = [each for path, each in tree if any(map(fits, _endings(path)))]
    classes = {type(unwrapped(each)) for _, each in tree}
    fitting = {kind for kind in classes if any(map(fits, _class_names(kind, dotted="." in text)))}
    return found + [each for _, each in tree if type(unwrapped(each)) in fitting]


def _endings(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts))]


def _class_names(kind: type, dotted: bool) -> list[str]:
    """The names of a class and its bases: LayerNorm, or else nn.LayerNorm and torch.nn.LayerNorm."""
    bases = [base for base in kind.__mro__ if issubclass(base, nn.Module) and base is not nn.Module]
    if not dotted:
        return [base.__name__ for base in bases]
    public = [base.__name__ for base in bases if getattr(nn, base.__name__, None) is base]
    return [f"{prefix}.{name}" for name in public for prefix in ("nn", "torch.nn")]

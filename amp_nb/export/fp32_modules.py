"""Finds the modules that the exported code must keep in fp32: pinned, cured, or protected by the rule."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import pairwise

from torch import nn

from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Report
from amp_nb.spec.request import Pattern
from amp_nb.state.carried import carried_by
from amp_nb.state.models import named_modules


@dataclass
class Fp32Patterns:
    whole: list[str] = field(default_factory=list)
    own_code: list[str] = field(default_factory=list)

    def add(self, pattern: Pattern, whole: bool) -> None:
        """The exported code knows fewer spellings than --keep-fp32 does."""
        text = pattern if isinstance(pattern, str) else pattern.__name__
        chosen = self.whole if whole else self.own_code
        for piece in text.split(","):
            plain = re.sub(r"\[(\d+)\]", r".\1", re.sub(r"^(torch\.)?nn\.", "", piece.strip()))
            chosen += [plain] if plain and plain not in chosen else []

    def add_options(self, line: str) -> None:
        for option, pattern in pairwise(shlex.split(line)):
            if option in ("--keep-fp32", "--fp32-ops"):
                self.add(pattern, whole=option == "--keep-fp32")


def fp32_patterns(plan: Plan, models: Mapping[str, nn.Module], run: Report | None) -> Fp32Patterns:
    """`run` is an earlier one of this cell. It alone knows its pins, and a model that no variable holds."""
    found = Fp32Patterns()
    for patterns, whole in ((plan.request.keep_fp32, True), (plan.request.fp32_ops, False)):
        for pattern in patterns:
            found.add(pattern, whole)
    if not plan.request.heal:
        return found
    is_carried = False
    for name, model in models.items():
        paths = [path for path, _ in named_modules(model, name)]
        chosen = list(_chosen_in(model, name, plan.policy.compute))
        is_carried |= bool(chosen)
        for whole in (True, False):
            for pattern in _folded([path for path, is_whole in chosen if is_whole is whole], paths):
                found.add(pattern, whole)
    if run is not None:
        found.add_options(run.label)
        if not is_carried:
            found.add_options(" ".join(cure.option for cure in run.cures))
            for each in run.protected:
                found.add(each.module, whole=False)
    return found


def _chosen_in(model: nn.Module, name: str, precision: str) -> Iterator[tuple[str, bool]]:
    """The path of each module that is cured or protected, and whether all of it runs in fp32."""
    modules = dict(named_modules(model, name))
    for path, module in modules.items():
        carried = carried_by(module)
        chosen = [(path, cure.whole) for cure in carried.cures if cure.dtype == precision]
        chosen += [(f"{path}.{inner}".rstrip("."), False) for inner in carried.protected]
        yield from (
            (each, whole or _is_indivisible(modules[each])) for each, whole in chosen if each in modules
        )


def _is_indivisible(module: nn.Module) -> bool:
    """One that switches autocast off itself must not have it switched on again for its children."""
    code = getattr(type(module).forward, "__code__", None)
    return not list(module.children()) or (code is not None and "autocast" in code.co_names)


def _folded(chosen: Sequence[str], paths: Sequence[str]) -> Iterator[str]:
    """Numbered siblings become one `*`, where that means no other module."""
    by_glob: dict[str, list[str]] = {}
    for path in chosen:
        by_glob.setdefault(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path), []).append(path)
    for glob, group in by_glob.items():
        is_exact = {path for path in paths if fnmatchcase(path, glob)} == set(group)
        yield from [glob] if len(group) > 1 and is_exact else group

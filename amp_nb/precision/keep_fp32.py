"""--keep-fp32: runs the named modules without autocast, and says when a pattern has no effect."""

import weakref
from collections import Counter
from difflib import get_close_matches
from typing import Any

from torch import nn

from amp_nb.compat.compiler import is_compiled, unwrapped
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import StepKind
from amp_nb.core.naming import type_name
from amp_nb.core.patterns import matches
from amp_nb.spec.request import Pattern
from amp_nb.state.containers import HALVES, map_tensors, to_fp32
from amp_nb.state.models import Model, named_modules

MAX_MATCHINGS_PER_CLASS = 100  # a loop may build a new loss or activation in each step
MAX_KNOWN_NAMES = 20_000
CODES = ("keep-fp32-unmatched", "keep-fp32-ineffective")


def call_in_fp32(
    device: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
) -> Any:
    """The output stays in fp32, since it may hold the very values that 16 bits cannot."""
    __tracebackhide__ = True
    # An object such as a key-value cache is updated in place, so it must not be copied.
    stateful = tuple(each for each in (*args, *kwargs.values()) if _is_stateful(each))
    args, kwargs = map_tensors((args, kwargs), to_fp32, stateful)
    with autocast_flags(device, False):
        return proceed(module, args, kwargs)


def _is_stateful(value: Any) -> bool:
    return (
        hasattr(value, "__dict__")
        and callable(getattr(value, "update", None))
        and not isinstance(value, dict)
    )


def _spelled(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else pattern.__name__


class KeepFp32(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._device = run.plan.device
        self._patterns = run.plan.request.keep_fp32
        # By module id: the patterns that keep it, which are none for most.
        self._kept_by: dict[int, tuple[Pattern, ...]] = {}
        self._watchers: dict[int, weakref.ref[nn.Module]] = {}
        self._matchings: Counter[type] = Counter()
        self._last_of_class: dict[type, tuple[Pattern, ...]] = {}
        self._matched: set[Pattern] = set()
        self._reached: set[Pattern] = set()
        self._obstacles: dict[Pattern, str] = {}
        self._names: set[str] = set()
        run.events.model.listen(self._new_model)
        run.events.step.listen(self._step)
        run.around_every_module.add(self._call, innermost=True)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights or id(module) not in self._kept_by:
            self._match(module)

    def _match(self, module: nn.Module) -> None:
        kind = type(module)
        self._matchings[kind] += 1
        is_plain = next(module.parameters(), None) is None and next(module.children(), None) is None
        if is_plain and self._matchings[kind] > MAX_MATCHINGS_PER_CLASS:
            self._remember(module, self._last_of_class[kind])
            return
        tree = list(named_modules(module))
        kept_by: dict[int, list[Pattern]] = {id(each): [] for _, each in tree}
        compiled = {id(inner) for _, each in tree if is_compiled(each) for inner in _inside(each)}
        for pattern in self._patterns:
            for _, match in matches(self.run, module, pattern):
                self._matched.add(pattern)
                if (
                    any(weight.dtype in HALVES for weight in match.parameters())
                    and not self.run.plan.casts_weights
                ):
                    self._obstacles[pattern] = "its weights have 16 bits. Call .float() on that module"
                    continue
                if id(match) in compiled:
                    self._obstacles[pattern] = _COMPILED
                for each in match.modules():
                    kept_by[id(each)].append(pattern)
        for _, each in tree:
            self._remember(each, tuple(dict.fromkeys(kept_by[id(each)])))
        self._last_of_class[kind] = self._kept_by[id(module)]
        if len(self._names) < MAX_KNOWN_NAMES:
            place = self.run.models.place(module)
            self._names.add(place.variable)
            for path, each in named_modules(module, place.path):
                self._names.update((path, path.rpartition(".")[2], type_name(each)))

    def _remember(self, module: nn.Module, patterns: tuple[Pattern, ...]) -> None:
        key, kept_by, watchers = id(module), self._kept_by, self._watchers

        def forget(_: object) -> None:
            kept_by.pop(key, None)
            watchers.pop(key, None)

        kept_by[key], watchers[key] = patterns, weakref.ref(module, forget)

    def _call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        __tracebackhide__ = True
        if id(module) not in self._kept_by:  # added to its model later, or made inside a forward
            self._match(module)
        patterns = self._kept_by[id(module)]
        if not patterns:
            return proceed(module, args, kwargs)
        self._reached.update(patterns)
        return call_in_fp32(self._device, module, args, kwargs, proceed)

    def _step(self, kind: StepKind, count: int) -> None:
        if count == 2:  # every model of the loop has run by now
            self._judge()

    def conclude(self, error: BaseException | None) -> None:
        if error is None or self._names:
            self._judge(finished=error is None)

    def _judge(self, finished: bool = True) -> None:
        findings = self.run.findings
        for code in CODES:
            findings.withdraw(code)
        self.run.keep_fp32_unmatched = False
        for pattern in self._patterns:
            name, obstacle = _spelled(pattern), self._obstacles.get(pattern)
            if obstacle is None and pattern not in self._reached and finished:
                obstacle = _NOT_CALLED if pattern in self._matched or self._is_idle(pattern) else None
            if obstacle:
                findings.warn(CODES[1], f"--keep-fp32 {name} has no effect, because {obstacle}.", name)
            elif pattern not in self._matched and not self._is_idle(pattern):
                self.run.keep_fp32_unmatched = True
                findings.warn(CODES[0], f"--keep-fp32 {name} matches no module. {self._advice(name)}", name)

    def _is_idle(self, pattern: Pattern) -> bool:
        """Whether it names a module that no eager call has come near."""
        return any(matches(self.run, each, pattern) for each in self.run.models.in_variables().values())

    def _advice(self, name: str) -> str:
        by_lower_case = {each.lower(): each for each in sorted(self._names) if each}
        nearest = get_close_matches(name.lower().strip("*"), by_lower_case, n=3, cutoff=0.4)
        if not nearest:
            return "Use a name or class that %amp dtypes lists, or leave it out."
        return (
            f"The nearest names are {', '.join(by_lower_case[each] for each in nearest)}. Use one of those."
        )


def _inside(compiled: nn.Module) -> list[nn.Module]:
    """The modules that only the compiler's graph calls."""
    return list(unwrapped(compiled).modules())[1:]


_COMPILED = (
    "that module runs inside torch.compile. Compile only the other parts of the model, or put "
    "`with torch.autocast(device_type, enabled=False):` in its forward"
)
_NOT_CALLED = (
    "that module was not called, or only through .forward(), its weights or a compiled function. "
    "Name the module around it, or call it as module(x) outside torch.compile"
)

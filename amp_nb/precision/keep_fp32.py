"""--keep-fp32 and --fp32-ops: finds the modules that they name, and says when a pattern has no effect."""

import weakref
from collections import Counter
from difflib import get_close_matches
from typing import Any, NamedTuple

from torch import nn

from amp_nb.compat.compiler import is_compiled, unwrapped
from amp_nb.compat.modules import has_weights, identity, is_leaf, is_replica
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import StepKind
from amp_nb.core.naming import type_name
from amp_nb.core.patterns import matches
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.rule.frames import Fp32
from amp_nb.spec.request import Pattern
from amp_nb.state.models import Model, named_modules

MAX_MATCHINGS_PER_CLASS = 100  # a loop may build a new loss or activation in each step
MAX_KNOWN_NAMES = 20_000
CODES = ("keep-fp32-unmatched", "keep-fp32-ineffective")


class Rule(NamedTuple):
    """One pattern on the %%amp line."""

    pattern: Pattern
    level: Fp32

    @property
    def name(self) -> str:
        return self.pattern if isinstance(self.pattern, str) else self.pattern.__name__

    def __str__(self) -> str:
        return f"{'--keep-fp32' if self.level is Fp32.WHOLE else '--fp32-ops'} {self.name}"


class KeepFp32(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        request = run.plan.request
        self._rules = [Rule(each, Fp32.WHOLE) for each in request.keep_fp32]
        self._rules += [Rule(each, Fp32.OWN_OPS) for each in request.fp32_ops]
        self._fp32 = run.shared(Fp32Modules)
        # By the id of a module's identity: the rules that keep it, which are none for most.
        self._kept_by: dict[int, tuple[Rule, ...]] = {}
        self._watchers: dict[int, weakref.ref[object]] = {}
        self._matchings: Counter[type] = Counter()
        self._last_of_class: dict[type, tuple[Rule, ...]] = {}
        self._matched: set[Rule] = set()
        self._reached: set[Rule] = set()
        self._obstacles: dict[Rule, str] = {}
        self._names: set[str] = set()
        run.events.model.listen(self._new_model)
        run.events.step.listen(self._step)
        run.around_every_module.add(self._call, innermost=True)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if not model.is_replica and (model.has_weights or id(identity(module)) not in self._kept_by):
            self._match(module)

    def _match(self, module: nn.Module) -> None:
        kind = type(module)
        self._matchings[kind] += 1
        is_plain = not has_weights(module) and is_leaf(module)
        if is_plain and self._matchings[kind] > MAX_MATCHINGS_PER_CLASS:
            self._remember(module, self._last_of_class[kind])
            return
        tree = list(named_modules(module))
        kept_by: dict[int, list[Rule]] = {id(each): [] for _, each in tree}
        compiled = {id(inner) for _, each in tree if is_compiled(each) for inner in _inside(each)}
        for rule in self._rules:
            for _, match in matches(self.run, module, rule.pattern, through_parents=rule.level is Fp32.WHOLE):
                self._matched.add(rule)
                if id(match) in compiled:
                    self._obstacles[rule] = _COMPILED
                for each in match.modules() if rule.level is Fp32.WHOLE else [match]:
                    kept_by[id(each)].append(rule)
        for _, each in tree:
            self._remember(each, tuple(dict.fromkeys(kept_by[id(each)])))
        self._last_of_class[kind] = self._kept_by[id(identity(module))]
        if len(self._names) < MAX_KNOWN_NAMES:
            place = self.run.models.place(module)
            self._names.add(place.variable)
            for path, each in named_modules(module, place.path):
                self._names.update((path, path.rpartition(".")[2], type_name(each)))

    def _remember(self, module: nn.Module, rules: tuple[Rule, ...]) -> None:
        if rules:
            self._fp32.add({module: max(rule.level for rule in rules)}, to_running_call=True)
        key, kept_by, watchers = id(identity(module)), self._kept_by, self._watchers

        def forget(_: object) -> None:
            kept_by.pop(key, None)
            watchers.pop(key, None)

        kept_by[key], watchers[key] = rules, weakref.ref(identity(module), forget)

    def _call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        key = id(identity(module))
        if key not in self._kept_by and not is_replica(module):  # added later, or made in a forward
            self._match(module)
        self._reached.update(self._kept_by.get(key, ()))
        return proceed(module, args, kwargs)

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
        for rule in self._rules:
            obstacle = self._obstacles.get(rule)
            if obstacle is None and rule not in self._reached and finished:
                obstacle = _NOT_CALLED if rule in self._matched or self._is_idle(rule.pattern) else None
            if obstacle:
                findings.warn(CODES[1], f"{rule} has no effect, because {obstacle}.", rule.name)
            elif rule not in self._matched and not self._is_idle(rule.pattern):
                findings.warn(CODES[0], f"{rule} matches no module. {self._advice(rule.name)}", rule.name)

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

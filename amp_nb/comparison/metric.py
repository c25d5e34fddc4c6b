"""The number that `--metric` asks for after each trial."""

from collections.abc import Callable
from types import CodeType
from typing import Any, SupportsFloat

import torch

from amp_nb.spec.findings import Findings
from amp_nb.state.snapshot import Snapshot

_CURE = "Call a function that computes it, or raise --steps so that the loop ends by itself."


class Metric:
    """A function with no arguments."""

    def __init__(self, evaluate: Callable[[], SupportsFloat]) -> None:
        self._evaluate = evaluate

    def watch(self, assigned: set[str]) -> None:
        """These are the variables that the cell assigns."""

    def save(self, snapshot: Snapshot) -> None:
        snapshot.add_named({"the metric's state": self._evaluate})

    def stale_variables(self) -> list[str]:
        return []

    def measure(self, was_cut: bool, findings: Findings) -> float | None:
        if was_cut and (stale := self.stale_variables()):
            message = f"--metric reads {', '.join(stale)}, which still has its value from before the trials."
            findings.warn("metric-failed", f"{message} {_CURE}")
            return None
        try:
            with torch.no_grad():
                return float(self._evaluate())
        except Exception as error:
            is_early = was_cut and isinstance(error, NameError)
            cure = f"A trial stops in mid-loop. {_CURE}" if is_early else "Give one that returns one number."
            findings.warn(
                "metric-failed", f"--metric raised {type(error).__name__}: {str(error)[:120]}. {cure}"
            )
            return None


class Expression(Metric):
    """Python text, evaluated among the notebook's variables."""

    def __init__(self, text: str, namespace: dict[str, Any]) -> None:
        self._code: CodeType = compile(text, "<metric>", "eval")
        self._namespace = namespace
        self._numbers: dict[str, object] = {}
        super().__init__(lambda: eval(self._code, namespace))

    def watch(self, assigned: set[str]) -> None:
        values = {name: self._namespace.get(name) for name in assigned & set(self._code.co_names)}
        self._numbers = {
            name: value
            for name, value in values.items()
            if isinstance(value, float) or getattr(value, "shape", None) == ()
        }

    def save(self, snapshot: Snapshot) -> None:
        snapshot.add_code(self._code, self._namespace)

    def stale_variables(self) -> list[str]:
        """A result that the cell computes after its loop is left over from the last time that it ran."""
        return sorted(name for name, value in self._numbers.items() if self._namespace.get(name) is value)

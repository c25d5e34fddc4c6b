"""Which memory figure stands for a trial. An accelerator has its peak, but a CPU has several."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from amp_nb.backends.base import Backend
from amp_nb.spec.findings import Findings
from amp_nb.spec.report import Report
from amp_nb.views import units


class TrialMemory:
    """Make it before the snapshot is taken."""

    def __init__(self, backend: Backend, limit: int | None, findings: Findings) -> None:
        self._backend = backend
        self._on_cpu = backend.runtime.device == "cpu"
        self._idle = self._in_use()
        backend.reset_peak_memory()  # which shows whether this system keeps a peak
        self._copies = self._late_copies = 0
        if not self._on_cpu:
            self.figure = "peak memory" if backend.keeps_peak else "memory"
        elif limit is None:
            self.figure = "activations"  # beside the interpreter's own size, little else would show
        elif backend.keeps_peak and limit > self._idle:
            self.figure = "peak memory"
        else:
            self.figure = "tensors"
            besides = f", and not the {units.size(self._idle)} that this process holds already" * bool(
                self._idle
            )
            message = f"--memory counts weights, gradients, optimizer state and activations{besides}."
            findings.note("memory-counted", f"{message} Leave room for the rest.")
        if limit is not None and self.figure == "memory":
            message = "This device keeps no peak, so --memory goes by readings between steps, which can be far lower."
            findings.warn("memory-counted", f"{message} Try the line before you rely on it.")

    def _in_use(self) -> int:
        return (self._backend.memory_now() or 0) if self._on_cpu else 0

    def leave_out_copies(self) -> None:
        """Call it once the snapshot is taken. Its copies are in host memory, and a real run has none."""
        self._copies = max(self._in_use() - self._idle, 0)

    @contextmanager
    def copying(self) -> Iterator[None]:
        before = self._in_use()
        yield
        self._late_copies += max(self._in_use() - before, 0)

    def start_trial(self) -> None:
        self._late_copies = 0
        self._backend.release_cached_memory()

    def counted(self, report: Report) -> Report:
        size = report.memory_bytes
        if self.figure == "activations":
            parts, totals = report.memory_parts or {}, report.op_totals
            size = (totals.saved_bytes if totals else None) or parts.get("activations")
        elif self.figure == "tensors":
            size = sum((report.memory_parts or {}).values()) or None
        elif size is not None:
            size -= self._copies + self._late_copies
        return replace(report, memory_bytes=size, details={**report.details, "memory_figure": self.figure})

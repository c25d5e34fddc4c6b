"""What a run did. Reports hold no tensors; a live frame is a report whose status is "running"."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Finding
from amp_nb.spec.stored import Amount, Damaged, MaybeNan, revived

FORMAT_VERSION = 1  # a new key with a default needs no new version
STATUSES = ("running", "ok", "error", "interrupted")
FOR_SIBLINGS = "in a sibling block, "  # leads the reason of a cure that another block has called for

Points = tuple[tuple[int, MaybeNan], ...]  # (step, value), thinned to a bounded number


@dataclass(frozen=True)
class ModuleRecord:
    name: str  # the path inside its model; led by the model's name when the run had several
    type: str
    dtype: str  # what it computed, before any return to fp32
    input_dtype: str | None = None
    param_dtype: str | None = None
    model: str = ""
    depth: int = 0
    leaf: bool = True


@dataclass(frozen=True)
class OpRecord:
    op: str
    dtype: str  # what came out
    count: int
    inputs: tuple[str, ...] = ()  # the floating dtypes that went in, after autocast
    action: str = "left alone"  # or: lowered, kept in fp32, promoted, cast
    phase: str = "forward"
    line: int | None = None  # the cell's line, for a matrix product outside any module


@dataclass(frozen=True)
class OpTotals:
    flops: int = 0  # of matrix products and convolutions
    flops_16bit: int = 0
    casts: int = 0
    saved_bytes: int | None = None  # kept for backward, parameters aside

    @property
    def share_16bit(self) -> float | None:
        return self.flops_16bit / self.flops if self.flops else None


@dataclass(frozen=True)
class Repair:
    op: str
    what: str


@dataclass(frozen=True)
class Check:
    """How the run's models compared with fp32."""

    status: str = "skipped"  # passed, cured, failed or skipped
    message: str = ""  # one line, which says no more than was measured
    batches: int = 0  # how many were compared
    distance: float | None = None  # the largest difference from fp32's output, as a share of its spread
    ratio: float | None = None  # that distance over the one that rounding the weights' products causes


@dataclass(frozen=True)
class Cure:
    """A change that amp_nb made by itself so that the run stays correct."""

    module: str
    change: str
    step: int
    option: str = ""  # what pins it on the %%amp line
    reason: str = ""


@dataclass(frozen=True)
class Protected:
    """A module in which the rule runs some ops in fp32, because 16 bits are not known to be safe for them."""

    module: str
    reason: str  # those ops, such as "sigmoid, cumsum", or else a few words such as "2 outputs"


@dataclass(frozen=True)
class Report:
    precision: str  # what was in force
    device: str
    label: str = ""  # the arguments in effect
    requested: str = ""
    reason: str = ""
    device_name: str = ""
    host: str = ""
    emulated: bool = False
    status: str = "ok"  # one of STATUSES
    error: str | None = None
    cell: str | None = None  # a digest of the source, equal for runs of the same cell
    seconds: Amount = 0.0
    steps: int = 0
    skipped_steps: int = 0
    step_kind: str | None = None  # training or evaluation
    step_ms: Amount | None = None
    step_ms_quartiles: tuple[Amount, Amount] | None = None
    timed_steps: int = 0
    loss: float | None = None
    loss_scale: Amount | None = None
    metric: float | None = None
    memory_bytes: int | None = None  # the device's peak; on a CPU, the process's
    step_times: Points = ()
    losses: Points = ()
    loss_scales: Points = ()
    memory: Points = ()
    skipped_at: tuple[int, ...] = ()
    modules: tuple[ModuleRecord, ...] = ()
    ops: tuple[OpRecord, ...] = ()
    op_totals: OpTotals | None = None
    repairs: tuple[Repair, ...] = ()
    findings: tuple[Finding, ...] = ()
    hlo: str | None = None
    compiles: int | None = None
    # What one feature adds, as JSON-ready data under that feature's key.
    details: Mapping[str, Any] = field(default_factory=dict)
    # A pickle from an earlier release lacks the fields below, so each has a default on the class.
    check: Check = Check()
    cures: tuple[Cure, ...] = ()
    protected: tuple[Protected, ...] = ()
    time_ms: Mapping[str, Amount] | None = None  # data, forward, backward, optimizer and other
    samples_per_second: Amount | None = None
    memory_parts: Mapping[str, int] | None = None  # weights, gradients, optimizer and activations
    agrees: bool | None = None  # in a comparison, whether it kept fp32's results; None if not compared

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.level == "warning")

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data: a NaN or an infinity becomes None."""
        return {"format_version": FORMAT_VERSION, **to_plain(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        """The report that `to_dict` stored."""
        check_version(data, "report", FORMAT_VERSION)
        try:
            report = revived(cls, data, "")
            _check_contents(report)
        except Damaged as fault:
            raise AmpError(f"This report is damaged: {fault}. Export it again.") from None
        return report

    def __repr__(self) -> str:
        return (
            f"<Report {self.precision} on {self.device}: {self.steps} steps, {len(self.findings)} findings>"
        )


@dataclass(frozen=True)
class Comparison:
    """The runs of a compare or a tune. The first is the baseline."""

    runs: tuple[Report, ...]
    best: str | None
    verdict: str = ""
    kind: str = "compare"
    metric: str | None = None
    findings: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        runs = [run.to_dict() for run in self.runs]
        return {"format_version": FORMAT_VERSION, **to_plain(self), "runs": runs}

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.runs)} runs: {self.verdict}>"


def _check_contents(report: Report) -> None:
    from amp_nb.views.trial import draw_every_view  # the views import this module

    if report.status not in STATUSES:
        raise Damaged(f"its status is {report.status!r:.40}")
    try:
        draw_every_view(report)
    except Exception as fault:
        raise Damaged(f"its details cannot be shown ({type(fault).__name__}: {fault!s:.80})") from None


def to_plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_version(data: object, what: str, newest: int) -> None:
    version = data.get("format_version") if isinstance(data, Mapping) else None
    if type(version) is not int or version < 1:
        raise AmpError(
            f"This is no amp_nb {what}, or it is damaged: it has no format version. Save it again."
        )
    if version > newest:
        raise AmpError(
            f"This {what} has format version {version}, and this amp_nb reads up to {newest}. Upgrade amp_nb."
        )


def history_to_json(reports: list[Report]) -> str:
    return json.dumps(
        {"format_version": FORMAT_VERSION, "runs": [each.to_dict() for each in reports]}, indent=1
    )

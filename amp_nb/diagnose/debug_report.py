"""What %%amp debug has measured, and the findings and `details["debug"]` that follow from it."""

import math
import weakref
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from amp_nb.compat.modules import is_leaf
from amp_nb.core.context import Context
from amp_nb.core.naming import Names, number, type_name
from amp_nb.diagnose.drift import TOLERANCE
from amp_nb.diagnose.headroom import FP16_LIMIT, Peak
from amp_nb.diagnose.ranges import Magnitudes
from amp_nb.diagnose.search import choices_for
from amp_nb.precision.fp32_options import Fp32Options, fp32_options
from amp_nb.precision.scaling.own_scaler import uses_own_scaler
from amp_nb.spec.advice import wider_range
from amp_nb.state.containers import short_name

LARGE_ERROR = 0.1  # a fault when one module adds it
HUGE_ERROR = 0.5  # a fault however it arises: rounding alone takes a fresh ResNet-50 in bf16 to 0.3
NEAR_LIMIT = FP16_LIMIT / 2
MUCH_UNDERFLOW = 0.5
CODES = ("debug-error", "debug-near-limit", "debug-underflow")


@dataclass(eq=False)
class Layer:
    module: weakref.ref[nn.Module]
    type: str
    leaf: bool
    name: str = ""
    label: str = ""
    peak: Peak | None = None  # of the values that it held in 16 bits
    cure: Fp32Options | None = None  # for a peak near the limit
    activations: Magnitudes = field(default_factory=Magnitudes)
    gradients: Magnitudes = field(default_factory=Magnitudes)
    added: float | None = None  # the error of its own ops


@dataclass
class Drifted:
    """How far a model's worst batch was from fp32."""

    label: str
    error: float
    culprit: Layer | None = None
    cure: Fp32Options = field(default_factory=Fp32Options)
    error_after: float | None = None


@dataclass
class Measurements:
    dtype: torch.dtype
    layers: list[Layer] = field(default_factory=list)
    drifts: dict[str, Drifted] = field(default_factory=dict)  # by the model's label
    calls: int = 0
    watched_calls: int = 0
    batches: int = 0  # replayed
    _by_id: dict[int, Layer] = field(default_factory=dict)

    def layers_of(self, run: Context, model: nn.Module) -> dict[int, Layer]:
        """By module id. Their names are brought up to date, since a second model changes the first one's."""
        names = Names(run, model)
        for module in model.modules():
            if self._layer(id(module)) is None:
                self.layers.append(Layer(weakref.ref(module), type_name(module), is_leaf(module)))
                self._by_id[id(module)] = self.layers[-1]
            layer = self._by_id[id(module)]
            layer.name, layer.label = names.path(module), names.label(module)
        return {id(module): self._by_id[id(module)] for module in model.modules()}

    def add_peaks(self, run: Context, model: nn.Module, peaks: dict[int, Peak]) -> None:
        if self._layer(id(model)) is None:
            self.layers_of(run, model)
        for key, peak in peaks.items():
            layer = self._layer(key)
            if layer is None or (layer.peak is not None and peak.value <= layer.peak.value):
                continue
            layer.peak = peak
            if peak.value > NEAR_LIMIT and layer.cure is None and (module := layer.module()) is not None:
                layer.cure = fp32_options(Names(run, model), choices_for([module]))

    def forget_peaks(self) -> None:
        for layer in self.layers:
            layer.peak = layer.cure = None
        self.calls, self.watched_calls = 1, 0

    def _layer(self, key: int) -> Layer | None:
        layer = self._by_id.get(key)
        return layer if layer is not None and layer.module() is not None else None


def conclude(run: Context, measured: Measurements) -> None:
    for code in CODES:
        run.findings.withdraw(code)
    drifts = list(measured.drifts.values())
    peaks = [(layer.peak, layer) for layer in measured.layers if layer.peak is not None]
    peaks.sort(key=lambda each: -each[0].value)
    is_fp16 = run.dtype is torch.float16
    rounding_cure = Fp32Options.joined(each.cure for each in drifts)
    # An overflow that reached the output has a cure that a replay confirmed, and that one is enough.
    is_cured = any(math.isinf(each.error) for each in drifts)
    range_cure = Fp32Options.joined(x.cure for _, x in peaks if x.cure and is_fp16 and not is_cured)
    cure = Fp32Options.joined([rounding_cure, range_cure])
    run.details["debug"] = {
        "dtype": short_name(measured.dtype),
        "is_preview": not run.plan.autocast,
        "calls": measured.calls,
        "watched_calls": measured.watched_calls,
        "batches": measured.batches,
        "loss_scale": run.loss_scale,
        "tolerance": TOLERANCE[measured.dtype],
        "error": _plain(max((each.error for each in drifts), default=0.0)) if drifts else None,
        "keep": list(cure.whole),
        "fp32_ops": list(cure.own_ops),
        "line": _line(run, measured.dtype, cure) if cure else None,
        "error_after": _plain(
            max((d.error if d.error_after is None else d.error_after for d in drifts), default=0)
        ),
        "layers": [_row(run, each) for each in measured.layers if each.activations.counts or each.peak],
    }
    for drifted in drifts:
        _judge_error(run, measured.dtype, drifted)
    if range_cure:
        _warn_near_limit(run, *peaks[0], range_cure)
    if is_fp16 and not uses_own_scaler(run):
        _judge_underflow(run, measured.layers)


def _line(run: Context, dtype: torch.dtype, cure: Fp32Options) -> str:
    request = run.plan.request
    cured = replace(
        request,
        precision=request.precision if run.plan.autocast else short_name(dtype),
        keep_fp32=(*request.keep_fp32, *cure.whole),
        fp32_ops=(*request.fp32_ops, *cure.own_ops),
    )
    return f"%%amp {cured.arguments()}"


def _row(run: Context, layer: Layer) -> dict[str, object]:
    return {
        "name": layer.name,
        "type": layer.type,
        "leaf": layer.leaf,
        "largest": layer.peak and {"value": layer.peak.value, "op": layer.peak.op},
        "activations": layer.activations.summary(),
        "gradients": layer.gradients.summary(run.loss_scale or 1.0),
        "error": None if layer.added is None else _plain(layer.added),
    }


def _judge_error(run: Context, dtype: torch.dtype, drifted: Drifted) -> None:
    if not drifted.cure:
        return
    culprit, error = drifted.culprit, drifted.error
    distance = "is not finite" if math.isinf(error) else f"is {error:,.1%} away from fp32's"
    blame = f", and {culprit.label} adds the most error" if culprit else ""
    # Rounding that is spread over a deep model is usual, and training absorbs it.
    is_fault = error > HUGE_ERROR or (culprit is not None and min(culprit.added or 0, error) > LARGE_ERROR)
    add = run.findings.warn if is_fault and run.plan.autocast else run.findings.note
    add(
        "debug-error",
        f"In {short_name(dtype)} the output of {drifted.label} {distance}{blame}. "
        f"Add {drifted.cure} to the %%amp line to bring it back.",
        drifted.label,
    )


def _warn_near_limit(run: Context, peak: Peak, layer: Layer, cure: Fp32Options) -> None:
    side = "beyond" if peak.value > FP16_LIMIT else "close to"
    run.findings.warn(
        "debug-near-limit",
        f"{layer.label} reaches {number(peak.value)} in {peak.op}, {side} fp16's limit of 65,504. "
        f"Add {cure} to the %%amp line, or use {wider_range(run.plan.runtime)}.",
    )


def _judge_underflow(run: Context, layers: list[Layer]) -> None:
    # A layer that already runs in fp32 has no measured error.
    cast = [layer for layer in layers if layer.leaf and layer.added is not None]
    shares = [(layer.gradients.lost_in_fp16(run.loss_scale or 1.0), layer) for layer in cast]
    share, layer = max(shares, key=lambda each: each[0], default=(0.0, None))
    if layer is None or share <= MUCH_UNDERFLOW:
        return
    lost = f"{share:.0%} of the gradients of {layer.label} round to zero in fp16."
    wider = wider_range(run.plan.runtime)
    if run.plan.loss_scale == "dynamic":
        run.findings.note("debug-underflow", f"{lost} If that layer learns too slowly, use {wider}.")
    else:
        run.findings.warn("debug-underflow", f"{lost} Use --loss-scale dynamic or {wider}.")


def _plain(error: float) -> float | str:
    """JSON has no infinity, and None would read as "not measured"."""
    return error if math.isfinite(error) else "inf"

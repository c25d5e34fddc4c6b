"""%%amp debug: measures each layer on replays of a few batches, so that the run itself stays as it is."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import under_torch_func
from amp_nb.core.context import Context, Part
from amp_nb.core.naming import Names, keep_options, number, type_name
from amp_nb.diagnose import ranges
from amp_nb.diagnose.drift import TOLERANCE, Drift
from amp_nb.diagnose.inputs import copied
from amp_nb.diagnose.ranges import Magnitudes
from amp_nb.diagnose.replay import Call, Replay
from amp_nb.diagnose.trace import kind_of
from amp_nb.state.containers import HALVES, floats_in, short_name

MAX_MODELS = 16
LARGE_ERROR = 0.1
FP16_LIMIT = torch.finfo(torch.float16).max
NEAR_LIMIT = 0.5
MUCH_UNDERFLOW = 0.5
CODES = ("debug-error", "debug-near-limit", "debug-underflow")


@dataclass
class _Layer:
    name: str
    type: str
    label: str
    pattern: str
    leaf: bool
    activations: Magnitudes = field(default_factory=Magnitudes)
    gradients: Magnitudes = field(default_factory=Magnitudes)
    added: float | None = None


@dataclass
class _Drifted:
    """A model's worst batch."""

    label: str
    error: float
    culprit: _Layer | None = None
    patterns: list[str] = field(default_factory=list)
    error_after: float | None = None


def _is_sampled(call_number: int) -> bool:
    return str(call_number).rstrip("0") == "1"  # 1, 10, 100 and so on


class Debug(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        # A run that casts nothing gets a preview of bf16.
        self._dtype = run.dtype if run.dtype in HALVES else torch.bfloat16
        self._counts: Counter[tuple[int, bool]] = Counter()
        self._current: Call | None = None
        self._is_sampled = self._saw_fault = False
        self._awaiting_gradients: list[tuple[Call, dict[int, Tensor]]] = []
        self._layers: dict[int, _Layer] = {}
        self._modules: list[nn.Module] = []  # held, so that their ids stay theirs
        self._drifts: dict[int, _Drifted] = {}
        self._batches = 0
        run.events.forward.listen(self._forward)
        run.events.forward_done.listen(self._forward_done)
        run.events.backward_done.listen(self._backward_done)

    def _forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run, key = self.run, (id(module), torch.is_grad_enabled())
        self._current = None
        if run.own_work or under_torch_func() or run.backend.busy_capturing():
            return
        self._counts[key] += 1
        if id(module) in self._drifts or len(self._drifts) < MAX_MODELS:
            self._is_sampled = _is_sampled(self._counts[key])
            self._guarded(partial(self._remember, Call(module, args, kwargs, with_grad=key[1])))

    def _remember(self, call: Call) -> None:
        if self._is_sampled:  # the forward pass may change its inputs
            call.args, call.kwargs = copied((call.args, call.kwargs))
        self._current = call

    def _forward_done(self, module: nn.Module, output: Any) -> None:
        call, self._current = self._current, None
        if (
            call is None
            or call.module is not module
            or not (self._is_sampled or self._is_first_fault(output))
        ):
            return
        self._guarded(partial(self._measure, call))
        seeds: dict[int, Tensor] = {}
        for index, each in enumerate(floats_in(output)):
            if each.grad_fn is not None:
                each.register_hook(partial(_keep_seed, seeds, index))
        if call.with_grad:
            self._awaiting_gradients = [*self._awaiting_gradients[-MAX_MODELS:], (call, seeds)]

    def _is_first_fault(self, output: Any) -> bool:
        if self._saw_fault:
            return False
        with self.run.working():
            self._saw_fault = any(kind_of(each) in ("NaN", "inf") for each in floats_in(output))
        return self._saw_fault

    def _backward_done(self, _: Any) -> None:
        ready = [each for each in self._awaiting_gradients if each[1]]
        self._awaiting_gradients = [each for each in self._awaiting_gradients if not each[1]]
        for call, seeds in ready:
            self._guarded(partial(self._measure_gradients, call, seeds))

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            with self.run.working():
                work()
        except Exception as error:  # the objects are the user's, and measuring must not fail the cell
            self.run.findings.note(
                "debug-incomplete",
                f"A batch could not be replayed, because {str(error)[:160].rstrip('.')}. The charts leave it "
                "out. Debug in one process, with a smaller batch and a forward pass that can run twice.",
            )

    def _measure(self, call: Call) -> None:
        replay, names = Replay(self.run, call, without_dropout=True), Names(self.run, call.module)
        for module in replay.module.modules():
            if id(module) not in self._layers:
                self._modules.append(module)
                is_leaf = next(module.children(), None) is None
                self._layers[id(module)] = _Layer("", type_name(module), "", "", is_leaf)
            layer = self._layers[id(module)]
            layer.name, layer.label = names.path(module), names.label(module)
        ranges.measure(replay, {}, {key: layer.activations for key, layer in self._layers.items()})
        for module in replay.module.modules():
            layer = self._layers[id(module)]
            if not layer.pattern and layer.activations.peak > FP16_LIMIT * NEAR_LIMIT:
                layer.pattern = names.pattern(module)
        self._batches += 1
        self._measure_drift(replay, names)

    def _measure_drift(self, replay: Replay, names: Names) -> None:
        drift, key = Drift(replay, self._dtype), id(replay.call.module)
        layers = [(self._layers[each], error) for each, error in drift.added.items() if each in self._layers]
        for layer, error in layers:
            layer.added = max(error, layer.added or 0.0)
        if key in self._drifts and drift.error <= self._drifts[key].error:
            return
        culprit = max(layers, key=lambda each: each[1])[0] if layers else None
        self._drifts[key] = worst = _Drifted(names.label(replay.module), drift.error, culprit)
        if drift.error > TOLERANCE[self._dtype]:
            keep, worst.error_after = drift.smallest_cure(names)
            worst.patterns = names.patterns(keep)

    def _measure_gradients(self, call: Call, seeds: dict[int, Tensor]) -> None:
        if all(seed.isfinite().all() for seed in seeds.values()):
            gradients = {key: layer.gradients for key, layer in self._layers.items()}
            ranges.measure(Replay(self.run, call, without_dropout=True), seeds, gradients)

    def restore(self) -> None:
        self._current, self._awaiting_gradients, self._modules = None, [], []

    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        for code in (*CODES, "xla-early-read"):  # checking every step is itself an early read
            run.findings.withdraw(code)
        rows = [(layer, self._row(layer)) for layer in self._layers.values() if layer.activations.counts]
        drifts = list(self._drifts.values())
        patterns = list(dict.fromkeys(pattern for each in drifts for pattern in each.patterns))
        request = run.plan.request
        cured = replace(
            request,
            precision=request.precision if run.plan.autocast else short_name(self._dtype),
            keep_fp32=(*request.keep_fp32, *patterns),
        )
        worst = max((each.error for each in drifts), default=0.0)
        run.details["debug"] = {
            "dtype": short_name(self._dtype),
            "is_preview": not run.plan.autocast,
            "batches": self._batches,
            "loss_scale": run.loss_scale,
            "tolerance": TOLERANCE[self._dtype],
            "error": _plain(worst),
            "keep": patterns,
            "line": f"%%amp {cured.arguments()}" if patterns else None,
            "error_after": _plain(
                max((d.error if d.error_after is None else d.error_after for d in drifts), default=0)
            ),
            "layers": [row for _, row in rows],
        }
        for drifted in drifts:
            self._judge_error(drifted)
        if run.dtype is torch.float16:
            self._judge_ranges(rows)

    def _row(self, layer: _Layer) -> dict[str, Any]:
        return {
            "name": layer.name,
            "type": layer.type,
            "leaf": layer.leaf,
            "activations": layer.activations.summary(),
            "gradients": layer.gradients.summary(self.run.loss_scale or 1.0),
            "error": None if layer.added is None else _plain(layer.added),
        }

    def _judge_error(self, drifted: _Drifted) -> None:
        if not drifted.patterns:
            return
        culprit, dtype = drifted.culprit, short_name(self._dtype)
        distance = (
            "is not finite" if math.isinf(drifted.error) else f"is {drifted.error:.1%} away from fp32's"
        )
        blame = f", and {culprit.label} adds the most error" if culprit else ""
        # Rounding that is spread over a deep model is usual, and training absorbs it.
        is_fault = culprit is not None and min(culprit.added or 0, drifted.error) > LARGE_ERROR
        add = self.run.findings.warn if is_fault and self.run.plan.autocast else self.run.findings.note
        add(
            "debug-error",
            f"In {dtype} the output of {drifted.label} {distance}{blame}. "
            f"Add {keep_options(drifted.patterns)} to the %%amp line to bring it back.",
            drifted.label,
        )

    def _judge_ranges(self, rows: list[tuple[_Layer, dict[str, Any]]]) -> None:
        findings = self.run.findings
        # A layer that already runs in fp32 has no measured error.
        cast = [(layer, row) for layer, row in rows if layer.leaf and layer.added is not None]
        high = next((x for x, _ in cast if NEAR_LIMIT < x.activations.peak / FP16_LIMIT <= 1), None)
        if high is not None:
            findings.warn(
                "debug-near-limit",
                f"{high.label} reaches {number(high.activations.peak)}, close to fp16's limit of 65,504. "
                f"Add {keep_options([high.pattern])} to the %%amp line, or use bf16.",
            )
        shares = [(row["gradients"]["underflow"]["fp16_scaled"], x) for x, row in cast if row["gradients"]]
        share, layer = max(shares, key=lambda each: each[0], default=(0.0, None))
        if layer is not None and share > MUCH_UNDERFLOW and not self.run.uses_own_scaler:
            is_scaled = self.run.plan.loss_scale == "dynamic"
            (findings.note if is_scaled else findings.warn)(
                "debug-underflow",
                f"{share:.0%} of the gradients of {layer.label} round to zero in fp16. "
                + (
                    "If that layer learns too slowly, use bf16."
                    if is_scaled
                    else "Use --loss-scale dynamic or bf16."
                ),
            )


def _keep_seed(seeds: dict[int, Tensor], index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        seeds[index] = gradient.detach()


def _plain(error: float) -> float | str:
    """JSON has no infinity, and None would read as "not measured"."""
    return error if math.isfinite(error) else "inf"

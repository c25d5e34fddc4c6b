"""Finds five faults that stay finite and so give no other sign.

An angle that went through 16 bits loses whole radians once it is large, as with positions in a matrix
product. An input that varies little around a large value, such as a year, loses its variation.
A hand-written norm whose squares overflow fp16 divides by infinity, and gives zeros. The logarithm of a
product that underflows fp16, such as a quiet spectrogram, is far off. A linear solve magnifies the rounding of its
matrix, as in a Gaussian process.
All are looked for in the first steps only, whose ops are being watched anyway.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.base import Reading
from amp_nb.compat.autograd import in_backward
from amp_nb.compat.modes import CAST
from amp_nb.core import naming
from amp_nb.core.context import Context, Part
from amp_nb.core.events import StepKind
from amp_nb.core.naming import Names, keep_options, number, type_name
from amp_nb.diagnose.fault import precision_advice
from amp_nb.state.containers import HALVES, short_name

CODE = "precision-lost"
PERIODIC = {"sin", "cos", "tan", "sin_", "cos_", "tan_", "polar"}
ROOTS = {"sqrt", "rsqrt", "sqrt_", "rsqrt_"}
BEFORE_A_ROOT = {"mean", "sum", "add", "add_", "div", "clamp", "clamp_min"}
PRODUCTS = {"mm", "bmm", "addmm", "convolution"}
SOLVERS = {"linalg_cholesky_ex", "linalg_inv_ex", "_linalg_solve_ex", "linalg_lu_factor_ex"}
LOGARITHMS = {"log", "log2", "log10", "log_", "log2_", "log10_"}
FAINT, FAINT_SHARE = 2.0**-20, 0.05  # below it, fp16 has under four bits
MAX_LOOKS = 12
MAX_SITES = 4
LEAST_ROWS, MOST_ROWS = 8, 4096
LEAST_OFFSET = 8.0  # nearly constant features near 1 are common, and harmless
LOST_SHARE = 0.3  # of a feature's spread

Site = tuple[nn.Module, ...]  # the calls under way when a value was rounded; empty outside any module


def spacing(value: float, dtype: torch.dtype) -> float:
    """The distance between neighbouring numbers of a dtype near a value."""
    return 2.0 ** math.floor(math.log2(value)) * torch.finfo(dtype).eps if 0 < value < math.inf else 0.0


class Rounding(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._sites: dict[int, tuple[Site, ...]] = {}  # by tensor id: where its value was rounded
        self._squares: set[int] = set()  # ids of fp16 squares, and of their sums
        self._product: tuple[Tensor, Site] | None = None  # the latest in fp16
        self._from_product: set[int] = set()
        self._looks = dict.fromkeys(("angle", "input", "norm", "log"), MAX_LOOKS)
        self._readings: list[tuple[Reading, Callable[..., None]]] = []
        self._angle_found = False
        run.events.op.listen(self._op)
        run.events.step.listen(self._step)
        run.events.model.listen(self._new_model)
        run.events.fetch_done.listen(self._forget)  # unwatched ops may have reused the ids
        run.events.tick.listen(self._collect)

    def _new_model(self, *_: Any) -> None:
        self._looks = dict.fromkeys(self._looks, MAX_LOOKS)

    def _step(self, kind: StepKind, count: int) -> None:
        if kind != "forward":
            self._forget()
        self._collect()
        if count == 2:
            events = self.run.events
            events.op.discard(self._op)
            events.step.discard(self._step)
            events.fetch_done.discard(self._forget)
            self._forget()

    def _forget(self) -> None:
        self._sites.clear()
        self._squares.clear()
        self._product = None

    def _op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if in_backward():
            return
        known = self._sites
        inputs = [each for arg in args for each in (arg if isinstance(arg, list) else (arg,))]
        sites: tuple[Site, ...] = ()
        for each in inputs:
            if id(each) in known and isinstance(each, Tensor) and len(sites) <= MAX_SITES:
                sites += tuple(site for site in known[id(each)] if site not in sites)
        name = op.overloadpacket.__name__
        if name in PERIODIC and (angle := args[name == "polar"]) is not None and id(angle) in known:
            self._look_at_angle(name, angle, known[id(angle)])
        if name in SOLVERS and id(args[0]) in known:
            self._note_solve(known[id(args[0])])
        if self.run.dtype is torch.float16 and isinstance(result, Tensor):
            self._follow_squares(op, name, args, result)
            self._follow_product(name, args, result)
        if isinstance(result, Tensor) and result.dtype in HALVES and (op is CAST or name == "arange"):
            site = tuple(naming.running_modules())
            if op is CAST and not sites and not args[0].requires_grad:
                self._look_at_input(args[0], result, site)
            sites += (site,) if site not in sites else ()
        for each in result if isinstance(result, tuple | list) else (result,):
            if sites and isinstance(each, Tensor) and each.is_floating_point():
                known[id(each)] = sites
            else:
                known.pop(id(each), None)

    def _follow_squares(self, op: Any, name: str, args: tuple[Any, ...], result: Tensor) -> None:
        from_square = bool(args) and id(args[0]) in self._squares
        if from_square and name in ROOTS and self._may_look("norm", result):
            # Read from the result, since an in-place root has overwritten its input.
            lost = (result == (0 if name.startswith("r") else math.inf)).float().mean()
            judge = partial(self._judge_norm, tuple(naming.running_modules()), naming.users_line())
            self._readings.append((self.run.backend.read([lost]), judge))
        is_square = result.dtype is torch.float16 and (
            (name == "mul" and args[0] is args[1])
            or (name == "pow" and not isinstance(args[1], Tensor) and args[1] == 2)
        )
        is_sum = from_square and (op is CAST or name in BEFORE_A_ROOT)
        (self._squares.add if is_square or is_sum else self._squares.discard)(id(result))

    def _follow_product(self, name: str, args: tuple[Any, ...], result: Tensor) -> None:
        if name in PRODUCTS:
            is_fp16 = result.dtype is torch.float16
            self._product = (result, tuple(naming.running_modules())) if is_fp16 else None
            self._from_product = {id(result)}
        elif self._product is None or not args or id(args[0]) not in self._from_product:
            self._from_product.discard(id(result))
        elif name not in LOGARITHMS:
            self._from_product.add(id(result))
        elif self._may_look("log", result):
            (product, site), self._product = self._product, None
            sizes = product.abs()
            faint = ((sizes > 0) & (sizes < FAINT)).sum() / (sizes > 0).sum().clamp(min=1)
            # Read from the result, since an in-place logarithm has overwritten its input.
            base = float(name.strip("log_") or math.e)
            reaches_log = result.min() < math.log(16 * FAINT, base)
            judge = partial(self._judge_log, site, naming.users_line())
            self._readings.append((self.run.backend.read([faint * reaches_log]), judge))

    def _may_look(self, kind: str, tensor: Tensor) -> bool:
        readable = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if not readable or tensor.device.type not in ("cpu", "cuda") or not tensor.numel():
            return False
        self._looks[kind] -= 1
        return self._looks[kind] >= 0 and not self.run.backend.busy_capturing()

    def _look_at_angle(self, op: str, angle: Tensor, sites: tuple[Site, ...]) -> None:
        if angle.is_floating_point() and self._may_look("angle", angle):
            judge = partial(self._judge_angle, op, sites, naming.users_line())
            self._readings.append((self.run.backend.read([angle.abs().max()]), judge))

    def _look_at_input(self, exact: Tensor, rounded: Tensor, site: Site) -> None:
        if exact.dtype in HALVES or exact.is_complex() or exact.ndim < 2 or not site:
            return
        if exact.device != rounded.device:  # moved as it was cast, like a detector's anchors
            return
        if not self._may_look("input", exact) or exact.numel() < LEAST_ROWS * exact.shape[-1]:
            return
        exact, rounded = (each.flatten(0, -2)[:MOST_ROWS].float() for each in (exact, rounded))
        spread, mean = exact.std(0), exact.mean(0)
        lost = ((rounded - exact).std(0) / spread).nan_to_num(0, 0, 0) * (mean.abs() > LEAST_OFFSET)
        lost *= spread > mean.abs() * 1e-6
        worst = lost.argmax()
        figures = [lost.take(worst), worst, mean.take(worst), spread.take(worst)]
        self._readings.append((self.run.backend.read(figures), partial(self._judge_input, site)))

    def _collect(self, wait: bool = False) -> None:
        while self._readings and (values := self._readings[0][0](wait)) is not None:
            self._readings.pop(0)[1](*values)

    def _judge_angle(self, op: str, sites: tuple[Site, ...], line: naming.Line | None, peak: float) -> None:
        run = self.run
        gap, dtype = spacing(peak, run.dtype), short_name(run.dtype)
        if gap < 1 or self._angle_found:
            return
        self._angle_found = True
        run.findings.withdraw(CODE)
        where = naming.describe_line(run, line)["where"]
        rounded_in = self._label(sites[0]) if sites[0] else "the cell's own code"
        self._warn(
            f"{op.rstrip('_')}{f' on {where}' if where else ''} is given angles up to {number(peak)} that were "
            f"rounded to {dtype} in {rounded_in}. {dtype} numbers of that size lie {number(gap)} apart, so "
            f"neighbouring positions get the same or a wrong encoding. Add {self._options(sites)} to the "
            "%%amp line.",
            "angle",
        )

    def _judge_input(self, site: Site, lost: float, column: float, mean: float, spread: float) -> None:
        if lost < LOST_SHARE or self._angle_found:
            return
        dtype = self.run.dtype
        self._warn(
            f"Feature {column:.0f} of the input to {self._label(site)} varies by about {number(spread)} around "
            f"{number(mean)}, where {short_name(dtype)} numbers lie {number(spacing(abs(mean), dtype))} apart, "
            f"so rounding hides much of it. Add {self._options((site,))} to the %%amp line, or normalise the "
            "input.",
            self._label(site),
        )

    def _judge_norm(self, site: Site, line: naming.Line | None, lost: float) -> None:
        run = self.run
        if not lost or run.fault_explained:  # NaN has its own explanation
            return
        where = naming.describe_line(run, line)["where"]
        # By class, since the model's other norms of that kind are as likely to overflow.
        options = keep_options([type_name(site[-1])]) if site else "--scope model"
        advice, _ = precision_advice(options, run.plan.runtime.support("bf16") != "unavailable")
        self._warn(
            f"A sum of squares in {self._label(site) if site else 'the cell'}{f' on {where}' if where else ''} "
            f"goes beyond fp16's limit of 65,504, so {lost:.0%} of its norms are infinite, and dividing by them "
            f"gives zeros. {advice}",
            options,
        )

    def _judge_log(self, site: Site, line: naming.Line | None, faint: float) -> None:
        if not faint >= FAINT_SHARE:
            return
        where, options = naming.describe_line(self.run, line)["where"], self._options((site,))
        self._warn(
            f"A logarithm{f' on {where}' if where else ''} is given a product from "
            f"{self._label(site) if site else 'outside any module'}, and {faint:.0%} of its values are too small "
            f"for fp16 to hold, so the result is far off. Add {options} to the %%amp line.",
            options,
        )

    def _note_solve(self, sites: tuple[Site, ...]) -> None:
        self.run.findings.note(
            "solve-on-rounded",
            f"A matrix that was rounded to {short_name(self.run.dtype)} is factorised or inverted, which can "
            f"magnify its error many times. Check with %%amp compare, or add {self._options(sites)} to the %%amp line.",
        )

    def _warn(self, message: str, subject: str) -> None:
        self.run.findings.warn(CODE, message, subject)

    def _label(self, site: Site) -> str:
        return Names(self.run, site[0]).label(site[-1])

    def _options(self, sites: tuple[Site, ...]) -> str:
        depth = 0 if len(sites) > MAX_SITES else -1  # too many to list: the whole model
        patterns = [Names(self.run, site[0]).pattern(site[depth]) for site in sites if site]
        scope = "--scope model" if () in sites else ""
        return f"{scope} {keep_options(list(dict.fromkeys(patterns)))}".strip()

    def restore(self) -> None:
        self._forget()

    def conclude(self, error: BaseException | None) -> None:
        self._collect(wait=not isinstance(error, RuntimeError))  # the device may have failed

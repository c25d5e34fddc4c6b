"""Chooses the step whose ops are logged. A dispatch mode triples a step's time, so that step is not timed."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from amp_nb.compat.autograd import BackwardCall, in_backward, saved_tensors, walk
from amp_nb.compat.compiler import (
    MODES_RECOMPILE,
    below_compiled_call,
    graphs_compiled,
    is_compiled,
    is_compiled_call,
    is_tracing,
    never_compiled,
)
from amp_nb.compat.features import Feature
from amp_nb.compat.modes import OpWatcher, can_switch_modes
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Event, Phase, StepKind
from amp_nb.core.module_calls import OUTSIDE, PAUSED, THREAD
from amp_nb.monitors.op_log import OpLog, OpSample, summarise

MAX_OPS_BEFORE_A_LOOP = 3000
MAX_OPS = 60_000

# Leaving inference mode brings back the dispatch keys of its entry, and torch crashes if they name a mode
# that has gone. So the watcher is taken off while inference mode is entered and left.
_ENTER_INFERENCE: Patch["Ops"] = Patch(torch.inference_mode, "__enter__")
_EXIT_INFERENCE: Patch["Ops"] = Patch(torch.inference_mode, "__exit__")


def _unwatched(patch: Patch["Ops"], *args: Any) -> Any:
    ops = patch.owner
    if ops is None or is_tracing():
        return patch.original(*args)
    ops.pause()
    try:
        return patch.original(*args)
    finally:
        ops.resume()


@_ENTER_INFERENCE.stand_in
@never_compiled
def enter_inference_mode(self: Any) -> Any:
    return _unwatched(_ENTER_INFERENCE, self)


@_EXIT_INFERENCE.stand_in
@never_compiled
def exit_inference_mode(self: Any, *exception: Any) -> Any:
    return _unwatched(_EXIT_INFERENCE, self, *exception)


def _storage(tensor: torch.Tensor) -> tuple[int, int]:
    """An identity and a size in bytes, shared by the views of one buffer."""
    if tensor.layout is torch.strided and tensor.device.type != "xla":
        try:
            storage = tensor.untyped_storage()
            return storage.data_ptr(), storage.nbytes()
        except RuntimeError:  # a subclass with no memory of its own
            pass
    return id(tensor), tensor.numel() * tensor.element_size()


class Ops(Part):
    """Keeps the second step of the loop. Until there is one, it keeps the first, or the start of the cell."""

    needs = (Feature.OP_VIEW,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.sample: OpSample | None = None
        self._watcher = OpWatcher(self._observe)
        self._log = OpLog(run.plan.autocast, run.cell.filename)
        self._logging, self._aside, self._in_loop, self._done = True, False, False, False
        self._graphs = graphs_compiled()
        self._ops_left = MAX_OPS_BEFORE_A_LOOP
        self._step_start = 0
        self._saved_bytes: int | None = None
        self._thread, self._chances_to_leave = 0, 1000
        events = run.events
        self._listeners: list[tuple[Event[...], Callable[..., None]]] = [
            (events.forward, self._forward),
            (events.forward_done, self._forward_done),
            (events.backward, self._backward),
            (events.update, self._update),
            (events.update_done, self._update_done),
            (events.fetch, self.pause),
            (events.fetch_done, self.resume),
            (events.step, self._step),
        ]
        for event, listener in self._listeners:
            event.listen(listener, Phase.SAMPLE)

    def install(self, stack: ExitStack) -> None:
        self._thread = threading.get_ident()
        if not self._done:
            _ENTER_INFERENCE.install(stack, self)
            _EXIT_INFERENCE.install(stack, self)
            stack.callback(self._uninstall)
            self.resume()

    def _uninstall(self) -> None:
        self._thread = 0
        self._watcher.stop()
        if sys.getprofile() == self._leave_in_cell_code:
            sys.setprofile(None)

    def pause(self) -> None:
        if self._watcher.watching and can_switch_modes(self._thread):
            self._watcher.stop()

    def resume(self) -> None:
        if not self._logging or self._aside or THREAD.where == PAUSED:
            self.pause()
            if self._watcher.watching and not self._logging:
                self._leave_later()
        elif not self._watcher.watching and can_switch_modes(self._thread):
            self._graphs = graphs_compiled()
            self._watcher.start()

    def _observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.run.untimed = True
        if not self._logging or self.run.own_work or self._aside or THREAD.where == PAUSED:
            return
        try:
            self._log.add(op, args, kwargs, result)
            self.run.events.op(op, args, kwargs, result)
        except Exception as error:  # the op itself succeeded, and looking at it must not fail the cell
            cause = str(error).partition("\n")[0][:120]
            message = f"{op} could not be inspected ({cause}), so %amp ops may lack it. Nothing needs doing."
            self.run.findings.note("ops-incomplete", message)
        self._ops_left -= 1
        if MODES_RECOMPILE and graphs_compiled() != self._graphs:
            self._done = True
        if self._ops_left <= 0 or self._done:
            self._keep(0 if self.sample is None else len(self._log.entries))
            self._stop_logging()
            self._leave_later()

    def _leave_later(self) -> None:
        """A mode cannot leave from inside an op or a compiled step, and such a cell may give no other chance."""
        if sys.getprofile() is None and threading.get_ident() == self._thread and self._chances_to_leave:
            sys.setprofile(self._leave_in_cell_code)

    @never_compiled
    def _leave_in_cell_code(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._watcher.watching or self._logging or not self._chances_to_leave:
            sys.setprofile(None)
        elif event == "return" and is_compiled_call(frame) and not in_backward():
            if not below_compiled_call(frame.f_back) and THREAD.where == OUTSIDE:
                self._watcher.stop()
        elif frame.f_code.co_filename == self.run.cell.filename:
            self._chances_to_leave -= 1
            self.pause()

    def _start_logging(self) -> None:
        self._log.entries.clear()
        self._logging, self._ops_left, self._step_start, self._saved_bytes = not self._done, MAX_OPS, 0, None

    def _stop_logging(self) -> None:
        self._logging = False
        self._log.entries.clear()

    def _keep(self, start: int) -> None:
        self.run.observed |= {entry.product for entry in self._log.entries if entry.product}
        if self._log.entries[start:]:
            self.sample = summarise(self._log.entries[start:], self._saved_bytes)

    def _forward_done(self, *_: Any) -> None:
        if self._aside:
            self._aside = False
            self.resume()

    def _forward(self, module: torch.nn.Module, *_: Any) -> None:
        self._aside = (
            MODES_RECOMPILE
            and (self._logging or not self._in_loop)
            and any(map(is_compiled, module.modules()))
        )
        if not self._in_loop:
            self._in_loop = True
            self._keep(0)
            self._start_logging()  # what came before was set-up
        self.resume()

    def _backward(self, call: BackwardCall) -> None:
        self._aside, self._in_loop = False, True
        if not self._logging:
            return
        self._keep(len(self._log.entries))
        self._ops_left = max(self._ops_left, MAX_OPS - len(self._log.entries))
        if not (self.run.repacks_saved_tensors or self.run.recomputes):
            self._saved_bytes = max(self._bytes_kept_for(call), self._saved_bytes or 0)

    def _bytes_kept_for(self, call: BackwardCall) -> int:
        with self.run.working():
            graph = walk(call.roots())
            saved = [tensor for node in graph.nodes for tensor in saved_tensors(node)]
            sizes = dict(map(_storage, saved))
            for leaf in graph.leaves:
                if isinstance(leaf, torch.nn.Parameter):
                    sizes.pop(_storage(leaf)[0], None)
            return sum(sizes.values())

    def _update(self, optimizer: Any) -> None:
        self._aside = True
        self.pause()

    def _update_done(self, optimizer: Any, skipped: bool) -> None:
        self._aside = False
        self.resume()

    def _step(self, kind: StepKind, count: int) -> None:
        if count == 1:
            if self._logging:
                self._keep(0)
            else:
                self._start_logging()
            self._step_start = len(self._log.entries)
            if self.run.plan.request.compile and (kind == "update" or not torch.is_grad_enabled()):
                self._stop_logging()  # the first step is the only one that runs eagerly
        elif count == 2:
            if self._logging:
                self._keep(self._step_start)
            self._stop_logging()
        self.resume()
        if kind == "update" and count >= 2 and not self._watcher.watching:
            self._done = True
            for event, listener in self._listeners:
                event.discard(listener)

    def conclude(self, error: BaseException | None) -> None:
        if self._logging:
            self._keep(len(self._log.entries) if self.run.steps else 0)
        if self.sample and self.sample.odd_shapes:
            self.run.findings.note(
                "tensor-core-shapes",
                f"Tensor Cores are fastest on sizes that are multiples of 8, and these are not: "
                f"{', '.join(self.sample.odd_shapes[:3])}. Round those layers' sizes up to a multiple of 8.",
            )

    def frame(self) -> dict[str, Any]:
        return {"ops": self.sample.records, "op_totals": self.sample.totals} if self.sample else {}

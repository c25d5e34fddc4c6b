"""Follows the ranks from the kernel: relays rank 0's output, and notices one that fails or falls behind."""

import re
import signal
import sys
import time
from dataclasses import replace
from itertools import groupby
from typing import Any

from amp_nb.backends.host import ipython_shell
from amp_nb.distributed.processes import STREAMS, Ranks
from amp_nb.distributed.shared_folder import Counter, Outcome, SharedFolder
from amp_nb.distributed.stopping import PATIENCE_SECONDS, StopRequests, TrainingLost
from amp_nb.session.history import STATE
from amp_nb.session.output import Output
from amp_nb.spec.environment import without_secrets
from amp_nb.spec.findings import Finding
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request

POLL_SECONDS = 0.1
START_UP_FRAME_SECONDS = 0.5
TIMEOUT_FLAG = "AMP_NB_TIMEOUT"
_SAME_PATH = "Every rank must run the same steps: do not branch on a training loss, which differs by rank."
# By the words of a rank's error.
_HINTS = {
    "DTensor": "Under fsdp a weight is whole only while its own block runs. Use it there only, or use "
    "--strategy ddp.",
    "FSDP does not support deepcopy|invalid python storage": "A sharded model can be copied or saved only "
    "with torch.save(model.state_dict(), ...). Do the rest in the next cell, or use --strategy ddp.",
    "setStorage.*storage of size 0": "Under fsdp a model's output must not be changed in place. Write "
    "`out = out / 2` for `out /= 2`, or use --strategy ddp.",
    "more than 1 value per channel": "Each rank gets a share of the batch, and batch normalisation needs two "
    "rows. Use a batch size of at least twice --nproc.",
}


class RankError(RuntimeError):
    """A worker failed. The kernel's variables are as they were before the cell."""

    def __init__(self, headline: str, detail: str = "") -> None:
        super().__init__(headline)
        self.detail = detail

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the rank's own traceback, not that of the code that waited for it."""
        lines = [self.detail.rstrip(), ""] if self.detail.strip() else []
        return [*lines, f"RankError: {self}", "The kernel's variables are as they were before this cell."]


class Watch:
    def __init__(
        self, folder: SharedFolder, ranks: Ranks, frame: Report, request: Request, timeout: float
    ) -> None:
        self.frame, self.output = frame, Output()
        self.outcomes: dict[int, Outcome] = {}
        self.stops = StopRequests(folder, timeout)
        self.startup_seconds: float | None = None
        self._folder, self._ranks, self._request, self._timeout = folder, ranks, request, timeout
        self._errors: dict[int, dict[str, Any]] = {}
        self._began = self._last_change = time.monotonic()
        self._activity: list[int] = []
        self._next_signal = 0.0

    def show(self, frame: Report) -> None:
        self.frame = frame
        STATE.show(frame)
        if not self._request.quiet:
            self.output.progress(frame)

    def until_done(self) -> None:
        while True:
            codes = self._ranks.exit_codes()  # first, so that whatever a rank said before it left is read
            self.read_messages()
            if len(self.outcomes) == self._folder.ranks:
                return
            self._follow_start_up()
            self._follow_stop()
            if self._errors:
                time.sleep(POLL_SECONDS)  # the error may only be the echo of another rank's death
                codes = self._ranks.exit_codes()
                self.read_messages()
            failure = self._death(codes) or self._error() or self._out_of_step() or self._hang()
            if failure:
                raise RankError(*without_secrets((str(failure), failure.detail), self._request.env))
            time.sleep(POLL_SECONDS)

    def _follow_start_up(self) -> None:
        if self.startup_seconds is not None:
            return
        if self.stops.is_unanswered:
            raise KeyboardInterrupt  # the cell has not begun, so there is nothing to bring back
        seconds = time.monotonic() - self._began
        if seconds >= self.frame.seconds + START_UP_FRAME_SECONDS:
            self.show(replace(self.frame, seconds=seconds))

    def _follow_stop(self) -> None:
        if not self.stops.pass_on() or time.monotonic() < self._next_signal:
            return
        if not self._next_signal:
            self.output.warn(
                "Waiting for the processes to reach the same step and send back the training so far. "
                "Press Stop again to end them at once and lose it."
            )
        self._next_signal = time.monotonic() + PATIENCE_SECONDS
        for rank, finished in enumerate(self._folder.counts(Counter.FINISHED)):
            if not finished:
                self._ranks.signal(rank, signal.SIGINT)

    def read_messages(self) -> None:
        messages = [(r, *each) for r in range(self._folder.ranks) for each in self._folder.new_messages(r)]
        for name in STREAMS:  # what a library or a child process wrote past sys.stdout and sys.stderr
            self._print(name, self._ranks.new_output(0, name))
        for (rank, kind), group in groupby(messages, lambda each: each[:2]):
            contents = [content for _, _, content in group]
            if kind in STREAMS:
                self._print(kind, b"".join(contents).decode(errors="replace"))
            else:
                for content in contents:
                    self._take(rank, kind, content)

    def _print(self, stream: str, text: str) -> None:
        if text:
            self.output.clear()
            print(text, end="", file=getattr(sys, stream), flush=True)

    def _take(self, rank: int, kind: str, content: Any) -> None:
        shell = ipython_shell()
        if kind == "frame":
            self.show(self.with_start_up(content))
        elif kind == "started":
            self.startup_seconds = time.monotonic() - self._began
        elif kind == "done":
            self.outcomes[rank] = content
        elif kind == "error":
            self._errors[rank] = content
        elif kind == "display" and shell:
            shell.display_pub.publish(**content)
        elif kind == "clear" and shell:
            shell.display_pub.clear_output(content)
            self.output = Output()

    def with_start_up(self, report: Report) -> Report:
        """A rank's elapsed time begins with the cell, so the time before that gets a row of its own."""
        facts = {**report.details.get("facts", {}), "start-up": f"{self.startup_seconds:.1f} s"}
        return replace(report, details={**report.details, "facts": facts})

    def _death(self, codes: list[int | None]) -> RankError | None:
        for rank, code in enumerate(codes):
            if code is not None and rank not in self.outcomes and rank not in self._errors:
                how = (
                    f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                )
                said, hint = self._ranks.new_output(rank, "stderr"), ""
                if code == -signal.SIGKILL:
                    hint = " That is often a lack of memory: use fewer processes."
                elif code == -signal.SIGABRT:  # as gloo does when ranks enter different collectives
                    hint = f" {_SAME_PATH} Under fsdp they must also call the same layers, so no LayerDrop."
                return RankError(f"Rank {rank} {how}.{hint}", said[-4000:])
        return None

    def _error(self) -> RankError | None:
        if not self._errors:
            return None
        rank, error = min(self._errors.items(), key=lambda each: each[1]["time"])
        hint = next(
            (f"\n{text}" for words, text in _HINTS.items() if re.search(words, error["headline"])), ""
        )
        return RankError(f"Rank {rank} raised {error['headline']}{hint}", error["traceback"])

    def _out_of_step(self) -> RankError | None:
        finished, passes = self._folder.counts(Counter.FINISHED), self._folder.counts(Counter.PASSES)
        for rank, count in enumerate(passes):
            if finished[rank] and count < max(passes):
                return RankError(
                    f"Rank {rank} ended the cell while rank {passes.index(max(passes))} still trains, "
                    f"and would wait for it for ever. {_SAME_PATH}"
                )
        return None

    def _hang(self) -> RankError | None:
        """Ranks that are all slow at the same place, as in a download, are not hanging."""
        activity, finished = self._folder.counts(Counter.ACTIVITY), self._folder.counts(Counter.FINISHED)
        if activity != self._activity:
            self._activity, self._last_change = activity, time.monotonic()
        together = all(finished) or (len(set(activity)) == 1 and not any(finished))
        if together or time.monotonic() - self._last_change < self._timeout:
            return None
        rank = min(range(len(activity)), key=lambda each: (finished[each], activity[each]))
        self._ranks.signal(rank, signal.SIGUSR1)
        time.sleep(0.5)
        return RankError(
            f"Timed out: rank {rank} made no progress for {self._timeout:g} s while the others waited. "
            f"{_SAME_PATH} If it is only slow, add --env {TIMEOUT_FLAG}=SECONDS.",
            self._stack_of(rank),
        )

    def _stack_of(self, rank: int) -> str:
        path = self._folder.stack_file(rank)
        lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        frames = [line for line in lines[1:] if "/amp_nb/" not in line and '"<string>"' not in line]
        return "\n".join([f"Rank {rank} was at (most recent call last):", *frames[::-1]]) if frames else ""

    def failed(self, error: BaseException) -> Report:
        if isinstance(error, TrainingLost):
            message = (
                f"{error}, so this cell's training is lost and the kernel's variables are as they were before it. "
                "Files that it saved are kept: load a checkpoint, or run the cell again."
            )
            findings = (Finding("training-lost", message, "warning"), *self.frame.findings)
            return replace(self.frame, status="interrupted", findings=findings)
        if isinstance(error, KeyboardInterrupt):
            return replace(self.frame, status="interrupted")
        return replace(self.frame, status="error", error=str(error)[:500])

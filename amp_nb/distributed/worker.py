"""One rank: it loads the cell and its variables, runs it, and reports to the kernel."""

import faulthandler
import importlib
import linecache
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch.distributed as dist

from amp_nb.backends import backend_for
from amp_nb.compat.stack import PACKAGE, drop_own_frames
from amp_nb.core.context import Context
from amp_nb.core.events import Phase
from amp_nb.distributed.changes import Before
from amp_nb.distributed.ddp import Ddp
from amp_nb.distributed.losses import Losses
from amp_nb.distributed.metrics import Metrics
from amp_nb.distributed.saving import Saving
from amp_nb.distributed.serialization import Unpacker, take_cures, why_unsendable
from amp_nb.distributed.settings import apply_settings
from amp_nb.distributed.sharding import Sharding
from amp_nb.distributed.shared_folder import Counter, Job, Outcome, SharedFolder
from amp_nb.distributed.shell import relay_prints, run_source, start_shell
from amp_nb.distributed.stopping import Stopping
from amp_nb.distributed.strategy import Strategy
from amp_nb.precision.cures import Cures, SavedCures
from amp_nb.session.session import Session
from amp_nb.spec.loss_scale import from_state
from amp_nb.state.cells import Cell

# The kernel can name a rank that falls behind, so it goes first. This catches the rest.
COLLECTIVE_TIMEOUTS = 5


class Text(str):
    """A last value that could not be sent, as it would have been shown."""

    __repr__ = str.__str__


class Worker:
    def __init__(self, folder: SharedFolder, rank: int) -> None:
        self.folder, self.rank = folder, rank
        self.post = partial(folder.post, rank)
        if rank == 0:
            relay_prints(self.post)
        self.shell = start_shell(self.post if rank == 0 else lambda *_: None, str(folder.path))
        self.namespace = self.shell.user_ns
        self.job: Job = pickle.loads(folder.job.read_bytes())
        self.backend = backend_for(self.job.plan.runtime)

    def run(self) -> None:
        before = self._receive()
        with _stdout_muted():  # gloo announces its connections there
            self._join_the_others()
        session = self._make_session()
        self.sharding = session.run.shared(Sharding)
        self._listen(session)
        self.job.random_state.restore(self.backend)
        signal.signal(signal.SIGINT, self.stopping.on_signal)
        self.post("started", None)
        if self.rank == 0:
            self.post("frame", session.frame())
        value, stop = self._run_cell(session)
        self.shell.events.trigger("post_execute")  # shows the figures that are still open
        self._finish(session, before, value, stop)

    def _make_session(self) -> Session:
        job, request = self.job, self.job.plan.request
        request = replace(request, env=tuple((name, os.environ[name]) for name, _ in request.env))
        return Session(
            replace(job.plan, request=request),
            Cell(lambda: self.namespace, "".join(job.sources[job.filename]), job.filename, job.digest),
            scale=from_state(job.scale) if job.scale else None,
            extra_parts=[
                lambda run: run.shared(Sharding),
                lambda run: run.shared(Losses),
                Metrics,
                self._make_strategy,
                lambda run: Saving(run, self.strategy),
                self._make_stopping,
            ],
        )

    def _make_strategy(self, run: Context) -> Strategy:
        name = run.plan.request.strategy
        self.strategy: Strategy
        if name == "fsdp":
            from amp_nb.distributed.fsdp import Fsdp

            self.strategy = Fsdp(run)
        elif name == "deepspeed":
            from amp_nb.distributed.zero import Zero

            self.strategy = Zero(run, self.job.reads_gradients)
        else:
            self.strategy = Ddp(run)
        return self.strategy

    def _make_stopping(self, run: Context) -> Stopping:
        self.stopping = Stopping(run, self.folder, self.rank)
        return self.stopping

    def _run_cell(self, session: Session) -> tuple[object, KeyboardInterrupt | None]:
        """Returns the cell's last value, and the Stop that ended it."""
        cell = session.run.cell
        try:
            session.start()
            return run_source(
                cell.source, self.job.filename, self.namespace, self.sharding.between_statements
            ), None
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self.stopping.stops_raised:
                return None, error.with_traceback(None)
            self.post("frame", session.frame())  # the last one may be some steps old
            raise
        finally:
            session.stop()

    def _join_the_others(self) -> None:
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.job.plan.device == "cuda" else "gloo",
            store=dist.FileStore(str(self.folder.path / "store"), self.folder.ranks),
            rank=self.rank,
            world_size=self.folder.ranks,
            timeout=timedelta(seconds=max(60, COLLECTIVE_TIMEOUTS * self.job.timeout)),
        )

    def _receive(self) -> Before | None:
        for filename, lines in self.job.sources.items():
            linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
        for name in self.job.submodules:
            importlib.import_module(name)
        unpacker = Unpacker(self.folder.variables, self.namespace)
        variables, (objects, hooks) = unpacker.load(), unpacker.load()
        for module, cures in unpacker.load():
            take_cures(module, cures)
        SavedCures.loaded = self.job.loaded_cures
        self.namespace.update(variables)
        for tensor, hook in hooks:
            tensor.register_hook(hook)
        apply_settings(self.job.settings)
        # A scheduler's patch of `step` stayed behind, and serves only to give this warning.
        warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")
        if self.rank and self.job.plan.request.strategy != "fsdp":
            return None
        return Before(self.namespace, objects, unpacker.tensors, self.folder.variables)

    def _listen(self, session: Session) -> None:
        events, count, rank = session.run.events, self.folder.count, self.rank
        for event in (events.forward, events.backward, events.fetch, events.update):
            event.listen(lambda *_: count(rank, Counter.ACTIVITY), Phase.SAVE)
        self.sharding.pass_starts.listen(self.strategy.find_loose_weights)
        self.strategy.shared_pass.listen(session.run.shared(Losses).count_targets)
        self.strategy.before_sharing.listen(events.shared_pass)
        self.strategy.before_sharing.listen(lambda: count(rank, Counter.PASSES))
        if rank == 0:
            events.tick.listen(lambda: self.post("frame", session.frame()))

    def _finish(
        self, session: Session, before: Before | None, value: object, stop: KeyboardInterrupt | None
    ) -> None:
        self.folder.count(self.rank, Counter.ACTIVITY)
        self.folder.count(self.rank, Counter.FINISHED)
        # No collective will do, as a slower rank may be inside another.
        while not all(self.folder.counts(Counter.FINISHED)):
            time.sleep(0.01)
        # Ranks exchange cures only now and then while they train, so rank 0 may still lack the latest.
        session.run.shared(Cures).exchange(session.run.steps)
        cures = session.run.shared(Cures).saved
        report = session.report(stop)
        fingerprint = self.strategy.fingerprint()
        self.strategy.finish()
        left: list[str] = []
        if before is not None:
            if why_unsendable(value, self.namespace):
                value = Text(repr(value))
            packer, left = before.pack(before.edits(), (value, self.sharding.streams.common_state()))
            if self.rank == 0:
                packer.write(self.folder.results, self.strategy.whole)
            else:
                deque(packer.convert(self.strategy.whole), maxlen=0)
        scale = session.scaler.current() if session.run.loss_scale is not None else None
        scale_state = scale.state_dict() if scale else None
        found = cures if SavedCures.last is cures or cures else None
        self.post("done", Outcome(report, fingerprint, left, scale_state, found, SavedCures.loaded))


@contextmanager
def _stdout_muted() -> Iterator[None]:
    kept = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _describe(error: BaseException) -> str:
    """Its traceback from the cell's first frame on, without amp_nb's stand-ins."""
    drop_own_frames(error)
    summary = traceback.TracebackException.from_exception(error)
    shown = [each for each in summary.stack if not each.filename.startswith(PACKAGE)]
    summary.stack[:] = shown or summary.stack
    return "".join(summary.format())


def _end_with_the_kernel(kernel: int, folder: Path) -> None:
    while os.getppid() == kernel:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # this rank's own process group, which holds its DataLoader workers


def main(path: str, kernel: str) -> None:
    rank = int(os.environ["RANK"])
    threading.Thread(target=_end_with_the_kernel, args=(int(kernel), Path(path)), daemon=True).start()
    folder = SharedFolder(Path(path), int(os.environ["WORLD_SIZE"]))
    signal.signal(signal.SIGINT, lambda *_: None)  # until the cell runs
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, folder.stack_file(rank).open("w"), all_threads=False)
    try:
        Worker(folder, rank).run()
    except BaseException as error:
        sys.stdout.flush()
        headline = f"{type(error).__name__}: {error}"
        folder.post(rank, "error", {"time": time.time(), "headline": headline, "traceback": _describe(error)})
        threading.Event().wait()  # leaving would give the other ranks connection errors that hide this one
    if dist.is_initialized():
        dist.destroy_process_group()

"""Starts the ranks with torch's elastic launcher, and ends them."""

import codecs
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

from amp_nb.compat.interrupts import uninterruptible
from amp_nb.spec.plan import Plan

# The kernel's import path comes first: it may be the only way to amp_nb, or to the user's own modules.
_ENTRY = (
    "import os, sys; sys.path[:] = sys.argv.pop().split(os.pathsep); "
    "from amp_nb.distributed.worker import main; main(sys.argv.pop(1), sys.argv.pop(1))"
)


@contextmanager
def _launcher_silenced() -> Iterator[None]:
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def environment(plan: Plan, rank: int) -> dict[str, str]:
    ranks, loopback = plan.request.nproc, "lo0" if sys.platform == "darwin" else "lo"
    flags = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
        "PYTHONIOENCODING": "utf-8",
        "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),
        **({"DS_ACCELERATOR": "cpu"} if plan.device == "cpu" else {}),
        **dict(plan.request.env),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "MASTER_ADDR": "127.0.0.1",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    if plan.device == "cuda":
        # Each rank sees only its own GPU, so "cuda" and "cuda:0" in the cell both mean that one.
        visible = flags.get("CUDA_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
        flags["CUDA_VISIBLE_DEVICES"] = visible.split(",")[rank].strip() if visible else str(rank)
        flags["LOCAL_RANK"] = "0"
    return flags


class Ranks:
    """The worker processes. Each leads a process group of its own."""

    def __init__(self) -> None:
        self._context: Any = None
        self._offsets: dict[str, int] = {}
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}

    @uninterruptible
    def start(self, plan: Plan, folder: Path) -> None:
        ranks = range(plan.request.nproc)
        paths = os.pathsep.join(str(path) for path in sys.path)
        failures: list[Exception] = []

        def launch() -> None:
            try:
                self._context = start_processes(
                    name="amp_nb",
                    entrypoint=sys.executable,
                    args=dict.fromkeys(ranks, ("-u", "-c", _ENTRY, str(folder), str(os.getpid()), paths)),
                    envs={rank: environment(plan, rank) for rank in ranks},
                    logs_specs=DefaultLogsSpecs(str(folder / "logs"), redirects=Std.ALL),
                )
            except Exception as error:
                failures.append(error)

        # From the main thread, the launcher would take over the kernel's signal handlers for good.
        thread = threading.Thread(target=launch)
        with _launcher_silenced():
            thread.start()
            thread.join()
        if failures:
            raise failures[0]

    def exit_codes(self) -> list[int | None]:
        return [handler.proc.poll() for handler in self._context.subprocess_handlers.values()]

    def signal(self, rank: int, number: int) -> None:
        self._context.subprocess_handlers[rank].proc.send_signal(number)

    def new_output(self, rank: int, stream: str) -> str:
        path = (self._context.stdouts if stream == "stdout" else self._context.stderrs)[rank]
        with open(path, "rb") as file:
            file.seek(self._offsets.get(path, 0))
            data = file.read()
            self._offsets[path] = file.tell()
        return self._decoders.setdefault(path, codecs.getincrementaldecoder("utf-8")("replace")).decode(data)

    def wait(self, seconds: float) -> None:
        """Let them end by themselves, which flushes the files that the cell left open."""
        deadline = time.monotonic() + seconds
        while None in self.exit_codes() and time.monotonic() < deadline:
            time.sleep(0.02)

    @uninterruptible
    def end(self) -> None:
        context, self._context = self._context, None
        if context is None:
            return
        with _launcher_silenced():
            for handler in context.subprocess_handlers.values():
                with suppress(ProcessLookupError, PermissionError):
                    handler.close(signal.SIGKILL)  # its whole group, also if the rank itself has gone
                handler.proc.wait()
            context.close()

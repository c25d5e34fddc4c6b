"""Starts the ranks, and ends them."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from amp_nb.compat.interrupts import uninterruptible
from amp_nb.spec.plan import Plan

STREAMS = ("stdout", "stderr")
# The kernel's import path comes first: it may be the only way to amp_nb, or to the user's own modules.
_ENTRY = (
    "import os, sys; sys.path[:] = sys.argv.pop().split(os.pathsep); "
    "from amp_nb.distributed.worker import main; main(sys.argv.pop(1), sys.argv.pop(1))"
)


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

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._processes: list[subprocess.Popen[bytes]] = []
        self._read: dict[Path, int] = {}

    @uninterruptible
    def start(self, plan: Plan) -> None:
        paths = os.pathsep.join(map(str, sys.path))
        command = [sys.executable, "-u", "-c", _ENTRY, str(self._folder), str(os.getpid()), paths]
        for rank in range(plan.request.nproc):
            flags = {**os.environ, **environment(plan, rank)}
            with self._log(rank, "stdout").open("wb") as out, self._log(rank, "stderr").open("wb") as err:
                process = subprocess.Popen(command, env=flags, stdout=out, stderr=err, start_new_session=True)
            self._processes.append(process)

    def _log(self, rank: int, stream: str) -> Path:
        return self._folder / f"{stream}{rank}"

    def exit_codes(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def signal(self, rank: int, number: int) -> None:
        self._processes[rank].send_signal(number)

    def new_output(self, rank: int, stream: str) -> str:
        with (path := self._log(rank, stream)).open("rb") as file:
            file.seek(self._read.get(path, 0))
            data, self._read[path] = file.read(), file.tell()
        return data.decode(errors="replace")

    def wait(self, seconds: float) -> None:
        """Let them end by themselves, which flushes the files that the cell left open."""
        deadline = time.monotonic() + seconds
        while None in self.exit_codes() and time.monotonic() < deadline:
            time.sleep(0.02)

    @uninterruptible
    def end(self) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # its whole group, also if the rank itself has gone
            process.wait()

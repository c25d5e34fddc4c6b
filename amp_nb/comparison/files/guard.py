"""Decides which of a trial's writes go into the journal, and says what could not be put back."""

import os
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

from amp_nb.comparison.files import stand_ins
from amp_nb.comparison.files.journal import Journal
from amp_nb.comparison.files.open_files import undo_appends_later
from amp_nb.comparison.files.writers import UNGUARDED, Change, Changes
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.spec.findings import Findings
from amp_nb.state.snapshot import Snapshot

# Downloads and compiled kernels are no work of the user's, and their libraries remember having stored them.
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR", "IPYTHONDIR"),
)
_CACHE_FOLDERS = ("~/.cache", "~/.config", "~/.triton", "~/.ipython", "~/Library/Caches", "/proc", "/sys")
THREAD_WAIT_SECONDS = 5
MAX_WATCHED_PATHS = 200


class FileGuard:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._journal: Journal | None = None  # while a trial runs
        self._process = os.getpid()
        # A thread that was running before, such as a download or a server, does no work of the trial's.
        self._bystanders = {each for each in threading.enumerate() if not _is_pool_worker(each)}
        self._bystanders.discard(threading.current_thread())
        self._lock = threading.RLock()
        self._busy = False  # the journal's own calls go straight through
        self._temporary = os.path.realpath(tempfile.gettempdir())
        folders = [*filter(None, map(os.environ.get, _CACHE_VARIABLES)), *_CACHE_FOLDERS]
        folders += [sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")]
        caches = {os.path.realpath(os.path.expanduser(each)) + os.sep for each in folders}
        here = os.path.realpath(os.getcwd()) + os.sep
        self._not_users = {each for each in caches if not here.startswith(each)}
        self._not_users.add(os.path.join(self._temporary, "torchinductor_"))
        self._undone: dict[str, None] = {}
        self._watched: dict[str, tuple[int, int] | None] = {}

    def install(self, stack: ExitStack, namespaces: Iterable[dict[str, Any]]) -> None:
        stand_ins.install(stack, self._intercept, namespaces)

    def foresee(self, snapshot: Snapshot) -> None:
        """Warn of writes that cannot be undone, and start to watch the files that the code names."""
        if ways := [way for way, names in UNGUARDED.items() if names & snapshot.reach.names]:
            self._findings.warn(
                "not-undone",
                f"The cell uses {' and '.join(ways)}. What that writes cannot be held back or undone, and every "
                "trial writes it again. If it changes files that you need, take it out of the cell.",
                "writers",
            )
        texts = (text for text in sorted(snapshot.reach.texts) if len(text) < 500 and "\0" not in text)
        words = [word for text in texts for word in {text, *text.split()}]
        self._watched = {os.path.abspath(word): _stamp(word) for word in words[:MAX_WATCHED_PATHS] if word}

    def start_trial(self, stack: ExitStack, snapshot: Snapshot) -> None:
        """Whatever is written from now on is undone when `stack` closes."""
        stack.callback(os.chdir, os.getcwd())
        stack.callback(self._roll_back)
        undo_appends_later(stack, snapshot.open_files)
        self._journal = Journal()

    def wait_for_threads(self, older: set[threading.Thread]) -> None:
        """A loop may save in a thread of its own, which must finish before its file is put back."""
        deadline = time.monotonic() + THREAD_WAIT_SECONDS
        for thread in set(threading.enumerate()) - older:
            if self._journal and not thread.daemon and not _is_pool_worker(thread):
                thread.join(max(deadline - time.monotonic(), 0))

    def conclude(self) -> None:
        if changed := [path for path, before in self._watched.items() if _stamp(path) != before]:
            self._findings.warn(
                "not-undone",
                f"{_listed(changed)} changed during the trials, by a means that cannot be undone. Check it.",
                "files",
            )
        if self._undone:
            self._findings.note(
                "files-put-back",
                f"Files are as they were: what the trials did to {_listed(self._undone)} was undone. "
                "Run the cell under a plain %%amp to keep what it writes.",
            )

    def _intercept(
        self, original: Callable[..., Any], changes: Changes, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        journal = self._journal
        if journal is None or os.getpid() != self._process or threading.current_thread() in self._bystanders:
            return original(*args, **kwargs)
        found: list[Change] = []
        with suppress(TypeError, ValueError):  # the original raises the right error for bad arguments
            found = list(changes(*args, **kwargs))
        if found:
            self._set_aside(journal, found, by_tempfile=_called_by_tempfile())
        try:
            return original(*args, **kwargs)
        finally:
            for change in found:
                journal.note_written(change.path)

    @uninterruptible
    def _set_aside(self, journal: Journal, changes: list[Change], by_tempfile: bool) -> None:
        with self._lock:
            if self._busy or self._journal is not journal:
                return
            self._busy = True
            try:
                for path, needs_contents in changes:
                    if by_tempfile and os.path.dirname(path) == self._temporary and not os.path.lexists(path):
                        self._not_users.add(path + os.sep)
                    elif self._is_users(path):
                        journal.set_aside(path, needs_contents)
            finally:
                self._busy = False

    def _is_users(self, path: str) -> bool:
        inside = path + os.sep
        if f"{os.sep}__pycache__{os.sep}" in inside or inside.startswith(tuple(self._not_users)):
            return False
        # Making the folders above a cache is no change to the user's files either.
        return os.path.lexists(path) or not any(each.startswith(inside) for each in self._not_users)

    @uninterruptible
    def _roll_back(self) -> None:
        with self._lock:
            journal, self._journal = self._journal, None
        if journal is None:
            return
        paths = journal.paths
        failed = journal.roll_back()
        for entry in failed:
            cure = f"The original is at {entry.kept_at}: move it back." if entry.kept_at else "Check it."
            message = f"{_listed([entry.path])} could not be put back after a trial. {cure}"
            self._findings.warn("not-undone", message, entry.path)
        for path in set(paths) - {entry.path for entry in failed}:
            self._undone[path] = None
            if path in self._watched:
                self._watched[path] = _stamp(path)


def _is_pool_worker(thread: threading.Thread) -> bool:
    return thread.name.startswith("ThreadPoolExecutor")


def _called_by_tempfile() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "tempfile"


def _stamp(path: str) -> tuple[int, int] | None:
    """What tells that a file has changed; None for anything but a file."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            found = os.stat(path)
            return found.st_size, found.st_mtime_ns
    return None


def _listed(paths: Iterable[str]) -> str:
    here = os.path.realpath(os.getcwd()) + os.sep
    names = sorted(path.removeprefix(here) for path in paths)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

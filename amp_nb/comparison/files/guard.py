"""Decides which of a trial's writes go into the journal, and says what could not be put back."""

import functools
import logging
import os
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

from amp_nb.comparison.files.journal import Journal
from amp_nb.comparison.files.writers import CHANGES, announce_native_writers
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.spec.findings import Findings

# Downloads and compiled kernels are no work of the user's, and their libraries remember having stored them.
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MPLCONFIGDIR", "IPYTHONDIR"),
)
_CACHE_FOLDERS = ("~/.cache", "~/.config", "~/.triton", "~/.ipython", "~/Library/Caches", "/proc", "/sys")
THREAD_WAIT_SECONDS = 5
_EVENTS = frozenset({*CHANGES, "os.utime", "tempfile.mkstemp", "tempfile.mkdtemp"})
_guards: list["FileGuard"] = []  # those whose trial is running


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _guards and event in _EVENTS:
        _guards[-1].before(event, args)


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)


class FileGuard:
    def __init__(self, findings: Findings, words: set[str]) -> None:
        """`words` are the names and attributes in the cell's code."""
        self._findings, self._words = findings, words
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

    def start_trial(self, stack: ExitStack) -> None:
        """Whatever is written from now on is undone when `stack` closes."""
        _add_audit_hook()
        announce_native_writers(stack, self._words)
        stack.callback(os.chdir, os.getcwd())
        stack.callback(self._roll_back)
        _keep_out_of_logs(stack)
        self._journal = Journal()
        _guards.append(self)
        stack.callback(_guards.remove, self)

    def wait_for_threads(self, older: set[threading.Thread]) -> None:
        """A loop may save in a thread of its own, which must finish before its file is put back."""
        deadline = time.monotonic() + THREAD_WAIT_SECONDS
        for thread in set(threading.enumerate()) - older:
            if self._journal and not thread.daemon and not _is_pool_worker(thread):
                thread.join(max(deadline - time.monotonic(), 0))

    def conclude(self) -> None:
        if self._undone:
            self._findings.note(
                "files-put-back",
                f"Files are as they were: what the trials did to {_listed(self._undone)} was undone. "
                "Run the cell under a plain %%amp to keep what it writes.",
            )

    def before(self, event: str, args: tuple[Any, ...]) -> None:
        journal = self._journal
        if journal is None or os.getpid() != self._process or threading.current_thread() in self._bystanders:
            return
        with suppress(TypeError, ValueError):  # the call itself raises the right error for bad arguments
            if event == "os.utime":
                journal.note_written(args[0])
            elif event not in CHANGES:
                if os.path.dirname(path := os.path.realpath(args[0])) == self._temporary:
                    self._not_users.add(path + os.sep)
            elif changes := [each for each in CHANGES[event](*args) if self._is_users(each[0])]:
                self._set_aside(journal, changes)

    @uninterruptible
    def _set_aside(self, journal: Journal, changes: list[tuple[str, bool]]) -> None:
        with self._lock:
            if self._busy or self._journal is not journal:
                return
            self._busy = True
            try:
                for path, needs_contents in changes:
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
        self._undone.update(dict.fromkeys(journal.paths))
        for entry in journal.roll_back():
            cure = f"The original is at {entry.kept_at}: move it back." if entry.kept_at else "Check it."
            message = f"{_listed([entry.path])} could not be put back after a trial. {cure}"
            self._findings.warn("not-undone", message, entry.path)
            del self._undone[entry.path]


def _is_pool_worker(thread: threading.Thread) -> bool:
    return thread.name.startswith("ThreadPoolExecutor")


def _log_files() -> set[tuple[logging.Logger, logging.Handler]]:
    loggers = (logging.root, *list(logging.root.manager.loggerDict.values()))
    pairs = (
        (each, handler) for each in loggers if isinstance(each, logging.Logger) for handler in each.handlers
    )
    return {(logger, handler) for logger, handler in pairs if isinstance(handler, logging.FileHandler)}


def _keep_out_of_logs(stack: ExitStack) -> None:
    """A log file that is open already gets no line of a trial's. One that the trial opens is closed after it."""

    def close_new_logs() -> None:
        for logger, handler in _log_files() - before:
            logger.removeHandler(handler)
            handler.close()

    before = _log_files()
    stack.callback(close_new_logs)
    for _, handler in before:
        handler.addFilter(mute := lambda record: False)
        stack.callback(handler.removeFilter, mute)


def _listed(paths: Iterable[str]) -> str:
    here = os.path.realpath(os.getcwd()) + os.sep
    names = sorted(path.removeprefix(here) for path in paths)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

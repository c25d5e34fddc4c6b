"""Sets a file aside before a trial changes it, and puts it back afterwards.

The original is moved, never written to, so it keeps its dates and its hard links, and weights that are mapped
from it stay valid. The trial works on a replacement at the same path, and so can load what it has saved.

This file also runs as a script, which puts the files back if the kernel dies. So it imports nothing of amp_nb.
"""

import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple


class Entry(NamedTuple):
    path: str
    kept_at: str | None  # where the original is; None if there was no such file


class Journal:
    """The paths that one trial has changed. Every path is absolute, with no link among its folders."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._stores: dict[int, str] = {}  # for each file system, the folder that holds originals
        self._written: set[int] = set()  # the inodes of the files that the trial is known to have made
        self._started = time.time()
        self._rescuer: subprocess.Popen[str] | None = None

    @property
    def paths(self) -> list[str]:
        return list(self._entries)

    def covers(self, path: str) -> bool:
        while path not in self._entries:
            path, name = os.path.split(path)
            if not name:
                return False
        return True

    def set_aside(self, path: str, with_contents: bool) -> None:
        """Leave a replacement of the same kind at `path`: a full copy if `with_contents`, or else an empty one.

        Raises OSError if the original cannot be moved, so that the trial fails and leaves it alone.
        """
        if self.covers(path):
            return
        if not os.path.lexists(path):
            self._record(Entry(path, None))
            return
        mode = os.lstat(path).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)):
            return  # a device, a pipe or a socket
        kept_at = os.path.join(self._store_for(path), f"{len(self._entries)}-{os.path.basename(path)[:100]}")
        self._record(Entry(path, kept_at))
        try:
            os.rename(path, kept_at)
        except OSError as error:  # a mount point, or a folder that is not ours to change
            del self._entries[path]
            raise OSError(
                f"A trial may not change {path}, which cannot be set aside: {error.strerror}"
            ) from None
        _replace(path, kept_at, mode, with_contents)

    def note_written(self, path: str) -> None:
        """For a file of the trial's own that gets an old date, as from `shutil.copy2` or an archive."""
        with suppress(OSError):
            self._written.add(os.stat(path).st_ino)

    def roll_back(self) -> list[Entry]:
        """Returns the entries that could not be put back."""
        failed = _roll_back(list(self._entries.values()), self._started, self._written)
        if self._rescuer is not None:
            self._rescuer.kill()
            self._rescuer.communicate()
        for store in self._stores.values():
            with suppress(OSError):  # it still holds an original
                os.rmdir(store)
        self._entries, self._stores, self._rescuer = {}, {}, None
        return failed

    def _store_for(self, path: str) -> str:
        """A folder on the same file system where possible, so that moving a file there takes no time."""
        parent = os.path.dirname(path)
        device = os.stat(parent).st_dev
        if device not in self._stores or (self._stores[device] + os.sep).startswith(path + os.sep):
            folders = [tempfile.gettempdir(), os.getcwd(), os.path.dirname(parent), parent]
            usable = (
                each
                for each in map(os.path.realpath, folders)
                if os.stat(each).st_dev == device and os.access(each, os.W_OK) and not self.covers(each)
                if not (each + os.sep).startswith(path + os.sep)
            )
            self._stores[device] = tempfile.mkdtemp(prefix=".amp_nb-originals-", dir=next(usable, None))
        return self._stores[device]

    def _record(self, entry: Entry) -> None:
        self._entries[entry.path] = entry
        news = [entry]
        with suppress(OSError):  # only a crash would miss the rescuer
            if self._rescuer is None and entry.kept_at:
                self._rescuer, news = _start_rescuer(self._started), list(self._entries.values())
            if self._rescuer and self._rescuer.stdin:
                self._rescuer.stdin.writelines(json.dumps(each) + "\n" for each in news)
                self._rescuer.stdin.flush()


def _replace(path: str, original: str, mode: int, with_contents: bool) -> None:
    if with_contents and stat.S_ISDIR(mode):
        shutil.copytree(original, path, symlinks=True, copy_function=shutil.copy)
    elif with_contents or stat.S_ISLNK(mode):
        shutil.copy(original, path, follow_symlinks=False)
    elif stat.S_ISDIR(mode):
        os.mkdir(path, stat.S_IMODE(mode))
    else:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, stat.S_IMODE(mode)))


def _remove(path: str, started: float, written: set[int]) -> None:
    """Raises OSError for a folder that holds an older file, which another program must have moved there."""
    if not os.path.isdir(path) or os.path.islink(path):
        with suppress(FileNotFoundError, NotADirectoryError):
            os.remove(path)
        return
    for entry in list(os.scandir(path)):
        found = entry.stat(follow_symlinks=False)
        is_new = found.st_mtime > started - 2 or found.st_ino in written  # file systems round the time
        if is_new or not stat.S_ISREG(found.st_mode):
            with suppress(OSError):
                _remove(entry.path, started, written)
    os.rmdir(path)


def _roll_back(entries: list[Entry], started: float, written: set[int]) -> list[Entry]:
    failed = []
    for entry in reversed(entries):
        try:
            if entry.kept_at is None:
                _remove(entry.path, started, written)
            elif os.path.lexists(entry.kept_at):
                if os.path.isdir(entry.kept_at) or os.path.isdir(entry.path):
                    _remove(entry.path, started, written)
                os.replace(entry.kept_at, entry.path)
        except OSError:
            failed.append(entry)
    return failed


def _start_rescuer(started: float) -> "subprocess.Popen[str]":
    # In a session of its own, neither Stop nor a restart of the kernel reaches it.
    return subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, repr(started)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )


def _rescue(started: float) -> None:
    """The input ends only if the kernel has died: a trial that ends in any other way kills this process."""
    received = (Entry(*json.loads(line)) for line in sys.stdin if line.endswith("\n"))
    entries = list({entry.path: entry for entry in received}.values())
    _roll_back(entries, started, set())
    for store in {os.path.dirname(entry.kept_at) for entry in entries if entry.kept_at}:
        with suppress(OSError):
            os.rmdir(store)


if __name__ == "__main__":
    _rescue(float(sys.argv[1]))

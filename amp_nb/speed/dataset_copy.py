"""Whether a worker's copy of a dataset gives the samples that the dataset itself would.

It does if the dataset reaches nothing that processes cannot share, and if neither loading nor the loop changes it.
"""

import functools
import gc
import io
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from amp_nb.compat.tensors import version
from amp_nb.state.reachable import STORES, is_outlet, is_users, package_of, reachable
from amp_nb.state.saved_state import SavedState
from amp_nb.state.start import Copies

LIBRARY_DEPTH = 4  # enough for a file in an archive in a Subset
LOOKING_SHARE = (
    0.1  # of the time. Looking for changes in a dataset of many objects is slow, and so is done less often.
)
QUICK_SECONDS = 0.002
SLOW_LOOKS = 4  # in a row show a large dataset; fewer may be a busy machine


def _reached(roots: list[Any]) -> Iterator[tuple[Any, bool]]:
    """It also looks into `lru_cache`, where a file that is opened on first use is often kept."""
    for value, is_a_librarys in reachable(roots, library_depth=LIBRARY_DEPTH):
        yield value, is_a_librarys
        if type(value) is type(functools.cache(len)) and is_users(value.__module__):
            yield from reachable(each for each in gc.get_referents(value) if not callable(each))


def _unshareable(value: Any, is_a_librarys: bool) -> str | None:
    if issubclass(type(value), torch.Tensor):
        if not (value.is_cpu or value.is_meta):
            return f"is on {value.device.type}, which a worker cannot use"
        return "may be trained, and a worker would keep its old values" if value.requires_grad else None
    if not is_outlet(value) or issubclass(type(value), io.BytesIO | io.StringIO):
        return None
    if issubclass(type(value), io.IOBase) or package_of(type(value)) in STORES:
        return "is an open file or connection, whose position the workers would share"
    return None if is_a_librarys else "is an iterator or a channel, which the workers would repeat or share"


def _is_global_generator(value: Any) -> bool:
    """torch seeds those afresh in each worker."""
    numpy = sys.modules.get("numpy")
    owners = random.random.__self__, torch.default_generator, numpy and numpy.random.random.__self__  # type: ignore[attr-defined]
    return any(value is each for each in owners)


class DatasetCopy:
    def __init__(self, *roots: Any) -> None:
        """Raises CannotRepeat if they reach too much to look at."""
        reached = list(_reached(list(roots)))
        # A library's objects keep caches of their own, which it is no harm to lose.
        self._users = [x for x, _ in reached if is_users(type(x).__module__)]
        self._state = SavedState([*roots, *self._users], library_depth=0)
        self._tensors = [x for x, _ in reached if issubclass(type(x), torch.Tensor)]
        self._versions = [version(each) for each in self._tensors]
        # A write through `.data` or NumPy has no version.
        self._copies = Copies(x for x in self._tensors if x.is_cpu)
        found = ((x, why) for x, is_a_librarys in reached if (why := _unshareable(x, is_a_librarys)))
        self.obstacles = [f"{self._name(x)} {why}" for x, why in list(found)[:10]]
        self._next_look = 0.0
        self._durations = deque([0.0], maxlen=SLOW_LOOKS)

    def protect_large_arrays(self) -> None:
        """In a worker, a write then fails. They are too large to compare."""
        for array in self._state.large_arrays:
            array.flags.writeable = False

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        start = time.perf_counter()
        if start < self._next_look:
            return None
        written = (x for x, was in zip(self._tensors, self._versions, strict=True) if version(x) != was)
        changed = [
            x
            for x in (*self._state.changes(), *written, *self._copies.changes())
            if not _is_global_generator(x)
        ]
        self._durations.append(time.perf_counter() - start)
        if (took := min(self._durations)) > QUICK_SECONDS:
            self._next_look = start + min(took / LOOKING_SHARE, 1 + took)
        return self._name(changed[0]) if changed else None

    def _name(self, value: Any) -> str:
        for owner in self._users:
            attributes = getattr(owner, "__dict__", {})
            if attributes is value:
                return f"an attribute of {type(owner).__name__}"
            for name in (name for name, each in attributes.items() if each is value):
                return f"{type(owner).__name__}.{name}"
        is_variable = package_of(type(value)) == "amp_nb"
        return "a variable that it uses" if is_variable else f"a {type(value).__name__} that it uses"

"""Random numbers across ranks.

All ranks go on from the kernel's generators, so they build the same models, splits and shuffles. While they
work on different shares of a batch, each has a stream of its own, so that dropout and noise do not repeat.
"""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from amp_nb.backends.base import Backend
from amp_nb.state.random_state import RandomState


def state_for_workers(backend: Backend, gpu: int | None) -> RandomState:
    """The kernel has a generator for each GPU, while a worker sees one GPU only."""
    state = RandomState.capture(backend)
    return state if gpu is None else replace(state, device=[state.device[gpu]])


def continue_from_worker(state: RandomState, backend: Backend, gpu: int | None) -> None:
    if gpu is not None:
        generators = backend.random_state()
        generators[gpu] = state.device[0]
        state = replace(state, device=generators)
    state.restore(backend)


class Streams:
    def __init__(self, rank: int, backend: Backend) -> None:
        self._rank, self._backend = rank, backend
        self._common: RandomState | None = None  # set aside while this rank's own stream is in use
        self._users = self._splits = 0

    def split(self) -> None:
        self._users += 1
        if self._users > 1:
            return
        self._common, self._splits = RandomState.capture(self._backend), self._splits + 1
        origin = (self._common.cpu.tolist(), self._rank, self._splits)
        seed = zlib.crc32(repr(origin).encode())
        random.seed(seed)
        torch.manual_seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)

    def rejoin(self) -> None:
        self._users -= 1
        if not self._users and self._common is not None:
            self._common.restore(self._backend)
            self._common = None

    def common_state(self) -> RandomState:
        return self._common or RandomState.capture(self._backend)

    @contextmanager
    def in_common(self) -> Iterator[None]:
        if self._common is None:
            yield
            return
        own, common, self._common = RandomState.capture(self._backend), self._common, None
        common.restore(self._backend)
        try:
            yield
        finally:
            if self._users:  # the last one may have been collected meanwhile
                self._common = RandomState.capture(self._backend)
                own.restore(self._backend)

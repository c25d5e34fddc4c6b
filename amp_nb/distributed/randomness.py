"""Random numbers across ranks.

All ranks go on from the kernel's generators, so they build the same models, splits and shuffles. While they
work on different shares of a batch, each has a stream of its own, so that dropout and noise do not repeat.
"""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

State = dict[str, Any]


def get_state(gpu: int | None) -> State:
    state: State = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy" in sys.modules:
        state["numpy"] = sys.modules["numpy"].random.get_state()
    if gpu is not None:
        state["cuda"] = torch.cuda.get_rng_state(gpu)
    return state


def set_state(state: State, gpu: int | None) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        __import__("numpy").random.set_state(state["numpy"])
    if gpu is not None:
        torch.cuda.set_rng_state(state["cuda"], gpu)


class Streams:
    def __init__(self, rank: int, gpu: int | None) -> None:
        self._rank, self._gpu = rank, gpu
        self._common: State | None = None  # set aside while this rank's own stream is in use
        self._users = self._splits = 0

    def split(self) -> None:
        self._users += 1
        if self._users > 1:
            return
        self._common, self._splits = get_state(self._gpu), self._splits + 1
        origin = (self._common["torch"].tolist(), self._rank, self._splits)
        seed = zlib.crc32(repr(origin).encode())
        random.seed(seed)
        torch.manual_seed(seed)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(seed)

    def rejoin(self) -> None:
        self._users -= 1
        if not self._users and self._common is not None:
            set_state(self._common, self._gpu)
            self._common = None

    def common_state(self) -> State:
        return self._common or get_state(self._gpu)

    @contextmanager
    def in_common(self) -> Iterator[None]:
        if self._common is None:
            yield
            return
        own, common, self._common = get_state(self._gpu), self._common, None
        set_state(common, self._gpu)
        try:
            yield
        finally:
            if self._users:  # the last one may have been collected meanwhile
                self._common = get_state(self._gpu)
                set_state(own, self._gpu)

"""Models with repeated blocks, an independent measure of tensor memory, and real allocation failures."""

import gc
import itertools

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

# For a process of its own, started with FAILING_ENV: after leave_room(n), only n more MiB can be allocated.
LEAVE_ROOM = """
import re, resource

def address_space():
    return int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

def leave_room(mebibytes):
    limit = resource.RLIM_INFINITY if mebibytes is None else address_space() + mebibytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
"""
# malloc then maps each tensor by itself and gives it back when it is freed, whatever came before.
FAILING_ENV = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.norm = nn.Linear(width, 4 * width), nn.BatchNorm1d(4 * width)
        self.dropout, self.down = nn.Dropout(0.2), nn.Linear(4 * width, width)

    def forward(self, x, gain=1.0):
        return x + gain * self.down(self.dropout(self.norm(self.up(x)).relu()))


class Stack(nn.Module):
    def __init__(self, width=8, depth=3, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x, gain=0.5)
        return self.head(x)


class AllocatorPeak:
    """The most bytes that torch's CPU allocator had handed out inside the block, by torch's profiler."""

    def __enter__(self):
        gc.collect()  # freeing older tensors would count as a gain
        self._profile = profile(activities=[ProfilerActivity.CPU], profile_memory=True).__enter__()
        return self

    def __exit__(self, *exception):
        self._profile.__exit__(*exception)
        events = [
            each for each in self._profile.profiler.kineto_results.events() if each.name() == "[memory]"
        ]
        events.sort(key=lambda each: each.start_ns())
        self.bytes = max(itertools.accumulate(each.nbytes() for each in events))

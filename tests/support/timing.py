"""A clock that moves only when a test tells it to, and a loop with delays planted in it."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class FakeClock:
    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(time, "perf_counter", self.read)

    def read(self):
        self.now += 1e-8
        return self.now

    def spend(self, ms):
        self.now += ms / 1000

    def model(self, forward=0, backward=0):
        return SlowModel(lambda: self.spend(forward), lambda _: self.spend(backward))

    def optimizer(self, model, ms=0):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.register_step_pre_hook(lambda *_: self.spend(ms))
        return optimizer

    def loader(self, batches, ms=0, size=4):
        return DataLoader(SlowRows(batches * size, lambda: self.spend(ms / size)), batch_size=size)


class SlowModel(nn.Module):
    def __init__(self, in_forward, in_backward):
        super().__init__()
        self.layer, self.in_forward, self.in_backward = nn.Linear(4, 1), in_forward, in_backward

    def forward(self, x):
        self.in_forward()
        output = self.layer(x)
        if output.requires_grad:
            output.register_hook(self.in_backward)
        return output


class SlowRows(Dataset):
    def __init__(self, count, wait):
        self.count, self.wait = count, wait

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.wait()
        return torch.full((4,), index / self.count)


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()

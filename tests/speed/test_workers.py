"""--workers, with real worker processes."""

import functools
import multiprocessing
import os
import random
import sys
from itertools import islice

import numpy as np
import pandas
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset, WeightedRandomSampler

import amp_nb
from tests.support import codes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked")
OFFSET = 0


class Rows(Dataset):
    """Each row is its value and the process that loaded it."""

    def __init__(self, value=lambda self, index: index, **attributes):
        self.value = value
        vars(self).update(attributes)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.value(self, index), os.getpid()


def values(batches):
    return [value for batch, _ in batches for value in batch.tolist()]


def processes(batches):
    return {pid for _, pids in batches for pid in pids.tolist()}


def with_workers(count=2):
    return amp_nb.amp("fp32", workers=count, quiet=True)


def message(report, code):
    return next(each.message for each in report.findings if each.code == code)


class ShuffledBatches(Sampler):
    def __iter__(self):
        yield from torch.randperm(12).view(6, 2).tolist()


class DrawnBatches(Sampler):
    def __iter__(self):
        for _ in range(6):
            yield torch.randint(12, (2,)).tolist()


LOADERS = {
    "shuffled": lambda: DataLoader(Rows(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Rows(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(Rows(), 2, sampler=WeightedRandomSampler([1.0] * 12, 12)),
    "own sampler": lambda: DataLoader(Rows(), batch_sampler=ShuffledBatches()),
    "own workers": lambda: DataLoader(Rows(), 2, shuffle=True, num_workers=1),
    "drawn for each batch": lambda: DataLoader(Rows(), batch_sampler=DrawnBatches()),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_and_random_numbers_are_the_plain_loops(kind):
    def loop():
        torch.manual_seed(0)
        loader, seen, draws = LOADERS[kind](), [], []
        for limit in (1, None, 2, None):
            for batch in islice(loader, limit):
                seen.append(batch)
                draws.append(torch.rand(()).item())
        return seen, draws

    plain, plain_draws = loop()
    with with_workers() as run:
        ahead, draws = loop()
    assert (values(ahead), draws) == (values(plain), plain_draws)
    if kind == "drawn for each batch":
        assert "sampler draws random numbers" in message(run.report, "workers-unsuited")
    else:
        assert len(processes(ahead) - {os.getpid()}) >= 2
        assert not codes(run.report)


def test_workers_start_afresh_for_each_epoch_and_end_with_the_run():
    loader = DataLoader(Rows(), 2)
    before, children = dict(vars(loader)), multiprocessing.active_children()
    with with_workers(3):
        first, second = list(loader), list(loader)
        unfinished = iter(loader)
        start = [next(unfinished)]
    assert not processes(first) & processes(second)
    assert len(processes(first) - {os.getpid()}) == 3
    assert (vars(loader), multiprocessing.active_children()) == (before, children)
    rest = list(unfinished)
    assert values(start + rest) == list(range(12))
    assert processes(rest) == processes(list(loader)) == {os.getpid()}
    assert not any(batch.is_shared() for batch, _ in first)


def test_two_iterators_of_one_loader_each_get_every_batch():
    loader = DataLoader(Rows(), 2)
    with with_workers():
        left, right = zip(*zip(loader, loader, strict=True), strict=True)
    assert values(left) == values(right) == list(range(12))


def set_global(rows):
    global OFFSET
    OFFSET += 100


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: setattr(rows, "epoch", 100),
        lambda rows: np.add(rows.array, 100, out=rows.array),
        lambda rows: rows.tensor.add_(100),
        lambda rows: rows.items.__setitem__(-1, 100),
        set_global,
    ],
)
def test_a_change_between_epochs_reaches_the_workers(change):
    def value(self, index):
        return self.epoch + self.array[index] + int(self.tensor[index]) + self.items[-1] + OFFSET

    rows = Rows(value, epoch=0, array=np.zeros(12), tensor=torch.zeros(12), items=[0] * 500)
    loader = DataLoader(rows, 4)
    with with_workers():
        first = list(loader)
        change(rows)
        second = list(loader)
    assert values(second) == [each + 100 for each in values(first)]
    assert os.getpid() not in processes(second)


def test_a_dataset_that_the_loop_changes_at_every_step_gives_no_stale_batch():
    rows, seen = Rows(lambda self, index: self.level, level=0), []
    with with_workers() as run:
        for batch in DataLoader(rows):
            seen.append(batch)
            rows.level += 1
    assert values(seen) == list(range(12))
    assert "the loop changes an attribute of Rows" in message(run.report, "workers-unsuited")


def caches(self, index):
    return self.cache.setdefault(index, index)


@functools.lru_cache(2)
def opened(file):
    return file


def fails_in_a_worker(self, index):
    assert torch.utils.data.get_worker_info() is None, "no workers, please"
    return index


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda _: Rows(caches, cache={}), "loading changes Rows.cache"),
        (
            lambda _: Rows(lambda s, i: s.rng.integers(99), rng=np.random.default_rng(0)),
            "changes Rows.rng",
        ),
        (lambda _: Rows(lambda s, i: s.rng.random(), rng=random.Random(0)), "changes Rows.rng"),
        (lambda file: Rows(lambda s, i: s.file.read(1)[0], file=file), "Rows.file is an open file"),
        (lambda _: Rows(lambda s, i: next(s.source), source=iter(range(12))), "is an iterator"),
        (lambda _: Rows(model=nn.Linear(1, 1)), "may be trained"),
        (lambda file: (opened(file), Rows(lambda s, i: opened.cache_info().maxsize))[1], "an open file"),
        (lambda _: Rows(lambda s, i: s.views.__iadd__(1)[0], views=np.zeros(2**18)), "read-only"),
        (lambda _: Rows(fails_in_a_worker), "failed in a worker"),
    ],
)
def test_a_dataset_that_cannot_go_to_workers_loads_as_it_is(make, reason, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(12)))
    with open(tmp_path / "rows", "rb") as one, open(tmp_path / "rows", "rb") as other:
        plain, rows = list(DataLoader(make(one), 4)), make(other)
        with with_workers() as run:
            batches = list(DataLoader(rows, 4))
    assert (values(batches), processes(batches)) == (values(plain), {os.getpid()})
    assert reason in message(run.report, "workers-unsuited")
    assert len(getattr(rows, "cache", range(12))) == 12


def test_a_librarys_caches_and_a_variable_named_like_an_attribute_are_no_obstacle():
    global level
    table = pandas.DataFrame({"value": range(12)})
    rows = Rows(lambda self, index: self.table["value"][index] + self.level, table=table, level=0)
    with with_workers() as run:
        for level in DataLoader(Subset(rows, range(12)), 2):
            assert os.getpid() not in level[1]
    assert not codes(run.report)


def test_a_sampler_that_follows_the_loop_is_not_read_ahead():
    class Hardest(Sampler):
        index = 0

        def __iter__(self):
            return (self.index for _ in range(6))

    sampler, seen = Hardest(), []
    with with_workers() as run:
        for batch in DataLoader(Rows(), sampler=sampler):
            seen.append(batch)
            sampler.index += 2
    assert values(seen) == [0, 2, 4, 6, 8, 10]
    assert "the loop changes an attribute of Hardest" in message(run.report, "workers-unsuited")


def test_a_file_that_is_opened_on_first_use_goes_to_workers(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(12)))

    def value(self, index):
        self.file = self.file or open(tmp_path / "rows", "rb")  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1)[0]

    with with_workers() as run:
        batches = list(DataLoader(Rows(value, file=None), 2))
    assert values(batches) == list(range(12))
    assert not codes(run.report)


def test_a_batch_that_cannot_be_pickled_does_not_hang():
    with with_workers() as run:
        batches = list(DataLoader(range(4), 2, collate_fn=lambda rows: lambda: rows))
    assert [batch() for batch in batches] == [[0, 1], [2, 3]]
    assert "cannot be sent" in message(run.report, "workers-unsuited")


def test_an_iterable_dataset_is_not_repeated():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    with with_workers() as run:
        assert [each.item() for each in DataLoader(Stream())] == [0, 1, 2, 3]
    assert "IterableDataset" in message(run.report, "workers-unsuited")


def test_the_datasets_own_error_comes_at_its_batch_and_is_not_blamed_on_workers():
    seen, run = [], with_workers()
    with pytest.raises(ZeroDivisionError, match=r"^\w[\w ]* by zero$"), run:
        seen.extend(DataLoader(Rows(lambda self, index: 1 // (index - 6)), 2))
    assert len(seen) == 3
    assert not codes(run.report)


def test_random_augmentation_differs_between_epochs_repeats_with_the_seed_and_is_reported():
    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(Rows(lambda self, index: torch.rand(()) + np.random.rand()), 3)
        with with_workers() as run:
            return values(loader) + values(loader), run

    (first, run), (again, _) = epochs(), epochs()
    assert first == again
    assert len(set(first)) == 24
    assert "draws random numbers" in message(run.report, "workers-random")


def test_a_cell_with_no_loader_is_told_so():
    with with_workers() as run:
        pass
    assert codes(run.report) == {"option-unused"}


def test_a_dataset_defined_in_a_cell_trains_to_the_same_weights(kernel):
    cell = """
class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return torch.tensor([index / 16]), torch.tensor([index**2 / 256])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(Squares(), 4, shuffle=True)
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
"""
    kernel.ok(f"%%amp bf16{cell}")
    expected = kernel.get("model[0].weight.tolist()")
    reply = kernel.ok(f"%%amp bf16 --workers 4{cell}")
    assert kernel.get("model[0].weight.tolist()") == expected
    assert "4, loading ahead" in reply.text
    assert not reply.stderr


def test_a_file_that_is_read_without_seeking_is_left_to_the_loop(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(8)))

    class Stream(torch.utils.data.Dataset):
        file = None

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.file = self.file or (tmp_path / "bytes").open("rb")
            return self.file.read(1)[0]

    stream = Stream()
    with amp_nb.amp("fp32", workers=2, quiet=True) as run:
        assert torch.cat(list(DataLoader(stream, 2))).tolist() == list(range(8))
    stream.file.close()
    assert "reads on from where it stopped" in message(run.report, "workers-unsuited")


def test_a_write_that_leaves_no_version_is_seen():
    data, seen = torch.zeros(4), []
    with amp_nb.amp("fp32", workers=2, quiet=True):
        for (value,) in DataLoader(torch.utils.data.TensorDataset(data)):
            seen.append(value.item())
            data.data += 1
    assert seen == [0, 1, 2, 3]

"""What --workers gains, as the whole loop's time over the plain loop's, with the workers' start included.

OMP_NUM_THREADS=1 python benchmarks/workers.py [io] [transforms] [--rounds N]
"""

import argparse
import statistics
import time
import warnings
from functools import partial

import common
import loops
import torch
from common import interleaved, ratio, table
from torch.utils.data import DataLoader, Dataset

EPOCHS, BATCHES, ROWS, SIZE = 3, 40, 16, 32
CELL = """
for _ in range(epochs):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
"""


class Images(Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return BATCHES * ROWS

    def __getitem__(self, index):
        return self.load(), index % 8


def variables(load, width):
    torch.manual_seed(0)
    problem = common.conv_net(width, ROWS, SIZE).to("cpu")
    loader = DataLoader(Images(load), ROWS, shuffle=True)
    return {"model": problem.model, "optimizer": problem.optimizer, "loader": loader, "epochs": EPOCHS}


def loop_seconds(first_line, load, width):
    loops.shell().user_ns.update(variables(load, width), F=torch.nn.functional)
    start = time.perf_counter()
    loops.shell().run_cell(first_line + CELL).raise_error()
    return time.perf_counter() - start


def median_seconds(work, times):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(times))


def model_seconds(width):
    problem = common.conv_net(width, ROWS, SIZE).to("cpu")
    return median_seconds(lambda: loops.by_hand(problem, [(problem.x, problem.y)], "fp32", "cpu"), 9)


def io():
    """Each sample waits, as it would for a network drive, so that loading takes four times the model's step."""
    width, image = 32, torch.randn(3, SIZE, SIZE)
    wait = 4 * model_seconds(width) / ROWS

    def load():
        time.sleep(wait)
        return image

    return load, width, 4


def transforms():
    """A torchvision pipeline, and the width at which the model's step takes about as long."""
    from torchvision.transforms import v2

    image = v2.functional.to_pil_image(torch.rand(3, 128, 128))
    pipeline = v2.Compose(
        [
            v2.RandomResizedCrop(SIZE),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.25] * 3),
        ]
    )
    load = partial(pipeline, image)
    loading = ROWS * median_seconds(load, 200)
    return load, min(range(8, 73, 8), key=lambda width: abs(model_seconds(width) - loading)), 1


CASES = {case.__name__: case for case in (io, transforms)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"from {', '.join(CASES)}; by default both")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case named {unknown.pop()}; choose from {', '.join(CASES)}")
    warnings.simplefilter("ignore")
    print(common.describe("cpu"), end="\n\n")
    magic, rows = "%%amp fp32 --device cpu", []
    for name in arguments.cases or CASES:
        load, width, workers = CASES[name]()
        lines = {"plain": "", **{count: f"{magic} --workers {count}" for count in (workers, 2 * workers)}}
        interleaved({"": lambda: loops.shell().run_cell(f"{magic}\npass")}, 1)  # the first run imports more
        times = interleaved(
            {key: partial(loop_seconds, line, load, width) for key, line in lines.items()}, arguments.rounds
        )
        paces = [f"{1000 * each:.0f} ms" for each in (ROWS * median_seconds(load, 50), model_seconds(width))]
        for count in list(lines)[1:]:
            rows.append([name, *paces, f"`--workers {count}`", ratio(times[count], times["plain"])])
    table(["loading", "a batch loads in", "the model's step", "option", "time over the plain loop's"], rows)


if __name__ == "__main__":
    main()

"""Summaries of a stream of numbers that stay the same size however long it runs."""

import random
import statistics

from amp_nb.spec.report import Points


class Series:
    """Evenly spaced points, thinned by half whenever there are too many. The newest is always kept."""

    def __init__(self, capacity: int = 240) -> None:
        self._capacity = capacity
        self._points: list[tuple[int, float]] = []
        self._stride = 1
        self._seen = 0
        self.last: tuple[int, float] | None = None

    def add(self, step: int, value: float) -> None:
        self.last = step, value
        if self._seen % self._stride == 0:
            self._points.append(self.last)
            if len(self._points) > self._capacity:
                del self._points[1::2]
                self._stride *= 2
        self._seen += 1

    def points(self) -> Points:
        if self.last is None or self._points[-1] is self.last:
            return tuple(self._points)
        return (*self._points, self.last)


class Sample:
    """A uniform random sample, for the median and quartiles."""

    def __init__(self, capacity: int = 1000) -> None:
        self._capacity = capacity
        self._random = random.Random(0)  # never the cell's generator
        self.values: list[float] = []
        self.count = 0

    def add(self, value: float) -> None:
        self.count += 1
        if len(self.values) < self._capacity:
            self.values.append(value)
        elif (slot := int(self._random.random() * self.count)) < self._capacity:
            self.values[slot] = value

    def quartiles(self) -> tuple[float, float, float] | None:
        if len(self.values) < 2:
            return (self.values[0],) * 3 if self.values else None
        self.values.sort()  # so that the next sort has little to do
        low, median, high = statistics.quantiles(self.values, method="inclusive")
        return low, median, high

"""Keeps a sample of what a trial's models return, and measures how far two trials' samples are apart.

Only calls before the first weight update are kept. Until then all trials have the same weights, so any
difference comes from the settings alone.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.tensors import is_dense
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.logits.deferred import as_computed
from amp_nb.diagnose.distance import relative_distance
from amp_nb.state.containers import tensors_in

MAX_CALLS, MAX_TENSORS = 32, 4
MAX_VALUES, MAX_ROWS = 2**13, 256  # kept of one tensor
MASKED = 6e4  # fp32's mask value for a score is clamped in 16 bits, so the two are not compared


@dataclass(frozen=True)
class Sample:
    shape: tuple[int, ...]
    values: Tensor
    winners: Tensor | None  # for scores, the index of each row's largest


@dataclass(frozen=True)
class Call:
    model: int  # models are numbered in the order of their first call
    trains: bool
    is_random: bool  # it drew random numbers, as dropout does
    tokens: list[Sample]  # its integer inputs
    outputs: list[Sample]


@dataclass(frozen=True)
class Difference:
    """Between a run's outputs and the baseline's. Where there are several outputs, each figure is the worst."""

    calls: int
    largest: float
    distance: float  # the norm of the difference, over the spread of the baseline's values
    cosine: float | None
    choice: str | None = None  # what `matches` counts: top-1, tokens or integers
    matches: int = 0
    choices: int = 0
    trains: bool = False
    is_random: bool = False  # the two may have drawn other random numbers
    parted_at: int | None = None  # the call from which the two were generating different text


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_meta or tensor.is_quantized) and tensor.numel() > 0


def _spaced(rows: Tensor, limit: int) -> Tensor:
    return rows[:: math.ceil(len(rows) / limit) | 1]  # an odd stride does not stay in one column


def _sample(tensor: Tensor, scores: bool = False) -> Sample:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    winners = None
    if scores and tensor.is_floating_point() and tensor.dim() in (2, 3) and tensor.shape[-1] > 1:
        winners = _spaced(tensor.flatten(0, -2), MAX_ROWS).argmax(-1)
    return Sample(tuple(tensor.shape), _spaced(tensor.reshape(-1), MAX_VALUES).clone(), winners)


class Recorder:
    """The samples stay on the device until `finish`, so that no step waits for them."""

    def __init__(self, run: Context) -> None:
        self._run = run
        self._lazy = run.plan.device == "xla"  # there a slice would be one more graph to compile
        self._calls: list[Call] = []
        self._models: dict[int, int] = {}
        self._tokens: list[Sample] = []
        self._random: list[object] = []
        run.events.forward.listen(self._forward)
        run.events.forward_done.listen(self._forward_done, Phase.SAVE)  # before the last step ends the trial
        run.events.update.listen(self._stop)
        run.events.step.listen(self._step)

    def _stop(self, *_: object) -> None:
        self._run.events.forward.discard(self._forward)
        self._run.events.forward_done.discard(self._forward_done)

    def _step(self, kind: str, count: int) -> None:
        # A loop with no optimizer may change its weights by hand.
        if kind != "forward" or self._lazy:
            self._stop()

    def _is_busy(self) -> bool:
        return under_torch_func() or self._run.backend.busy_capturing()

    def _random_state(self) -> list[object]:
        states = torch.get_rng_state(), self._run.backend.random_state()
        tensors = [each.tolist() for each in tensors_in(states) if each.is_cpu]
        return [*tensors, *(each for each in states if isinstance(each, int))]

    def _keep(self, tensor: Tensor, scores: bool = False) -> Sample:
        return Sample((), tensor.detach(), None) if self._lazy else _sample(tensor.detach(), scores)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self._is_busy():
            return
        with self._run.working():
            integers = (each for each in tensors_in((args, kwargs)) if each.dtype is torch.long)
            self._tokens = [self._keep(each) for each in islice(filter(_is_plain, integers), 1)]
            self._random = self._random_state() if module.training else []

    def _forward_done(self, module: nn.Module, output: object) -> None:
        if self._is_busy():
            return
        with self._run.working():
            tensors = list(islice(filter(_is_plain, map(as_computed, tensors_in(output))), MAX_TENSORS))
            scores = next((each for each in tensors if each.dim() > 1), None)
            outputs = [self._keep(each, each is scores) for each in tensors]
            is_random = module.training and self._random != self._random_state()
        number = self._models.setdefault(id(module), len(self._models))
        trains = module.training and torch.is_grad_enabled()
        self._calls.append(Call(number, trains, is_random, self._tokens, outputs))
        if len(self._calls) == MAX_CALLS:
            self._stop()

    def finish(self) -> list[Call]:
        calls, self._calls = self._calls, []
        return [
            replace(call, tokens=self._on_host(call.tokens), outputs=self._on_host(call.outputs))
            for call in calls
        ]

    def _on_host(self, samples: list[Sample]) -> list[Sample]:
        if self._lazy:
            scores = next((each for each in samples if each.values.dim() > 1), None)
            return [_sample(each.values.cpu(), each is scores) for each in samples]
        return [
            Sample(each.shape, each.values.cpu(), None if each.winners is None else each.winners.cpu())
            for each in samples
        ]


def difference(expected: list[Call], got: list[Call]) -> Difference | None:
    """None if the two trials have no output in common."""
    pairs: dict[tuple[int, bool, int], list[tuple[Sample, Sample]]] = defaultdict(list)
    calls: list[Call] = []
    parted_at, chose_another = None, False
    for theirs, ours in zip(expected, got, strict=False):
        if (theirs.model, theirs.trains) != (ours.model, ours.trains):
            break
        if chose_another and not all(map(_is_equal, theirs.tokens, ours.tokens)):
            parted_at = len(calls) + 1
            break
        calls.append(ours)
        for index, pair in enumerate(zip(theirs.outputs, ours.outputs, strict=False)):
            pairs[ours.model, ours.trains, index].append(pair)
            matches, choices = _matches(*pair)
            chose_another |= matches < choices or pair[0].shape[-2:-1] > (MAX_ROWS,)
    if not pairs:
        return None
    measured = [_measure(each) for each in pairs.values()]
    choosy = min(measured, key=lambda each: each.matches / each.choices if each.choices else 2)
    return replace(
        choosy,
        calls=len(calls),
        largest=max(each.largest for each in measured),
        distance=max(each.distance for each in measured),
        cosine=min((each.cosine for each in measured if each.cosine is not None), default=None),
        trains=any(each.trains for each in calls),
        is_random=any(each.is_random for each in calls),
        parted_at=parted_at,
    )


def _is_equal(one: Sample, other: Sample) -> bool:
    return one.shape == other.shape and torch.equal(one.values, other.values)


def _matches(theirs: Sample, ours: Sample) -> tuple[int, int]:
    """How many of the integers, or of the rows' largest scores, are the same, and how many there are."""
    is_integer = not theirs.values.is_floating_point()
    one, other = (theirs.values, ours.values) if is_integer else (theirs.winners, ours.winners)
    if one is None or other is None or theirs.shape != ours.shape:
        return 0, 0
    return int((one == other).sum()), len(one)


def _measure(pairs: list[tuple[Sample, Sample]]) -> Difference:
    """Of one output of one model, over all its calls."""
    if any(theirs.shape != ours.shape for theirs, ours in pairs):
        return Difference(len(pairs), math.inf, math.inf, None)
    matches, choices = map(sum, zip(*(_matches(*pair) for pair in pairs), strict=True))
    first = pairs[0][0]
    if not first.values.is_floating_point():
        return Difference(len(pairs), 0.0, 1 - matches / choices, None, "integers", matches, choices)
    choice = None if not choices else "tokens" if len(first.shape) == 3 else "top-1"
    expected, got = (torch.cat([each.values.double() for each in side]) for side in zip(*pairs, strict=True))
    counts = expected.isfinite() & ~((expected < -MASKED) & (got < -MASKED))
    expected, got = expected[counts], got[counts]
    if not got.isfinite().all():
        return Difference(len(pairs), math.inf, math.inf, None, choice, matches, choices)
    error = got - expected
    if not error.any():
        return Difference(len(pairs), 0.0, 0.0, 1.0 if len(got) > 1 else None, choice, matches, choices)
    norms = float(expected.norm() * got.norm())
    cosine = float(expected @ got) / norms if norms and len(got) > 1 else None
    distance = float(relative_distance(got, expected)) if expected.any() else math.inf
    return Difference(len(pairs), float(error.abs().max()), distance, cosine, choice, matches, choices)

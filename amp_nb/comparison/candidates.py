"""What tune tries, and in which order."""

from collections.abc import Iterator, Mapping, Sequence

from amp_nb.comparison.trials import Trials
from amp_nb.spec.plan import fp8_is_ready, speed_options
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request

# Workers load two batches each during the warm-up, so a trial needs this many steps for each to time them.
STEPS_PER_WORKER = 5
WAITING_SHARE = 0.2


def waits_for_data(run: Report) -> bool:
    times = run.time_ms or {}
    return times.get("data", 0) > max(WAITING_SHARE * sum(times.values()), 1)


def worker_counts(steps: int) -> list[int]:
    """More workers than cores still pay where loading waits on a disk or a network."""
    return [count for count in (2, 4, 8, 16) if count <= max(4, steps // STEPS_PER_WORKER)]


def speed_changes(
    trials: Trials, start: Request, run: Report, precisions: Sequence[str], with_compile: bool
) -> Iterator[Mapping[str, object]]:
    """`run` is a trial of `start`."""
    # First, as a loop that waits for data hides every other gain.
    if start.workers is None and waits_for_data(run):
        yield from ({"workers": count} for count in worker_counts(trials.steps))
    applies = dict.fromkeys(("channels_last", "cudnn_benchmark"), trials.saw_convolution)
    applies["fused"] = trials.saw_fusable
    # Before the precisions, so that each has to beat the best fp32, and not the plain one.
    options = (each for each in speed_options(trials.runtime) if applies.get(each, True))
    yield from ({option: True} for option in options if not getattr(start, option))
    yield from ({"precision": precision} for precision in precisions)
    if with_compile and trials.runtime.device != "xla":
        yield {"compile": True}
        if fp8_is_ready(trials.runtime):  # it pays only when compiled
            yield {"precision": "fp8", "compile": True}


def memory_savers(baseline: Request, precisions: Sequence[str]) -> list[list[list[Request]]]:
    """Groups of lines, of which the second is tried only if nothing in the first fits.

    In a group, each precision has its lines from the fastest to the smallest.
    """

    def lines(precision: str) -> list[Request]:
        return [baseline.updated(precision=precision), baseline.updated(precision=precision, recompute=True)]

    # 16-bit weights halve the weights, the gradients and the optimizer's state, but round every update.
    smaller = ["bf16-true"] if "bf16" in precisions else ["fp16-true"] if "fp16" in precisions else []
    return [[lines(each) for each in ("fp32", *precisions)], [lines(each) for each in smaller]]

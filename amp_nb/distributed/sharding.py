"""Gives each rank its share of every training batch, so that together they see what one process would.

Whole batches on every rank are always right, only slower. So a pass over a DataLoader is split only on
evidence that it trains, and an evaluation covers all its data.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.modules import has_lazy_weights
from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Event
from amp_nb.distributed.loops import caller_in, is_training_loop
from amp_nb.distributed.randomness import Streams


class Share(NamedTuple):
    """This rank's part of a batch."""

    rows: int
    weight: float  # its rows over an even share's


class Shares:
    """A batch sampler that cuts the batches of another, while `splitting` is on."""

    def __init__(self, batches: Any, streams: Streams) -> None:
        self._batches, self._streams = batches, streams
        self.splitting = False
        self.handed_out: deque[Share | None] = deque()  # None for a whole batch

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        # torch's samplers use the global generator for their first batch only.
        sampler = self._batches.sampler if type(self._batches) is BatchSampler else None
        draws_once = type(sampler).__module__ == BatchSampler.__module__
        with self._streams.in_common():
            batches = iter(self._batches)
        longest = 0
        while True:
            with nullcontext() if draws_once and longest else self._streams.in_common():
                batch = next(batches, None)
            if batch is None:
                return
            rows = len(batch)
            longest = max(longest, rows)
            # A short last batch stays whole where a share of one row would break batch normalisation.
            if self.splitting and rows >= (ranks if rows == longest else 2 * ranks):
                batch = batch[rank * rows // ranks : (rank + 1) * rows // ranks]
                self.handed_out.append(Share(len(batch), len(batch) * ranks / rows))
            else:
                self.handed_out.append(None)
            yield batch


class Pass:
    """One pass over a loader, as the cell sees it."""

    def __init__(self, sharding: "Sharding", iterator: Any, shares: Shares) -> None:
        self._sharding, self._iterator, self.shares = sharding, iterator, shares
        self._own_stream = False
        self.untrained_shares = 0

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return len(self._iterator)

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._end()
            raise
        share = self.shares.handed_out.popleft() if self.shares.handed_out else None
        if share is not None and not self._own_stream:
            self._own_stream = True
            self._sharding.streams.split()
        self._sharding.fetched(self, share)
        return batch

    def rest(self) -> None:
        """Its loop is over, but the cell keeps it, as after `next(batches)`. What follows is not split."""
        if self._own_stream and not self.untrained_shares:
            self.shares.splitting = False
            self._end()

    def _end(self) -> None:
        if self._own_stream:
            self._own_stream = False
            self._sharding.streams.rejoin()
            if self.untrained_shares > 2:  # a loop may fetch a batch ahead, and one more before it breaks
                self._sharding.warn_partial()

    __del__ = _end


class Sharding(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.streams = Streams(dist.get_rank(), run.backend)
        self._own_rows = self._whole_rows = 0.0  # of the batches that were split
        self.pass_starts = Event[[dict[str, Any]]]()  # before a loop's first batch, with its variables
        self._twins: weakref.WeakKeyDictionary[DataLoader[Any], Any] = weakref.WeakKeyDictionary()
        self._split_passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._fetched_from: weakref.WeakSet[Pass] = weakref.WeakSet()  # since the last backward pass
        # A pass that is not split yet moves from the first to the second with a backward pass.
        self._candidate: weakref.ref[Pass] | None = None
        self._fed_backward: weakref.ref[Pass] | None = None
        self.share: Share | None = None  # of the batch that is being trained on
        self._obstacle = ""
        self.has_own_sampler = self._own_pass_untrained = self._trained = False
        run.events.model.listen(self._new_model)
        run.events.forward.listen(self._forward)
        run.events.backward.listen(self._backward)
        run.events.update.listen(self._update)

    @instead_of(DataLoader, "__iter__")
    def _start(self, start: Callable[[Any], Any], loader: Any) -> Any:
        caller = caller_in(self.run.cell.variables())
        if caller is not None and torch.is_grad_enabled():
            self.pass_starts({**caller.f_globals, **caller.f_locals})
        if isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler):
            if self._own_pass_untrained:
                self.warn_partial()
            self.has_own_sampler = self._own_pass_untrained = True
            return start(loader)
        trains = torch.is_grad_enabled() and caller is not None and is_training_loop(caller)
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            stream = isinstance(loader.dataset, IterableDataset)
            self._obstacle = "reads an IterableDataset" if stream else "has batch_size=None"
            if trains:
                self._warn_unsharded()
            return start(loader)
        twin = self._twins.get(loader) or self._twin_of(loader)
        twin.batch_sampler.splitting = trains
        twin.batch_sampler.handed_out.clear()
        with self.streams.in_common():
            return Pass(self, start(twin), twin.batch_sampler)

    def _twin_of(self, loader: Any) -> Any:
        """The user's loader is never changed."""
        twin = copy.copy(loader)
        vars(twin)["batch_sampler"] = Shares(loader.batch_sampler, self.streams)
        if loader.persistent_workers:
            self._twins[loader] = twin
        return twin

    def fetched(self, source: Pass, share: Share | None) -> None:
        self._candidate = weakref.ref(source) if torch.is_grad_enabled() else None
        if source.shares.splitting or share is not None:
            self.share = share
        if share is None:
            return
        self._own_rows += share.rows
        self._whole_rows += share.rows * dist.get_world_size() / share.weight
        self._split_passes.add(source)
        self._fetched_from.add(source)
        source.untrained_shares += 1

    def between_statements(self) -> None:
        """No loop runs now, so seeds, splits and shuffles must again be the same on every rank."""
        for source in list(self._split_passes):
            source.rest()

    def _new_model(self, module: torch.nn.Module, model: Any) -> None:
        if has_lazy_weights(module):
            self.run.around_outermost.add(self._first_lazy_call)

    def _first_lazy_call(self, module: torch.nn.Module, args: Any, kwargs: Any, proceed: Proceed) -> Any:
        """It draws the initial weights, which must be the same on every rank."""
        self.run.around_outermost.discard(self._first_lazy_call)
        with self.streams.in_common():
            return proceed(module, args, kwargs)

    def _forward(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if not (torch.is_grad_enabled() or module.training):
            self._candidate = None

    def _backward(self, call: BackwardCall) -> None:
        for source in self._fetched_from:
            source.untrained_shares = 0
        self._fetched_from.clear()
        if not call.accumulate_grad:
            return
        self._trained, self._own_pass_untrained = True, False
        self._fed_backward = self._candidate

    def _update(self, optimizer: Any) -> None:
        if self._fed_backward and (source := self._fed_backward()):
            source.shares.splitting = True

    def warn_partial(self) -> None:
        self.run.findings.warn(
            "partial-evaluation",
            "A loop that does not train read only this rank's share of its data, so its results cover part "
            "of it. Give that loop a plain DataLoader and a `for` of its own, under torch.no_grad().",
        )

    def _warn_unsharded(self) -> None:
        cause = f"The DataLoader {self._obstacle}" if self._obstacle else "No DataLoader's batches were split"
        self.run.findings.warn(
            "data-not-sharded",
            f"{cause}, so every process does the same work and nothing is gained. Train with `for batch in "
            "loader` over a map-style Dataset, with at least one row for each process in a batch.",
        )

    def revise(self, fields: dict[str, Any]) -> None:
        """The rates were measured on this rank's share, and are to cover the whole batch."""
        if not (self._own_rows or self.has_own_sampler):
            return
        factor = self._whole_rows / self._own_rows if self._own_rows else dist.get_world_size()
        if fields.get("samples_per_second"):
            fields["samples_per_second"] *= factor
        if (times := self.run.details.get("time", {})).get("tokens_per_second"):
            times["tokens_per_second"] *= factor

    def conclude(self, error: BaseException | None) -> None:
        findings = self.run.findings
        if self._own_pass_untrained and error is None:
            self.warn_partial()
        if self._own_rows:
            findings.note(
                "batches-split",
                f"Each training batch was split over {dist.get_world_size()} processes, so a loss or an "
                "accuracy summed in the training loop covers rank 0's share. For figures on all the data, "
                "use an evaluation loop, which is not split.",
            )
        elif error is None and self._trained and not self.has_own_sampler:
            self._warn_unsharded()
        elif error is None and not self._trained:
            findings.warn(
                "nothing-to-share",
                "The cell trains nothing, so every process did the same work. Leave out --nproc.",
            )

"""Threads that were running before the cell, such as a demo server or another training job, are left alone."""

import threading
from collections.abc import Iterable

from torch import Tensor

from amp_nb.core.context import Context


def on_older_thread(run: Context) -> bool:
    if threading.get_ident() == run.thread:
        return False
    thread = threading.current_thread()
    # Python names those that it did not start Dummy. They include autograd's own, which serve every thread.
    return thread in run.older_threads and not thread.name.startswith("Dummy-")


def are_the_cells(run: Context, weights: Iterable[Tensor]) -> bool:
    """Whether any belongs to a model that the cell has called. A pool's thread may be finishing its step."""
    known = {id(each) for model in run.models.with_weights() for each in model.parameters()}
    return not known.isdisjoint(map(id, weights))

"""How much a graph keeps for its backward pass. Unlike a trace, this works on XLA and in compiled code."""

from torch import Tensor, nn

from amp_nb.compat.autograd import BackwardCall, saved_tensors, walk
from amp_nb.compat.tensors import storage_of


def bytes_saved_for(call: BackwardCall) -> int:
    """Without the weights. The caller rules out saved-tensor hooks, which this would run."""
    graph = walk(call.roots())
    saved = [tensor for node in graph.nodes for tensor in saved_tensors(node)]
    sizes = dict(map(_buffer, saved))
    for leaf in graph.leaves:
        if isinstance(leaf, nn.Parameter):
            sizes.pop(_buffer(leaf)[0], None)
    return sum(sizes.values())


def _buffer(tensor: Tensor) -> tuple[int, int]:
    """An identity and a size in bytes, shared by the views of one buffer."""
    storage = storage_of(tensor)
    if storage is None:
        return id(tensor), tensor.numel() * tensor.element_size()
    return storage.data_ptr(), storage.nbytes()

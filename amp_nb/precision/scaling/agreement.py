"""What the scaler asks of other processes. `engine/peers.py` answers it under torch.distributed."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from amp_nb.compat.autograd import BackwardCall, Graph


class Peers:
    """The other processes that train the same model. By default there are none."""

    alone = True

    def largest(self, value: float) -> float:
        """The largest of the values that the processes give, or infinity if any is not finite."""
        return value

    def during(self, call: BackwardCall, graph: Graph) -> AbstractContextManager[None]:
        """Around one pass. Who takes part, and so `alone` and the scale in use, can differ by pass."""
        return nullcontext()

    def any_overflow(self, found: bool) -> bool:
        """Whether this pass overflowed in any process."""
        return found

    def receivers(self, leaves: list[Tensor]) -> list[Tensor]:
        """The tensors whose `.grad` a pass with these leaves fills."""
        return leaves

"""What the two parts that convert weights share: stepping them, lending them to torch, and bringing them back."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.compat.tensors import is_dense
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.precision.weights.ledger import Converted, Ledger
from amp_nb.precision.weights.small_updates import SmallUpdates
from amp_nb.precision.weights.stepping import Stepping
from amp_nb.spec.errors import AmpError
from amp_nb.state.containers import HALVES, short_name
from amp_nb.state.optimizer_state import weights_of

# Each run of a model rounds with other random numbers, or the same weights would always be rounded down.
_RUNS_OF: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def is_plain(tensor: Tensor) -> bool:
    """Not quantized, sharded, lazy or offloaded."""
    return is_dense(tensor) and tensor.is_leaf and not tensor.is_meta and not tensor.is_inference()


class Weights(Part):
    """A model is converted as it is called. Whatever the cell then does to its weights makes it unready again."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.ledger = run.shared(Ledger)
        self.stepping = Stepping(run, self.ledger)
        self.ready: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self.has_new_layers = self.has_trained = False
        self._small_updates = SmallUpdates(run)

    def _listen_to_steps(self) -> None:
        """Not in the constructor: stepping in groups has to come after every monitor has looked."""
        self.run.events.weights_changing.listen(self._update, Phase.PREPARE)
        self.run.events.weights_changing.listen(self.stepping.step_in_groups)
        self.run.events.forward.listen(self.stepping.take_back, Phase.SAVE)  # from a step that raised
        self.run.events.update_done.listen(self.stepping.take_back, Phase.PREPARE)

    def _adopt(self, tensors: Iterable[Tensor]) -> None:
        """Take in the layers that the cell has added, if any of these tensors may belong to one."""
        known = self.ledger.converted
        if self.has_new_layers and any(
            id(x) not in known and x.data.dtype == self.run.dtype for x in tensors
        ):
            self.ledger.adopt_new_layers()

    def _concerns(self, optimizer: Optimizer) -> list[Tensor]:
        known = self.ledger.converted
        return [x for x in weights_of(optimizer) if id(x) in known or (x.dtype in HALVES and is_plain(x))]

    def _update(self, optimizer: Optimizer) -> None:
        ledger, weights = self.ledger, self._concerns(optimizer)
        self.stepping.take_back()
        if not weights:
            return
        self._adopt(weights)
        for weight in weights:
            entry = ledger.converted.get(id(weight))
            if entry is None or entry.held != weight.dtype:
                ledger.add(None, "", weight, weight.dtype)
        self._note_training([each for each in weights if each.grad is not None])
        home = ledger.converted[id(weights[0])].home
        self.stepping.prepare(optimizer, weights, self._small_updates.method(optimizer, weights, home))

    def _note_training(self, weights: list[Tensor]) -> None:
        for entry in self.ledger.entries_of(weights):
            entry.is_trained = True
        if not self.has_trained:
            self.has_trained = True
            for model in self.run.models.with_weights()[:1]:
                self.ledger.rounding.seed = _RUNS_OF[model] = _RUNS_OF.get(model, 0) + 1

    def lend(self, tensors: list[Tensor]) -> list[Converted]:
        """Give these tensors the user's dtype, unless that would round away what they have learnt in fp32."""
        self.stepping.take_back()
        self._adopt(tensors)
        entries = self.ledger.entries_of(tensors)
        entries = [x for x in entries if not x.is_trained or x.held.itemsize <= x.home.itemsize]
        self.ledger.give_back(entries)
        self.ready.clear()
        return entries

    def about_to_load(self, module: nn.Module, checkpoint: object) -> None:
        """torch rounds what it loads to the weights' dtype, so a checkpoint goes into the user's."""
        self.lend([*module.parameters(), *module.buffers()])

    def about_to_save(self, tensors: Iterable[Tensor]) -> None:
        """The cell puts these tensors into a checkpoint."""

    def about_to_cast(self, module: nn.Module) -> None:
        """The cell gives this module another dtype itself, which it then keeps."""
        self.lend(tensors := [*module.parameters(), *module.buffers()])
        self.ledger.homes.pop(module, None)
        for tensor in tensors:
            self.ledger.converted.pop(id(tensor), None)

    def hand_over(self) -> None:
        ledger, stepping = self.ledger, self.stepping
        stepping.take_back()
        if self.ready:  # emptying a weak dictionary is slow even when it is empty
            self.ready.clear()
        if not ledger.converted and not stepping.optimizers:
            return
        if self.has_new_layers:
            ledger.adopt_new_layers()
        entries, fits = list(ledger.converted.values()), True
        try:
            ledger.give_back(entries)
            stepping.match_states()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fits = False
        # Half a model in each dtype could not run, so all of it goes back to how the cell had it.
        if not fits:
            stepping.narrow_states({id(each.tensor()): each.held for each in entries})
            ledger.convert_again(entries)
            stepping.match_states()
        for each in (stepping.optimizers, ledger.converted, ledger.homes):
            each.clear()
        if not fits:
            raise AmpError(self._what_stayed(entries))

    def restore(self) -> None:
        self.hand_over()

    def _what_stayed(self, entries: list[Converted]) -> str:
        changed = next((each for each in entries if each.home != each.held), entries[0])
        home, held = short_name(changed.home), short_name(changed.held)
        return (
            f"There is no room to convert the weights back to {home}. Nothing that was "
            f"learnt is lost: the weights and their gradients all stay in {held}, and the optimizer still fits "
            f"them. Go on training under %%amp {self.run.plan.precision}, or save model.state_dict(). To get "
            f"{home} back, delete the optimizer, call model.zero_grad(), and then model.to({changed.home})."
        )

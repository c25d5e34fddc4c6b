"""What the two parts that convert weights share: stepping them, lending them to torch, and bringing them back."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.precision.weights.ledger import Converted, Ledger
from amp_nb.precision.weights.small_updates import in_process_group, loses_updates, report_cure
from amp_nb.precision.weights.stepping import Method, Stepping
from amp_nb.spec.errors import AmpError
from amp_nb.state.containers import short_name

_CHECK_EVERY = 64  # steps; a schedule may lower the learning rate at any time
# Each run of a model rounds with other random numbers, or the same weights would always be rounded down.
_RUNS_OF: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class Weights(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.ledger = Ledger(run)
        self.stepping = Stepping(run, self.ledger)
        self.has_trained = False
        # The optimizers whose small updates would be lost, and how they step instead.
        self._cured: weakref.WeakKeyDictionary[Optimizer, Method] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    def _listen_to_steps(self) -> None:
        """Not in the constructor: stepping in groups has to come after every monitor has looked."""
        self.run.events.update.listen(self.stepping.step_in_groups)
        self.run.events.update_done.listen(self.stepping.take_back, Phase.PREPARE)

    def _note_step(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        self._note_training(weights)

    def _note_training(self, weights: list[Tensor]) -> None:
        for entry in self.ledger.entries_of(weights):
            entry.is_trained = self.run.plan.request.heal
        if not self.has_trained:
            self.has_trained = True
            for model in self.run.models.with_weights()[:1]:
                self.ledger.rounding.seed = _RUNS_OF[model] = _RUNS_OF.get(model, 0) + 1

    def _needs_cure(self, optimizer: Optimizer, weights: list[Tensor]) -> bool:
        """Looks at steps 1, 2, 4, 8 and so on, and then regularly, as each look waits for the device."""
        run = self.run
        count = self._steps[optimizer]
        is_due = count % _CHECK_EVERY == 0 or count.bit_count() == 1
        if not is_due or not run.plan.request.heal or isinstance(optimizer, torch.optim.LBFGS):
            return False
        if in_process_group() or run.backend.busy_capturing():
            return False
        with run.working():
            return loses_updates(optimizer, weights)

    def _report_cure(self, optimizer: Optimizer, weight: Tensor, dtype: torch.dtype, change: str) -> None:
        report_cure(self.run, weight, dtype, change, self._steps[optimizer])

    def _lent(self, entries: list[Converted]) -> list[Converted]:
        """Those that `unconverted` converts back."""
        return entries

    def _convert_again(self, entries: list[Converted]) -> None:
        raise NotImplementedError

    @contextmanager
    def unconverted(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """These tensors have the user's dtype inside the block."""
        self.stepping.take_back()
        tensors = list(tensors)
        self.ledger.adopt(tensors)
        entries = self._lent(self.ledger.entries_of(tensors))
        try:
            self.ledger.give_back(entries)
            yield
        finally:
            self._convert_again(entries)

    def about_to_load(self, module: nn.Module, checkpoint: object) -> None:
        """The cell calls `load_state_dict`."""

    @contextmanager
    def being_saved(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """The cell puts these tensors into a checkpoint."""
        yield

    @contextmanager
    def being_cast(self, module: nn.Module) -> Iterator[None]:
        """The cell gives this module another dtype itself, which it then keeps."""
        yield
        self.ledger.keep_as_they_are(module)

    def hand_over(self) -> None:
        self._convert_back()

    def restore(self) -> None:
        self._convert_back()

    def _convert_back(self) -> None:
        ledger, stepping = self.ledger, self.stepping
        stepping.take_back()
        if not ledger.converted and not stepping.optimizers:
            return ledger.clear()
        ledger.adopt_new_layers()
        entries = list(ledger.converted.values())
        fits = self._try_converting_back(entries)
        if not fits:
            self._stay_converted(entries)
        stepping.optimizers.clear()
        ledger.clear()
        if not fits:
            raise AmpError(self._what_stayed(entries))

    def _try_converting_back(self, entries: list[Converted]) -> bool:
        try:
            self.ledger.convert_back(entries)
            self.stepping.match_states()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _stay_converted(self, entries: list[Converted]) -> None:
        """Half a model in each dtype could not run, so all of it goes back to how the cell had it."""
        self.stepping.narrow_states({id(each.tensor()): each.held for each in entries})
        self.ledger.convert_again(entries)
        self.stepping.match_states()

    def _what_stayed(self, entries: list[Converted]) -> str:
        changed = next((each for each in entries if each.home != each.held), entries[0])
        home, held = short_name(changed.home), short_name(changed.held)
        return (
            f"There is no room to convert the weights back to {home}. Nothing that was "
            f"learnt is lost: the weights and their gradients all stay in {held}, and the optimizer still fits "
            f"them. Go on training under %%amp {self.run.plan.precision}, or save model.state_dict(). To get "
            f"{home} back, delete the optimizer, call model.zero_grad(), and then model.to({changed.home})."
        )

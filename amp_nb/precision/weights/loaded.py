"""Weights that the user loaded in 16 bits, under a precision that does not convert weights itself.

Under fp16, a bf16 checkpoint's frozen weights become fp16 at the model's first call. Left in bf16, autocast would
cast them in every step and keep each copy for the backward pass. Weights that train become fp32, as in any mixed
precision. Under the other precisions the model computes as it was loaded, and only its optimizer steps change.
"""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.distributed import has_group
from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.compat.modules import weights_in
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.precision.frameworks import overrules_plan
from amp_nb.precision.weights.layers import Layers
from amp_nb.precision.weights.ledger import Converted, Slot, slots_of
from amp_nb.precision.weights.part import Weights, is_plain
from amp_nb.precision.weights.patches import Loads, WeightCalls
from amp_nb.precision.weights.small_updates import has_room, may_cure
from amp_nb.state.containers import HALVES
from amp_nb.state.models import Model

_SMALL = 2**14  # values; such a tensor can be fp32 if fp16 does not suit it
_PIECES = 256  # of a model, so that looking at one takes well under 1% of its memory


class _Prepared(NamedTuple):
    """How a model was called when it was last converted."""

    casts: bool  # the plan's autocast applied, and no block of the user's
    device: torch.device
    frozen: list[Converted]  # the weights that would have to be converted anew in order to train


class LoadedWeights(Weights):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._computes_in_fp16 = run.dtype is torch.float16
        self._stack: ExitStack | None = None  # until the patches are needed, which most runs never do
        self._wide: weakref.WeakSet[nn.Module | Optimizer] = weakref.WeakSet()  # with no 16-bit weight
        self._layers = Layers(run)
        self._saved: list[Converted] = []
        self._is_needed = False  # until then it stops listening, so that an fp32 model's steps cost nothing
        run.events.model.listen(self._new_model)
        run.events.weights_changing.listen(self._update, Phase.PREPARE)

    def install(self, stack: ExitStack) -> None:
        self._stack = stack
        if self.ledger.converted:  # a run inside this one has ended
            self._patch()
        elif self._computes_in_fp16:  # a run resumes before its model's first call
            Loads(self).install_patches(stack)

    def _patch(self) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            WeightCalls(self).install_patches(stack)
            self._is_needed = True
            self._listen_to_steps()

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights and self.run.plan.autocast:
            self.run.events.forward.listen(self._forward, Phase.PREPARE)

    def _forward(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if model in self._wide or under_torch_func():
            return
        last: _Prepared | None = self.ready.get(model)
        # Once the user's block has won it stays so, as converting at every call would be slow.
        casts = not overrules_plan(self.run, model) and (last is None or last.casts)
        is_same = last is not None and (last.casts, last.device) == (casts, next(model.parameters()).device)
        frozen = (each.tensor() for each in last.frozen) if last and torch.is_grad_enabled() else ()
        if not is_same or any(weight is not None and weight.requires_grad for weight in frozen):
            self._prepare(model, casts, torch.is_grad_enabled())

    def _prepare(self, model: nn.Module, casts: bool, builds_graph: bool) -> None:
        run, ledger = self.run, self.ledger
        if not any(
            x.dtype in HALVES or hasattr(x, "quant_state") or id(x) in ledger.converted
            for x in weights_in(model)
        ):
            self._wide.add(model)
            if not self._is_needed:
                run.events.forward.discard(self._forward)
            return
        slots = slots_of(modules := list(model.modules()))
        weights = [tensor for *_, tensor in slots if isinstance(tensor, nn.Parameter)]
        self._patch()
        self._adopt(weights)
        here = [slot for slot in slots if casts and slot[2].device.type == run.plan.device]
        if len(here) < len(slots):  # the others compute in the dtype that they were loaded in
            ledger.give_back(ledger.entries_of({x for *_, x in slots} - {x for *_, x in here}))
            self.stepping.match_states()
        try:
            if self._computes_in_fp16:
                with ledger.changing(modules):
                    self._convert([x for x in here if x[2].dtype in HALVES and is_plain(x[2])], builds_graph)
        except RuntimeError as error:  # autocast can still cast what is left
            if not is_out_of_memory(error):
                raise
        entries = ledger.entries_of(weights)
        if any(each.remainder is not None for each in entries):
            ledger.homes[model] = torch.bfloat16
            run.facts["Weights"] = "bf16 checkpoint, held in fp16 while the cell runs"
        self._layers.adapt(modules, any(x.dtype in HALVES and x.dtype is not run.dtype for x in weights))
        frozen = [x for x in entries if x.held is torch.float16 and not x.is_trained]
        self.ready[model] = _Prepared(casts, next(model.parameters()).device, frozen)

    def _convert(self, slots: list[Slot], builds_graph: bool) -> None:
        ledger, may_train = self.ledger, builds_graph or has_group()
        has_trained = {x.tensor() for x in ledger.converted.values() if x.is_trained}
        trainable = {x for *_, x in slots if x.requires_grad and (may_train or x in has_trained)}
        widens = bool(trainable) and may_cure(self.run) and has_room(self.run, list(trainable))
        piece = sum(tensor.numel() for *_, tensor in slots) // _PIECES
        for slot in slots:
            module, _, tensor = slot
            # A normalisation layer's weights and statistics must have one dtype.
            if trainable.isdisjoint(
                module.parameters() if isinstance(module, NORMALISATION_LAYERS) else [tensor]
            ):
                self._convert_frozen(slot, piece)
            elif tensor not in has_trained:
                # With no room it trains as it was loaded, since fp16 could not hold its gradient.
                known = ledger.converted.get(id(tensor))
                ledger.hold(slot, torch.float32 if widens else known.home if known else tensor.dtype)
                self._note_training([tensor])  # perhaps by hand, with no optimizer

    def _convert_frozen(self, slot: Slot, piece: int = 0) -> None:
        (module, _, tensor), ledger = slot, self.ledger
        if tensor.dtype not in HALVES:
            return  # a tied weight, met for the second time
        is_small = tensor.numel() <= _SMALL
        if isinstance(module, NORMALISATION_LAYERS) and is_small:
            ledger.hold(slot, torch.float32)  # it then takes inputs of any dtype
        elif tensor.dtype is torch.float16:
            ledger.hold(slot, torch.float16)
        elif not ledger.hold_in_fp16(slot, piece) and is_small:
            ledger.hold(slot, torch.float32)

    def _update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._wide and self._concerns(optimizer):
            was_listening = self._is_needed
            self._patch()
            super()._update(optimizer)
            if not was_listening:  # an event under way does not call a new listener
                self.stepping.step_in_groups(optimizer)
        elif optimizer not in self._wide:
            self._wide.add(optimizer)
        elif not self._is_needed:  # by an optimizer's second step, any others have had their first
            self.run.events.weights_changing.discard(self._update)

    def about_to_load(self, module: nn.Module, checkpoint: object) -> None:
        """Weights that trained in fp32 were saved so, and must not be rounded on their way back."""
        if self._computes_in_fp16 and isinstance(checkpoint, Mapping) and not self.run.own_work:
            narrow = (name for name, x in module.named_parameters() if x.requires_grad and x.dtype in HALVES)
            if any(getattr(checkpoint.get(name), "dtype", None) is torch.float32 for name in narrow):
                self._prepare(module, casts=True, builds_graph=True)
        super().about_to_load(module, checkpoint)

    def about_to_save(self, tensors: Iterable[Tensor]) -> None:
        """Frozen weights are saved as they were loaded. A master copy is left alone."""
        known = self.ledger.converted
        converted = [x for x in tensors if id(x) in known and known[id(x)].held != known[id(x)].home]
        if converted and THREAD.where != INSIDE and not self.run.own_work:
            self._saved += self.lend(converted)
            self.run.events.backward.listen(self._convert_saved, Phase.PREPARE)

    def _convert_saved(self, *_: object) -> None:
        """The model's next call converts them again, but a backward pass may come before it."""
        saved, self._saved = self._saved, []
        self.run.events.backward.discard(self._convert_saved)
        with self.ledger.changing(each.owner() for each in saved):
            for entry in saved:
                module, tensor = entry.owner(), entry.tensor()
                if module is not None and tensor is not None and id(tensor) not in self.ledger.converted:
                    self._convert_frozen((module, entry.name, tensor))

    def about_to_cast(self, module: nn.Module) -> None:
        super().about_to_cast(module)
        self._wide.clear()

    def hand_over(self) -> None:
        self._saved.clear()
        super().hand_over()

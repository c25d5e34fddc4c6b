"""Weights that the user loaded in 16 bits, under a precision that does not convert weights itself.

Under fp16, a bf16 checkpoint's frozen weights become fp16 at the model's first call. Left in bf16, autocast would
cast them in every step and keep each copy for the backward pass. Weights that train become fp32, as in any mixed
precision. Under the other precisions the model computes as it was loaded, and only its optimizer steps change.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.precision.frameworks import overrules_plan
from amp_nb.precision.weights.layers import Layers
from amp_nb.precision.weights.ledger import Converted, own_tensors, reflatten, tensors_of
from amp_nb.precision.weights.part import Weights
from amp_nb.precision.weights.patches import LOAD_WEIGHTS, PATCHES, library_patches
from amp_nb.precision.weights.small_updates import MASTER, STOCHASTIC, has_room, in_process_group
from amp_nb.precision.weights.stepping import Method, can_step_in_groups
from amp_nb.state.containers import HALVES
from amp_nb.state.models import Model
from amp_nb.state.optimizer_state import weights_of

_SMALL = 2**14  # values; such a tensor can be fp32 if fp16 does not suit it
Mode = tuple[
    bool, bool
]  # of a call: whether the plan's autocast applies to it, and whether it builds a graph


def _is_plain(tensor: Tensor) -> bool:
    """Not quantized, sharded, lazy or offloaded."""
    is_ordinary = type(tensor) in (nn.Parameter, Tensor) and tensor.layout is torch.strided
    return is_ordinary and tensor.is_leaf and not tensor.is_meta and not tensor.is_inference()


class LoadedWeights(Weights):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._computes_in_fp16 = run.dtype is torch.float16
        self._stack: ExitStack | None = None  # until the patches are needed, which most runs never do
        self._wide: weakref.WeakSet[nn.Module | Optimizer] = weakref.WeakSet()  # with no 16-bit weight
        self._modes: weakref.WeakKeyDictionary[nn.Module, Mode] = weakref.WeakKeyDictionary()
        self._layers = Layers(run)
        self._lent_entries: list[Converted] = []
        self._reported: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_needed = False  # until then it stops listening, so that an fp32 model's steps cost nothing
        run.events.model.listen(self._new_model)
        run.events.update.listen(self._update, Phase.PREPARE)

    def install(self, stack: ExitStack) -> None:
        self._stack = stack
        if self.ledger.converted:  # a run inside this one has ended
            self._patch()
        elif self._computes_in_fp16:  # a run resumes before its model's first call
            LOAD_WEIGHTS.install(stack, self)

    def _patch(self) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            for patch in (*PATCHES, *library_patches()):
                patch.install(stack, self)
            self._is_needed = True
            self.run.events.update.listen(self._update, Phase.PREPARE)
            self._listen_to_steps()

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self.run.events.forward.listen(self._forward, Phase.PREPARE)

    def _forward(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if model in self._wide or self.run.own_work:
            return
        self.stepping.take_back()
        self._take_lent_back()
        before = self._modes.get(model)
        if before is None and not self._has_16_bits(model):
            self._wide.add(model)
            if not self._is_needed:
                self.run.events.forward.discard(self._forward)
            return
        if not self.run.plan.autocast or under_torch_func():
            self._patch()
            self._modes[model] = False, False
            return
        applies, builds_graph = not overrules_plan(self.run, model), torch.is_grad_enabled()
        if before is not None:  # each changes once only, as converting at every call would be slow
            applies, builds_graph = applies and before[0], builds_graph or before[1]
        if (applies, builds_graph) != before:
            self._patch()
            self._prepare(model, applies, builds_graph)
            self._modes[model] = applies, builds_graph

    def about_to_load(self, module: nn.Module, checkpoint: object) -> None:
        """Weights that trained in fp32 were saved so, and must not be rounded on their way back."""
        if not (self._computes_in_fp16 and isinstance(checkpoint, Mapping)) or self.run.own_work:
            return
        for name, weight in module.named_parameters():
            is_wide = getattr(checkpoint.get(name), "dtype", None) is torch.float32
            if is_wide and weight.requires_grad and weight.dtype in HALVES:
                self._patch()
                return self._prepare(module, applies=True, builds_graph=True)

    def _has_16_bits(self, model: nn.Module) -> bool:
        weights = list(model.parameters())
        found = any(each.dtype in HALVES or hasattr(each, "quant_state") for each in weights)
        return found or bool(self.ledger.entries_of(weights))

    def _prepare(self, model: nn.Module, applies: bool, builds_graph: bool) -> None:
        run, ledger = self.run, self.ledger
        ledger.adopt(tensors_of(model))
        if not applies:
            ledger.give_back(ledger.entries_of(tensors_of(model)))
            self.stepping.match_states()
        elif self._computes_in_fp16:
            try:
                with run.working(), torch.inference_mode(False):
                    self._convert(model, builds_graph)
            except (RuntimeError, MemoryError) as error:  # autocast can still cast what is left
                if not is_out_of_memory(error):
                    raise
            reflatten(model.modules())
            self._note_conversion(model)
        self._layers.adapt(model)

    def _convert(self, model: nn.Module, builds_graph: bool) -> None:
        found = [
            (module, name, tensor)
            for module in model.modules()
            for name, tensor in own_tensors(module).items()
            if tensor.dtype in HALVES and tensor.device.type == self.run.plan.device and _is_plain(tensor)
        ]
        may_train = builds_graph or in_process_group()
        trainable = {id(tensor): tensor for *_, tensor in found if may_train and tensor.requires_grad}
        widens = self.run.plan.request.heal and not in_process_group()
        widens = widens and has_room(self.run, list(trainable.values()))
        for module, name, tensor in found:
            # A normalisation layer's weights and statistics must have one dtype.
            group = module.parameters() if isinstance(module, NORMALISATION_LAYERS) else [tensor]
            if not any(id(each) in trainable for each in group):
                self._convert_frozen(module, name, tensor)
            elif widens:
                self.ledger.hold(module, name, tensor, torch.float32)
                self._note_training([tensor])  # perhaps by hand, with no optimizer
            else:  # it trains as it was loaded: fp16 could not hold its gradient
                self.ledger.give_back(self.ledger.entries_of([tensor]))

    def _convert_frozen(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        ledger, is_small = self.ledger, tensor.numel() <= _SMALL
        if tensor.dtype not in HALVES:
            return  # a tied weight, met for the second time
        if isinstance(module, NORMALISATION_LAYERS) and is_small:
            ledger.hold(module, name, tensor, torch.float32)  # it then takes inputs of any dtype
        elif tensor.dtype is torch.float16:  # listed, so that it is not taken for a new layer
            ledger.hold(module, name, tensor, torch.float16)
        elif not ledger.hold_in_fp16(module, name, tensor) and is_small:
            ledger.hold(module, name, tensor, torch.float32)

    def _note_conversion(self, model: nn.Module) -> None:
        entries = self.ledger.entries_of(model.parameters())
        self.run.converted_weights |= any(each.held != each.home for each in entries)
        if any(each.remainder is not None for each in entries):
            self.ledger.note_home(model)
            self.run.facts["Weights"] = "bf16 checkpoint, held in fp16 while the cell runs"

    def _update(self, optimizer: Optimizer) -> None:
        if optimizer in self._wide:
            if not self._is_needed:  # by an optimizer's second step, any others have had their first
                self.run.events.update.discard(self._update)
            return
        run, ledger = self.run, self.ledger
        self.stepping.take_back()
        weights = [x for x in weights_of(optimizer) if x.dtype in HALVES or id(x) in ledger.converted]
        weights = list(filter(_is_plain, weights))
        if not weights:
            self._wide.add(optimizer)
        if not weights or run.skip_update:
            return
        self._patch()
        ledger.adopt(weights)
        self._take_in(weights)
        self._note_step(optimizer, weights)
        if optimizer not in self._reported:
            self._report_widened(optimizer, weights)
        self.stepping.prepare(optimizer, weights, self._method(optimizer, weights))

    def _take_in(self, weights: list[Tensor]) -> None:
        ledger = self.ledger
        for weight in weights:
            entry = ledger.converted.get(id(weight))
            if entry is None or entry.held != weight.dtype:
                ledger.add(None, "", weight, weight.dtype)
            elif weight.grad is not None and entry.remainder is not None:  # frozen when it was converted
                ledger.give_back([entry])
                ledger.add(entry.owner(), entry.name, weight, weight.dtype)
                self._modes.clear()

    def _report_widened(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        for weight in weights if self.run.plan.request.heal else ():
            if weight.dtype is torch.float32 and weight.grad is not None:
                self._reported.add(optimizer)
                return self._report_cure(optimizer, weight, self.ledger.converted[id(weight)].home, MASTER)

    def _method(self, optimizer: Optimizer, weights: list[Tensor]) -> Method:
        if optimizer in self._cured:
            return self._cured[optimizer]
        narrow = [each for each in weights if each.dtype in HALVES and each.grad is not None]
        if not narrow or not self._would_be_spoiled(optimizer, narrow):
            return Method.PLAIN
        if has_room(self.run, narrow):
            method, change = Method.MASTER, MASTER
        elif can_step_in_groups(optimizer):
            method, change = Method.STOCHASTIC_IN_GROUPS, STOCHASTIC
        else:
            return Method.PLAIN
        self._cured[optimizer] = method
        self._report_cure(optimizer, narrow[0], narrow[0].dtype, change)
        return method

    def _would_be_spoiled(self, optimizer: Optimizer, weights: list[Tensor]) -> bool:
        # Adam gives NaN in fp16 at any learning rate, and on XLA a look at the values would cost a graph.
        if self.run.plan.device == "xla" or any(each.dtype is torch.float16 for each in weights):
            return self.run.plan.request.heal and not in_process_group() and not isinstance(optimizer, LBFGS)
        return self._needs_cure(optimizer, weights)

    def _lent(self, entries: list[Converted]) -> list[Converted]:
        """A weight that trains in fp32 stays so, as rounding it would cost what it has just learnt."""
        return [each for each in entries if each.held in HALVES or not each.is_trained]

    def _convert_again(self, entries: list[Converted]) -> None:
        """Not before they are needed: the cell may be holding their old values, or about to load again."""
        self._lent_entries += entries
        self.run.events.backward.listen(self._take_lent_back, Phase.PREPARE)

    def _take_lent_back(self, *_: object) -> None:
        while self._lent_entries:
            entry = self._lent_entries.pop()
            module = entry.owner()
            for tensor in entry.tensors():
                if module is None or tensor.dtype != entry.home or not _is_plain(tensor):
                    continue
                with self.run.working(), torch.inference_mode(False):
                    if entry.remainder is None:
                        self.ledger.hold(module, entry.name, tensor, entry.held)
                    else:
                        self._convert_frozen(module, entry.name, tensor)
                    reflatten([module])

    @contextmanager
    def being_saved(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Frozen weights are saved as they were loaded. A master copy is left alone."""
        known = self.ledger.converted
        converted = [x for x in tensors if id(x) in known and known[id(x)].held != known[id(x)].home]
        with self.unconverted(converted) if converted and THREAD.where != INSIDE else nullcontext():
            yield

    @contextmanager
    def being_cast(self, module: nn.Module) -> Iterator[None]:
        with self.unconverted(tensors_of(module)):
            yield
        self.ledger.keep_as_they_are(module)
        self._modes.clear()
        self._wide.clear()

    def _convert_back(self) -> None:
        if self._modes:
            self._modes.clear()
        self._lent_entries.clear()
        super()._convert_back()

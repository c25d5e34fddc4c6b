"""Decides which calls are checkpointed: with --recompute, or once a forward pass has run out of memory."""

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import in_backward, may_be_recomputed, under_torch_func
from amp_nb.compat.features import Feature, moved
from amp_nb.compat.modules import has_hooks, has_lazy_weights
from amp_nb.compat.out_of_memory import out_of_memory_behind
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.spec.report import Cure
from amp_nb.speed.recompute.checkpointed import Block, Function, checkpointed
from amp_nb.state.blocks import Blocks, segments
from amp_nb.state.models import Model

ById = weakref.WeakValueDictionary[int, nn.Module]


class Recompute(Part):
    needs = (Feature.RECOMPUTE,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._repeated: ById = weakref.WeakValueDictionary()
        self._flat: ById = weakref.WeakValueDictionary()
        self._block_of: weakref.WeakKeyDictionary[nn.Module, Block] = weakref.WeakKeyDictionary()
        self._called: list[Block] = []
        # XLA's compiler would merge the two passes, and save nothing.
        self._is_on = run.plan.request.recompute and run.plan.device != "xla"
        if self._is_on:
            run.events.model.listen(self._new_model)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self._find_blocks(module)

    def _find_blocks(self, module: nn.Module) -> None:
        blocks = Blocks(module)
        self._repeated.update({id(each): each for each in blocks.repeated})
        self._flat.update({id(each): each for each in blocks.flat})
        if not blocks.repeated and not blocks.flat:
            return
        self._is_on = True
        self.run.around_every_module.add(self._call_block)
        if self._flat:  # innermost, since it takes the place of the Sequential's own forward
            self.run.around_every_module.add(self._call_in_segments, innermost=True)

    def _saves_activations(self) -> bool:
        """False too where the cell checkpoints or offloads them itself."""
        return torch.is_grad_enabled() and not (
            self.run.own_work or in_backward() or may_be_recomputed() or under_torch_func()
        )

    def _can_checkpoint(self, module: nn.Module) -> bool:
        # A lazy module's first call draws its weights, which a second call would not.
        return self._saves_activations() and not has_lazy_weights(module)

    def _call(
        self, name: str, modules: Sequence[nn.Module], function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if (block := self._block_of.get(modules[0])) is None:
            block = self._block_of[modules[0]] = Block(name)
            self._called.append(block)
        return checkpointed(self.run, block, modules, function, args, kwargs)

    def _call_block(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if id(module) not in self._repeated or not self._can_checkpoint(module):
            return proceed(module, args, kwargs)
        return self._call(type(module).__name__, [module], partial(proceed, module), args, kwargs)

    def _call_in_segments(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        is_plain_call = id(module) in self._flat and len(args) == 1 and "forward" not in vars(module)
        if not is_plain_call or has_hooks(module) or not self._can_checkpoint(module):
            return proceed(module, args, kwargs)
        for layers in segments(module):
            args = (self._call("segments of a Sequential", layers, partial(_in_turn, layers), args, {}),)
        return args[0]

    def could_help(self, model: nn.Module) -> bool:
        """For a call that has run out of memory."""
        if self._is_on or self.run.plan.device == "xla" or moved(Feature.RECOMPUTE):
            return False
        return self._saves_activations() and bool(Blocks(model).groups())

    def come_to_the_rescue(self, model: nn.Module) -> None:
        """The call is about to be made again."""
        run = self.run
        for each in run.models.with_weights():
            self._find_blocks(each)
        run.events.model.listen(self._new_model)
        run.events.mode(model)  # those that sample a model's first call saw only a part of it
        run.events.disturbed()
        name, reason = run.models.place(model).variable, "its forward pass ran out of memory"
        cure = Cure(name, "activations recomputed", run.steps + 1, "--recompute", reason)

        def fitted(*_: object) -> None:
            run.events.forward_done.discard(fitted)
            run.cures.append(cure)

        run.events.forward_done.listen(fitted)

    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        run.findings.withdraw("recompute-unused")
        kinds = Counter(each.name for each in self._called if each.was_recomputed)
        if kinds:
            run.facts["recomputed"] = ", ".join(f"{count} × {kind}" for kind, count in kinds.most_common())
        if out_of_memory_behind(error) or not kinds:
            run.cures[:] = [each for each in run.cures if each.option != "--recompute"]
        if block := next((each for each in self._called if each.obstacle), None):
            message = (
                f"{block.name} keeps its activations: it cannot be repeated exactly, as {block.obstacle}."
            )
            run.findings.note("recompute-declined", message)
        elif run.plan.request.recompute and not kinds and error is None:
            run.findings.note("recompute-unused", f"Nothing was recomputed: {self._obstacle()}")

    def _obstacle(self) -> str:
        if self.run.plan.device == "xla":
            return "on XLA that takes torch_xla.utils.checkpoint in the model's code. Leave out --recompute."
        if self._repeated or self._flat:
            return (
                "no block was called with gradients on, outside any checkpoint of the model's own. "
                "Leave out --recompute."
            )
        return (
            "the cell called no model with repeated blocks outside torch.compile. Leave out --recompute, "
            "or call torch.utils.checkpoint in the model's forward."
        )


def _in_turn(layers: Sequence[nn.Module], args: Args, kwargs: Kwargs) -> Any:
    value = args[0]
    for layer in layers:
        value = layer(value)
    return value

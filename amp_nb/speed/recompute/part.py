"""Decides which calls are checkpointed, and runs a forward pass again when it has run out of memory."""

import gc
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import in_backward, under_torch_func, version
from amp_nb.compat.dispatch import may_be_recomputed
from amp_nb.compat.features import Feature
from amp_nb.compat.module_contents import buffers_of, has_hooks
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.spec.report import Cure
from amp_nb.speed.recompute.checkpointed import checkpointed
from amp_nb.speed.recompute.earlier import Copier, EarlierBuffers, is_cache
from amp_nb.speed.recompute.repeating import OwnGenerators
from amp_nb.state.blocks import Blocks, segments
from amp_nb.state.models import Model
from amp_nb.state.random_state import RandomState
from amp_nb.state.small_batches import SmallBatches

ById = weakref.WeakValueDictionary[int, nn.Module]
COMPARED_STEPS = 2  # of each model, in which the two passes' results are compared
ALWAYS_READY_STEPS = 4  # until the optimizer has its state, and the activations have been measured


class Recompute(Part):
    needs = (Feature.RECOMPUTE,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._repeated: ById = weakref.WeakValueDictionary()
        self._flat: ById = weakref.WeakValueDictionary()
        # For each model that has blocks, by id, the modules in it that have buffers.
        self._with_buffers: dict[int, list[weakref.ref[nn.Module]]] = {}
        self._kinds: Counter[str] = Counter()
        self._used = False
        self._compares_until = 0
        self._small_batches = run.shared(SmallBatches)
        if run.plan.device == "xla":  # its compiler would merge the two passes, and save nothing
            return
        run.events.model.listen(self._new_model)
        if run.plan.request.recompute:
            self._switch_on()

    def _new_model(self, module: nn.Module, model: Model) -> None:
        self._with_buffers.pop(id(module), None)
        if not model.has_weights:
            return
        self._small_batches.forget()
        blocks = Blocks(module)
        self._repeated.update({id(each): each for each in blocks.repeated})
        self._flat.update({id(each): each for each in blocks.flat})
        if not blocks.repeated and not blocks.flat:
            return
        self.run.shared(OwnGenerators).add(module)
        self._kinds = Counter(type(each).__name__ for each in blocks.repeated)
        self._kinds["segments of a Sequential"] = sum(len(segments(each)) for each in blocks.flat)
        if self.run.recomputes:
            self._switch_on()
        else:
            self._with_buffers[id(module)] = [weakref.ref(x) for x in module.modules() if buffers_of(x)]
            self.run.around_outermost.add(self._with_second_try)

    def _switch_on(self) -> None:
        self.run.recomputes, self._compares_until = True, self.run.steps + COMPARED_STEPS
        self.run.around_outermost.discard(self._with_second_try)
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
        return self._saves_activations() and not any(map(nn.parameter.is_lazy, module.parameters()))

    def _compares(self) -> bool:
        return self.run.steps < self._compares_until and not self.run.backend.busy_capturing()

    def _call_block(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        __tracebackhide__ = True
        if id(module) not in self._repeated or not self._can_checkpoint(module):
            return proceed(module, args, kwargs)
        self._used = True
        return checkpointed(self.run, [module], partial(proceed, module), args, kwargs, self._compares())

    def _call_in_segments(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        __tracebackhide__ = True
        is_plain_call = id(module) in self._flat and len(args) == 1 and "forward" not in vars(module)
        if not is_plain_call or has_hooks(module) or not self._can_checkpoint(module):
            return proceed(module, args, kwargs)
        self._used = True
        for layers in segments(module):
            args = (checkpointed(self.run, layers, partial(_in_turn, layers), args, {}, self._compares()),)
        return args[0]

    def _with_second_try(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        __tracebackhide__ = True
        run, with_buffers = self.run, self._with_buffers.get(id(module))
        if run.steps >= ALWAYS_READY_STEPS and self._small_batches.include((args, kwargs)):
            return proceed(module, args, kwargs)  # getting ready would be a noticeable share of its time
        if with_buffers is None or not self._saves_activations() or not _may_run_twice(run):
            return proceed(module, args, kwargs)
        try:
            run.own_work = True
            start = _Start(run, [x for ref in with_buffers if (x := ref()) is not None], args, kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            start = None
        finally:
            run.own_work = False
        try:
            return proceed(module, args, kwargs)
        except Exception as error:
            if not is_out_of_memory(error) or start is None or start.inputs_changed():
                raise
        # Only here has the traceback let go of the first try's activations.
        with run.working():
            start.restore()
        gc.collect()
        run.backend.release_cached_memory()
        self._switch_on()
        run.events.mode(module)  # those that sample a model's first call saw only a part of it
        run.untimed = True
        reason = "its forward pass ran out of memory"
        name = run.models.place(module).variable
        output = proceed(module, args, kwargs)  # it is a cure only if this fits
        run.cures.append(Cure(name, "activations recomputed", run.steps + 1, "--recompute", reason))
        return output

    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        run.findings.withdraw("recompute-unused")
        if self._used:
            run.facts["recomputed"] = ", ".join(f"{n} × {kind}" for kind, n in self._kinds.most_common() if n)
        elif run.plan.request.recompute and error is None:
            run.findings.note("recompute-unused", f"Nothing was recomputed: {self._obstacle()}")

    def _obstacle(self) -> str:
        if self.run.plan.device == "xla":
            return "on XLA that takes torch_xla.utils.checkpoint in the model's code. Leave out --recompute."
        if self._kinds:
            return (
                "no block was called with gradients on, outside any checkpoint of the model's own. "
                "Leave out --recompute."
            )
        return (
            "the cell called no model with repeated blocks outside torch.compile. Leave out --recompute, "
            "or call torch.utils.checkpoint in the model's forward."
        )


def _in_turn(layers: Sequence[nn.Module], args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    value = args[0]
    for layer in layers:
        value = layer(value)
    return value


def _may_run_twice(run: Context) -> bool:
    """Not where the pass may talk to other processes, which would not be repeating it."""
    has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (has_peers and torch.distributed.get_world_size() > 1) and not run.backend.busy_capturing()


class _Start:
    """The state in which a model's forward pass began."""

    def __init__(self, run: Context, with_buffers: list[nn.Module], args: Args, kwargs: Kwargs) -> None:
        self._backend = run.backend
        self._random = RandomState.capture(run.backend, run.shared(OwnGenerators).for_call(args, kwargs))
        self._buffers = EarlierBuffers(with_buffers)
        self._versions: list[tuple[torch.Tensor, int]] = []
        copier = Copier(self._note_version)
        self._arguments = [(each, copier(each)) for each in (*args, *kwargs.values())]

    def _note_version(self, tensor: torch.Tensor) -> torch.Tensor:
        self._versions.append((tensor, version(tensor)))
        return tensor

    def inputs_changed(self) -> bool:
        return any(version(tensor) != earlier for tensor, earlier in self._versions)

    def restore(self) -> None:
        self._random.restore(self._backend)
        self._buffers.restore()
        for argument, earlier in self._arguments:
            if is_cache(argument):
                vars(argument).update(vars(earlier))
            elif type(argument) is list:
                argument[:] = earlier
            elif type(argument) is dict:
                argument.clear()
                argument.update(earlier)

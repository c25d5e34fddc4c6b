"""What the rule knows while a model runs: how this call of the model is treated, and each module's own call."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import in_custom_function
from amp_nb.compat.modules import has_weights
from amp_nb.compat.tensors import base_of
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.rule.table import Op
from amp_nb.state.containers import HALVES, holds_state, to_fp32

Function = Callable[..., Any]
Clean = dict[int, "weakref.ref[nn.Module]"]  # by id
RunOp = Callable[["Frame", Op, Function, Args, Kwargs], Any]


class Fp32(IntEnum):
    """How much of a module an option or a cure puts in fp32."""

    VALUES = 1  # as OWN_OPS, but its products with frozen weights are scaled into fp16's range
    OWN_OPS = 2
    WHOLE = 3


Choices = dict[nn.Module, Fp32]


@dataclass(slots=True, eq=False)
class Treatment:
    """It never changes for a module that has run under it, so a checkpoint recomputes what first ran."""

    device: str
    dtype: torch.dtype
    levels: Mapping[int, Fp32]  # by the id of a module's identity
    has_rule: bool
    run_op: RunOp
    clean: Clean = field(default_factory=dict)  # modules that used only listed ops, and are no longer watched
    candidates: list[nn.Module] = field(default_factory=list)  # which a later call in this pass may rule out
    learns: bool = False  # false for a replay or a recomputation
    is_replay: bool = False  # then it is shown every op, also where no rule applies
    compiles: bool = True  # if not, compiled modules run eagerly, and the rule reaches into them


class Origin(Enum):
    """Where a tensor's values come from. One with no origin may hold positions, times or labels."""

    ACTIVATION = auto()
    WEIGHTS = auto()
    CONSTANT = auto()  # it is new, and has neither a history nor a view


def _is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)  # the second test is slow


def widened(value: Any, args: Args, kwargs: Kwargs) -> Any:
    if type(value) is Tensor:
        return value.float() if value.dtype in HALVES else value
    # An argument such as a key-value cache is updated in place, so it must not be copied.
    return to_fp32(value, tuple(each for each in (*args, *kwargs.values()) if holds_state(each)))


class Frame:
    """One call of one module, without the calls of its children."""

    __slots__ = (
        "_began_in_function",
        "_origins",
        "has_scores",
        "level",
        "module",
        "reasons",
        "stays_watched",
        "treatment",
    )

    def __init__(self, treatment: Treatment, module: nn.Module | None, level: Fp32 | None = None) -> None:
        self.treatment, self.module, self.level = treatment, module, level  # no module, if it is not watched
        self.reasons: dict[str, None] = {}  # the ops that the rule has run in fp32
        self.stays_watched = False  # without a reason: it writes to a weight, or widens logits
        self.forget()

    def forget(self) -> None:
        self.has_scores = False  # it has multiplied two activations, so a softmax after that is attention's
        self._origins: dict[int, tuple[Origin, weakref.ref[Tensor]]] = {}
        self._began_in_function = in_custom_function()

    def is_in_function(self) -> bool:
        """A custom Function's forward has to make the dtypes that its backward and its kernels expect."""
        return in_custom_function() and not self._began_in_function

    def receive(self, output: Any, child: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """A child's output, as this module's own code gets it."""
        if self.level is not None:
            return widened(output, args, kwargs)
        if self.module is not None and type(output) is Tensor and has_weights(child):
            self.set_origin(output, Origin.ACTIVATION)
        return output

    def origin_of(self, tensor: Tensor) -> Origin | None:
        if _is_parameter(tensor):
            return Origin.WEIGHTS
        known = self._origins.get(id(tensor))
        if known is not None and known[1]() is tensor:
            return known[0]
        base = base_of(tensor)
        return None if base is None or (origin := self.origin_of(base)) is Origin.CONSTANT else origin

    def set_origin(self, tensor: Tensor, origin: Origin | None) -> None:
        if origin is None:
            self._origins.pop(id(tensor), None)
        elif not _is_parameter(tensor):
            self._origins[id(tensor)] = origin, weakref.ref(tensor)

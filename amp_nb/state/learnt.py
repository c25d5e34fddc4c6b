"""What runs have learnt about a model, kept for later cells for as long as the model lives and stays as it is."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from inspect import getattr_static
from typing import Any

from torch import nn

from amp_nb.compat.modules import modules_of, parameters_of

MAX_STATES = 4  # of one model, such as in training and in evaluation
MAX_ENTRIES = 64
_PLAIN = frozenset({bool, int, float, str})
_COLLECTIONS = frozenset({OrderedDict, list, set})  # such as its hooks, or its merged adapters

Learnt = dict[Hashable, Any]
_STATES: dict[int, dict[int, Learnt]] = {}  # by the model's id, and then by its fingerprint


def fingerprint(model: nn.Module) -> int:
    """It changes with the model's layers, their settings and their weights' types, and not with any values."""
    facts: list[Any] = []
    for module in (modules := modules_of(model)):
        attributes = vars(module).values()
        facts += id(module), len(attributes)
        facts += [x if type(x) in _PLAIN else type(x) in _COLLECTIONS and not x for x in attributes]
        for weight in parameters_of(module).values():
            if type(weight) is nn.Parameter or not (weight is None or nn.parameter.is_lazy(weight)):
                facts += type(weight), weight.shape, weight.dtype, weight.device, weight.requires_grad
    # A Hugging Face model keeps settings there, such as which attention it uses.
    config = getattr(getattr(model, "config", None), "__dict__", {})
    facts += [each for each in config.values() if type(each) in _PLAIN]
    return hash((*facts, frozenset(id(getattr_static(kind, "forward")) for kind in set(map(type, modules)))))


def learnt_of(model: nn.Module) -> Learnt:
    """The store for the model as it is now. What is put in it must hold no module and no tensor."""
    if id(model) not in _STATES:
        weakref.finalize(model, _STATES.pop, id(model), None)
    states, state = _STATES.setdefault(id(model), {}), fingerprint(model)
    learnt = states[state] = states.pop(state, {})  # the latest comes last
    _keep_last(states, MAX_STATES)
    _keep_last(learnt, MAX_ENTRIES)
    return learnt


def _keep_last(entries: dict[Any, Any], count: int) -> None:
    for key in list(entries)[:-count]:
        del entries[key]

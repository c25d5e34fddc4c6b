"""For each private name given: hides it, imports the rest of amp_nb, trains in fp16, and prints what happened as JSON.

Importing torch takes seconds, so that happens once, and each name gets a forked process.
"""

import contextlib
import gc
import json
import os
import pkgutil
import sys
import traceback
from types import CodeType, FunctionType

sys.modules["torch_xla"] = None

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402
import torch.utils.flop_counter  # noqa: E402

import amp_nb.views  # noqa: E402  # it needs no torch


class Gone:
    """Hides an attribute from all but torch's own Python code, which a release would have updated."""

    def __init__(self, name, read):
        self.name, self.read = name, read

    def __get__(self, instance, owner=None):
        if not sys._getframe(1).f_globals["__name__"].startswith("torch"):
            raise AttributeError(self.name)
        return self.read(instance, owner)

    def __set__(self, instance, value):
        vars(instance)[self.name] = value


def hide(name):
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path.removesuffix("()"))
    if path.endswith("()") and not hasattr(owner, attribute):
        return rename_in_methods(owner, attribute)
    value = getattr(owner, attribute)
    try:
        if isinstance(owner, type):
            raw = next(vars(each)[attribute] for each in owner.__mro__ if attribute in vars(each))
            setattr(owner, attribute, Gone(attribute, getattr(raw, "__get__", lambda *_: value)))
        else:
            lookup = type(owner).__getattribute__

            def refusing(self, wanted):
                if wanted == attribute and not sys._getframe(1).f_globals["__name__"].startswith("torch"):
                    raise ImportError(name) if isinstance(value, type(sys)) else AttributeError(name)
                return lookup(self, wanted)

            members = {"__getattribute__": refusing, "__slots__": ()}
            if hasattr(type(owner), "__getattr__"):
                members["__getattr__"] = lazily_but(type(owner).__getattr__, attribute)
            owner.__class__ = type(type(owner).__name__, (type(owner),), members)
    except TypeError:  # a type that is written in C cannot be changed, so the whole type goes
        hide(path)


def lazily_but(lookup, attribute):
    def find(self, wanted):
        if wanted == attribute:
            raise AttributeError(wanted)
        return lookup(self, wanted)

    return find


def rename_in_methods(kind, name):
    def renamed(each):
        if not isinstance(each, CodeType):
            return f"{name}_moved" if each == name else each
        places = ("co_names", "co_varnames", "co_cellvars", "co_consts")
        return each.replace(**{place: tuple(map(renamed, getattr(each, place))) for place in places})

    for member in vars(kind).values():
        while hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        if isinstance(member, FunctionType):
            member.__code__ = renamed(member.__code__)


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(8, 4)


def train(model, optimizer, x):
    """A NaN in the second step gives the diagnosis something to do."""
    for inputs in (x, x * torch.nan, x):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        if inputs is x:
            optimizer.step()
    return model[0].weight.grad


def attempt(name, expected, outcome):
    hide(name)
    from amp_nb.compat.features import Feature, moved

    outcome["moved"] = [each for feature in Feature for each in moved(feature)]
    try:
        with amp_nb.amp("fp16", quiet=True, workers=1) as run:
            outcome["started"] = True
            gradient = train(*problem())
    except amp_nb.AmpError as error:
        outcome["refusal"] = str(error)
        return
    outcome["error"] = float((gradient - expected).norm() / expected.norm())
    outcome["precision"] = run.report.precision
    outcome["findings"] = " ".join(each.message for each in run.report.findings if each.code == "feature-off")


def main(names):
    expected = train(*problem())
    torch.optim.SGD.step = torch.optim.SGD.step.__wrapped__  # so that each child wraps it with its own code
    gc.disable()  # a collection would copy every page of the parent's
    for name in names:
        if os.fork():
            os.wait()
            continue
        outcome = {"name": name, "started": False}
        try:
            with contextlib.redirect_stdout(sys.stderr):
                attempt(name, expected, outcome)
        except BaseException:
            outcome["crash"] = traceback.format_exc()
        print(json.dumps(outcome), flush=True)
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])

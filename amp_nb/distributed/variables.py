"""Packs the kernel's variables that a cell needs, and lists the objects in them that it may change."""

import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.autograd import gradient_hooks
from amp_nb.distributed.serialization import Packer, why_unsendable
from amp_nb.spec.errors import AmpError
from amp_nb.state.reachable import ATOMS, Variables, reachable
from amp_nb.state.sources import free_variables, variables_in

_OWNED_BY_THE_SHELL = {"get_ipython", "exit", "quit", "In", "Out"}


def _variables_read(code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
    names = {name for name, assigns in variables_in(code) if not assigns} - _OWNED_BY_THE_SHELL
    return {name: namespace[name] for name in sorted(names) if name in namespace and name[:2] != "__"}


def _lasting(packed: dict[int, Any], roots: list[Any]) -> list[Any]:
    """The kernel's own objects among those that were packed. The rest were made by pickling."""
    found = [*roots, *(each for each, _ in reachable(roots, sys.maxsize, sys.maxsize))]
    found += [key for each in found if isinstance(each, dict) for key in each if not isinstance(key, ATOMS)]
    # A worker numbers its GPU differently, so a device has to come back as the kernel's own object.
    devices = [each for each in packed.values() if type(each) is torch.device]
    lasting = {
        id(each): each for each in found if id(each) in packed and not isinstance(each, (*ATOMS, tuple))
    }
    return [*lasting.values(), *devices]


class Needs:
    """What travels with a cell. A function of the notebook's takes along the variables that it uses."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.variables, self._namespace = _variables_read(code, namespace), namespace
        for name in self.variables.keys() - free_variables(code):
            if why_unsendable(self.variables[name], namespace):
                del self.variables[name]  # such as a file left over from the cell's last run
        self.packer = Packer(namespace)
        self._dump(self.variables)
        packed = {key: each for key, (_, each) in self.packer.memo.copy().items()}
        packed.update({id(each): each for each in self.packer.tensors})
        functions = [each for each in packed.values() if type(each) is FunctionType]
        codes = [code, *(each.__code__ for each in functions if each.__globals__ is namespace)]
        self.filenames = {each.co_filename for each in codes}
        self.words = {name for each in codes for name in Variables(each, namespace).names}
        self._packages = {each.__name__ for each in packed.values() if isinstance(each, ModuleType)}
        self.objects = _lasting(packed, [*self.variables.values(), *functions])
        tensors = (each for each in self.objects if isinstance(each, Tensor) and each.is_leaf)
        hooks = [(tensor, hook) for tensor in tensors for hook in (gradient_hooks(tensor) or {}).values()]
        self._dump((self.objects, hooks))
        self.packer.dump_cures()

    def _dump(self, value: object) -> None:
        try:
            self.packer.dump(value)
        except Exception:
            raise AmpError(
                f"This cannot be sent to other processes: {self._culprits() or 'a gradient hook'}. "
                "Make it inside the cell, or leave out --nproc."
            ) from None

    def _culprits(self) -> str:
        variables = dict(self.variables)
        for each, _ in reachable(self.variables.values(), sys.maxsize):
            if type(each) is FunctionType and each.__globals__ is self._namespace:
                variables |= _variables_read(each.__code__, self._namespace)
        reasons = {
            name: why for name, each in variables.items() if (why := why_unsendable(each, self._namespace))
        }
        # A function fails along with any variable that it uses, so name it only if nothing else is at fault.
        names = [name for name in reasons if not callable(variables[name])] or list(reasons)
        return "; ".join(f"{name} ({reasons[name]})" for name in names[:5])

    def submodules(self) -> list[str]:
        """Those that `import package.module` loaded here, and that the code reaches as attributes."""
        return [
            name
            for name in list(sys.modules)
            for package in self._packages
            if name.startswith(f"{package}.") and self.words.issuperset(name[len(package) + 1 :].split("."))
        ]

"""Pickles variables between the kernel and a worker: cloudpickle for objects, torch.save for tensors."""

import io
import marshal
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from amp_nb.compat.distributed import is_sharded
from amp_nb.state.carried import Fp32Module, carried_by, carry


def attributes(value: Any) -> dict[str, Any]:
    """Those that travel."""
    if isinstance(value, nn.Module) and not is_parametrized(value):
        state = value.__getstate__()
        if isinstance(state, dict):
            return dict(state)
    state = dict(vars(value))
    if isinstance(value, Optimizer):
        state.pop("step", None)  # a scheduler's patch, which holds a weak reference
    return state


class _Namespace:
    """Stands for the globals of the notebook's functions, which become those of the other side."""


class Packer(cloudpickle.Pickler):
    """`known` gives, by id, the numbers of the objects that the other side has already."""

    def __init__(self, namespace: Mapping[str, Any], known: Mapping[int, int] | None = None) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.globals_ref[id(namespace)] = _Namespace()
        self._known = known or {}
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self._modules: dict[int, nn.Module] = {}

    def dump_cures(self, known: Iterable[Any] = ()) -> None:
        """After `dump`. Cures are not stored on a module, so they follow it in a second pickle."""
        modules = [*self._modules.values(), *(each for each in known if issubclass(type(each), nn.Module))]
        self.dump([(each, cures) for each in modules if (cures := carried_by(each).cures)])

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._known:
            return "known", self._known[id(value)]
        if type(value) is _Namespace:
            return "namespace", 0
        if type(value) in (Tensor, nn.Parameter) or (issubclass(type(value), Tensor) and is_sharded(value)):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return "tensor", self._numbers[id(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle would drop its file name, and tracebacks their lines
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is DistributedDataParallel:  # it cannot outlive its process group
            return _itself, (value.module,)
        if issubclass(type(value), nn.Module):
            self._modules[id(value)] = value
        # An optimizer's own pickle drops hooks and what a subclass adds. A parametrized module has none.
        if issubclass(type(value), Optimizer) or (
            issubclass(type(value), nn.Module) and is_parametrized(value)
        ):
            return object.__new__, (type(value),), attributes(value)
        if str(type(value).__module__).startswith("tqdm."):  # it pickles, but does not load
            raise pickle.PicklingError("a progress bar")
        if type(value) is torch.device and value.type == "cuda" and value.index:
            return torch.device, ("cuda", 0)  # each worker sees one GPU
        return super().reducer_override(value)

    def convert(self, whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each tensor and its gradient. For sharded ones, every rank has to go through this."""
        for tensor in self.tensors:
            tensor = tensor if tensor.is_leaf else tensor.detach()  # its graph cannot travel
            yield whole(tensor), None if tensor.grad is None else whole(tensor.grad).detach()

    def write(self, path: Path, whole: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        torch.save(list(self.convert(whole)), path.with_suffix(".tensors"), pickle_module=cloudpickle)
        path.write_bytes(self.stream.getbuffer())


def _itself(value: Any) -> Any:
    return value


def read_tensors(path: Path, **options: Any) -> list[tuple[Tensor, Tensor | None]]:
    return torch.load(path.with_suffix(".tensors"), weights_only=False, **options)


class _Loader(pickle.Unpickler):
    """Resolves the keys of `Packer.persistent_id`."""

    def __init__(
        self, data: bytes, namespace: dict[str, Any], tensors: list[Tensor], known: list[Any]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._tables: dict[str, list[Any]] = {"namespace": [namespace], "tensor": tensors, "known": known}

    def persistent_load(self, key: Any) -> Any:
        return self._tables[key[0]][key[1]]


class Unpacker(_Loader):
    """Reads only what amp_nb itself wrote, in a folder that is private to this user."""

    def __init__(
        self, path: Path, namespace: dict[str, Any], known: list[Any] | None = None, gpu: int = 0
    ) -> None:
        pairs = read_tensors(
            path, map_location=lambda storage, where: storage.cuda(gpu) if where.startswith("cuda") else None
        )
        self.tensors = [tensor for tensor, _ in pairs]
        for tensor, grad in pairs:
            if grad is not None:
                tensor.grad = grad
        super().__init__(path.read_bytes(), namespace, self.tensors, known or [])


def take_cures(module: nn.Module, cures: tuple[Fp32Module, ...]) -> None:
    carry(module, replace(carried_by(module), cures=cures))


def can_be_loaded(packer: Packer, namespace: dict[str, Any], known: list[Any]) -> bool:
    """Some objects pickle and then fail to load, which in the kernel would lose the whole run."""
    try:
        with unchanged(namespace):
            _Loader(packer.stream.getvalue(), namespace, packer.tensors, known).load()
    except Exception:
        return False
    return True


@contextmanager
def unchanged(namespace: dict[str, Any]) -> Iterator[None]:
    """Unpickling a function sets the globals that it uses."""
    before = dict(namespace)
    try:
        yield
    finally:
        for name in namespace.keys() - before.keys():
            del namespace[name]
        namespace.update(before)


def why_unsendable(value: Any, namespace: Mapping[str, Any]) -> str:
    """Empty if it can be sent."""
    try:
        Packer(namespace).dump(value)
    except Exception as error:
        return str(error.args[0] if error.args else type(error).__name__)[:200]
    return ""

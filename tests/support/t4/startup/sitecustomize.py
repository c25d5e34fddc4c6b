"""Gives the stand-in GPU to every Python that has this folder on its PYTHONPATH, as launch.py arranges."""

import ctypes
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class TorchLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        import t4_kernels

        t4_kernels.install()


class TorchFinder:
    """Waits for `import torch`, so that a process imports just what it would import on a real GPU."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        if spec and spec.origin:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    # Globally and before torch, so that these functions are found before NVIDIA's.
    ctypes.CDLL(os.path.join(os.environ["STANDIN_LIBRARIES"], "libcuda.so.1"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(os.path.join(os.environ["STANDIN_LIBRARIES"], "libnvidia-ml.so.1"))
    sys.meta_path.insert(0, TorchFinder())

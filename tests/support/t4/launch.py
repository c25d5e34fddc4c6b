"""Runs Python on the stand-in GPU, which it builds first if need be.

    python tests/support/t4/launch.py -m pytest -m gpu

The stand-in also reaches the kernels and other processes that this Python starts. Where it cannot be built, Python
runs without it, and STANDIN_MISSING says why. In CI that is an error.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))


class CannotBuild(Exception):
    pass


def compile_into(folder: Path) -> None:
    header = next(PACKAGES.glob("nvidia/*/include/driver_types.h"), None)
    if header is None:
        raise CannotBuild("it needs the CUDA build of torch from PyPI")
    # NVIDIA's runtime package lacks the crt/ headers, which Triton ships.
    includes = [header.parent, PACKAGES / "triton/backends/nvidia/include", PACKAGES / "torch/include"]
    compiler = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", *(f"-isystem{each}" for each in includes)]
    libraries = {
        "libcuda.so.1": [str(HERE / "runtime.cpp")],
        # Empty: whoever opens NVML by name finds its functions in the library above.
        "libnvidia-ml.so.1": ["-Wl,--no-as-needed", str(folder / "libcuda.so.1")],
        "kernels.so": [
            str(HERE / "kernels.cpp"),
            f"-L{PACKAGES}/torch/lib",
            *("-lc10", "-lc10_cuda", "-ltorch_cpu"),
        ],
    }
    for name, inputs in libraries.items():
        subprocess.run([*compiler, *inputs, f"-Wl,-soname,{name}", "-o", str(folder / name)], check=True)


def build() -> Path:
    """The folder with the libraries for this torch and these sources. It lies inside the virtual environment."""
    if sys.platform != "linux" or not shutil.which("g++"):
        raise CannotBuild("it needs Linux and g++")
    import fcntl

    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.cpp")))
    version = f"{importlib.metadata.version('torch')}-{hashlib.sha256(sources).hexdigest()[:12]}"
    folder = Path(sys.prefix, "t4-standin", version)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            compile_into(folder)
            (folder / "complete").touch()
    return folder


def main() -> None:
    try:
        os.environ["STANDIN_LIBRARIES"] = str(build())
        os.environ["USE_HUB_KERNELS"] = "0"  # newer transformers would download kernels that need a real GPU
        paths = [str(HERE / "startup"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    except CannotBuild as reason:  # A compiler's error is a fault of ours, and is raised.
        if os.environ.get("CI"):  # where skipped tests would go unnoticed
            raise
        os.environ["STANDIN_MISSING"] = f"the stand-in GPU cannot be built here: {reason}"
        print(os.environ["STANDIN_MISSING"], file=sys.stderr)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()

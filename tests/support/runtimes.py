"""Machines that the tests cannot run on, as detection would describe them."""

from amp_nb.backends import cpu, cuda, mps
from amp_nb.spec.runtime import Runtime

RUNTIMES = {
    "avx2": cpu.from_cpuinfo("model name : EPYC\nflags : avx2 f16c", set()),
    "avx512": cpu.from_cpuinfo("flags : avx512f avx512bw", set()),
    "amx": cpu.from_cpuinfo("flags : amx_bf16 avx512_fp16", set()),
    "graviton": cpu.from_cpuinfo("Features : asimd bf16", set()),
    "p100": cuda.from_properties("Tesla P100", (6, 0)),
    "gtx1660": cuda.from_properties("GeForce GTX 1660", (7, 5)),
    "t4": cuda.from_properties("Tesla T4", (7, 5)),
    "a100": cuda.from_properties("A100", (8, 0)),
    "l4": cuda.from_properties("L4", (8, 9)),
    "macos13": mps.from_macos(False),
    "macos14": mps.from_macos(True),
    "tpu": Runtime(device="xla", device_name="TPU v5e", native=("bf16",)),
}

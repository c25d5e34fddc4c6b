from types import SimpleNamespace

from amp_nb.backends.xla import backend
from amp_nb.spec.runtime import Runtime


def test_a_tpus_peak_counts_only_if_this_run_reached_it(monkeypatch):
    counts = {"bytes_used": 10, "peak_bytes_used": 500}
    api = SimpleNamespace(hardware=lambda: "TPU", is_in_use=lambda: True, memory_info=lambda: counts)
    monkeypatch.setattr(backend, "_started", lambda: api)
    monkeypatch.setattr(backend, "_import_api", lambda: api)
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    tpu = backend.XlaBackend(Runtime(device="xla"))
    tpu.start()
    tpu.reset_peak_memory()
    assert (tpu.keeps_peak, tpu.memory(), tpu.memory_now()) == (True, None, 10)
    counts["peak_bytes_used"] = 700
    assert tpu.memory() == 700

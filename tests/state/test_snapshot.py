import array
import tracemalloc

import numpy as np
import pytest
import torch

from amp_nb.spec.findings import Findings
from amp_nb.state import saved_data
from amp_nb.state import snapshot as snapshots
from amp_nb.state.snapshot import Snapshot


def taken(**variables):
    snapshot = Snapshot()
    snapshot.add_named(variables)
    return snapshot


def limits(snapshot):
    findings = Findings()
    snapshot.note_known_limits(findings)
    snapshot.note_lasting_changes(findings)
    return " ".join(each.message for each in findings)


def test_a_series_and_pythons_own_buffers_are_put_back():
    series = pytest.importorskip("pandas").Series([0.0], name="loss")
    raw, numbers = bytearray(b"ab"), array.array("d", [1])
    snapshot = taken(series=series, raw=raw, numbers=numbers)
    series.iloc[0], series.loc[5] = 1, 2
    raw += b"c"
    numbers[0] = 3
    snapshot.restore()
    assert (series.to_dict(), series.name, raw, numbers.tolist()) == ({0: 0}, "loss", b"ab", [1])


def test_members_of_a_long_list_are_put_back():
    rows = [{"seen": 0} for _ in range(100_000)]
    snapshot = taken(rows=rows)
    rows[-1]["seen"] = 1
    snapshot.restore()
    assert (rows[-1], limits(snapshot)) == ({"seen": 0}, "")


def test_what_is_too_large_to_copy_is_named(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_WORK", 1500)
    monkeypatch.setattr(saved_data, "MAX_BYTES_EACH", 100)
    tensor, values, same, weight = torch.zeros(99), np.zeros(99), np.zeros(99), torch.nn.Linear(99, 1).weight
    before, rows, numbers = weight.clone(), [[] for _ in range(2000)], list(range(2000))
    snapshot = taken(tensor=tensor, values=values, same=same, weight=weight, rows=rows, numbers=numbers)
    tensor += 1
    values += 1
    weight.data += 1
    snapshot.restore()
    assert torch.equal(weight, before)
    assert "changed tensor, values in place" in limits(snapshot)
    assert "objects in rows to copy" in limits(snapshot)


def test_windows_on_one_tensor_share_one_copy():
    series = torch.arange(1500.0)
    windows = [series[start : start + 1000] for start in range(500)]
    with torch.profiler.profile(profile_memory=True) as profile:
        snapshot = taken(windows=windows)
    assert sum(max(each.self_cpu_memory_usage, 0) for each in profile.key_averages()) < 2 * series.nbytes
    windows[7].zero_()
    snapshot.restore()
    assert torch.equal(series, torch.arange(1500.0))


def test_windows_on_one_array_share_one_copy():
    series = np.arange(11_000.0)
    windows = [series[start : start + 10_000] for start in range(1000)]
    tracemalloc.start()
    snapshot = taken(windows=windows)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    windows[7][:] = 0
    snapshot.restore()
    assert size < 10 * series.nbytes
    assert np.array_equal(series, np.arange(11_000.0))


def test_odd_tensors_are_put_back():
    with torch.inference_mode():
        inferred = torch.ones(2)
    sparse, expanded, reshaped = (
        torch.eye(2).to_sparse(),
        torch.ones(1).expand(5),
        torch.tensor([torch.nan, 1]),
    )
    snapshot = taken(all=[inferred, sparse, expanded, reshaped, torch.empty(0), torch.ones(2, device="meta")])
    with torch.inference_mode():
        inferred += 1
    sparse *= 2
    expanded[0] = 4
    reshaped.resize_(9).zero_()
    snapshot.restore()
    assert (inferred.tolist(), sparse.to_dense().tolist()) == ([1, 1], [[1, 0], [0, 1]])
    assert (expanded.tolist(), str(reshaped.tolist())) == ([1] * 5, "[nan, 1.0]")

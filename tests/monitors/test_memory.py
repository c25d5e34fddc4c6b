import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_nb
from amp_nb.backends.cpu import CpuBackend
from amp_nb.compat.out_of_memory import is_out_of_memory, requested_bytes
from amp_nb.monitors import memory as monitor
from amp_nb.spec.report import Report
from amp_nb.views.memory import memory
from tests.support import mlp, regression, train
from tests.support.memory import AllocatorPeak, Stack

MIB = 2**20


def stack():
    return Stack(8, 8), torch.randn(2048, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 4), torch.randn(16, 32, 8)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1024, 8), nn.Linear(8, 1024)

    def forward(self, tokens):
        logits = self.head(self.table(tokens))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), "logits": logits}


class Checkpointed(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x.requires_grad_(), use_reentrant=self.is_reentrant)
        return self.head(x)


def trained(model, x, passes=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    with amp_nb.amp("fp32", quiet=True, **options) as run:
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(passes):
                output = model(x)
                (output["loss"] if isinstance(output, dict) else output.square().mean()).backward()
                del output
            optimizer.step()
    return run.report


@pytest.mark.parametrize(("make", "recompute"), [(stack, False), (stack, True), (transformer, False)])
def test_the_activations_agree_with_torchs_profiler(make, recompute):
    model, x = make()
    with AllocatorPeak() as peak:
        report = trained(model, x, recompute=recompute)
    assert report.memory_parts["activations"] == pytest.approx(peak.bytes, rel=0.1)


def test_accumulated_gradients_are_not_counted_as_activations():
    model, x = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))), torch.randn(2, 128)
    report = trained(model, x, passes=2)
    assert report.memory_parts["activations"] < report.memory_parts["gradients"] / 10
    assert "Train fewer weights" in memory(report).text


def test_logits_are_named_and_a_smaller_batch_comes_with_its_accumulation():
    text = memory(trained(LanguageModel(), torch.randint(1024, (6, 32)))).text
    assert "logits 6×32×1024, 768 KiB; 4 of that size take 3.00 MiB" in text
    assert "a batch of 3 in place of 6, and accumulate gradients over 2 times as many batches" in text


@pytest.mark.parametrize("how", ["option", "reentrant", "not reentrant"])
def test_recomputing_is_not_advised_where_it_is_on(how):
    model = Stack(8, 4) if how == "option" else Checkpointed(8, 4)
    model.is_reentrant = how == "reentrant"
    text = memory(trained(model, torch.randn(1024, 8), recompute=how == "option")).text
    assert "a tensor in blocks.0.up 1024×32" in text
    assert "--recompute" not in text and "a batch of 512 in place of 1024" in text


def test_the_parts_are_the_tensors_own_sizes():
    model = nn.Sequential(nn.Linear(8, 64), *(nn.Tanh() for _ in range(40)), nn.Linear(64, 1))
    model[0].bias.requires_grad = False
    with amp_nb.amp("fp32", quiet=True) as run:
        x, y = regression(512, 8)
        train(model, x, y[:, :1], optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    trained = 4 * (8 * 64 + 64 + 1)
    activations = pytest.approx(40 * 512 * 64 * 4, rel=0.06)  # backward adds two temporaries
    expected = {
        "weights": trained + 4 * 64,
        "gradients": trained,
        "optimizer": trained,
        "activations": activations,
    }
    assert run.report.to_dict()["memory_parts"] == expected
    assert memory(Report.from_dict(run.report.to_dict())).text == memory(run.report).text


def test_evaluation_keeps_few_activations_and_training_after_it_is_still_seen():
    model, x = Stack(8, 8), torch.randn(256, 8)

    def evaluate():
        with torch.no_grad():
            for _ in range(4):
                model(x)

    with amp_nb.amp("fp32", quiet=True) as evaluation:
        evaluate()
    with amp_nb.amp("fp32", quiet=True) as both:
        evaluate()
        train(model, x, x[:, :1], steps=3)
    parts = evaluation.report.memory_parts
    assert parts["gradients"] == parts["optimizer"] == 0
    assert 0 < parts["activations"] < both.report.memory_parts["activations"] / 5
    assert "--recompute" not in memory(evaluation.report).text and "--recompute" in memory(both.report).text


def test_an_ordinary_step_runs_none_of_it():
    model, (x, y), files = mlp(), regression(), set()
    optimizer = torch.optim.Adam(model.parameters())
    with amp_nb.amp("fp32", quiet=True):
        train(model, x, y, 6, optimizer)
        sys.setprofile(lambda frame, *_: files.add((frame.f_code.co_filename, frame.f_code.co_name)))
        train(model, x, y, 3, optimizer)
        sys.setprofile(None)
    folder = monitor.__path__[0]
    assert {name for file, name in files if file.startswith(folder)} <= {
        "_sample",
        "frame",
        "revise",
    }  # the live view


def test_nothing_stays_alive():
    model, (x, y) = mlp(), regression()
    optimizer = torch.optim.Adam(model.parameters())
    with amp_nb.amp("fp32", quiet=True):
        train(model, x, y, 3, optimizer)
    refs = [weakref.ref(each) for each in (model[0].weight, x, optimizer)]
    del model, x, optimizer
    gc.collect()
    assert [each() for each in refs] == [None] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a process's peak")
def test_a_cpus_peak_holds_what_came_and_went_between_two_samples():
    def peak(mebibytes):
        with amp_nb.amp("fp32", quiet=True) as run:
            torch.ones(mebibytes * MIB, dtype=torch.uint8)
        if not run.report.details["memory"]["is_peak"]:
            pytest.skip("this sandbox cannot reset the high-water mark")
        return run.report.memory_bytes

    peak(1)
    assert peak(200) - peak(1) == pytest.approx(200 * MIB, rel=0.1)


def test_a_sample_is_not_called_a_peak(monkeypatch):
    monkeypatch.setattr(CpuBackend, "reset_peak_memory", lambda self: None)
    monkeypatch.setattr(CpuBackend, "memory", lambda self: MIB)
    with amp_nb.amp("fp32", quiet=True) as run:
        train(mlp(), *regression())
    for text in (memory(run.report).text, amp_nb.views.summary(run.report).text):
        assert "memory in use 1.00 MiB" in text and "peak memory" not in text


@pytest.mark.parametrize(
    ("error", "size"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.50 GiB. GPU 0 has"), 1536 * MIB),
        (
            RuntimeError("MPS backend out of memory (MPS allocated: 8 GB). Tried to allocate 2.00 MB on"),
            2 * MIB,
        ),
        (RuntimeError("RESOURCE_EXHAUSTED: Attempting to allocate 64.00M. That was not possible."), 64 * MIB),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), 0),
        (MemoryError(), 0),
    ],
)
def test_each_allocators_error_is_recognised(error, size):
    assert is_out_of_memory(error) and requested_bytes(error) == size


def test_the_cpu_allocators_error_is_recognised_and_no_other():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value) and requested_bytes(raised.value) == 2**60
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))

"""A large cross-entropy in chunks, and the fp32 logits that are made only for a reader."""

import copy
import io
import pickle
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import amp_nb
from amp_nb.compat.autograd import function_class, walk
from amp_nb.core.logits import loans
from amp_nb.core.logits.chunked import RowLosses, chunked_cross_entropy
from amp_nb.core.logits.deferred import DeferredFloat, deferred_float
from tests.support.memory import AllocatorPeak

CLASSES = 40
generator = torch.Generator().manual_seed(0)
TOKENS = torch.randint(CLASSES, (3, 24), generator=generator)
LABELS = TOKENS.roll(1).where(TOKENS > 5, -100)
WEIGHT = torch.rand(CLASSES, generator=generator)
LOGITS = 3 * torch.randn(3, 24, CLASSES, generator=generator)


@pytest.fixture(autouse=True)
def small_counts_as_large(monkeypatch):
    monkeypatch.setattr(loans, "LEAST_CLASSES", CLASSES)
    monkeypatch.setattr(loans, "LEAST_VALUES", 1000)


def deferred(source):
    return deferred_float(source, nn.Linear)


def is_chunked(loss):
    return RowLosses in map(function_class, walk([loss.grad_fn]).functions)


def flat_loss(logits, labels=LABELS, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def assert_close(ours, plain):
    assert ours.dtype is plain.dtype
    tolerance = 1e-5 if ours.dtype is torch.float32 else 2e-3
    torch.testing.assert_close(ours, plain, rtol=tolerance, atol=1e-6, equal_nan=True)


def both_ways(use):
    """What `use` returns and the gradient that it leaves: from deferred logits, and from plain ones."""
    for widen in (deferred, Tensor.float):
        source = LOGITS.half().requires_grad_()
        result = use(widen(source * 1))
        if isinstance(result, Tensor) and result.requires_grad:
            result.backward(torch.linspace(50, 100, result.numel()).view(result.shape))
        yield result, source.grad


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["", "weighted"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("labels", [LABELS, torch.full_like(LABELS, -100)], ids=["", "all ignored"])
def test_each_form_of_the_loss_agrees_with_torchs(reduction, weight, smoothing, labels):
    options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
    ours, plain = both_ways(lambda logits: F.cross_entropy(logits.transpose(1, 2), labels, **options))
    assert is_chunked(ours[0])
    assert_close(ours[0], plain[0])
    torch.testing.assert_close(ours[1], plain[1], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target": LOGITS.view(-1, CLASSES).softmax(1)},
        {"target": LABELS.view(-1)[1:]},
        {"input": LOGITS.view(-1, CLASSES).clone().requires_grad_()},
        {"input": LOGITS[0].half(), "target": LABELS[0]},
        {"weight": WEIGHT.clone().requires_grad_()},
        {"size_average": False},
        {"reduction": "average"},
    ],
    ids=["probabilities", "wrong shape", "fp32", "small", "learnt weight", "legacy", "wrong reduction"],
)
def test_other_forms_are_left_to_torch(options):
    usual = {"input": LOGITS.view(-1, CLASSES).half(), "target": LABELS.view(-1)}
    assert chunked_cross_entropy(**usual) is not None and chunked_cross_entropy(**usual | options) is None


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x: flat_loss(x.float().to("cpu"), TOKENS, ignore_index=3),
        lambda x: flat_loss(x[..., :-1, :].contiguous(), LABELS[:, 1:]),
        lambda x: nn.CrossEntropyLoss()(x[LABELS >= 0], LABELS[LABELS >= 0]),
        lambda x: flat_loss(x[1:], LABELS[1:]) + flat_loss(x.flatten(0, 1)),
    ],
    ids=["converted", "shifted", "masked", "twice"],
)
def test_rearranging_the_logits_makes_no_copy(loss_of):
    kept = []
    ours, plain = both_ways(lambda logits: kept.append(logits) or loss_of(logits))
    assert is_chunked(ours[0]) and type(kept[0]) is DeferredFloat
    assert_close(ours[0], plain[0])
    torch.testing.assert_close(ours[1], plain[1], rtol=2e-3, atol=1e-4)


def through_a_file(logits):
    torch.save({"logits": logits}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["logits"].detach()


def write_through_a_view(logits):
    logits.view(-1, CLASSES)[:, 0].mul_(3)
    return flat_loss(logits)


def write_under_a_view(logits):
    later = logits[1:]
    logits.div_(2)
    return flat_loss(later, LABELS[1:])


def write_after_the_loss(logits):
    loss = flat_loss(logits)
    logits[..., 0] = -torch.inf
    return loss


def gradient_after_the_loss(logits):
    return torch.autograd.grad(flat_loss(logits) * 1000, logits)[0].half()


def hook_after_the_loss(logits):
    loss = flat_loss(logits)
    logits.register_hook(lambda gradient: gradient * (gradient.dtype is torch.float32) * 2)
    return loss


def nearly_cancelling_gradients(logits):
    rows = logits.view(-1, CLASSES)
    return rows.logsumexp(1) - rows.max(1).values


def read_in(mode):
    def use(logits):
        with mode():
            last = logits[:, -1]
            best = last.argmax(-1)
        return flat_loss(logits) + best.sum()

    return use


READERS = {
    "softmax": lambda x: x.softmax(-1),
    "in a list": lambda x: torch.cat(tensors=[x, x[:1]]),
    "second operand": lambda x: 1 - LOGITS * x,
    "indices": lambda x: x[[0, 0, 1]],
    "bits": lambda x: x.view(torch.int32),
    "numpy": lambda x: torch.tensor(numpy.asarray(x.detach())),
    "list": lambda x: torch.tensor(x.tolist()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).detach(),
    "text": lambda x: torch.tensor(["dtype" in repr(x), "Deferred" in f"{x}", x.dtype is torch.float32]),
    "file": through_a_file,
    "no_grad": read_in(torch.no_grad),
    "inference_mode": read_in(torch.inference_mode),
} | {
    each.__name__: each
    for each in (
        write_through_a_view,
        write_under_a_view,
        write_after_the_loss,
        gradient_after_the_loss,
        hook_after_the_loss,
        nearly_cancelling_gradients,
    )
}


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_finds_a_plain_fp32_tensor(reader):
    kept = []
    ours, plain = both_ways(lambda logits: kept.append(logits) or READERS[reader](logits))
    assert type(ours[0]) is type(kept[0]) is Tensor and not vars(kept[0])
    assert_close(kept[0], kept[1])
    assert_close(ours[0], plain[0])
    if plain[1] is not None:
        assert_close(ours[1], plain[1])


def test_code_that_goes_past_the_subclass_gets_the_values():
    ours, plain = both_ways(lambda logits: torch.vmap(torch.neg)(logits).float())
    assert torch.equal(ours[0], plain[0]) and torch.equal(ours[1], plain[1])


def test_the_gradient_can_be_differentiated():
    results = []
    for widen in (deferred, Tensor.float):
        source = LOGITS.bfloat16().requires_grad_()
        loss = flat_loss(widen(source * 1), reduction="sum", label_smoothing=0.1)
        (slope,) = torch.autograd.grad(loss, source, create_graph=True)
        results += torch.autograd.grad(slope.float().square().sum() + loss, source)
    torch.testing.assert_close(*results, rtol=0.02, atol=0.01)


def test_logits_that_were_overwritten_unseen_are_an_error_and_no_wrong_value():
    source = LOGITS.half()
    logits = deferred(source)
    source.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.sum()


class Writer(nn.Module):
    """Returns its logits, and what `loss_of` makes of them."""

    def __init__(self, loss_of, classes=CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.loss_of = nn.Embedding(CLASSES, 4), nn.Linear(4, classes), loss_of

    def forward(self, tokens):
        logits = self.head(self.embed(tokens))
        return logits, self.loss_of(logits)


def trained(model, loss_of, precision="fp16", **options):
    """The last loss, the gradients, and the report."""
    model = copy.deepcopy(model)
    with amp_nb.amp(precision, quiet=True, **options) as run:
        for _ in range(3):
            model.zero_grad()
            loss = loss_of(model)
            loss.backward()
    return loss, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]), run.report


def assert_trains_as_unchunked(monkeypatch, model, loss_of, chunks=True, **options):
    loss, gradients, report = trained(model, loss_of, **options)
    monkeypatch.setattr(loans, "LEAST_VALUES", 10**9)
    plain_loss, plain_gradients, plain_report = trained(model, loss_of, **options)
    assert is_chunked(loss) == chunks and not is_chunked(plain_loss)
    assert_close(loss, plain_loss)
    assert (gradients - plain_gradients).norm() <= 1e-3 * plain_gradients.norm()
    assert (report.loss_scale, report.check.status) == (plain_report.loss_scale, plain_report.check.status)


def overwrite_after_the_loss(logits):
    loss = flat_loss(logits)
    logits.mul_(0.5)
    return loss


def overwrite_after_the_copy(logits):
    wide = logits.float()
    F.relu(logits, inplace=True)
    return flat_loss(wide)


@pytest.mark.parametrize(
    ("loss_of", "chunks"),
    [
        (flat_loss, True),
        (lambda logits: flat_loss(logits.to(torch.float32), label_smoothing=0.1), True),
        (overwrite_after_the_loss, True),
        (overwrite_after_the_copy, False),
        (lambda logits: checkpoint(flat_loss, logits, use_reentrant=False), False),
        (lambda logits: checkpoint(lambda x: flat_loss(x.float()), logits, use_reentrant=True), False),
    ],
    ids=["direct", "widened", "overwritten", "overwritten source", "checkpoint", "re-entrant checkpoint"],
)
def test_a_model_that_computes_its_loss(monkeypatch, loss_of, chunks):
    assert_trains_as_unchunked(monkeypatch, Writer(loss_of), lambda model: model(TOKENS)[1], chunks)


@pytest.mark.parametrize(("options", "chunks"), [({}, True), ({"heal": False}, False)], ids=str)
def test_a_loop_that_computes_the_loss(monkeypatch, options, chunks):
    model = Writer(lambda logits: None)
    assert_trains_as_unchunked(monkeypatch, model, lambda m: flat_loss(m(TOKENS)[0]), chunks, **options)


def test_a_compiled_loss(monkeypatch):
    class Feeding(Writer):
        pass

    graphs = []
    loss_of = torch.compile(
        flat_loss, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    assert_trains_as_unchunked(monkeypatch, Feeding(lambda _: None), lambda m: loss_of(m(TOKENS)[0]), False)
    assert len(graphs) < 3  # not one for each step


def test_the_logits_outlive_the_run_and_the_loss_does_not_keep_them():
    model = Writer(flat_loss)
    with amp_nb.amp("bf16", quiet=True):
        logits, loss = model(TOKENS)
        loss.backward()
    narrow = weakref.ref(logits.deferral.twin.untyped_storage())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(logits, model(TOKENS)[0].float())
    assert narrow() is None


@pytest.mark.parametrize("wrapping", ["none", "LoRA in accelerate"])
def test_a_transformers_model_given_labels(monkeypatch, wrapping):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=CLASSES, **sizes))
    if wrapping != "none":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4))
    outputs = []

    def loss_of(model):
        if wrapping != "none" and "forward" not in vars(model):
            from accelerate.utils import convert_outputs_to_fp32

            model.forward = convert_outputs_to_fp32(model.forward)
        outputs.append(model(input_ids=TOKENS, labels=LABELS, num_items_in_batch=torch.tensor(200)))
        return outputs[-1].loss

    assert_trains_as_unchunked(monkeypatch, model, loss_of)
    assert [type(each.logits) for each in outputs] == [DeferredFloat] * 3 + [Tensor] * 3
    assert_close(outputs[0]["logits"], outputs[3].logits)


@pytest.mark.parametrize("builds_graph", [True, False])
def test_the_peak_is_about_two_copies_in_16_bits_with_the_check(builds_graph):
    model = Writer(lambda logits: flat_loss(logits.float()), classes=20_000)
    with AllocatorPeak() as peak, amp_nb.amp("bf16", quiet=True), torch.set_grad_enabled(builds_graph):
        for _ in range(2):
            _, loss = model(TOKENS)
            if builds_graph:
                loss.backward()
    weights = sum(each.nbytes for each in model.parameters())
    assert peak.bytes < 2.5 * (2 * TOKENS.numel() * 20_000) + 3 * weights

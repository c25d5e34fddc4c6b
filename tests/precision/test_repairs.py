"""Each repair, under plain autocast flags: what it cures, and what it must leave alone."""

import contextlib
import gc
import sys
import threading
import traceback
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_nb.precision.repairs import kept_registered, repaired, table
from tests.support import t4

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [pytest.param(torch.bfloat16, id="bf16"), pytest.param(torch.float16, id="fp16")]


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)
    return request.param


def recipe(dtype, device="cpu"):
    return torch.autocast(device, dtype, cache_enabled=False)


@contextlib.contextmanager
def repairs(dtype, device="cpu"):
    """Yields the names of the ops whose repairs have fired."""
    fired = set()
    with repaired(device, dtype, lambda op, what: fired.add(op)), recipe(dtype, device):
        yield fired


def evaluate(expression, first, second):
    device = first.device
    index = torch.tensor([2, 0, 1], device=device)
    names = {"a": first, "b": second, "i": index, "ii": index.repeat(3, 1), "torch": torch, "F": F}
    return eval(expression, {**names, "m": torch.eye(3, device=device).bool()})


def compare_with_fp32(expression, dtypes, device):
    dtype = next(dtype for dtype in dtypes if dtype != torch.float32)
    leaves = [
        (torch.rand(3, 3) + 2 * torch.eye(3)).to(dtype).to(device, torch.float32).requires_grad_()
        for _ in range(2)
    ]
    expected = evaluate(expression, *(leaf.clone() for leaf in leaves))
    with repairs(dtype, device) as fired:
        found = evaluate(
            expression, *(leaf.to(to, copy=True) for leaf, to in zip(leaves, dtypes, strict=True))
        )
    torch.testing.assert_close(found.float(), expected.float(), rtol=0.03, atol=0.03)
    if expected.requires_grad:
        gradients = [
            torch.autograd.grad(result.sum(), leaves, materialize_grads=True) for result in (found, expected)
        ]
        torch.testing.assert_close(*gradients, rtol=0.05, atol=0.05)
    return fired


MIXED = """
a.index_put_((i,), b); a.index_put((i,), b, accumulate=True); a.index_add_(0, i, b); a.index_add(0, i, b)
a.index_copy_(0, i, b); a.put_(i, b[0]); a.masked_scatter_(m, b); a.masked_scatter(m, b)
a.scatter_(1, ii, b); a.scatter(1, ii, b); a.scatter_add_(1, ii, b); a.scatter_reduce_(1, ii, b, "sum")
a.scatter_reduce(1, ii, b, "mean"); a.lerp_(b, 0.25); a.lerp(b, 0.25); torch.lerp(a, a * 2, b)
a[0].dot(b[0]); a.mv(b[0]); torch.inner(a, b); torch.tensordot(a, b); torch.linalg.cross(a, b)
a.addmm_(b, b); a[None].baddbmm_(b[None], b[None]); F.bilinear(a, b, a[None]); a.addr(b[0], a[1] * 1)
torch.mm(b.detach(), b.detach(), out=a.detach()); torch.cartesian_prod(a[0], b[0]); a.isclose(b)
F.embedding_bag(ii, a, per_sample_weights=b, mode="sum"); torch.linalg.solve_triangular(a, b, upper=True)
"""


@pytest.mark.parametrize("expression", MIXED.strip().replace("\n", "; ").split("; "))
def test_mixed_dtypes_give_the_fp32_result(expression, dtype, device):
    for dtypes in [(torch.float32, dtype), (dtype, torch.float32)]:
        fired = compare_with_fp32(expression, dtypes, device)
        assert fired or device == "cuda" or "addr" in expression  # CUDA's autocast covers some itself


@pytest.mark.parametrize(
    "expression",
    [
        "a.det()",
        "a.logdet()",
        "a.inverse()",
        "a.float().pinverse()",
        "torch.linalg.solve(a, b)",
        "torch.linalg.svdvals(a)",
        "torch.linalg.matrix_norm(a, 'nuc')",
        "torch.fft.rfft(a).abs()",
        "torch.fft.ihfft2(a).real",
        "a.quantile(0.5)",
        "torch.special.log_ndtr(a)",
        "torch.special.i1e(a)",
        "torch.special.zeta(2.0, a + 1)",
        "F.pdist(a)",
        "F.rrelu(a - 1, inplace=True)",
        "torch.sparse.mm(m.float().to_sparse(), a)",
    ],
)
def test_ops_with_no_16_bit_kernel(expression, dtype, device):
    if device == "cuda" and "nuc" in expression:
        pytest.skip("CUDA's autocast has a rule of its own for matrix_norm, which raises")
    if device == "cuda" and t4.ACTIVE and "sparse" in expression:
        pytest.skip("needs a real GPU, for sparse tensors")
    compare_with_fp32(expression, (dtype, dtype), device)


def test_a_write_keeps_its_destination(dtype):
    buffer = torch.zeros(3)
    with repairs(dtype):
        assert buffer.index_add_(0, torch.tensor([1]), torch.ones(1, dtype=dtype)) is buffer
        buffer[buffer == 0] = torch.full((2,), 2, dtype=dtype)
    assert buffer.tolist() == [2, 1, 2]


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("a.double().index_add_(0, i, b)", RuntimeError),
        ("a.index_add_(0, i, b.long())", RuntimeError),
        ("b.__setitem__(5, -1e9)", IndexError),
        ("a.index_put_((i + 5,), b)", IndexError),
        ("torch.linalg.det(b[:2])", RuntimeError),
        ("torch.linalg.cholesky(-b)", torch.linalg.LinAlgError),
        ("b.masked_fill(m, -1e300)", RuntimeError),
    ],
)
def test_what_fails_in_fp32_still_fails(expression, error, dtype):
    with repairs(dtype), pytest.raises(error) as raised:
        evaluate(expression, torch.ones(3, 3), torch.ones(3, 3, dtype=dtype))
    assert raised.value.__context__ is None
    assert sys.version_info < (3, 11) or traceback.extract_tb(raised.tb)[-1].filename == "<string>"


MASKS = """
s = s.masked_fill(m, c); s.masked_fill_(m, c); s = s.masked_fill(m, t); s[m] = c; s[m] = t
s = torch.where(m, c, s); s = s.where(~m, c); s = torch.where(m, t, s); s = s.where(~m, s.new_tensor(c))
s = torch.where(m, torch.full_like(s, c), s); s = torch.where(m, s.new_full((), c), s)
s = torch.where(m, torch.full(s.shape, c, dtype=s.dtype, device=s.device), s)
s = torch.where(m, s.clone().fill_(c), s); s[0], s[1:, 2] = c, c; s = s.index_fill(0, i, c)
s = s.scatter(0, i.repeat(1, 3), c); s = F.pad(s[1:], (0, 0, 1, 0), value=c); s.fill_diagonal_(c)
s = s.masked_fill(m, -torch.inf).clamp(min=c); s = s.masked_fill(m, -torch.inf).nan_to_num(neginf=c)
s = F.threshold(s, 0.5, c); s = -(-s).masked_fill(m, -c)
"""


@pytest.mark.parametrize("statement", MASKS.strip().replace("\n", "; ").split("; "))
def test_a_mask_constant_masks_as_in_fp32(statement, dtype, device):
    constant = -1e9 if dtype == torch.float16 else torch.finfo(torch.float32).min
    scores = torch.rand(3, 3).to(device, dtype)
    mask = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 0, 1]], device=device).bool()  # one row throughout

    def attention(scores):
        names = {"s": scores.clone(), "m": mask, "c": constant, "torch": torch, "F": F}
        names |= {"t": torch.tensor(constant, device=device), "i": torch.tensor([0], device=device)}
        exec(statement, names)
        assert names["s"].dtype == scores.dtype
        return names["s"].float().softmax(-1)

    expected = attention(scores.float())
    with repairs(dtype, device) as fired:
        torch.testing.assert_close(attention(scores), expected)
    assert fired


def test_a_masked_entropy_is_finite():
    with repairs(torch.float16):
        logits = torch.tensor([40.0, 1.0]).half().masked_fill(torch.tensor([False, True]), -1e9)
        assert (logits.softmax(0) * logits.log_softmax(0)).sum() == 0


def test_infinity_and_constants_that_fit_are_kept():
    scores, mask = torch.ones(2).half(), torch.tensor([True, False])
    with repairs(torch.float16) as fired:
        for constant in (-torch.inf, -65504.0, -1e4):
            for value in (constant, torch.tensor(constant)):
                assert scores.masked_fill(mask, value)[0] == constant
                assert torch.where(mask, value, scores)[0] == constant
        assert scores.float().masked_fill(mask, -1e9)[0] == -1e9
    assert not fired


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("lowered", [False, True])
def test_recurrent_layers(layer, packed, lowered, dtype, device):
    rnn, x = layer(3, 4, num_layers=2, bidirectional=True).to(device), torch.randn(5, 2, 3, device=device)

    def run(x):
        output = rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 3]) if packed else x)[0]
        return (output.data if packed else output).float()

    with repairs(dtype, device):
        found = run(x.to(dtype) if lowered else x)
    torch.testing.assert_close(found, run(x), rtol=0, atol=0.03)
    found.sum().backward()
    assert rnn.weight_ih_l0.grad.abs().sum() > 0


@pytest.mark.parametrize("lowered", [False, True])
def test_transformer_inference_fast_path(lowered, dtype, device):
    if device == "cuda" and t4.ACTIVE:
        pytest.skip("needs a real GPU, for nested tensors")
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, device=device)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 8, device=device)
    for padding in (None, torch.tensor([[0, 0, 0], [0, 0, 1]], device=device).bool()):
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # nested tensors are a prototype
            expected = encoder(x, src_key_padding_mask=padding)
            with repairs(dtype, device):
                found = encoder(x.to(dtype) if lowered else x, src_key_padding_mask=padding)
        torch.testing.assert_close(found[0].float(), expected[0], rtol=0, atol=0.1)


LOGITS = [[12.0, -3.0], [0.5, 14.0], [-1.0, 9.0]]
PATHS = """
p; p.float(); p.view(-1); p.float()[None].squeeze(); p[:, -1]; p[1:, :-1]; p.t().contiguous(); p.permute(1, 0)
p.transpose(-1, 0); p.float().clamp(1e-7, 1 - 1e-7); p[p > 0.4]; torch.cat([p, p], -1); torch.stack([p, p])
"""


def bce(path, logits, dtype):
    probabilities = eval(path, {"p": logits.to(dtype).sigmoid(), "torch": torch})
    return F.binary_cross_entropy(probabilities, torch.zeros_like(probabilities, dtype=torch.float32))


def assert_same_loss(found, expected, logits):
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, logits) for loss in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("path", PATHS.strip().replace("\n", "; ").split("; "))
def test_bce_after_sigmoid_is_exact_from_the_first_step(path, dtype, device):
    logits = torch.tensor(LOGITS, device=device, requires_grad=True)
    with repairs(dtype, device) as fired:
        losses = [bce(path, logits, dtype) for _ in range(2)]
    for loss in losses:
        assert_same_loss(loss, bce(path, logits, torch.float32), logits)
    assert "sigmoid" in fired


@pytest.mark.parametrize("path", ["p.mean(1)", "1 - p * 0.5"])
def test_bce_after_arithmetic_is_exact_from_the_second_step(path, dtype, device):
    logits = torch.tensor(LOGITS, device=device, requires_grad=True)
    with repairs(dtype, device) as fired:
        losses = [bce(path, logits, dtype) for _ in range(2)]
    assert fired == {"binary_cross_entropy", "sigmoid"}
    assert_same_loss(losses[1], bce(path, logits, torch.float32), logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bce_in_evaluation(mode, dtype, device):
    logits = torch.tensor(LOGITS, device=device)
    with mode(), repairs(dtype, device):
        found = bce("p.float().flatten()", logits, dtype)
    torch.testing.assert_close(found, bce("p", logits, torch.float32))


def test_bce_does_not_bypass_a_custom_gradient(dtype):
    class View(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    logits = torch.ones(1, requires_grad=True)
    with repairs(dtype):
        loss = F.binary_cross_entropy(View.apply(logits.to(dtype).sigmoid()), torch.zeros(1))
    assert torch.autograd.grad(loss, logits)[0] < 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_repaired_ops(reentrant, dtype):
    rnn, head = nn.LSTM(3, 3), nn.Linear(3, 3)

    def block(x):
        hidden = head(rnn(x)[0]).masked_fill(x > 1, -1e9)
        return torch.zeros_like(x).index_add_(0, torch.tensor([1, 0]), hidden).to(dtype).sigmoid()

    x = torch.randn(2, 2, 3, requires_grad=True)
    gradients = []
    with repaired("cpu", dtype, lambda op, what: None):
        for call in [lambda x: checkpoint(block, x, use_reentrant=reentrant)] * 2 + [block]:
            with recipe(dtype):
                loss = F.binary_cross_entropy(call(x).mean(0), torch.zeros(2, 3))
            x.grad = None
            loss.backward()
            gradients.append(x.grad)
    torch.testing.assert_close(gradients[0], gradients[2], rtol=0.05, atol=1e-3)


class Gated(nn.Module):
    """Calls many listed ops, none of them in need of repair."""

    def __init__(self):
        super().__init__()
        self.gate, self.rnn, self.head = nn.Linear(4, 4), nn.GRUCell(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        h = self.gate(x)
        h = torch.where(h > 0, h * h.sigmoid(), 0.1).masked_fill(x > 1, -1e4).clamp(-3, 3)
        h = h.lerp(F.pad(h[:, 1:], (0, 1)), torch.tensor(0.3))
        h[0] = 0.5
        return self.head(self.rnn(h.scatter_add(1, torch.zeros_like(x).long(), h)))


@pytest.mark.parametrize(
    "loss", ["F.mse_loss(y.sigmoid(), t)", "F.binary_cross_entropy(y.float().sigmoid(), t)"]
)
def test_a_model_that_needs_no_repair_keeps_its_bits(loss, dtype):
    model, x = Gated(), torch.randn(5, 4)

    def steps():
        losses = [eval(loss, {"y": model(x), "t": torch.ones(5, 1), "F": F}) for _ in range(2)]
        return losses, torch.autograd.grad(sum(losses), list(model.parameters()))

    with recipe(dtype):
        expected = steps()
    with repairs(dtype) as fired:
        torch.testing.assert_close(steps(), expected, rtol=0, atol=0)
    assert not fired


def test_other_ops_never_enter_python(monkeypatch):
    layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout()]
    model = nn.Sequential(*layers, nn.LayerNorm(2), nn.GELU(), nn.Linear(2, 2))
    calls = []
    for name in ("resume", "generic"):
        original = getattr(table.Op, name)
        monkeypatch.setattr(
            table.Op, name, lambda op, *rest, f=original: calls.append(op.name) or f(op, *rest)
        )
    with repairs(torch.bfloat16):
        output = model(torch.ones(2, 1, 4, 4))
        F.cross_entropy(output, torch.tensor([0, 1])) + output.softmax(1).sum() * output.mean()
    assert not calls


def test_remembered_logits_hold_no_graph_and_do_not_outlast_the_run(dtype):
    weight = torch.ones(2, requires_grad=True)
    with repairs(dtype):
        logits = weight.to(dtype)
        abandoned = weakref.ref(logits)
        logits.sigmoid()
        logits = weight.to(dtype)
        kept, result = weakref.ref(logits), logits.sigmoid()
        del logits
        assert abandoned() is None
    gc.collect(0)
    assert kept() is None and result.grad_fn is not None


KERNELS = table.added_kernels("cpu") + table.replacing_kernels("cpu")


def snapshot():
    names = [f"aten::{op.full_name}" for op, _ in KERNELS]
    return [torch._C._dispatch_dump(name) for name in names], dict(vars(torch.Tensor))


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_nothing_is_left_and_nothing_is_printed(ending, capfd):
    before = snapshot()
    with warnings.catch_warnings(), contextlib.suppress(ValueError, KeyboardInterrupt):
        warnings.simplefilter("error")
        with repairs(torch.float16):
            assert snapshot() != before
            if ending:
                raise ending
    assert snapshot() == before
    assert capfd.readouterr() == ("", "")


def test_an_interrupt_while_entering_leaves_nothing(monkeypatch):
    def interrupted(device):
        yield from KERNELS[:20]
        raise KeyboardInterrupt

    before = snapshot()
    monkeypatch.setattr(table, "added_kernels", interrupted)
    with pytest.raises(KeyboardInterrupt), repairs(torch.float16):
        pass
    assert snapshot() == before


def test_runs_overlap_and_end_on_any_thread():
    before, fired = snapshot(), []
    first = repaired("cpu", torch.float16, lambda op, what: fired.append("first"))
    second = repaired("cpu", torch.float16, lambda op, what: fired.append("second"))
    first.__enter__()
    second.__enter__()
    thread = threading.Thread(target=first.__exit__, args=(None, None, None))
    thread.start()
    thread.join()
    with recipe(torch.float16):
        torch.ones(1).dot(torch.ones(1).half())
    second.__exit__(None, None, None)
    assert fired == ["second"] and snapshot() == before


def test_kept_kernels_change_nothing_between_runs():
    before, single, half = snapshot(), torch.ones(2), torch.ones(2).half()
    with kept_registered("cpu", torch.float16):
        for _ in range(2):
            with repairs(torch.float16):
                assert single.dot(half) == 2
            assert half.new_tensor(-1e9).isinf()
            with recipe(torch.float16):
                assert torch.special.chebyshev_polynomial_t(single, 2).tolist() == [1, 1]
                assert F.binary_cross_entropy((half * 12).sigmoid(), single * 0) == 100
                with pytest.raises(RuntimeError, match="same dtype"):
                    single.dot(half)
    assert snapshot() == before


def test_every_listed_op_exists():
    names = [name for listed in table.REPAIRS.values() for name in listed.split()]
    assert len(names) == len(set(names))
    assert {name for name in names if not table.Op.find(name, "AutocastCPU")} <= {"linalg_polar", "cholesky"}

"""With a fixed scale, an unedited loop ends on the same bits as hand-written autocast and GradScaler."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from tests.support import DTYPES, same_bits, weights

SCALE = 512.0


class Plain:
    forward = nullcontext

    def output(self, logits):
        return logits

    def backward(self, loss):
        loss.backward()

    def clip(self, optimizer, model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def step(self, *optimizers):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


class Recipe:
    def __init__(self, precision, device, output=lambda logits: logits):
        self.output = output
        self.forward = lambda: torch.autocast(device, DTYPES[precision])
        self.scaler = torch.amp.GradScaler(device, SCALE, growth_interval=10**9, enabled=precision == "fp16")

    def backward(self, loss):
        self.scaler.scale(loss).backward()

    def clip(self, optimizer, model):
        self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def step(self, *optimizers):
        for optimizer in optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()


class Repeats(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        for _ in range(4):
            x = self.layer(x).tanh()
        return self.head(x)


def dense():
    return nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 4))


def convolutional():
    layers = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 4))


def attention():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 8)), block, nn.Flatten(), nn.Linear(16, 4))


LOOPS = {
    "plain": {"build": dense},
    "conv, BatchNorm, AdamW": {"build": convolutional, "optimizer": torch.optim.AdamW},
    "attention": {"build": attention, "optimizer": torch.optim.Adam},
    "clipping": {"build": dense, "clip": True},
    "accumulation": {"build": dense, "passes": 3, "clip": True},
    "two optimizers": {"build": dense, "split": True},
    "a reused layer": {"build": Repeats},
}


def train(style, device, build, optimizer=torch.optim.SGD, passes=1, clip=False, split=False):
    torch.manual_seed(0)
    model = build().to(device)
    groups = [model[0].parameters(), model[-1].parameters()] if split else [model.parameters()]
    optimizers = [optimizer(group, lr=0.02) for group in groups]
    for _ in range(6):
        for _ in range(passes):
            x, y = torch.randn(8, 16).to(device), torch.randint(3, (8,)).to(device)
            with style.forward():
                value = F.cross_entropy(style.output(model(x)), y) / passes
            style.backward(value)
        if clip:
            style.clip(optimizers[0], model)
        style.step(*optimizers)
    return weights(model)


def check(loop, precision, device, output=lambda logits: logits, **options):
    expected = train(Recipe(precision, device, output), device, **loop)
    with amp_nb.amp(precision, loss_scale=SCALE, device=device, **options) as run:
        got = train(Plain(), device, **loop)
    assert same_bits(got, expected)
    assert not same_bits(got, train(Plain(), device, **loop))
    assert (run.report.precision, run.report.device, run.report.steps) == (precision, device, 6)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", LOOPS)
def test_same_bits(name, precision):
    check(LOOPS[name], precision, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", LOOPS)
def test_same_bits_on_cuda(name, precision):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        # CUDA's cross_entropy takes its log-softmax in the dtype that it is given.
        check(LOOPS[name], precision, "cuda", output=torch.Tensor.float)
        check(LOOPS[name], precision, "cuda", outputs="raw")


def test_fp32_changes_nothing():
    with amp_nb.amp("fp32"):
        got = train(Plain(), "cpu", attention)
    assert same_bits(got, train(Plain(), "cpu", attention))


@pytest.mark.parametrize("precision", DTYPES)
def test_a_layer_with_casts_inside_its_kernel_is_the_same_while_sampled(precision):
    layer, x = nn.Bilinear(4, 4, 3), torch.randn(5, 4)
    with torch.autocast("cpu", DTYPES[precision]):
        expected = layer(x, x).float()
    with amp_nb.amp(precision, heal=False):
        assert torch.equal(layer(x, x), expected)

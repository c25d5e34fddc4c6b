"""Awkward cells, unedited, in a real kernel. Each ends with its own check, which passes in fp32."""

import pytest

from tests.support import DTYPES

SETUP = """
x = torch.randn(24, 3)
y = (x * torch.tensor([0.5, -1.0, 1.5])).sum(1, keepdim=True)
net = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 1))
def error(): return F.mse_loss(net(x), y)
start = error().item()
"""
LEARNT = "\nassert error().item() < start / 20, (start, error().item())"
CELLS = {
    "an evaluation before training, then NumPy": """
with torch.no_grad():
    error()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(30):
    opt.zero_grad()
    error().backward()
    opt.step()
assert abs((x @ net[0].weight.T).detach().numpy()).max() > 0 and net(x).detach().numpy().dtype == "float32"
""",
    "clipping by value under a warm-up schedule": """
opt = torch.optim.SGD(net.parameters(), lr=0.3)
warm_up = torch.optim.lr_scheduler.LinearLR(opt, 0.1)
for _ in range(40):
    opt.zero_grad()
    (50 * error()).backward()
    nn.utils.clip_grad_value_(net.parameters(), 0.1)
    opt.step()
    warm_up.step()
""",
    "momentum written by hand, on a tiny loss": """
speeds = [torch.zeros_like(p) for p in net.parameters()]
for _ in range(40):
    grads = torch.autograd.grad(error() * 1e-9, list(net.parameters()))
    for p, speed, grad in zip(net.parameters(), speeds, grads):
        p.data -= 5e7 * speed.mul_(0.5).add_(grad)
""",
    "sharpness-aware steps": """
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(30):
    error().backward()
    nudges = [0.01 * p.grad / p.grad.norm() for p in net.parameters()]
    for p, nudge in zip(net.parameters(), nudges): p.data += nudge
    opt.zero_grad()
    error().backward()
    for p, nudge in zip(net.parameters(), nudges): p.data -= nudge
    opt.step()
    opt.zero_grad()
""",
    "a closure with a line search": """
opt = torch.optim.LBFGS(net.parameters(), max_iter=15, line_search_fn="strong_wolfe")
def closure():
    opt.zero_grad()
    (loss := error()).backward()
    return loss
opt.step(closure)
""",
    "the whole loop in a thread": """
import threading
def loop():
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(30):
        opt.zero_grad()
        error().backward()
        opt.step()
worker = threading.Thread(target=loop)
worker.start(), worker.join()
""",
    "adversarial inputs and a gradient penalty": """
opt = torch.optim.Adam(net.parameters(), lr=0.05)
for _ in range(50):
    probe = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(F.mse_loss(net(probe), y), probe, create_graph=True)
    opt.zero_grad()
    (F.mse_loss(net(x + 0.01 * slope.detach().sign()), y) + slope.square().sum()).backward()
    opt.step()
""",
}


@pytest.mark.parametrize("precision", ["fp32", *DTYPES])
@pytest.mark.parametrize("name", CELLS)
def test_it_learns(kernel, name, precision):
    kernel.ok(f"%%amp {precision}{SETUP}{CELLS[name]}{LEARNT}")
    report = kernel.report()
    assert report["precision"] == precision
    assert {each["code"] for each in report["findings"] if each["level"] == "warning"} <= {"slow-hardware"}

"""A cell that 16 bits break gets a finding whose advice, applied as printed, makes it pass."""

import pytest
import torch

from tests.support.cells import DATA, LEARNS, MLP, NORMED, advised_lines, loop, run_cell
from tests.support.faulty_cells import (
    ATTENTION,
    LATITUDES,
    LOUD_ATTENTION,
    PRICES,
    ROTARY,
    SATURATED,
    TABLE_IN_THE_CELL,
    UNCURED,
    VANISHING_NORM,
    run_uncured,
)

OWN_OPS = (
    """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.head = nn.Linear(4, 4), nn.Linear(16, 1)

        def forward(self, x):
            q = self.query(x) * 400
            return self.head((q @ q.T) / 400**2)

    model = Net()
    """,
    DATA,
    loop(12),
    LEARNS,
)
BROKEN = [
    (f"fp16 {UNCURED}", PRICES, "overflow"),
    (f"fp16 {UNCURED}", LOUD_ATTENTION, "overflow"),
    (f"fp16 {UNCURED}", VANISHING_NORM, "overflow"),
    (f"fp16 {UNCURED}", OWN_OPS, "overflow"),
    (f"fp16 {UNCURED}", SATURATED, "overflow"),
    (f"bf16 {UNCURED}", SATURATED, "overflow"),
    *(
        (f"{line} --no-heal", cell, "precision-lost")
        for line in ("bf16", "fp16")
        for cell in (ROTARY, LATITUDES)
    ),
]


def assert_advice_cures(line, cell, code):
    broken = run_cell(line, *cell)
    assert broken.failure is not None
    lines = advised_lines(line, broken.warnings[code])
    assert lines, broken.warnings
    for advised in lines:
        cured = run_cell(advised, *cell)
        assert cured.failure is None and not cured.warnings, advised


@pytest.mark.parametrize(("line", "cell", "code"), BROKEN)
def test_advice_cures_the_cell(line, cell, code):
    assert run_cell("fp32", *cell).failure is None
    assert_advice_cures(line, cell, code)


@pytest.mark.gpu
@pytest.mark.parametrize(("line", "cell", "code"), [BROKEN[i] for i in (0, 1, 6, 9)])
def test_advice_cures_the_cell_on_cuda(line, cell, code):
    with torch.device("cuda"):
        assert_advice_cures(f"{line} --device cuda", cell, code)


def loud_norm(expression, size=3000):
    definition = f"""
        class Normalise(nn.Module):
            def forward(self, x):
                return {expression}

        model = nn.Sequential(nn.Linear(4, 8), Normalise(), nn.Linear(8, 1, bias=False))
        y = torch.randn(16, 1).sign()
        x = y.expand(16, 4) * {size}
    """
    return definition, loop(12), LEARNS


@pytest.mark.parametrize(
    "expression", ["x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()", "x / (x * x).sum(-1, True).sqrt()"]
)
def test_a_norm_whose_squares_overflow_is_found_though_all_stays_finite(expression):
    assert_advice_cures("fp16 --no-heal", loud_norm(expression), "precision-lost")
    assert not run_cell("fp16", *loud_norm(expression, size=30)).warnings


def spectrogram(level, call):
    return f"""
        class Mel(nn.Module):
            def forward(self, power):
                return (power @ bands).clamp(min=1e-7).log10()

        power, bands = torch.rand(16, 8) ** 8 * {level}, torch.rand(8, 4) / 8
        model = nn.Sequential(Mel(), nn.Linear(4, 1))
        model[1](features := {call})
        exact = (power.double() @ bands.double()).clamp(min=1e-7).log10()
        assert (features - exact).abs().max() < 0.01
    """


@pytest.mark.parametrize("call", ["model[0](power)", "model[0].forward(power)"])
def test_a_quiet_spectrogram_does_not_underflow(call):
    ran = run_cell("fp16", spectrogram(1e-5, call))
    assert ran.failure is None and not ran.warnings


@pytest.mark.parametrize(
    ("cell", "cure"),
    [
        (PRICES, "--keep-fp32 0 --keep-fp32 2"),
        (LOUD_ATTENTION, "--fp32-ops 0"),
        (OWN_OPS, "--fp32-ops model"),
    ],
)
def test_the_cure_is_no_wider_than_needed(cell, cure):
    assert run_uncured("fp16", *cell).fault["cures"][0] == cure


@pytest.mark.parametrize("line", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "cell", [ROTARY, TABLE_IN_THE_CELL, LATITUDES, loud_norm("x / (x * x).sum(-1, True).sqrt()")]
)
def test_a_fault_that_stays_finite_needs_no_option(cell, line):
    ran = run_cell(line, *cell)
    assert ran.failure is None and not ran.warnings


MASKED = (ATTENTION, DATA, "model = nn.Sequential(Attention(1), nn.Linear(4, 1))\n", loop(20))
TRANSFORMER = (
    """
    x, y = torch.randn(4, 6, 8), torch.randn(4, 6, 8)
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    """,
    loop(12, loss="F.mse_loss(model(x, mask), y)", optimizer="AdamW(model.parameters())"),
    "with torch.no_grad():\n    model.eval()(x, mask)\n",
)
PIXELS = (
    """
    x, y = torch.randint(256, (4, 3, 6, 6)).float(), torch.randn(4, 1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(64, 1))
    """,
    loop(12, optimizer="Adam(model.parameters())"),
)
TIMESTEPS = (
    """
    angle = torch.arange(900.0, 916)[:, None] * torch.logspace(0, -4, 8)
    x, y, model = torch.cat([angle.sin(), angle.cos()], 1), torch.randn(16, 1), nn.Linear(16, 1)
    """,
    loop(12),
)
WARM_UP = (MLP, loop(40, before="opt.param_groups[0]['lr'] = 0.1 * ((step - 1) / 40) ** 12"))
SPARSE = (
    "model = nn.Sequential(nn.Embedding(99, 4, sparse=True), nn.Linear(4, 1))\n",
    "x, y = torch.arange(4), torch.ones(4, 1)\n",
    loop(12),
)
OWN_SCALER = (
    MLP,
    """
    opt, scaler = torch.optim.SGD(model.parameters(), lr=1e-4), torch.amp.GradScaler("cpu")
    for step in range(30):
        opt.zero_grad()
        scaler.scale(F.mse_loss(model(x), y, reduction="sum") * 20).backward()
        scaler.step(opt)
        scaler.update()
    """,
)
HEALTHY = [(NORMED, loop(70)), MASKED, TRANSFORMER, PIXELS, TIMESTEPS, WARM_UP, SPARSE, OWN_SCALER]


@pytest.mark.parametrize("line", ["fp32", "bf16", "fp16", "debug bf16", "debug fp16"])
@pytest.mark.parametrize("cell", HEALTHY)
def test_a_healthy_run_gets_no_warning(line, cell):
    ran = run_cell(line, *cell)
    assert not ran.warnings and "why" not in ran.report.details
    assert "debug-incomplete" not in {each.code for each in ran.report.findings}


def test_a_few_early_skips_stay_quiet():
    ran = run_cell("fp16", *OWN_SCALER)
    assert ran.report.skipped_steps >= 3 and not ran.warnings


def test_huge_gradients_that_a_low_scale_cures_stay_quiet():
    cell = loop(12, loss="F.mse_loss(model(x), y) * 1e7", optimizer="SGD(model.parameters(), lr=1e-9)")
    hooks = (
        "model[0].register_full_backward_hook(lambda *_: None)\nx.requires_grad_()\n"  # rules out a rehearsal
    )
    ran = run_cell("fp16", MLP, hooks, cell)
    assert ran.report.skipped_steps and ran.report.loss_scale < 1 and not ran.warnings


def test_an_evaluation_beside_the_model_does_not_overflow():
    votes = """
        unit = F.normalize(model[0](x))
        votes = (unit @ unit.T / 0.07).exp()
        assert votes.isfinite().all()
    """
    assert run_cell("fp16", MLP, loop(4), votes).failure is None

"""Cells that 16 bits break, and a way to run them so that their faults are explained rather than cured."""

from tests.support.cells import DATA, LEARNS, MLP, loop, run_cell

UNCURED = "--no-heal --no-check"


def run_uncured(line, *parts, **variables):
    return run_cell(f"{line} {UNCURED}", *parts, **variables)


ATTENTION = """
    class Attention(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain, self.query, self.value = gain, nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            q = self.query(x) * self.gain
            future = torch.ones(len(x), len(x), device=x.device).triu(1).bool()
            scores = (q @ q.T).masked_fill(future, float("-inf"))
            return (scores / self.gain**2).softmax(-1) @ self.value(x)
"""
LOUD_ATTENTION = (
    ATTENTION,
    DATA,
    "model = nn.Sequential(Attention(400), nn.Linear(4, 4))\n",
    loop(12),
    LEARNS,
)
PRICES = (
    """
    x = torch.rand(16, 4) * 500_000
    y = (x[:, :1] > x[:, 1:2]).float()
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    """,
    loop(12),
    LEARNS,
)
ROTARY = (
    """
    class Rotary(nn.Module):
        def forward(self, position):
            angle = position[:, None] @ torch.tensor([[0.5, 0.25]])
            angle = torch.cat([angle, angle], 1).float() * 2 * torch.pi
            return angle.cos()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rotary, self.head = Rotary(), nn.Linear(4, 1)

        def forward(self, position):
            return self.head(self.rotary(position))

    x = torch.arange(5000.0, 5016)
    y, model = x[:, None] % 2, Net()
    """,
    loop(30, optimizer="SGD(model.parameters(), lr=0.2)"),
    "assert losses[-1] < 0.01\n",
)
TABLE_IN_THE_CELL = (
    """
    position = torch.arange(5000.0, 5016)[:, None]
    x, y = (position @ torch.tensor([[torch.pi, torch.pi / 2]])).cos(), position % 2
    model = nn.Linear(2, 1)
    """,
    loop(30, optimizer="SGD(model.parameters(), lr=0.2)"),
    "assert losses[-1] < 0.01\n",
)
LATITUDES = (
    """
    x = 48.85 + 0.005 * torch.randn(32, 2)
    y = (x[:, :1] - 48.85) * 200
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4, eps=1e-12), nn.Linear(4, 1))
    model[0].requires_grad_(False)
    """,
    loop(40, optimizer="SGD(model.parameters(), lr=0.1)"),
    "assert losses[-1] < 0.1\n",
)
PRODUCT_IN_THE_LOSS = (
    MLP,
    loop(12, loss="((400 * (error := model(x) - y)).T @ (400 * error)).sum() / 2.56e6"),
    LEARNS,
)
SATURATED = (
    """
    x, y = torch.randn(16, 4), torch.zeros(16, 1)
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    nn.init.constant_(model[0].bias, 10)
    """,
    loop(8, loss="-(1 - model(x)).log().mean()", optimizer="SGD(model.parameters(), lr=0.5)"),
    LEARNS,
)
VANISHING_NORM = (
    """
    class Normalise(nn.Module):
        def forward(self, x):
            return x * (x * x).mean(-1, keepdim=True).rsqrt()

    model = nn.Sequential(nn.Linear(4, 8, bias=False), Normalise(), nn.Linear(8, 1))
    y = torch.randn(16, 1)
    x = y.expand(16, 4) * 1e-4
    """,
    loop(12),
    LEARNS,
)

"""Cures go to the workers with their model, are shared between them, and come back."""

import pytest

SETUP = """
import copy, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

class Clock(nn.Module):
    # bf16 holds small whole numbers exactly, and loses the phase of large ones.
    def __init__(self):
        super().__init__()
        self.stem, self.drop, self.head = nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1)

    def forward(self, x, t):
        h = self.drop(self.stem(x))
        return self.head(h), (t.bfloat16() if h.dtype is torch.bfloat16 else t).float().sin()

def train(model, times):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, t in DataLoader(TensorDataset(torch.randn(len(times), 4), times), batch_size=9):
        optimizer.zero_grad()
        model(x, t)[0].square().mean().backward()
        optimizer.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])

def is_exact(model):
    return torch.equal(model(torch.ones(2, 4), large[:2])[1], large[:2].sin())

torch.manual_seed(0)
small, large = torch.arange(18.0), 1001.3 + 7 * torch.arange(18.0)
old, healthy = Clock(), Clock()
unchecked = copy.deepcopy(healthy)
"""


@pytest.mark.slow
def test_cures_travel_both_ways_and_the_check_changes_nothing(kernel):
    kernel.ok(SETUP)
    kernel.ok("%%amp bf16\ntrain(old, large)")
    assert kernel.report()["cures"]
    kernel.ok("%%amp fp16\nnn.Linear(1, 1)(torch.ones(1))")
    assert "cures" not in kernel.get("amp_nb.state_dict()")
    kernel.ok("""%%amp bf16 --nproc 2
checked_weights = train(healthy, small)
class Watch(Clock): pass
new = Watch()
train(new, torch.cat([small[:4], large[:5], small[:9]]))  # only rank 1's share shows the fault
exact = [None, None]
dist.all_gather_object(exact, is_exact(new))
""")
    assert kernel.get("exact") == [True, True] and kernel.report()["check"]["status"] == "cured"
    assert {each["model"].partition("-")[0] for each in kernel.get("amp_nb.state_dict()['cures']")} == {
        "Watch"
    }
    # With no check, only the cures that the models carry can make them exact.
    kernel.ok("""%%amp bf16 --nproc 2 --no-check
unchecked_weights = train(unchecked, small)
exact = [is_exact(old), is_exact(new), is_exact(unchecked)]
""")
    assert kernel.get("exact") == [True, True, False]
    assert kernel.get("torch.equal(checked_weights, unchecked_weights)")

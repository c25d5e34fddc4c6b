"""Stop under --nproc brings back the training so far, or says that it could not."""

import pytest

SETUP = """
import copy, time, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(8, 4), torch.randn(8, 1)), batch_size=4)
model, losses = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), []
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
twin = copy.deepcopy(model)

def train(model, optimizer, losses, steps, after_step=lambda: None):
    while len(losses) < steps:
        for x, y in loader:
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            after_step()
            if len(losses) == steps:
                break

def distance_from_one_process():
    train(twin, torch.optim.Adam(twin.parameters(), 1e-3), [], len(losses))
    return max((a - b).abs().max().item() for a, b in zip(model.parameters(), twin.parameters()))
"""


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_stop_brings_back_the_training_so_far(kernel, strategy):
    kernel.ok(SETUP)
    cell = f"""%%amp fp32 --nproc 2 --strategy {strategy}
def after_step():
    if len(losses) in (5, 6):
        print("now")  # so Stop may well come twice
    time.sleep(0.05 * dist.get_rank())  # rank 0 is nearly always ahead
train(model, optimizer, losses, 10**9, after_step)
"""
    assert kernel.run(cell, interrupt_on="now").error == "KeyboardInterrupt"
    report, steps = kernel.report(), kernel.get("len(losses)")
    assert report["status"] == "interrupted" and steps >= 5
    assert [each["steps"] for each in report["details"]["ranks"]] == [steps, steps]
    assert kernel.get("[int(each['step']) for each in optimizer.state.values()]") == [steps] * 4
    assert kernel.get("distance_from_one_process()") < 1e-4
    assert any(f"up to step {steps} is kept" in each["message"] for each in report["findings"])
    assert not [each for each in report["findings"] if each["level"] == "warning"]


@pytest.mark.slow
def test_a_cell_that_has_moved_on_is_stopped_and_can_catch_it(kernel):
    kernel.ok(SETUP)
    cell = """%%amp fp32 --nproc 2
train(model, optimizer, losses, 3)
try:
    dist.barrier()
    print("now")
    time.sleep(200)
except KeyboardInterrupt:
    caught = True
"""
    assert kernel.run(cell, interrupt_on="now").status == "ok"
    assert kernel.get("(caught, len(losses), distance_from_one_process() < 1e-5)") == (True, 3, True)

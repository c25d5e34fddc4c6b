"""Models that 16 bits break in different ways, each with a batch that shows it."""

import torch
from torch import nn


class Glue(nn.Module):
    """Two layers, and between them some arithmetic of the model's own."""

    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Linear(6, 8), nn.Linear(8, 4), between

    def forward(self, x):
        return self.between(self, x)


def large_angle(model, x):
    hidden = model.first(x)
    return model.last(hidden + torch.arange(4000, 4008).to(hidden).cos())


def long_running_sum(model, x):
    hidden = model.first(x).sigmoid()
    total = hidden.new_zeros(8)
    total.index_add_(0, torch.arange(8).repeat(6000), hidden[0].repeat(6000))
    return model.last(hidden * total / 3000)


def cancellation(model, x):
    hidden = model.first(x)
    return model.last((hidden + 3000) - 3000)


def packed_ids(model, x):
    hidden = model.first(x)
    return torch.cat([model.last(hidden), torch.arange(5001, 5001 + len(x)).to(hidden)[:, None]], 1)


def bucket_numbers(model, x):
    hidden = model.first(x)
    return model.last(hidden), ((hidden > 0).to(hidden) * 3 ** torch.arange(4, 12)).sum(1).long()


def saturated_scores(model, x):
    return (model.last(model.first(x)) + 10).sigmoid().flatten()


def merged_positions(model, x):
    hidden = model.first(x)
    return model.last(hidden), torch.arange(9000, 9040).to(hidden).unique()


def squares_beyond_fp16(model, x):
    hidden = model.first(x) * 2000
    return model.last(hidden * hidden.square().mean(1, keepdim=True).rsqrt())


def root_at_zero(model, x):
    """Only its gradient is broken: 16 bits round the root's argument to 0."""
    hidden = model.first(x)
    return model.last(hidden + 1e-3 * (1 - (1 - 1e-5 * (1 + hidden.square()))).sqrt())


def gram_matrix(model, x):
    z = 4 * model.first(x).float()
    return torch.linalg.cholesky(z @ z.T + 1e-2 * torch.eye(len(z))).diagonal().log()


def probabilities(model, x):
    return (model.last(model.first(x)).softmax(1).sum(1) - 1) * 1000 + model.first(x)[:, 0]


FRAGILE = [large_angle, long_running_sum, cancellation, packed_ids, bucket_numbers, saturated_scores]
FRAGILE += [merged_positions, root_at_zero, squares_beyond_fp16, gram_matrix, probabilities]


def many_small_steps(model, x):
    """Every op is listed, so only the check can find that the state stops moving."""
    state = start = model.first(x)
    for _ in range(300):
        state = state + start * 0.001
    return model.last(state)


def outputs_of(model, x):
    outputs = model(x)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    model.zero_grad()
    outputs[0].square().sum().backward()
    return [*outputs, model.first.weight.grad.clone()]


def is_close(found, exact, tolerance=0.1):
    return found.shape == exact.shape and (found - exact).float().norm() <= tolerance * exact.float().norm()


def glued(between):
    torch.manual_seed(0)
    return Glue(between), torch.randn(32, 6)


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 16), nn.Linear(16, 8), nn.LayerNorm(8)
        self.down.weight.data *= gain

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu()))


def stack_of_blocks(loud=(), gain=1e6):
    """The `down` layer of each loud block overflows fp16, and the norm after it brings the values back."""
    torch.manual_seed(0)
    blocks = [Block(gain if index in loud else 1) for index in range(6)]
    return nn.Sequential(*blocks, nn.Linear(8, 4)), torch.randn(16, 8), torch.randn(16, 4)

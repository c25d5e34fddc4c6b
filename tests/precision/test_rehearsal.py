"""The backward pass that chooses the loss scale holds no weight's gradient, and may run out of memory."""

import weakref

import pytest
import torch
from torch import nn

import amp_nb
from amp_nb.compat.autograd import walk
from amp_nb.precision.scaling.discarding import discarding_gradients
from amp_nb.precision.scaling.gradients import largest
from tests.support import mlp, regression


def test_each_gradient_is_seen_and_then_freed():
    model, (x, _) = mlp(), regression()
    weights, loss = list(model.parameters()), model(x).square().sum()
    seen, peaks = [], []

    def observe(gradient):
        seen.append(weakref.ref(gradient.untyped_storage()))
        peaks.append(largest([gradient]))

    with discarding_gradients(walk([loss.grad_fn]), weights, observe):
        kept = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    assert kept == (None,) * 4 and [each() for each in seen] == [None] * 4
    loss.backward()
    assert sorted(peaks) == sorted(each.grad.abs().max().item() for each in weights)


def test_a_large_embeddings_gradient_is_never_made():
    embedding, shapes = nn.Embedding(2**14, 8), []
    loss = embedding(torch.arange(3)).sum()
    with discarding_gradients(
        walk([loss.grad_fn]), [embedding.weight], lambda each: shapes.append(each.shape)
    ):
        torch.autograd.grad(loss, [embedding.weight], allow_unused=True)
    assert shapes == [(3, 8)]


def test_the_sum_over_the_uses_of_an_fp16_weight_is_kept_because_it_may_overflow():
    weight = torch.zeros(1, dtype=torch.float16, requires_grad=True)
    loss = (weight * 4e4 + weight * 4e4).sum()
    with discarding_gradients(walk([loss.grad_fn]), [weight], print):
        assert torch.autograd.grad(loss, [weight])[0].isinf()


@pytest.mark.parametrize("values", [[1.0, -3.0], [torch.nan, 1.0], [-torch.inf, 1.0], []])
def test_largest_is_the_largest_magnitude(values):
    expected = torch.tensor([*values, 0.0]).abs().max().item()
    assert largest([torch.tensor(values), None]) == pytest.approx(expected, nan_ok=True)


def test_a_rehearsal_that_runs_out_of_memory_is_skipped():
    model, (x, y) = mlp(), regression()
    requests = iter([2**60, 1])  # bytes: the first pass, which is the rehearsal, cannot have them
    with amp_nb.amp("fp16", quiet=True) as run:
        loss = nn.functional.mse_loss(model(x), y)
        loss.grad_fn.register_prehook(lambda _: torch.empty(next(requests), dtype=torch.uint8).shape and None)
        loss.backward()
    exact = torch.autograd.grad(nn.functional.mse_loss(model(x), y), model[0].weight)[0]
    assert next(requests, None) is None and run.report.skipped_steps == 0
    assert torch.allclose(model[0].weight.grad, exact, atol=1e-3)

"""Where CUDA's autocast alone would take a wasteful kernel, or the wrong dtype."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import amp_nb

TOKENS = 256


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project = nn.Linear(8, 64, device="cuda")

    def forward(self, x):
        query, key, value = self.project(x).view(1, -1, 8, 8).transpose(1, 2).split([4, 2, 2], 1)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def attend(model, x):
    """The output, a gradient, and the bytes that were kept for it."""
    before = torch.cuda.memory_allocated()
    output = model(x)
    kept = torch.cuda.memory_allocated() - before
    return output, *torch.autograd.grad(output.square().sum(), model.project.weight), kept


@pytest.mark.gpu
def test_grouped_query_attention_keeps_no_table_of_scores():
    model, x = Attention(), torch.randn(TOKENS, 8, device="cuda")
    *expected, _ = attend(model, x)
    with amp_nb.amp("fp16", device="cuda", check=False):
        *got, kept = attend(model, x)
    assert kept < 4 * TOKENS**2
    for one, other in zip(got, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0.01 * other.abs().max().item())


@pytest.mark.gpu
def test_heads_that_do_not_divide_get_torchs_own_error():
    query, key = (torch.ones(1, heads, 2, 8, device="cuda") for heads in (3, 2))
    with pytest.raises(RuntimeError, match="must divide"), amp_nb.amp("fp16", device="cuda"):
        F.scaled_dot_product_attention(query, key, key, enable_gqa=True)


@pytest.mark.gpu
@pytest.mark.torchscript
def test_attention_can_be_scripted_in_a_run():
    def attention(x: torch.Tensor):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 2, 4, 8)
    with amp_nb.amp("fp16", device="cuda"):
        scripted = torch.jit.script(attention)
    torch.testing.assert_close(scripted(x), attention(x))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_in_bf16_a_recurrent_layer_is_never_given_to_autocast(kind):
    layer, x = kind(4, 4).cuda(), torch.randn(3, 4, device="cuda").bfloat16()
    expected = layer(pack_sequence([x.float()]))[0].data
    with amp_nb.amp("bf16", device="cuda") as run:
        output = layer(pack_sequence([x]))[0].data
    assert torch.equal(output, expected) and "fp32" in run.report.details["facts"]["Recurrent layers"]

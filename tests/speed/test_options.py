"""Each speed option works alone, keeps the results, and is undone."""

import pytest
import torch
from torch import nn

import amp_nb
from tests.support import codes, mlp, regression, train, weights


class ConvNet(nn.Module):
    def __init__(self, flatten=lambda hidden: hidden.flatten(1)):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.Sequential(nn.Conv2d(1, 4, 2), nn.ReLU(), nn.Conv2d(4, 4, 2))
        self.flatten, self.head = flatten, nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.flatten(self.convs(x.view(-1, 1, 4, 4))))


def layouts(model, optimizer):
    state = [value for each in optimizer.state.values() for value in each.values()]
    tensors = [*model.parameters(), *(weight.grad for weight in model.parameters()), *state]
    return [(each.is_contiguous(), each.device) for each in tensors]


def check_same_training(make_optimizer, device, **options):
    results = []
    for chosen in ({}, options):
        model, (x, y) = ConvNet().to(device), (each.to(device) for each in regression(inputs=16))
        optimizer = make_optimizer(model.parameters())
        train(model, x, y, 2, optimizer)
        before = layouts(model, optimizer), optimizer.state_dict()["param_groups"]
        with amp_nb.amp("fp32", device=device, **chosen) as run:
            train(model, x, y, 4, optimizer)
        assert (layouts(model, optimizer), optimizer.state_dict()["param_groups"]) == before
        train(model, x, y, 2, optimizer)
        results.append(weights(model))
    torch.testing.assert_close(
        *results, rtol=1e-2 if device == "cuda" else 1e-4, atol=1e-3 if device == "cuda" else 1e-5
    )
    assert not codes(run.report)


OPTIMIZERS = [torch.optim.AdamW, lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9)]
OPTIONS = [{"channels_last": True}, {"fused": True}, {"channels_last": True, "fused": True}]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_same_training(options, make_optimizer):
    check_same_training(make_optimizer, "cpu", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_same_training_on_cuda(make_optimizer):
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
    check_same_training(
        make_optimizer, "cuda", channels_last=True, fused=True, tf32=has_tf32, cudnn_benchmark=True
    )


def test_the_options_take_effect():
    model, layout = ConvNet(), []
    model.convs.register_forward_hook(
        lambda _, __, out: layout.append(out.is_contiguous(memory_format=torch.channels_last))
    )
    with amp_nb.amp("fp32", channels_last=True, fused=True), torch.profiler.profile() as profile:
        train(model, *regression(inputs=16), 3, torch.optim.AdamW(model.parameters()))
    assert sum(event.name.startswith("Optimizer.step") for event in profile.events()) == 3
    assert layout == [True] * 3
    assert sum(event.name == "aten::_fused_adamw_" for event in profile.events()) == 3


def test_a_view_after_a_convolution_still_runs():
    model, (x, y) = ConvNet(lambda hidden: hidden.view(len(hidden), -1)), regression(inputs=16)
    with amp_nb.amp("fp32", channels_last=True) as run:
        loss = train(model, x, y)
    assert loss == pytest.approx(train(ConvNet(), x, y), rel=1e-4)
    assert "channels-last-view" in codes(run.report)


def test_weights_gradients_and_outputs_keep_their_layout():
    model = ConvNet().convs
    with amp_nb.amp("fp32", channels_last=True):
        output = model(torch.ones(2, 1, 4, 4))
        output.sum().backward()
        assert all(each.is_contiguous() for each in (output, model[2].weight, model[2].weight.grad))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
def test_a_convolution_still_scripts_and_compiles():
    model, x = ConvNet().convs, torch.randn(2, 1, 4, 4)
    with amp_nb.amp("fp32", channels_last=True):
        outputs = [torch.jit.script(model)(x), torch.compile(model, backend="eager", fullgraph=True)(x)]
    torch.testing.assert_close(outputs, [model(x)] * 2)


def test_an_option_that_does_not_suit_is_a_finding():
    model = mlp()
    with amp_nb.amp("fp32", channels_last=True, fused=True, tf32=True) as run:
        train(model, *regression(), 2, torch.optim.RMSprop(model.parameters()))
    messages = " ".join(finding.message for finding in run.report.findings)
    assert all(
        part in messages
        for part in ("RMSprop runs unfused", "no 2-D or 3-D convolution", "--tf32 has no effect")
    )

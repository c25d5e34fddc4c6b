import copy
import gc
import random
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_nb
from amp_nb.compat.autograd import may_be_recomputed
from amp_nb.diagnose.replay import Replay
from amp_nb.state.blocks import Blocks
from tests.support import codes, mlp, regression, same_bits, torch_state, train, weights
from tests.support.memory import Block, Stack

X, Y = regression(16, 8)


def trained(model, loss_of, precision="fp32", steps=3, **options):
    """The state of a copy after training, its last gradients, the next random numbers, and the report."""
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(1)
    random.seed(1)
    numpy.random.seed(1)
    with amp_nb.amp(precision, quiet=True, **options) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    state = weights(model) | {
        "torch": torch.rand(2),
        "python": torch.tensor([random.random(), numpy.random.rand()]),
    }
    state |= {f"{name}.grad": each.grad for name, each in model.named_parameters() if each.grad is not None}
    return state, run.report


def mse(model):
    return nn.functional.mse_loss(model(X), Y)


def assert_unchanged_by_recompute(model, loss_of=mse, precision="fp32", **options):
    plain, plain_report = trained(model, loss_of, precision, **options)
    recomputed, report = trained(model, loss_of, precision, recompute=True, **options)
    assert same_bits(plain, recomputed)
    assert report.loss_scale == plain_report.loss_scale and "recompute-differs" not in codes(report)
    assert report.memory_parts["activations"] < plain_report.memory_parts["activations"]
    return report


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true", "fp16-master"])
def test_gradients_dropout_and_statistics_are_as_without_it(precision):
    before = torch_state()
    report = assert_unchanged_by_recompute(Stack(), precision=precision)
    assert report.details["facts"]["recomputed"] == "3 × Block"
    assert "--recompute" not in [each.option for each in report.cures] and torch_state() == before


@pytest.mark.parametrize(
    "options",
    [
        {"keep_fp32": "blocks.1"},
        {"keep_fp32": "*.down"},
        {"fp32_ops": "Block"},
        {"fp32_ops": "Stack"},
        {"scope": "model"},
    ],
    ids=str,
)
def test_with_modules_in_fp32(options):
    assert_unchanged_by_recompute(Stack(), precision="bf16", **options)


class Awkward(Block):
    """Overwrites its input, counts its calls, draws from Python's generator, and has a buffer that it reads."""

    def __init__(self, width):
        super().__init__(width)
        self.down, self.calls = nn.utils.parametrizations.spectral_norm(self.down), 0

    def forward(self, x, gain):
        self.calls += 1
        x = x.mul_(0.9) if x.requires_grad else x
        return super().forward(x, gain * random.random() / self.calls)


def test_a_block_with_side_effects():
    assert_unchanged_by_recompute(Stack(block=Awkward))


class Noisy(Block):
    def forward(self, x, gain):
        return super().forward(x, gain * numpy.random.rand())


def test_a_block_that_draws_from_numpy():
    assert_unchanged_by_recompute(Stack(block=Noisy))


GENERATORS = {
    "numpy": (lambda: numpy.random.default_rng(0), lambda generator: generator.random()),
    "numpy's older": (lambda: numpy.random.RandomState(0), lambda generator: generator.rand()),
    "python": (lambda: random.Random(0), lambda generator: generator.random()),
    "torch": (
        lambda: torch.Generator().manual_seed(0),
        lambda generator: torch.rand((), generator=generator),
    ),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("made_in", ["__init__", "forward"])
def test_a_block_with_a_generator_of_its_own(kind, made_in):
    make, draw = GENERATORS[kind]

    class Drawing(Block):
        def __init__(self, width):
            super().__init__(width)
            self.generator = make() if made_in == "__init__" else None

        def forward(self, x, gain):
            self.generator = self.generator or make()
            return super().forward(x, gain * draw(self.generator))

    assert_unchanged_by_recompute(Stack(block=Drawing))


def test_a_second_pass_that_differs_is_reported():
    class Unseeded(Block):
        def forward(self, x, gain):
            return super().forward(x, gain * (1 + 1000 * numpy.random.default_rng().random()))

    assert "recompute-differs" in codes(trained(Stack(block=Unseeded), mse, steps=1, recompute=True)[1])


@pytest.mark.parametrize(("depth", "recomputed"), [(5, 5), (6, 5), (12, 10), (24, 22)])
def test_the_last_blocks_of_a_deep_stack_keep_their_activations(depth, recomputed):
    model = Stack(depth=depth)
    assert Blocks(model).repeated == list(model.blocks[:recomputed])
    assert assert_unchanged_by_recompute(model).details["facts"]["recomputed"] == f"{recomputed} × Block"


def test_a_long_sequential_is_cut_into_segments():
    layers = [
        x for _ in range(8) for x in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(0.1))
    ]
    report = assert_unchanged_by_recompute(nn.Sequential(*layers, nn.Linear(8, 1)))
    assert report.details["facts"]["recomputed"] == "5 × segments of a Sequential"


def test_two_passes_before_one_backward_and_a_gradient_penalty():
    def loss_of(model):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        loss = slope.square().mean() + mse(model)
        model.eval()
        loss = loss + mse(model)
        model.train()
        return loss

    assert same_bits(trained(Stack(), loss_of)[0], trained(Stack(), loss_of, recompute=True)[0])


def test_functional_call_recomputes_with_the_weights_it_was_given():
    def loss_of(model):
        doubled = {name: 2 * each for name, each in model.named_parameters()}
        return torch.func.functional_call(model, doubled, (X,)).square().mean() / 100

    assert_unchanged_by_recompute(Stack(), loss_of)


def test_torchs_transformer_with_masks():
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 2, 2, 32, batch_first=True)
    x, mask = torch.randn(2, 6, 8), nn.Transformer.generate_square_subsequent_mask(6)
    report = assert_unchanged_by_recompute(model, lambda m: (m(x, x, tgt_mask=mask) * x).mean(), "bf16")
    assert report.details["facts"]["recomputed"] == "2 × TransformerEncoderLayer, 2 × TransformerDecoderLayer"


@pytest.mark.filterwarnings("ignore:.*past_key_values:FutureWarning")
@pytest.mark.parametrize(("family", "precision"), [("llama", "fp16"), ("gpt2", "bf16"), ("t5", "fp32")])
def test_hugging_face_models_with_their_caches(family, precision):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    ends = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    if family == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 3, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(decoder_start_token_id=0, **sizes, **ends)
        )
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **sizes, **ends)
        )
    tokens, caches = torch.randint(20, (2, 6)), []

    def loss_of(model):
        output = model(input_ids=tokens, labels=tokens, use_cache=True)
        if family != "t5":  # a second call goes on from the first one's cache
            output = model(input_ids=tokens, labels=tokens, past_key_values=output.past_key_values)
            caches.append(output.past_key_values)
        return output.loss

    assert_unchanged_by_recompute(model, loss_of, precision, steps=2)
    assert all(each.get_seq_length() == 12 for each in caches)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("resnet18", {"BasicBlock"}),
        ("mobilenet_v3_small", {"InvertedResidual", "Conv2dNormActivation"}),
        ("swin_t", {"SwinTransformerBlock", "PatchMerging"}),
        ("densenet121", {"_DenseLayer", "_Transition"}),
        ("vgg11", set()),
    ],
)
def test_blocks_of_torchvision_models(name, kinds):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):
        model = models.get_model(name)
    blocks = Blocks(model)
    assert {type(each).__name__ for each in blocks.repeated + blocks.flat} - {"Sequential"} == kinds
    covered = {id(x) for group in blocks.groups() for each in group for x in each.parameters()}
    assert len(covered) > 0.7 * len(list(model.parameters()))


def test_a_model_that_checkpoints_itself_is_left_to_it():
    class Checkpointing(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return self.head(x)

    state, report = trained(Checkpointing(), mse, recompute=True)
    assert same_bits(state, trained(Checkpointing(), mse)[0])
    assert "recompute-unused" in codes(report)


def test_it_says_when_there_are_no_blocks():
    with amp_nb.amp("fp32", recompute=True, quiet=True) as run:
        train(mlp(), *regression())
    assert "no model with repeated blocks" in next(
        x.message for x in run.report.findings if x.code == "recompute-unused"
    )


def test_an_overwritten_second_input_is_an_error_and_no_wrong_gradient():
    class Overwriting(Stack):
        def forward(self, x):
            gain = torch.ones(())
            for block in self.blocks:
                x = block(x, gain.add_(1))
            return self.head(x)

    class Adding(Block):
        def forward(self, x, gain):
            return super().forward(x + gain)

    with pytest.raises(RuntimeError, match="An input or a weight of Adding was changed"):
        trained(Overwriting(block=Adding), mse, recompute=True)


def test_a_pass_without_backward_leaves_nothing_alive():
    model, storages = Stack(), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, args, out: storages.append(weakref.ref(out.untyped_storage())))
    gc.disable()
    try:
        with amp_nb.amp("fp32", recompute=True, quiet=True):
            model(X)
            assert [each() for each in storages] == [None] * 3
    finally:
        gc.enable()


class Failing(Block):
    """Raises as CUDA's allocator does, in one of its calls, after it has drawn numbers and updated buffers."""

    calls_left = 0

    def forward(self, x, gain):
        output = super().forward(x, gain * random.random() * numpy.random.rand())
        Failing.calls_left -= torch.is_grad_enabled()
        if Failing.calls_left == 0 and torch.is_grad_enabled() and not may_be_recomputed():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 KiB.")
        return output


@pytest.mark.parametrize(("precision", "call", "step"), [("fp32", 2, 1), ("bf16", 6, 2), ("fp16", 8, 3)])
def test_a_pass_that_runs_out_of_memory_runs_again_as_if_once(precision, call, step):
    Failing.calls_left = -1
    plain, _ = trained(Stack(block=Failing), mse, precision, steps=5, check=False)
    Failing.calls_left = call
    cured, report = trained(Stack(block=Failing), mse, precision, steps=5, check=False)
    assert same_bits(plain, cured)
    assert [(each.option, each.step) for each in report.cures] == [("--recompute", step)]


def test_a_second_try_is_exact_where_the_check_has_shown_what_a_call_draws():
    Failing.calls_left = -1
    plain, _ = trained(Stack(block=Failing), mse, "fp16")
    Failing.calls_left = 2
    cured, report = trained(Stack(block=Failing), mse, "fp16")
    assert same_bits(plain, cured) and [each.option for each in report.cures] == ["--recompute"]


def test_a_list_that_a_hook_fills_gets_each_entry_once():
    model, seen = Stack(), []
    model.blocks[1].register_forward_hook(lambda module, args, output: seen.append(len(seen)))
    trained(model, mse, recompute=True)
    assert seen == [0, 1, 2]


def test_a_parametrized_weight_is_computed_once_in_each_pass():
    model = Stack()
    for block in model.blocks:
        nn.utils.parametrizations.spectral_norm(block.up)
    assert_unchanged_by_recompute(model, precision="bf16")


def test_no_heal_lets_the_error_through():
    Failing.calls_left = 2
    with pytest.raises(torch.OutOfMemoryError):
        trained(Stack(block=Failing), mse, heal=False)
    assert not amp_nb.last_report().cures


def test_no_second_try_on_a_batch_that_the_first_has_changed():
    class Normalising(Stack):
        def forward(self, x):
            return super().forward(x.div_(2))

    Failing.calls_left = 2
    with pytest.raises(torch.OutOfMemoryError):
        trained(Normalising(block=Failing), lambda model: model(X.clone()).sum())


def test_a_late_batch_gets_a_second_try_too():
    batches = iter([X] * 6 + [X.repeat(2, 1)])
    Failing.calls_left = 6 * 3 + 2
    _, report = trained(Stack(block=Failing), lambda model: model(next(batches)).mean(), steps=7)
    assert [each.step for each in report.cures] == [7]


def test_what_the_failed_pass_stored_is_let_go_before_the_replay(monkeypatch):
    class Storing(Failing):
        def forward(self, x, gain):
            self.penalty = x.square().mean()
            return super().forward(x, gain)

    def spying(self, *args):
        alive.extend(each for each in gc.get_objects() if type(each) is torch.Tensor and each.grad_fn)
        return forward(self, *args)

    gc.collect()
    before = {id(each) for each in gc.get_objects() if type(each) is torch.Tensor}
    alive, forward, Failing.calls_left = [], Replay.forward, 3
    monkeypatch.setattr(Replay, "forward", spying)
    assert trained(Stack(block=Storing), mse, steps=1)[1].cures
    assert [each for each in alive if id(each) not in before] == []


def test_a_block_that_returns_its_changed_argument_draws_no_warning():
    class InPlace(nn.Linear):
        def forward(self, batch):
            batch.hidden = super().forward(batch.hidden).tanh()
            return batch

    model, x = nn.Sequential(*(InPlace(8, 8) for _ in range(4))), torch.randn(4, 8)
    (exact,) = torch.autograd.grad(model(SimpleNamespace(hidden=x)).hidden.sum(), model[0].weight)
    with amp_nb.amp("fp32", recompute=True, quiet=True) as run:
        model(SimpleNamespace(hidden=x)).hidden.sum().backward()
    assert not codes(run.report) and run.report.details["facts"]["recomputed"] == "4 × InPlace"
    assert torch.equal(model[0].weight.grad, exact)

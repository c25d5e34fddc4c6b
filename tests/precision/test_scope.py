"""Outside a model, 16 bits start only at a weight. A library's preprocessing and metrics stay in fp32."""

import io

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision import tv_tensors
from torchvision.transforms import functional
from torchvision.transforms.v2 import functional as functional_v2

import amp_nb
from tests.support import DTYPES, mlp
from tests.support.cells import MLP, loop, run_cell

CORNERS = [[0, 0], [39, 0], [39, 39], [0, 39]], [[3, 1], [37, 4], [35, 39], [1, 36]]


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("library", [functional, functional_v2])
def test_functional_transforms_give_fp32s_pixels(precision, library):
    def warp():
        return torch.stack([library.rotate(image, 17), library.perspective(image, *CORNERS)])

    image = torch.rand(1, 40, 40)
    with amp_nb.amp(precision):
        warped = warp()
    assert torch.equal(warped, warp())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.torchscript
def test_a_transform_can_still_be_scripted():
    image = torch.rand(1, 8, 8)
    with amp_nb.amp("bf16"):
        scripted = torch.jit.script(functional.rotate)
    assert torch.equal(scripted(image, 30.0), functional.rotate(image, 30.0))


def test_boxes_keep_their_pixels():
    boxes = tv_tensors.BoundingBoxes([[701.0, 803, 707, 809]], format="XYXY", canvas_size=(1000, 1000))
    with amp_nb.amp("bf16"):
        moved = functional_v2.rotate(boxes, 2.0)
    assert torch.equal(moved, functional_v2.rotate(boxes, 2.0))


@pytest.mark.parametrize("precision", DTYPES)
def test_metrics_are_exact_however_they_are_called(precision):
    def scores():
        ssim, kappa = metrics.image.StructuralSimilarityIndexMeasure(), metrics.CohenKappa("binary")
        kappa.update(labels, labels.roll(1))
        ssim.update(noisy, smooth)
        functional_ssim = metrics.functional.image.structural_similarity_index_measure(noisy, smooth)
        return torch.stack([ssim.compute(), ssim(noisy, smooth), functional_ssim, kappa.compute()])

    metrics = pytest.importorskip("torchmetrics")
    smooth, labels = torch.linspace(200, 255, 256).view(1, 1, 16, 16), torch.arange(1000) % 7 // 4
    noisy = smooth + torch.randn_like(smooth)
    with amp_nb.amp(precision):
        found = scores()
    assert torch.equal(found, scores())


def test_quiet_audio_gives_fp32s_features():
    def features():
        return extractor(audio, sampling_rate=16000, return_tensors="pt").input_features

    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(chunk_length=1)
    audio = numpy.random.default_rng(0).normal(0, 1e-4, 8000).astype("float32")
    with amp_nb.amp("fp16"):
        found = features()
    assert torch.equal(found, features())


@pytest.mark.parametrize("precision", DTYPES)
def test_products_beside_a_model_stay_in_fp32_even_before_its_first_call(precision):
    ran = run_cell(precision, MLP, "before = x @ x.T\nhidden = model[0](x)\nafter = hidden @ hidden.T\n")
    assert (ran["before"].dtype, ran["after"].dtype) == (torch.float32, torch.float32)
    assert ran.report.precision == precision


def test_a_model_that_the_code_does_not_show_counts_from_its_first_call():
    ran = run_cell("bf16", "out = things[0](x)\nscores = out @ out.T", things=[mlp()], x=torch.ones(2, 4))
    assert ran["scores"].dtype is torch.float32


def test_a_cell_with_no_model_has_its_products_cast():
    assert (
        run_cell("bf16", "a = torch.ones(2, 2)\nb = torch.einsum('ij,jk', a, a)")["b"].dtype is torch.bfloat16
    )


@pytest.mark.parametrize("name", ["result", "pipeline", "backward", "Converted"])
def test_no_name_changes_what_is_cast(name):
    assert run_cell("bf16", f"a = torch.ones(2, 2)\n{name} = a @ a")[name].dtype is torch.bfloat16


@pytest.mark.parametrize(
    "source", ["from torch.nn import Linear as L\n{}\nL(2, 2)", "build()\n{}", "{}\nbuild()"]
)
def test_a_model_that_the_cell_builds_is_foreseen(source):
    ran = run_cell("bf16", source.format("data = a @ a"), a=torch.ones(2, 2), build=lambda: nn.Linear(2, 2))
    assert ran["data"].dtype is torch.float32


def test_the_output_of_a_16_bit_model_may_meet_its_weights():
    model = mlp().bfloat16()
    with amp_nb.amp("bf16"), torch.no_grad():
        scores = model[0](torch.ones(2, 4).bfloat16()) @ model[2].weight.T
    assert scores.dtype is torch.float32


@pytest.mark.parametrize("product", ["x @ w", "F.linear(x, w.T)", "x @ w.T.T", "(x @ w) @ torch.ones(3, 3)"])
def test_16_bits_start_at_a_trained_tensor(product):
    source = f"x, w = torch.ones(2, 3), torch.ones(3, 3, requires_grad=True)\ny = {product}\nz = x @ x.T\n"
    ran = run_cell("bf16", source, "y.sum().backward()")
    assert (ran["y"].dtype, ran["z"].dtype) == (torch.bfloat16, torch.float32)


def test_a_layers_own_work_is_cast_and_a_search_in_its_weight_is_not():
    ran = run_cell(
        "bf16", MLP, "model.requires_grad_(False)\na = model[0].forward(x)\nb = x @ model[0].weight.T"
    )
    assert (ran["a"].dtype, ran["b"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("scope", "dtype"), [("cell", torch.bfloat16), ("model", torch.float32)])
def test_the_other_scopes_keep_their_meaning(scope, dtype):
    assert run_cell(f"bf16 --scope {scope}", MLP, "out = model(x)\ngram = out @ out.T")["gram"].dtype is dtype


def test_the_users_own_autocast_block_wins():
    block = "model(x)\nwith torch.autocast('cpu', torch.float16):\n    gram = x @ x.T\nlater = x @ x.T"
    ran = run_cell("bf16", MLP, block)
    assert (ran["gram"].dtype, ran["later"].dtype) == (torch.float16, torch.float32)


def test_a_module_without_weights_is_no_model():
    loss = """
        class Gram(nn.Module):
            def forward(self, x):
                self.dtype = (x @ x.T).dtype
                return x
        gram = Gram()
        gram(model(x))
    """
    assert run_cell("bf16", MLP, loss)["gram"].dtype is torch.float32


@pytest.mark.parametrize("precision", DTYPES)
def test_an_evaluation_beside_the_model_does_not_overflow(precision):
    votes = "unit = F.normalize(model[0](x))\nassert (unit @ unit.T / 0.07).exp().isfinite().all()\n"
    ran = run_cell(precision, MLP, loop(4), votes)
    assert ran.failure is None and not ran.warnings


def test_a_checkpoint_outside_the_model_recomputes_alike():
    model, x = mlp(), torch.ones(2, 4)
    with amp_nb.amp("bf16"):
        checkpoint(lambda out: (out @ out.T).tanh(), model(x), use_reentrant=False).sum().backward()
    assert model[0].weight.grad.isfinite().all()


def test_the_users_own_modes_come_and_go_inside_the_run():
    model = mlp()
    with amp_nb.amp("bf16"):
        torch.set_default_device("cpu")
        with torch.device("cpu"):
            out = model(torch.ones(2, 4))
            inside = out @ out.T
        torch.set_default_device(None)
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context")  # torch 2.9 trips over the None left there
        after = out @ out.T
    assert inside.dtype is after.dtype is torch.float32


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", DTYPES)
def test_tracing_bakes_in_no_cast(precision):
    model, x, file = mlp(), torch.ones(2, 4), io.BytesIO()
    with amp_nb.amp(precision):
        model(x).sum().backward()
        torch.jit.save(torch.jit.trace(model.eval(), x), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "aten::to" not in str(loaded.inlined_graph)
    assert torch.equal(loaded(x), model(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_exporting_bakes_in_no_cast(strict):
    model, x = nn.Sequential(mlp(), nn.Softmax(0)).eval(), torch.randn(2, 4)
    with amp_nb.amp("bf16"):
        model(x)
        program = torch.export.export(model, (x,), strict=strict).run_decompositions()
    assert "bfloat16" not in program.graph_module.code
    assert torch.allclose(program.module()(x), model(x), atol=1e-6)

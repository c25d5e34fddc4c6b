"""A library's data preparation and metrics run in fp32, wherever the cell calls it."""

import sys
import types

import numpy
import pytest
import torch
from amp_nb.state.libraries import exact_functions
from torchvision import tv_tensors
from torchvision.transforms import functional
from torchvision.transforms.v2 import functional as functional_v2

import amp_nb
from tests.support import DTYPES

CORNERS = [[0, 0], [39, 0], [39, 39], [0, 39]], [[3, 1], [37, 4], [35, 39], [1, 36]]


def functions():
    return {(owner, name): getattr(owner, name) for owner, name in exact_functions()}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("library", [functional, functional_v2])
def test_functional_transforms_give_fp32s_pixels(precision, library):
    def warp():
        return torch.stack([library.rotate(image, 17), library.perspective(image, *CORNERS)])

    image, before = torch.rand(1, 40, 40), functions()
    with amp_nb.amp(precision):
        warped = warp()
    assert torch.equal(warped, warp())
    assert functions() == before


@pytest.mark.filterwarnings("ignore")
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


def test_a_module_imported_during_the_run_keeps_no_stand_in(monkeypatch):
    owner, name = exact_functions()[0]
    late, original = types.ModuleType("torchvision.transforms.late"), getattr(owner, name)
    with amp_nb.amp("bf16"):
        late.function = getattr(owner, name)
        monkeypatch.setitem(sys.modules, late.__name__, late)
        assert late.function is not original
    assert late.function is original

"""When a torch release moves a private name, a feature switches off or the cell is refused. Nothing crashes."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys

import pytest
import torch

import amp_nb
from amp_nb import compat
from amp_nb.compat.features import Feature, declared, exists
from amp_nb.compat.hardware import HAS_PUBLIC_PROBE
from tests.support import ROOT, mlp, regression, train

NAMES = sorted({name for names in declared().values() for name in names})
# What the cell in without_a_name.py does not use.
UNUSED = {
    Feature.EMULATION,
    Feature.PROCESSES,
    Feature.FSDP,
    Feature.STANDBY,
    *[Feature.CPU_PROBE] * HAS_PUBLIC_PROBE,
}


def test_this_torch_has_every_name():
    assert [name for name in NAMES if not exists(name)] == []


def test_every_file_lists_its_names_under_features():
    for file in pkgutil.iter_modules(compat.__path__):
        listed = getattr(importlib.import_module(f"amp_nb.compat.{file.name}"), "PRIVATE_NAMES", {})
        assert isinstance(listed, dict), file.name


@pytest.fixture(scope="module")
def outcomes():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    done = subprocess.run(
        [sys.executable, "-m", "tests.compat.without_a_name", *NAMES],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr
    return {each["name"]: each for each in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_without_a_name(outcomes, name):
    outcome = outcomes[name]
    assert "crash" not in outcome, outcome["crash"]
    assert name in outcome["moved"]
    features = {
        feature for feature, names in declared().items() if set(names) & set(outcome["moved"])
    } - UNUSED
    if any(feature.without_it is None for feature in features):
        assert not outcome["started"]
        assert f"torch {torch.__version__} has no torch." in outcome["refusal"]
        assert "pip install" in outcome["refusal"]
        return
    assert "refusal" not in outcome, outcome["refusal"]
    assert outcome["error"] < 0.01
    assert outcome["precision"] == "fp16"
    assert {feature for feature in Feature if f"without {feature.title}." in outcome["findings"]} == features


@pytest.mark.parametrize(
    ("feature", "refused", "unaffected"),
    [
        (Feature.EMULATION, {"precision": "bf16", "emulate": True}, {"precision": "bf16"}),
        (Feature.LOSS_SCALING, {"precision": "fp16"}, {"precision": "fp16", "loss_scale": "off"}),
    ],
)
def test_an_essential_name_refuses_only_the_cells_that_need_it(monkeypatch, feature, refused, unaffected):
    monkeypatch.setattr(compat.features, "moved", lambda each: ("torch._gone",) * (each is feature))
    with pytest.raises(amp_nb.AmpError, match=f"needs for {feature.title}"), amp_nb.amp(**refused):
        pytest.fail("the block ran")
    with amp_nb.amp(**unaffected, quiet=True) as run:
        train(mlp(), *regression(), 1)
    assert run.report.steps == 1

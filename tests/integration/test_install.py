"""Installed outside the checkout, from a wheel and from a git URL, it runs the main job."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(find_spec("hatchling") is None, reason="needs hatchling")
MAIN_JOB = """
import amp_nb, IPython
shell = IPython.InteractiveShell.instance()
shell.run_cell("%load_ext amp_nb")
shell.run_cell('''%%amp fp16 --device cpu
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
''').raise_error()
print(amp_nb.__file__)
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    options = "--quiet", "--no-index", "--no-build-isolation"
    without_settings = {**os.environ, "PIP_CONFIG_FILE": os.devnull}  # such as a machine's own constraints
    return call(sys.executable, "-m", "pip", *arguments, *options, env=without_settings)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    clone = folder / "clone"
    shutil.copytree(ROOT / "amp_nb", clone / "amp_nb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "All"],
    ):
        call("git", *command, cwd=clone)
    pip("wheel", "--no-deps", "--wheel-dir", folder, clone)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{clone.as_uri()}"}


def test_both_sources_install_the_same_package_and_it_runs(sources, tmp_path):
    def installed(source):
        pip("install", "--no-deps", "--no-compile", "--target", tmp_path / source, sources[source])
        files = (tmp_path / source / "amp_nb").rglob("*.*")
        return {file.relative_to(tmp_path / source): file.read_bytes() for file in files}

    assert installed("wheel") == installed("git")
    printed = call(
        sys.executable, "-c", MAIN_JOB, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "git")}
    )
    assert "fp16 on cpu" in printed
    assert "steps 3" in printed
    assert str(tmp_path / "git") in printed


def test_installing_upgrades_nothing(sources):
    plan = json.loads(pip("install", "--dry-run", "--report", "-", sources["wheel"]))
    assert {each["metadata"]["name"].replace("_", "-") for each in plan["install"]} <= {"amp-nb"}

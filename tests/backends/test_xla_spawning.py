import linecache
import types

import pytest

from amp_nb.backends.xla import refuse_own_processes
from amp_nb.spec.errors import AmpError
from tests.support import Kernel

EARLIER = "def main():\n    xmp.spawn(print)\n"


@pytest.fixture
def variables(monkeypatch):
    """What earlier cells left: an import, a function that spawns, and a Lightning trainer."""
    monkeypatch.setitem(linecache.cache, "<earlier>", (1, None, EARLIER.splitlines(True), "<earlier>"))
    found = {
        "__name__": "__main__",
        "xmp": types.ModuleType("torch_xla.distributed.xla_multiprocessing"),
        "one": 1,
    }
    exec(compile(EARLIER, "<earlier>", "exec"), found)
    members = {"__module__": "lightning.pytorch.trainer", "strategy": type("XLAStrategy", (), {})()}
    return {**found, "trainer": type("Trainer", (), members)()}


@pytest.mark.parametrize(
    "source",
    [
        "torch_xla.launch(run)",
        "import torch_xla as tx\ntx.launch(run)",
        "xmp.spawn(run, start_method='fork')",
        "from accelerate import notebook_launcher\nnotebook_launcher(run)",
        "import lightning as L\nL.Trainer(max_epochs=1).fit(model)",
        "from lightning.fabric import Fabric\nFabric(devices=8).launch(run)",
        "trainer.fit(model)",
        "def go():\n    xmp.spawn(run)\ngo()",
        "main()",
        "1\nwith amp_nb.amp():\n    xmp.spawn(run)",
    ],
)
def test_a_cell_that_spawns_is_refused(variables, source):
    with pytest.raises(AmpError, match=r"own XLA processes.*amp_nb\.amp\(\).*--nproc 8"):
        refuse_own_processes(variables, source, 8)


@pytest.mark.parametrize(
    "source",
    [
        "xmp.spawn(run, nprocs=1)",
        "torch_xla.launch(run, debug_single_process=True)",
        "import torch.multiprocessing as mp\nmp.spawn(run); demo.launch()",
        "import lightning as L\nL.Trainer(devices=one); L.Trainer(devices=[3])",
        "from transformers import Trainer\nTrainer(model).train()",
        "def go():\n    xmp.spawn(run)",
        "# xmp.spawn(run)",
        "2\ndef run(rank):\n    with amp_nb.amp():\n        step()\nxmp.spawn(run)",
        "not python (",
    ],
)
def test_other_cells_are_let_through(variables, source):
    assert refuse_own_processes(variables, source, 8) is None


@pytest.mark.xla
def test_the_refusal_comes_before_xla_starts():
    with Kernel(env={"PJRT_DEVICE": "CPU"}) as kernel:
        kernel.ok("%load_ext amp_nb\nimport sys")
        reply = kernel.run("%%amp --device xla\nimport torch_xla\nraise SystemError\ntorch_xla.launch(print)")
        assert "own XLA processes" in reply.stderr
        assert kernel.get("'torch_xla' in sys.modules") is False

import pytest

from amp_nb.backends.xla import refuse_own_processes
from amp_nb.spec.errors import AmpError
from tests.support import Kernel


@pytest.mark.parametrize(
    "source",
    [
        "torch_xla.launch(run)",
        "xmp.spawn(run, start_method='fork')",
        "from accelerate import notebook_launcher\nnotebook_launcher(run)",
    ],
)
def test_a_cell_that_spawns_is_refused(source):
    with pytest.raises(AmpError, match=r"own XLA processes.*amp_nb\.amp\(\).*--nproc 8"):
        refuse_own_processes(source, 8)


@pytest.mark.parametrize(
    "source",
    [
        "xmp.spawn(run, nprocs=1)",
        "torch_xla.launch(run, debug_single_process=True)",
        "import torch.multiprocessing as mp\nmp.spawn(run); demo.launch()",
        "def go():\n    xmp.spawn(run)",
        "# xmp.spawn(run)",
        "2\ndef run(rank):\n    with amp_nb.amp():\n        step()\nxmp.spawn(run)",
        "not python (",
    ],
)
def test_other_cells_are_let_through(source):
    assert refuse_own_processes(source, 8) is None


@pytest.mark.xla
def test_the_refusal_comes_before_xla_starts():
    with Kernel(env={"PJRT_DEVICE": "CPU"}) as kernel:
        kernel.ok("%load_ext amp_nb\nimport sys")
        reply = kernel.run("%%amp --device xla\nimport torch_xla\nraise SystemError\ntorch_xla.launch(print)")
        assert "own XLA processes" in reply.stderr
        assert kernel.get("'torch_xla' in sys.modules") is False

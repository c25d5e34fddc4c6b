import pytest
from IPython.core.inputtransformer2 import TransformerManager

from amp_nb.notebook.shell_commands import hint


def hint_for(cell):
    return hint(TransformerManager().transform_cell(cell), "fp16")


@pytest.mark.parametrize(
    ("cell", "command", "offers_run"),
    [
        (
            "!cd work && python3 -u train.py --lr 1 | tee log",
            "!python3 -u -m amp_nb fp16 train.py --lr 1 ",
            True,
        ),
        ("!!{sys.executable} train.py", "!{sys.executable} -m amp_nb fp16 train.py", True),
        ("%%bash\npython train.py", "!python -m amp_nb fp16 train.py", True),
        ("!torchrun --nproc-per-node 2 a/b.py", "!torchrun --nproc-per-node 2 -m amp_nb fp16 a/b.py", False),
    ],
)
def test_it_rewrites_the_command(cell, command, offers_run):
    assert command in hint_for(cell)
    assert ("%run" in hint_for(cell)) == offers_run


@pytest.mark.parametrize(
    "cell", ["!python -m pip install torch", "!python -m amp_nb bf16 train.py", "print('python train.py')"]
)
def test_other_commands_get_none(cell):
    assert hint_for(cell) == ""

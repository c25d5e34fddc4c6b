"""When nothing ran in 16 bits, the advice suits the cell, and following it works."""

from tests.support.cells import run_cell

DEFINES = "model = nn.Linear(4, 4)\n"
MULTIPLIES = "product = torch.ones(4, 4) @ torch.ones(4, 4)\n"


def test_a_product_with_no_weight_beside_a_model_needs_the_cell_scope():
    assert "--scope cell" in run_cell("bf16", DEFINES, MULTIPLIES).warnings["nothing-cast"]
    assert "nothing-cast" not in run_cell("bf16 --scope cell", DEFINES, MULTIPLIES).warnings


def test_a_cell_that_only_defines_a_model_is_sent_to_the_loop():
    assert "the cell that runs the training loop" in run_cell("bf16", DEFINES).warnings["nothing-cast"]

"""What the notebook shows while the ranks start and run."""

import re

import pytest


@pytest.mark.slow
def test_the_card_counts_through_start_up_and_output_keeps_its_order(kernel):
    pytest.importorskip("tqdm")
    kernel.ok("import contextlib, io\nwritten = io.StringIO()")
    reply = kernel.ok("""
with contextlib.redirect_stdout(written), contextlib.redirect_stderr(written):
    get_ipython().run_cell_magic("amp", "fp32 --nproc 2", '''
from tqdm.auto import trange
for epoch in range(2):
    for _ in trange(3):
        pass
    print("epoch", epoch)
''')
""")
    shown = [line.rpartition("\r")[2] for line in kernel.get("written.getvalue()").split("\n")]
    assert [line[:5] for line in shown] == ["100%|", "epoch", "100%|", "epoch", ""]
    starting = [frame["text/plain"] for frame in reply.frames if "starting 2" in frame["text/plain"]]
    assert len({re.search(r"elapsed\W+(\S+)", text)[1] for text in starting}) > 1

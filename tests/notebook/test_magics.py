"""In a real kernel, a cell under %%amp behaves as any cell does."""

import re

import pytest

from tests.support import Kernel

LOOP = """\
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(8, 4)
for step in range({steps}):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
"""
DTYPE = "(torch.ones(2, 2) @ torch.ones(2, 2)).dtype"
STATE = "__import__('tests.support').support.torch_state()"


def test_loading_is_light_and_unloading_is_whole():
    with Kernel() as kernel:
        kernel.ok("%load_ext amp_nb")
        assert (
            kernel.get("[name for name in ('torch', 'ipywidgets') if name in __import__('sys').modules]")
            == []
        )
        assert "Did you mean bf16?" in kernel.run("%%amp bf61\n1").stderr
        kernel.ok("%reload_ext amp_nb\n%unload_ext amp_nb")
        assert "not found" in kernel.run("%%amp\n1").stderr
        assert not any(
            "Amp" in each for each in kernel.get("list(map(repr, get_ipython().input_transformers_cleanup))")
        )


@pytest.mark.parametrize(
    "above", ["", "%%time\n", "%%capture --no-display --no-stdout\n", "#@title Train\n\n"]
)
@pytest.mark.parametrize("below", ["", "%%time\n"])
def test_it_runs_once_wherever_it_stands(kernel, above, below):
    reply = kernel.ok(f"{above}%%amp bf16\n{below}{LOOP.format(steps=3)}print({DTYPE})")
    assert reply.stdout.count("torch.bfloat16") == 1
    assert kernel.report()["steps"] == 3
    assert kernel.get(f"str({DTYPE}), step") == ("torch.float32", 2)


@pytest.mark.parametrize(
    "run", [lambda body: f"%%amp bf16\n{body}", "get_ipython().run_cell_magic('amp', 'bf16', {!r})".format]
)
def test_last_expression_semicolon_and_errors(kernel, run):
    assert kernel.ok(run(DTYPE)).value == "torch.bfloat16"
    assert kernel.ok(run(f"{DTYPE};")).value is None
    reply = kernel.run(run("\nfirst = 1\ndef fail():\n    return 1 / 0\nfail()\nlast = 1"))
    assert (reply.status, reply.error) == ("error", "ZeroDivisionError")
    assert re.search(r"-> +6 fail\(\)", reply.traceback)
    assert re.search(r"-> +5 +return 1 / 0", reply.traceback)
    assert kernel.get("first, 'last' in globals(), amp_nb.last_report().status") == (1, False, "error")
    assert kernel.get(f"str({DTYPE})") == "torch.float32"


def test_await_shell_commands_line_magics_and_tqdm(kernel):
    reply = kernel.ok(
        "%%amp bf16\nimport asyncio\nfrom tqdm import tqdm\nawait asyncio.sleep(0)\n!echo from the shell\n"
        f"%time inner = {DTYPE}\nfor _ in tqdm(range(2)): pass\nget_ipython().run_cell('nested = 1')\ninner, {DTYPE}"
    )
    assert reply.value == "(torch.bfloat16, torch.bfloat16)"
    assert "from the shell" in reply.stdout
    assert "2/2" in reply.stderr
    assert kernel.get(f"str({DTYPE}), amp_nb.last_report().status") == ("torch.float32", "ok")


def test_stop_ends_the_cell_and_leaves_nothing(kernel):
    before = kernel.get(STATE)
    loop = LOOP.format(steps=10**9) + "    if step == 5: print('now', flush=True)"
    reply = kernel.run(f"%%amp fp16\n{loop}", interrupt_on="now")
    assert (reply.status, reply.error) == ("error", "KeyboardInterrupt")
    assert kernel.report()["status"] == "interrupted"
    assert kernel.get(STATE) == before
    assert kernel.get("model.weight.grad is None or model.weight.grad.abs().max().item() < 10")


def test_one_output_updates_while_the_cell_runs(kernel):
    reply = kernel.ok(f"%%amp fp16\nimport time\n{LOOP.format(steps=8)}    time.sleep(0.15)")
    counts = [
        int(found[1]) for frame in reply.frames if (found := re.search(r"steps (\d+)", frame["text/plain"]))
    ]
    assert counts == sorted(counts)
    assert len(set(counts)) >= 3
    assert counts[-1] == 8
    assert "float16" in reply.frames[-1]["text/html"]


def test_quiet_shows_only_warnings(kernel):
    reply = kernel.ok("%%amp bf16 --quiet\nvalue = 1")
    assert reply.frames == []
    assert "Nothing was seen to run in bf16" in reply.stderr


@pytest.mark.parametrize("line", ["{p}", "$p", "--precision={p}  # or {q}", "{torch.float16}", "{ps[0]}"])
def test_variables_on_the_line(kernel, line):
    kernel.ok("p = 'fp16'; ps = [p]")
    assert (
        kernel.ok(f"%%amp {line}\nimport asyncio\nawait asyncio.sleep(0)\n{DTYPE}").value == "torch.float16"
    )


def test_the_default_applies_until_a_cell_overrides_it(kernel):
    assert "fp16 --outputs raw" in kernel.ok("%amp fp16 --outputs raw").stdout
    assert kernel.ok(f"%%amp\n{DTYPE}").value == "torch.float16"
    assert kernel.ok("%%amp bf16\nnn.Linear(1, 1)(torch.ones(1)).dtype").value == "torch.bfloat16"
    assert kernel.report()["label"] == "bf16 --outputs raw"


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%%amp fp61\nran = 1", "Did you mean fp16?"),
        ("%%amp --scop model\nran = 1", "Did you mean --scope?"),
        ("%%amp --device cuda\nran = 1", "--device cpu"),
        ("%%amp bf16\n ", "%amp"),
        ("%%amp bf16\n# later", "no code"),
        ("%amp compare", "%%amp compare"),
    ],
)
def test_bad_input_is_one_line_and_the_body_does_not_run(kernel, cell, advice):
    reply = kernel.run(cell)
    assert (reply.status, reply.error, reply.traceback) == ("error", "UsageError", "")
    assert advice in reply.stderr
    assert kernel.get(f"'ran' in globals(), str({DTYPE})") == (False, "torch.float32")


def test_views_of_the_last_run(kernel):
    kernel.ok(f"%%amp bf16\n{LOOP.format(steps=3)}    x @ x.T")
    assert "bfloat16" in kernel.ok("%amp dtypes").text
    assert re.search(r"\bmm\b.*\b9\b", kernel.ok("%amp ops").text)
    assert "auto picks" in kernel.ok("%amp info").text
    assert "bf16 on cpu" in kernel.ok("amp_nb.last_report()").value
    assert "--keep-fp32" in kernel.ok("%%amp?").payloads[0]["data"]["text/plain"]


def test_runs_of_one_cell_share_a_digest(kernel):
    digests = []
    for cell in ("%%amp bf16\nvalue = 1", "%%amp fp32\nvalue = 1", "%%amp fp32\nvalue = 2"):
        kernel.ok(cell)
        digests.append(kernel.report()["cell"])
    assert digests[0] == digests[1] != digests[2]

"""In a real kernel, a cell under %%amp behaves as any cell does."""

import re

import nbformat
import pytest

from tests.support import Kernel

LOOP = """\
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(8, 4)
for step in range({steps}):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
"""
DTYPE = "(torch.ones(2, 2) @ torch.ones(2, 2)).dtype"
WAYS_TO_RUN = [lambda body: f"%%amp bf16\n{body}", "get_ipython().run_cell_magic('amp', 'bf16', {!r})".format]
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
    reply = kernel.ok(
        f"{above}%%amp bf16 --outputs raw\n{below}{LOOP.format(steps=3)}print(model.forward(x).dtype)"
    )
    assert reply.stdout.count("torch.bfloat16") == 1
    assert kernel.report()["steps"] == 3
    assert kernel.get(f"str({DTYPE}), step") == ("torch.float32", 2)


@pytest.mark.parametrize("run", WAYS_TO_RUN)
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
    kernel.ok(f"before = {STATE}")
    loop = LOOP.format(steps=10**9) + "    if step == 5: print('now', flush=True)"
    reply = kernel.run(f"%%amp fp16\n{loop}", interrupt_on="now")
    assert (reply.status, reply.error) == ("error", "KeyboardInterrupt")
    assert kernel.report()["status"] == "interrupted"
    assert kernel.get(f"{STATE} == before")
    assert kernel.get("model.weight.grad is None or model.weight.grad.abs().max().item() < 10")


def test_one_output_updates_while_the_cell_runs(kernel):
    reply = kernel.ok(f"%%amp fp16\nimport time\n{LOOP.format(steps=8)}    time.sleep(0.15)")
    counts = [
        int(found[1]) for frame in reply.frames if (found := re.search(r"steps (\d+)", frame["text/plain"]))
    ]
    assert counts == sorted(counts)
    assert len(set(counts)) >= 3
    assert counts[-1] == 8
    assert "of matrix products in fp16" in reply.frames[-1]["text/html"]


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
    assert kernel.ok("%%amp bf16\nnn.Linear(4, 4)(torch.ones(4)).dtype").value == "torch.bfloat16"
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
    assert re.search(r"#\d+ +[A-Z]+ +bf16", kernel.ok("%amp history").text)
    assert "--keep-fp32" in kernel.ok("%%amp?").payloads[0]["data"]["text/plain"]


def test_runs_of_one_cell_share_a_digest(kernel):
    digests = []
    for cell in ("%%amp bf16\nvalue = 1", "%%amp fp32\nvalue = 1", "%%amp fp32\nvalue = 2"):
        kernel.ok(cell)
        digests.append(kernel.report()["cell"])
    assert digests[0] == digests[1] != digests[2]


def test_a_traceback_shows_the_magic_as_it_was_typed(kernel):
    traceback = kernel.run("%%amp bf16 --quiet\n1 / 0").traceback
    assert "%%amp bf16 --quiet" in traceback
    assert "magics_manager" not in traceback


def test_an_empty_cell_of_another_notebook_does_not_end_the_run(kernel):
    cells = [nbformat.v4.new_code_cell(source) for source in ("", " ", f"inner = {DTYPE}")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), kernel.folder / "inner.ipynb")
    assert (
        kernel.ok(f"%%amp bf16\n%run inner.ipynb\ninner, {DTYPE}").value == "(torch.bfloat16, torch.bfloat16)"
    )


def test_a_run_whose_end_was_missed_is_closed_before_the_next_cell(kernel):
    kernel.ok(f"before = {STATE}")
    kernel.ok(
        "%%amp bf16\nevents = get_ipython().events\n"
        "def deaf(event, *_):\n    if event == 'post_run_cell': del events.trigger\n"
        "events.trigger = deaf"
    )
    assert kernel.get(f"str({DTYPE}), amp_nb.last_report().status") == ("torch.float32", "ok")
    assert kernel.get(f"{STATE} == before")
    kernel.ok("run = amp_nb.amp('bf16').__enter__()")
    reply = kernel.ok(DTYPE)
    assert (reply.value, "has been closed" in reply.stderr) == ("torch.float32", True)


@pytest.mark.parametrize("run", WAYS_TO_RUN)
def test_a_run_that_cannot_be_undone_fails_the_cell_and_keeps_its_report(kernel, run):
    kernel.ok(
        "from amp_nb.notebook.shell_commands import ShellCommands as part\n"
        "def refuse(self):\n    raise amp_nb.AmpError('The weights do not fit.')\npart.restore = refuse"
    )
    reply = kernel.run(run(LOOP.format(steps=3)))
    kernel.ok("del part.restore")
    assert (reply.status, reply.error) == ("error", "UsageError")
    assert "The weights do not fit." in reply.stderr
    assert (kernel.report()["status"], kernel.report()["steps"]) == ("error", 3)
    assert kernel.get(f"str({DTYPE})") == "torch.float32"


def test_a_script_in_another_process_gets_a_hint(kernel):
    text = kernel.ok("%%amp bf16\n!echo python train.py --epochs 3").text
    assert "!python -m amp_nb bf16 train.py --epochs 3" in text
    assert "%run train.py --epochs 3" in text
    assert "Nothing was seen" not in text
    assert "amp_nb" not in kernel.ok(f"%%amp bf16\n!echo python download.py\n{LOOP.format(steps=2)}").text


def outputs_left(kernel, code):
    """What a front end shows once the cell has ended."""
    shown, waiting = [], []

    def receive(message):
        kind, content = message["msg_type"], message["content"]
        name = content.get("transient", {}).get("display_id")
        if kind == "clear_output":
            waiting.append(True) if content["wait"] else shown.clear()
        elif kind in ("stream", "display_data"):
            if waiting:
                shown.clear(), waiting.clear()
            shown.append([name, content.get("text") or content["data"]["text/plain"]])
        elif kind == "update_display_data":
            for each in (each for each in shown if each[0] == name):
                each[1] = content["data"]["text/plain"]

    kernel.client.execute_interactive(code, output_hook=receive, timeout=300)
    return "\n".join(text for _, text in shown)


@pytest.mark.parametrize(
    ("line", "clear"),
    [
        ("%%amp fp16", "clear_output(wait=True)"),
        ("%%amp fp16 --quiet", "clear_output(wait=True)"),
        ("%amp on fp16", "clear_output()"),
    ],
)
def test_the_summary_and_the_warnings_outlast_clear_output(kernel, line, clear):
    kernel.ok("import time\nfrom IPython.display import clear_output")
    loop = f"{LOOP.format(steps=3)}    time.sleep(0.15)\n    {clear}\n    print('epoch', step)"
    left = outputs_left(kernel, f"{line} --emulate --keep-fp32 nowhere\n{loop}")
    assert "epoch 2" in left
    assert "epoch 1" not in left
    assert left.count("steps 3") == ("--quiet" not in line)
    warnings = [each["message"] for each in kernel.report()["findings"] if each["level"] == "warning"]
    assert warnings
    assert all(left.count(message) == 1 for message in warnings)
    assert not kernel.get("{'publish', 'clear_output'} & set(vars(get_ipython().display_pub)) or ()")


def test_a_new_precision_says_which_options_it_drops(kernel):
    kernel.ok("%amp fp16 --outputs raw --fused")
    assert "no longer has --outputs raw." in kernel.ok("%amp bf16 --fused").stdout


@pytest.mark.parametrize("start", ["%%amp bf16 --quiet\nif True:", "with amp_nb.amp('bf16', quiet=True):"])
def test_a_traceback_leaves_out_amp_nbs_frames_between_the_users(kernel, start):
    kernel.run(
        "import amp_nb, torch\nclass Broken(torch.nn.Sequential):\n    def forward(self, x): return 1 / 0"
    )
    reply = kernel.run(f"{start}\n    torch.nn.Sequential(Broken(torch.nn.Linear(4, 4)))(torch.ones(4))")
    assert reply.error == "ZeroDivisionError" and "return 1 / 0" in reply.traceback
    assert "amp_nb/" not in reply.traceback

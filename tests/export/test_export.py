"""What the export writes, and what it refuses."""

import ast
import re
from textwrap import dedent

import pytest
import torch

from amp_nb.export import export
from amp_nb.spec.errors import AmpError
from tests.support.export import PLAIN, SETUP, exported, plan_for, run
from tests.support.export_cells import CELLS

COMMENTED = """\
# One epoch.
for x, y in loader:  # batches
    opt.zero_grad( set_to_none = True )

    # forward
    loss = criterion(
        model(x),  # logits
        y,
    )
    loss.backward()  # backward
    # keep it tame
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()  # update
    # the end
"""


@pytest.fixture
def earlier():
    return run(SETUP)


def test_fp16_is_the_usual_recipe_with_comments_and_layout_kept(earlier):
    assert exported(COMMENTED, "fp16", earlier, device="cuda") == dedent("""\
        import torch

        scaler = torch.amp.GradScaler("cuda")

        # One epoch.
        for x, y in loader:  # batches
            opt.zero_grad( set_to_none = True )

            # forward
            with torch.autocast("cuda", dtype=torch.float16):
                loss = criterion(
                    model(x).float(),  # logits
                    y,
                )
            scaler.scale(loss).backward()  # backward
            # keep it tame
            scaler.unscale_(opt)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(opt)  # update
            scaler.update()
            # the end
        """)


def test_xla_gets_bf16_and_step_marks(earlier):
    cell = (
        "import amp_nb\ndevice = amp_nb.device()\n"
        + PLAIN
        + "for x, y in loader:\n    out = model(x)\n    criterion(out, y)\n"
    )
    assert exported(cell, "fp16", earlier, device="xla") == dedent("""\
        import torch
        import torch_xla

        import torch
        device = torch_xla.device()
        for x, y in loader:
            opt.zero_grad()
            with torch.autocast("xla", dtype=torch.bfloat16):
                loss = criterion(model(x).float(), y)
            loss.backward()
            opt.step()
            torch_xla.sync()
        for x, y in loader:
            with torch.autocast("xla", dtype=torch.bfloat16):
                out = model(x).float()
            criterion(out, y)
            torch_xla.sync()
        """)


def test_fp32_changes_nothing(earlier):
    assert exported(COMMENTED, "fp32", earlier) == COMMENTED


@pytest.mark.parametrize(
    "head",
    [
        "import amp_nb\nd = amp_nb.device()",
        "import os, amp_nb as a\nd = a.device()",
        "from amp_nb import device\nd = device()",
        "d = amp_nb.device()",
    ],
)
def test_nothing_of_ours_is_left(head):
    code = exported(head + "\nd.type", "fp32", device="cuda:1")
    assert "amp_nb" not in code
    assert run(code)["d"] == torch.device("cuda:1")


STANDARD = {
    "plain",
    "clipping",
    "accumulation",
    "convolution and batch norm",
    "an overflowing step",
    "evaluation",
    "an unrolled recurrence",
}


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_is_the_standard_loop_or_stays_as_it_is(earlier, name):
    cell = dedent(CELLS[name]).strip()
    for code in (exported(cell, "fp16", earlier), exported(SETUP + cell, "fp16")):
        assert ("GradScaler" in code, cell in code) == (name in STANDARD, name not in STANDARD)


def test_a_file_gets_imports_and_constants_and_is_told_what_it_lacks(earlier):
    earlier["rate"] = 0.5
    result = export("out = F.relu(model(inputs)) * rate", plan_for("bf16"), earlier, to_file=True)
    assert "import torch.nn.functional as F" in result.code
    assert "rate = 0.5" in result.code
    assert "model, inputs from earlier cells" in result.notes[0]


def test_no_name_of_the_user_is_hidden(earlier):
    earlier.update(scaler="from scikit-learn", loss="mine", to_fp32=len, changes=1)
    run(exported(CELLS["clipping"], "fp16", earlier), earlier)
    run(exported(CELLS["functions"], "fp16", earlier), earlier)
    assert [earlier[name] for name in ("scaler", "loss", "to_fp32", "changes")] == [
        "from scikit-learn",
        "mine",
        len,
        1,
    ]


def test_the_last_expression_is_still_shown(earlier):
    assert isinstance(ast.parse(exported("model(inputs)", "bf16", earlier)).body[-1], ast.Expr)


def test_tabs_strings_and_ipython_lines_survive(earlier):
    cell = '%matplotlib inline\nfor x, y in loader:\n\t!echo {y}\n\tz = ("é", model(x), 7\n\t\t% 2)\n'
    code = exported(cell, "bf16", earlier)
    assert "\n%matplotlib inline\n" in code
    assert (
        '\t!echo {y}\n\twith torch.autocast("cpu", dtype=torch.bfloat16):\n\t\tz = ("é", to_fp32(model(x)), 7\n'
        in code
    )


def test_a_generator_does_not_carry_autocast_into_its_caller(earlier):
    cell = """
        def predictions():
            for x, _ in loader:
                yield model(x)

        seen = [torch.is_autocast_enabled("cpu") for _ in predictions()]
    """
    assert run(exported(cell, "bf16", earlier), earlier)["seen"] == [False] * 4


def test_options_that_have_a_plain_form(earlier):
    code = exported(
        PLAIN,
        "fp16",
        earlier,
        device="cuda",
        tf32=True,
        env="XLA_FLAGS=it's",
        outputs="raw",
        loss_scale="off",
    )
    assert 'os.environ["XLA_FLAGS"] = "it\'s"' in code
    assert "matmul.allow_tf32 = True" in code
    assert "criterion(model(x), y)" in code
    assert "scaler" not in code


def test_no_secret_is_written(earlier):
    earlier.update(login="hunter22", api_key="from a vault", tokenizer="bert-base", pad_token="<pad>")
    cell = "print(login, api_key, tokenizer, pad_token)"
    result = export(cell, plan_for("bf16", env="HF_TOKEN=hunter22"), earlier, to_file=True)
    assert "hunter22" not in str(result) and "vault" not in str(result)
    assert "tokenizer = 'bert-base'" in result.code and "pad_token = '<pad>'" in result.code
    assert "uses login, api_key from" in result.notes[0] and "does not set HF_TOKEN" in result.notes[1]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"precision": "bf16-true"}, "casts the weights"),
        ({"compile": True, "nproc": 2}, "--compile"),
        ({"emulate": True}, "--emulate"),
        ({"nproc": 2, "strategy": "deepspeed"}, "--strategy fsdp"),
        ({"nproc": 2, "device": "xla"}, "cpu or cuda"),
    ],
)
def test_other_options_are_refused(options, words):
    with pytest.raises(AmpError, match=words):
        exported(PLAIN, **options)


def before_step(line):
    return PLAIN.replace("    opt.step()", f"    {line}  # here\n    opt.step()")


@pytest.mark.parametrize(
    "cell",
    [
        before_step("print(x.grad)"),
        before_step("if loss > 9: continue"),
        "opt = torch.optim.SGD(model[0].parameters(), 1)\n"
        + before_step("nn.utils.clip_grad_norm_(model.parameters(), 1)"),
        PLAIN.replace("opt.zero_grad()", "pass"),
        PLAIN.replace("model(x)", "model(x) @ torch.eye(3)"),
        PLAIN + "    opt.step()\n",
        PLAIN + "    mystery.step()\n",
        PLAIN + "    teacher = nn.Linear(4, 4)\n    teacher(x)\n",
        PLAIN + "    evaluate()\n",
        PLAIN + "model.generate(inputs)\n",
        "%time x = 1\n" + PLAIN,
        "import fastai\nfastai.Learner(model, opt).fit()\n",
    ],
)
def test_what_a_rewrite_could_get_wrong_gets_the_preamble(earlier, cell):
    run("def evaluate():\n    return model(inputs)", earlier)
    assert cell in exported(cell, "fp16", earlier)


REFUSED = {
    "own scaler": ("s = torch.amp.GradScaler('cpu')  # here", "own mixed precision"),
    "our own API": ("import amp_nb\nprint(amp_nb.last_report())  # here", "needs amp_nb"),
    "a checkpoint": ("x = 1\ncheckpoint(model, inputs)  # here", "recomputed in fp32"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_offers_the_context_manager(earlier, name):
    cell, words = REFUSED[name]
    line = cell[: cell.index("# here")].count("\n") + 1
    with pytest.raises(AmpError, match=rf"^Line {line} .*{re.escape(words)}.*with amp_nb\.amp\(\"fp16\"\)"):
        exported(cell, "fp16", earlier)


def test_a_hook_from_an_earlier_cell_is_refused(earlier):
    earlier["model"][0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    assert "autocast" in exported(PLAIN, "bf16", earlier)
    with pytest.raises(AmpError, match="gradient hook in model"):
        exported(PLAIN, "fp16", earlier)


@pytest.mark.parametrize(
    "cell, words",
    [("x = 1\nfor", "Line 2 is not valid Python"), ("# nothing", "no code"), ("!ls", "a file cannot hold")],
)
def test_bad_cells(cell, words):
    with pytest.raises(AmpError, match=words):
        exported(cell, to_file=True)


def test_a_hook_that_the_cell_adds_is_refused(earlier):
    with pytest.raises(AmpError, match="register_hook would see scaled gradients"):
        exported("inputs.register_hook(print)\n" + PLAIN, "fp16", earlier)


def test_weights_that_the_magic_would_convert_are_refused(earlier):
    earlier["model"].bfloat16()
    with pytest.raises(AmpError, match="model has bf16 weights"):
        exported(PLAIN, "fp16", earlier)


def test_a_refusal_says_when_the_option_came_from_the_default():
    with pytest.raises(AmpError, match="kernel's default"):
        export(PLAIN, plan_for("bf16", emulate=True), from_default=["emulate"])

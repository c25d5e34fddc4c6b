"""What the export writes, and what it refuses."""

import ast
import re
from textwrap import dedent

import pytest
import torch

from amp_nb import export as export_package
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
    cell = "import amp_nb\ndevice = amp_nb.device()\n" + PLAIN + "for x, y in loader:\n    out = model(x)\n"
    assert exported(cell, "fp16", earlier, device="xla") == dedent("""\
        import torch
        import torch_xla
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


@pytest.mark.parametrize("name", CELLS)
def test_the_kernel_and_the_cell_tell_the_same(earlier, name):
    def loop(code):
        return code[code.rindex("\nfor ") :] if "\nfor " in code else code.splitlines()[-1]

    cell = dedent(CELLS[name])
    assert loop(exported(cell, "fp16", earlier)) == loop(exported(SETUP + cell, "fp16"))


def test_names_that_nothing_defines_are_known_by_their_use():
    code = exported(COMMENTED, "fp16")
    assert "scaler.unscale_(opt)" in code
    assert run(code, run(SETUP))["loss"].isfinite()


def test_a_function_for_a_later_cell_is_rewritten():
    cell = "def train(model, loader, opt):\n" + "".join(f"    {line}\n" for line in PLAIN.splitlines())
    earlier = run(SETUP)
    run(exported(cell, "fp16", earlier, loss_scale=8), earlier)
    dtypes = set()
    earlier["model"][0].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    run("train(model, loader, opt)", earlier)
    assert dtypes == {torch.float16}
    assert earlier["scaler"].get_scale() == 8


def test_a_class_for_a_later_cell_is_rewritten():
    cell = """
        class Scorer:
            def __init__(self, model):
                self.model = model

            def prepare(self, x):
                return x * 2

            def score(self, x):
                return self.model(self.prepare(x))
    """
    assert "return to_fp32(self.model(self.prepare(x)))" in exported(cell)


def test_only_the_earlier_functions_that_change_come_along(earlier):
    run("def count(x):\n    return len(x)\n\ndef predict(x):\n    return model(x)  # logits\n", earlier)
    result = export("n = count(predict(inputs))", plan_for("bf16"), earlier)
    assert "return model(x).float()  # logits" in result.code
    assert "def count" not in result.code
    assert "defines predict again" in result.notes[0]


def test_a_file_gets_imports_and_constants_and_is_told_what_it_lacks(earlier):
    earlier["rate"] = 0.5
    result = export("out = F.relu(model(inputs)) * rate", plan_for("bf16"), earlier, to_file=True)
    assert "import torch.nn.functional as F" in result.code
    assert "rate = 0.5" in result.code
    assert "model, inputs from earlier cells" in result.notes[0]


def test_no_name_of_the_user_is_hidden(earlier):
    earlier.update(scaler="from scikit-learn", loss="mine")
    run(exported(CELLS["clipping"], "fp16", earlier), earlier)
    assert (earlier["scaler"], earlier["loss"]) == ("from scikit-learn", "mine")


def test_the_last_expression_is_still_shown(earlier):
    assert isinstance(ast.parse(exported("model(inputs)", "bf16", earlier)).body[-1], ast.Expr)


def test_tabs_strings_and_ipython_lines_survive(earlier):
    cell = (
        '%matplotlib inline\nfor x, y in loader:\n\t!echo {y}\n\tprint("""é\n  b""", model(x), 7\n\t\t% 2)\n'
    )
    code = exported(cell, "bf16", earlier)
    assert code.startswith("%matplotlib inline\n")
    assert '\t!echo {y}\n\twith torch.autocast("cpu", dtype=torch.bfloat16):\n\t\tprint("""é\n  b"""' in code


def test_a_generator_does_not_carry_autocast_into_its_caller(earlier):
    cell = """
        def predictions():
            for x, _ in loader:
                yield model(x)

        seen = [torch.is_autocast_enabled("cpu") for _ in predictions()]
    """
    code = exported(cell.replace('torch.is_autocast_enabled("cpu")', "STATE"), "bf16", earlier)
    assert run(code.replace("STATE", 'torch.is_autocast_enabled("cpu")'), earlier)["seen"] == [False] * 4


def test_options_that_have_a_plain_form(earlier):
    code = exported(
        PLAIN, "fp16", earlier, device="cuda", tf32=True, env="A=it's", outputs="raw", loss_scale="off"
    )
    assert 'os.environ["A"] = "it\'s"' in code
    assert "matmul.allow_tf32 = True" in code
    assert "criterion(model(x), y)" in code
    assert "scaler" not in code


@pytest.mark.parametrize(
    "options, words",
    [
        ({"precision": "bf16-true"}, "casts the weights"),
        ({"keep_fp32": "head"}, "--keep-fp32"),
        ({"scope": "model"}, "--scope"),
        ({"fp32_ops": "head"}, "--fp32-ops"),
        ({"fused": True, "nproc": 2}, "--fused"),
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


REFUSED = {
    "a hook": ("inputs.register_hook(print)  # here\n" + PLAIN, "scaled gradients"),
    "an input's gradient": (before_step("print(x.grad)"), "no optimizer is known"),
    "a part of the model": (
        "opt = torch.optim.SGD(model[0].parameters(), 1)\n"
        + before_step("nn.utils.clip_grad_norm_(model.parameters(), 1)"),
        "no optimizer is known",
    ),
    "a filtered model": (
        "opt = torch.optim.SGD([p for p in model.parameters() if p.dim() > 1], 1)\n"
        + before_step("nn.utils.clip_grad_norm_(model.parameters(), 1)"),
        "no optimizer is known",
    ),
    "clipping while accumulating": (
        """for i, (x, y) in enumerate(loader):
    criterion(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)  # here
    if i % 2:
        opt.step()
        opt.zero_grad()
""",
        "different scales",
    ),
    "no zero_grad": (
        PLAIN.replace("opt.zero_grad()", "pass").replace("step()", "step()  # here"),
        "different scales",
    ),
    "a skipped step": (
        before_step("if nn.utils.clip_grad_norm_(model.parameters(), 1) > 9: continue"),
        "no step finished",
    ),
    "two steps": (PLAIN + "    opt.step()  # here\n", "twice"),
    "a closure": ("criterion(model(inputs), labels).backward()\nopt.step(print)  # here", "closure"),
    "no step": ("model(inputs).sum().backward()  # here", "no optimizer step"),
    "autograd.grad": ("torch.autograd.grad(model(inputs).sum(), inputs)  # here", "does not scale"),
    "own autocast": ("with torch.autocast('cpu'):  # here\n    model(inputs)", "own mixed precision"),
    "own scaler": ("s = torch.amp.GradScaler('cpu')  # here", "own mixed precision"),
    "outside code": ("import mine\nmine.fit(model, opt)  # here", "cannot rewrite"),
    "a framework": ("import fastai\nfastai.Learner().fit()  # here", "leaves the loop to fastai"),
    "a callback": ("def work(x):\n    return model(x)\nlist(map(work, inputs))  # here", "to other code"),
    "a thread": ("import threading\nthreading.Thread(target=print)  # here", "other threads"),
    "forward": ("model.forward(inputs)  # here", "--outputs raw"),
    "an unknown callable": ("mystery(inputs)  # here", "may or may not be a module"),
    "an unknown step": (PLAIN + "    mystery.step()  # here", "may or may not step"),
    "a renamed step": (PLAIN + "go = opt.step\ngo()  # here", "another name"),
    "getattr": (before_step("print(getattr(model[0].weight, 'grad'))"), "with a dot"),
    "a dataclass": ("class Box: ...\nbox = Box(model)  # here", "cannot rewrite"),
    "a lazy generator": ("outputs = (model(x) for x in inputs)  # here", "computes later"),
    "BCELoss": ("bce = nn.BCELoss()  # here", "BCEWithLogitsLoss"),
    "a large mask": ("(inputs @ inputs.T).masked_fill(labels > 0, -1e9)  # here", "cannot hold"),
    "an LSTM": ("rnn = nn.LSTM(1, 1)  # here", "LSTM"),
    "a timed line": ("x = 1\n%time model(inputs)  # here", "cannot see"),
    "exec": ("exec('model(inputs)')  # here", "cannot see"),
    "our own API": ("import amp_nb\nprint(amp_nb.last_report())  # here", "needs amp_nb"),
    "a while that computes": (
        "while model(inputs).sum() > 0:  # here\n    model(inputs).sum().backward(); opt.step()",
        "head of a block",
    ),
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
    with pytest.raises(AmpError, match=r"Line 3 .*gradient hook"):
        exported(PLAIN, "fp16", earlier)


def test_a_trainer_from_an_earlier_cell_is_refused(earlier):
    run(dedent(CELLS["a trainer class"]) + "trainer = Trainer(model)", earlier)
    with pytest.raises(AmpError, match=r"Line 1 .*outside this cell"):
        exported("trainer.fit(loader)", "bf16", earlier)


def test_a_line_of_an_earlier_function_is_named_as_such(earlier):
    run("def saliency(x):\n    return torch.autograd.grad(model(x).sum(), x)", earlier)
    with pytest.raises(AmpError, match="Line 2 of saliency, from an earlier cell,"):
        exported("saliency(inputs)", "fp16", earlier)


@pytest.mark.parametrize(
    "cell, words",
    [("x = 1\nfor", "Line 2 is not valid Python"), ("# nothing", "no code"), ("!ls", "a file cannot hold")],
)
def test_bad_cells(cell, words):
    with pytest.raises(AmpError, match=words):
        exported(cell, to_file=True)


def test_without_libcst_the_cure_is_named(monkeypatch):
    monkeypatch.setattr(export_package, "find_spec", lambda name: None)
    with pytest.raises(AmpError, match="pip install libcst"):
        exported(PLAIN)


def test_numpy_after_a_product_is_pointed_out_in_bf16(earlier):
    cell = "for x, y in loader:\n    similarity = (model(x) @ model(x).T).detach().numpy()\n"
    notes = export(cell, plan_for("bf16"), earlier, to_file=False).notes
    assert any(".float()" in note for note in notes)

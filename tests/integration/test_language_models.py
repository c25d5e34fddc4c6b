"""Language models that were trained in bf16, and whose values pass fp16's limit, train and generate in fp16."""

import pytest
import torch

import amp_nb
from amp_nb.diagnose import replay
from amp_nb.session.output import Output
from amp_nb.views import line, summary
from tests.support import t4

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
from tests.support import language_models as lm  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
STEPS = 4


def build(family, device, dtype, way="", gains=None):
    model = lm.tiny_model(family, layers=3, gains=gains, dtype=dtype)
    model = lm.in_4_bits(model, device) if way == "4 bits" else model.to(device)
    model = lm.with_lora(model, checkpointing=way == "checkpointing")
    if way == "re-entrant":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def both_runs(work, family, device, way="", gains=None):
    """What `work(model)` gives in fp32 and under fp16, and the latter's report."""
    exact = work(build(family, device, torch.float32, way, gains))
    model = build(family, device, torch.bfloat16, way, gains)
    with amp_nb.amp("fp16", device=device, quiet=True):
        found = work(model)
    report = amp_nb.last_report()
    assert [each for each in report.warnings if each.code != "slow-hardware"] == []
    return exact, found, report


def training(device, way="", steps=STEPS):
    return lambda model: list(lm.train(model, lm.tokens(device), steps, 2 if way == "accumulation" else 1))


def on_gpu(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("family", "way", "device"),
    [
        ("qwen3-moe", "", "cpu"),
        ("gemma3", "checkpointing", "cpu"),
        on_gpu("gemma3", "accumulation"),
        on_gpu("qwen3-moe", "re-entrant"),
        on_gpu("gpt-oss", "checkpointing"),
        on_gpu("gpt-oss", "4 bits"),
        on_gpu("olmo3", ""),
        on_gpu("glm4", "4 bits"),
    ],
)
def test_lora_follows_fp32_from_the_first_step(family, way, device):
    exact, losses, report = both_runs(training(device, way), family, device, way)
    assert losses == pytest.approx(exact, abs=0.01) and exact[-1] < exact[0] - 0.025
    assert report.op_totals.share_16bit > 0.85 and not report.skipped_steps
    assert report.check.status == "cured" and {each.step for each in report.cures} == {1}
    assert any(".layers.0." in each.module for each in report.cures)  # which overflows in no family


@pytest.mark.parametrize(
    ("family", "way", "device"),
    [("olmo3", "", "cpu"), on_gpu("gemma3", "accumulation"), on_gpu("qwen3-moe", "re-entrant")],
)
def test_gradients_that_no_loss_scale_can_hold_are_cured_after_one_step(family, way, device):
    exact, losses, report = both_runs(training(device, way, steps=7), family, device, way, lm.STEEP)
    assert report.skipped_at in ((), (1,)) and {each.step for each in report.cures} == {2}
    assert losses[report.skipped_steps :] == pytest.approx(exact[: 7 - report.skipped_steps], abs=0.015)
    assert report.loss_scale >= 64 and report.op_totals.share_16bit > 0.85
    assert "gradients reached" in summary(report).text


def outgrow(model):
    with torch.no_grad():
        model.get_submodule("base_model.model.model.layers.1.mlp").experts.down_proj.mul_(2**17)


@pytest.mark.t4
def test_an_overflow_in_mid_run_is_cured_from_the_step_after_it():
    def work(model):
        losses = []
        for loss in lm.train(model, lm.tokens("cuda"), 6, passes=2):
            if len(losses := [*losses, loss]) == 3:
                outgrow(model)
        return losses

    with t4.lag():
        exact, losses, report = both_runs(work, "qwen3-moe", "cuda", gains={"gate_up_proj": 16})
    assert report.skipped_at == (4,) and {each.step for each in report.cures} == {5}
    assert losses[4:] == pytest.approx(exact[3:5], abs=0.01)


@pytest.mark.parametrize(
    ("family", "way", "device"),
    [
        ("qwen3-moe", "later", "cpu"),
        *(on_gpu(each, "") for each in lm.FAMILIES),
        on_gpu("qwen3-moe", "later"),
        on_gpu("olmo3", "4 bits"),
    ],
)
def test_generate_gives_the_tokens_of_fp32(family, way, device):
    def work(model):
        def before_choosing(tokens, scores):
            if way == "later" and tokens.shape[1] == 9:
                outgrow(model)
            return scores

        return lm.generate(model, lm.tokens(device, rows=2, length=7), logits_processor=[before_choosing])

    exact, tokens, report = both_runs(
        work, family, device, way, {"gate_up_proj": 16} if way == "later" else None
    )
    assert tokens == exact and report.cures and report.op_totals.share_16bit > 0.85


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_the_graph_keeps_no_fp32_copy_of_a_cured_weight(experts):
    model, saved = build("qwen3-moe", "cpu", torch.bfloat16), []
    model.set_experts_implementation(experts)
    batch = lm.tokens("cpu", rows=1, length=3)
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with amp_nb.amp("fp16", device="cpu", quiet=True), keeping:
        assert model(input_ids=batch, labels=batch).loss.isfinite()
    assert any("experts" in each.module for each in amp_nb.last_report().cures)
    assert {each.dtype for each in saved if each.numel() >= 64 * 64} == {torch.float16}


def test_the_search_takes_four_passes_and_shows_them_if_it_is_slow(monkeypatch):
    shown = []
    monkeypatch.setattr(replay, "QUIET_SECONDS", 0)
    monkeypatch.setattr(Output, "progress", lambda self, frame: shown.append(line(frame)))
    model = lm.tiny_model("gemma3", layers=6, width=16, gains={"post_attention_layernorm.weight": 6e4})
    with amp_nb.amp("fp16", device="cpu"), torch.no_grad():
        assert model(lm.tokens("cpu", 1, 4)).logits.isfinite().all()
    passes = [each.partition("with fp32, pass ")[2][0] for each in shown if "comparing" in each]
    assert passes == ["1", "2", "3", "4"] and "replay" not in amp_nb.last_report().details


def test_the_summary_has_one_short_line_for_each_kind_of_cure():
    model = lm.with_lora(lm.tiny_model("gemma3", layers=36, width=16))
    with amp_nb.amp("fp16", device="cpu", quiet=True), torch.no_grad():
        model(lm.tokens("cpu", 1, 4))
    lines = summary(amp_nb.last_report()).text.splitlines()
    assert max(map(len, lines)) <= 160 and len(lines) <= 9
    assert any(
        " layers.*.post_feedforward_layernorm in fp32 from step 1: its output reached" in x for x in lines
    )
    assert any("--keep-fp32 layers.*.post_feedforward_layernorm" in each for each in lines)

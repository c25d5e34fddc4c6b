"""The main job, in a kernel on a T4: an unedited LoRA fine-tune of a pretrained bf16 checkpoint under a bare %%amp."""

import os
import subprocess
import sys

import pytest

from tests.support import Kernel

pytestmark = [pytest.mark.t4, pytest.mark.slow]

NAME, STEPS = "HuggingFaceTB/SmolLM2-135M", 12
# The checkpoint is cut to its first layers and its commonest words, since the CPU does the work.
SET_UP = f"""
%load_ext amp_nb
import amp_nb, torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed
from tests.support import t4

tokenizer = AutoTokenizer.from_pretrained({NAME!r})
cut = AutoModelForCausalLM.from_pretrained({NAME!r}, num_hidden_layers=3)
cut.resize_token_embeddings(4096)
cut.save_pretrained("checkpoint")
tokenizer.save_pretrained("checkpoint")

ids = tokenizer("It is a good day to go out and play in the sun with the other children.").input_ids
rows = [dict(input_ids=ids[start : start + 12], labels=ids[start : start + 12]) for start in range(4)]
"""
CELL = f"""
set_seed(0)
base = AutoModelForCausalLM.from_pretrained("checkpoint")
model = get_peft_model(base, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(
    "output", max_steps={STEPS}, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    learning_rate=2e-3, logging_steps=1, report_to=[], disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()
model.save_pretrained("adapter")
prompt = torch.tensor([ids[:4]], device=model.device)
generated = model.generate(input_ids=prompt, max_new_tokens=6, do_sample=False)
"""
LOSSES = "[row['loss'] for row in trainer.state.log_history if 'loss' in row]"
WITHOUT_AMP_NB = """
import json, sys
sys.modules["amp_nb"] = None
import torch
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32).cuda()
text = torch.tensor([json.loads(sys.argv[1])], device="cuda")
print(model(input_ids=text, labels=text).loss.item())
"""


@pytest.fixture(scope="module")
def kernel():
    pytest.importorskip("peft")
    with Kernel(env={"STANDIN_LAG": "300"}) as started:
        reply = started.run(SET_UP)
        if reply.error == "OSError" and not os.environ.get("CI"):
            pytest.skip(f"needs to download {NAME}")
        assert reply.status == "ok", reply.traceback
        yield started


def test_lora_fine_tune_then_generate(kernel):
    kernel.ok(CELL.replace('("checkpoint")', '("checkpoint").float()').replace('"adapter"', '"in-fp32"'))
    expected_losses, expected_tokens = kernel.get(LOSSES), kernel.get("generated[0].tolist()")
    kernel.ok("text = torch.tensor([ids[:12]]).cuda()")
    expected_final_loss = kernel.get("model(input_ids=text, labels=text).loss.item()")

    kernel.ok("before = t4.products_so_far()")
    kernel.ok(f"%%amp{CELL}")
    report, products = kernel.report(), kernel.get("dict(t4.products_so_far() - before)")
    assert (report["precision"], report["device_name"]) == ("fp16", "Tesla T4")
    assert (report["steps"], report["skipped_steps"]) == (STEPS, 0) and report["loss_scale"] > 1
    assert [each for each in report["findings"] if each["level"] == "warning"] == []
    # The check replays a few passes in fp32.
    assert "bfloat16" not in products and products["float16"] > 5 * products.get("float32", 0)

    progress = expected_losses[0] - expected_losses[-1]
    assert progress > 3
    assert kernel.get(LOSSES) == pytest.approx(expected_losses, abs=0.01 * progress)
    assert kernel.get("generated[0].tolist()") == expected_tokens

    kernel.ok("after = model.unload().cpu().state_dict()")
    assert kernel.get("{str(each.dtype) for each in after.values()}") == {"torch.bfloat16"}
    assert kernel.get("all(torch.equal(after[name], each) for name, each in cut.state_dict().items())")

    loaded = subprocess.run(
        [sys.executable, "-c", WITHOUT_AMP_NB, str(kernel.get("ids[:12]"))],
        cwd=kernel.folder,
        capture_output=True,
        text=True,
    )
    assert loaded.returncode == 0, loaded.stderr
    assert float(loaded.stdout.splitlines()[-1]) == pytest.approx(expected_final_loss, abs=0.01 * progress)

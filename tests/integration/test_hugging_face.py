"""A real bf16 checkpoint under transformers, PEFT, TRL and bitsandbytes, on a device like a T4."""

import copy

import pytest
import torch

import amp_nb
from tests.support import codes, same_bits, weights
from tests.support.checkpoints import like_a_t4, products  # noqa: F401

transformers, peft, trl, datasets = map(pytest.importorskip, ("transformers", "peft", "trl", "datasets"))
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("like_a_t4")]

NAME, LAYERS, WORDS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 4096, 6
TEXT = "It is a good day to go out and play in the sun with the other children."


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"needs {NAME}: {error}")


@pytest.fixture(scope="module")
def tokens(tokenizer):
    ids = tokenizer(TEXT).input_ids
    assert max(ids) < WORDS
    return ids


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    """The checkpoint, cut to its first layers and its commonest words."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=LAYERS)
    model.resize_token_embeddings(WORDS)
    model.save_pretrained(path := tmp_path_factory.mktemp("checkpoint"))
    return path


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"device_map": "cpu", **options})


def load_in_4_bits(folder, dtype):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return load(folder, dtype=dtype, quantization_config=config)


def lora():
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


@pytest.fixture
def trainer_for(tokenizer, tokens, tmp_path):
    def make(model, rate, peft_config=None, **options):
        config = trl.SFTConfig(
            tmp_path, max_steps=STEPS, per_device_train_batch_size=1, learning_rate=rate, logging_steps=1,
            lr_scheduler_type="constant", use_cpu=True, report_to=[], disable_tqdm=True,
            **{"save_strategy": "no", **options},
        )  # fmt: skip
        rows = datasets.Dataset.from_dict({"input_ids": [tokens] * STEPS})
        torch.manual_seed(0)
        return trl.SFTTrainer(
            model, config, train_dataset=rows, processing_class=tokenizer, peft_config=peft_config
        )

    return make


def losses(trainer):
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def frozen(model):
    return {name: each.detach().clone() for name, each in model.named_parameters() if not each.requires_grad}


def assert_follows(got, expected, lag=0.05):
    progress = expected[0] - expected[-1]
    assert progress > 0.3
    assert got == pytest.approx(expected, abs=progress * lag)
    assert got[-1] == pytest.approx(expected[-1], abs=progress / 10)


def assert_ran_in_fp16(report, seen):
    assert (report.precision, report.steps, report.skipped_steps) == ("fp16", STEPS, 0)
    assert report.loss_scale > 1
    assert torch.float16 in seen and torch.bfloat16 not in seen
    (note,) = [each.message for each in report.findings if each.code == "bf16-became-fp16"]
    assert "TRL" in note
    assert codes(report) <= {"bf16-became-fp16", "emulated"}


def test_lora_with_trls_defaults(folder, trainer_for):
    expected = losses(trainer_for(load(folder, dtype=torch.float32), 1e-3, lora(), bf16=False))
    trainer = trainer_for(load(folder), 1e-3, lora(), save_strategy="steps", save_steps=3)
    before = frozen(trainer.model)
    assert trainer.args.bf16 and {each.dtype for each in before.values()} == {torch.bfloat16}
    with amp_nb.amp("fp16", emulate=True) as run, products() as seen:
        got = losses(trainer)
    assert_follows(got, expected)
    assert_ran_in_fp16(run.report, seen)
    assert same_bits(frozen(trainer.model), before)
    assert run.report.cures == ()


def test_qlora(folder, trainer_for):
    expected = losses(trainer_for(load_in_4_bits(folder, torch.float32), 1e-3, lora(), bf16=False))
    trainer = trainer_for(load_in_4_bits(folder, torch.bfloat16), 1e-3, lora())
    before = frozen(trainer.model)
    with amp_nb.amp("fp16", emulate=True) as run, products() as seen:
        got = losses(trainer)
    assert_follows(got, expected)
    assert_ran_in_fp16(run.report, seen)
    assert same_bits(frozen(trainer.model), before)
    assert {x.compute_dtype for x in trainer.model.modules() if hasattr(x, "compute_dtype")} == {
        torch.bfloat16
    }
    assert {each.dtype for each in trainer.model.parameters()} == {torch.bfloat16, torch.uint8}


def test_full_fine_tuning_at_a_small_rate(folder, trainer_for):
    expected = losses(trainer_for(load(folder, dtype=torch.float32), 2e-5, bf16=False))
    model = load(folder)
    with amp_nb.amp("fp16", emulate=True) as run, products() as seen:
        got = losses(trainer_for(model, 2e-5))
    assert_follows(got, expected, lag=0.3)  # products see the weights rounded to fp16, which move in jumps
    assert_ran_in_fp16(run.report, seen)
    assert [cure.change for cure in run.report.cures] == ["fp32 master weights"]
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_generate(folder, tokens):
    model, prompt = load(folder), torch.tensor([tokens])
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    before, expected = weights(model), copy.deepcopy(model).float().generate(prompt, **options)
    with amp_nb.amp("fp16", emulate=True) as run, products() as seen:
        got = model.generate(prompt, **options)
        assert {each.dtype for each in model.parameters()} == {torch.float16}
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, atol=0.1, rtol=0)
    assert run.report.precision == "fp16" and torch.float16 in seen and torch.bfloat16 not in seen
    assert same_bits(weights(model), before)


def test_a_checkpoint_saved_in_the_cell_has_the_original_weights(folder, tokens, tmp_path):
    model = load(folder)
    before = weights(model)
    with amp_nb.amp("fp16", emulate=True):
        model.generate(torch.tensor([tokens]), max_new_tokens=1)
        model.save_pretrained(tmp_path)
    assert same_bits(weights(load(tmp_path)), before)

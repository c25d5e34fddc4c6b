"""Tiny language models of recent families, in bf16, whose weights take them beyond fp16 as trained ones do."""

import tempfile

import peft
import torch
import transformers

from tests.support import t4

# The configuration's class and its own settings, then the gain for each weight of every layer but the first.
FAMILIES = {
    "gemma3": (
        "Gemma3TextConfig",
        {},
        {"post_feedforward_layernorm.weight": 2e4, "post_attention_layernorm.weight": 1e4},
    ),
    "qwen3-moe": (
        "Qwen3MoeConfig",
        {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
        {"gate_up_proj": 15, "down_proj": 1e5, "v_proj.weight": 10, "o_proj.weight": 1e5},
    ),
    "gpt-oss": (
        "GptOssConfig",
        {"num_local_experts": 4, "num_experts_per_tok": 2},
        {"gate_up_proj": 15, "down_proj": 5e4, "v_proj.weight": 10, "o_proj.weight": 1e5},
    ),
    "olmo3": ("Olmo3Config", {}, {"gate_proj.weight": 1e3, "up_proj.weight": 1e3, "down_proj.weight": 10}),
    "glm4": ("Glm4Config", {}, {"gate_up_proj.weight": 1e3, "post_mlp_layernorm.weight": 2e4}),
}
# Attention has only LoRA's values to pass on, so no activation is large. The gradients of those values are.
STEEP = {"v_proj.weight": 0, "o_proj.weight": 5e5}


def tiny_model(family, layers=4, width=64, gains=None, dtype=torch.bfloat16):
    kind, settings, usual_gains = FAMILIES[family]
    sizes = {"vocab_size": 512, "hidden_size": width, "intermediate_size": 2 * width, "head_dim": width // 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, kind)(num_hidden_layers=layers, **sizes, **heads, **tokens, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, weight in model.model.layers[1:].named_parameters():
            for ending, gain in (usual_gains if gains is None else gains).items():
                if name.endswith(ending):  # some norms keep their gain less one, which starts at zero
                    weight.mul_(gain) if weight.any() else weight.fill_(gain - 1)
    return model.bfloat16().to(dtype)


def in_4_bits(model, device):
    t4.bitsandbytes()
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=False)
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=model.dtype, quantization_config=config, device_map=device
        )


def with_lora(model, checkpointing=False):
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:  # the same start, whichever dtype the model has
            weight.data = weight.data.bfloat16().float()
    return model.train()


def tokens(device, rows=4, length=24):
    return torch.randint(3, 512, (rows, length), generator=torch.Generator().manual_seed(1)).to(device)


def train(model, batch, steps, passes=1):
    """Yields each step's loss."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(steps):
        total = 0
        for rows in batch.chunk(passes):
            loss = model(input_ids=rows, labels=rows, use_cache=False).loss / passes
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        yield total.item()


def generate(model, batch, count=6, **options):
    options |= {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return model.eval().generate(input_ids=batch, **options)[:, batch.shape[1] :].tolist()

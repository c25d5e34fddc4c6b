"""The time of whole cells, their start included, under %%amp and under what a user would write instead."""

import copy
import gc
import logging
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from common import DTYPES, Clock, interleaved, milliseconds, ratio, table, wait
from loops import accelerator_for, fabric_for, shell
from torch import nn

# Every contender runs the same text. Only the hand-written one gives `autocast` anything to do.
ONE_CALL = "with torch.no_grad(), autocast():\n    output = model(x)"
GENERATE = """
with autocast():
    output = model.generate(x, min_new_tokens={0}, max_new_tokens={0}, do_sample=False)
"""
TRAIN = """
for _ in range({0}):
    with autocast():
        loss = {1}
    backward(loss)
    optimizer.step()
    optimizer.zero_grad()
"""


@dataclass
class Workload:
    name: str
    build: Callable[[], nn.Module]
    x: torch.Tensor
    source: str


def tiny_llama():
    """So narrow that its time is the host's, as on a GPU that waits for Python."""
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=128, hidden_size=16, intermediate_size=32, num_hidden_layers=24, **heads)
    return LlamaForCausalLM(config).eval()


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).train()


def pretrained(kind, name):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision import models

    model = models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def llama_workloads():
    x = torch.randint(3, 128, (1, 8))
    return [
        Workload("one call", tiny_llama, x, ONE_CALL),
        Workload("`generate`, 40 tokens", tiny_llama, x, GENERATE.format(40)),
        Workload(
            "10 LoRA steps", lambda: with_lora(tiny_llama()), x, TRAIN.format(10, "model(x, labels=x).loss")
        ),
    ]


def real_workloads():
    minilm = partial(pretrained, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    smollm = partial(pretrained, "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M")
    classify = TRAIN.format(3, "F.cross_entropy(model(x), torch.arange(len(x), device=x.device))")
    return [
        Workload("ResNet-18, 3 steps", resnet18, torch.randn(2, 3, 32, 32), classify),
        Workload("MiniLM, one call", minilm, torch.randint(1000, 9000, (1, 16)), ONE_CALL),
        Workload("SmolLM2, 10 tokens", smollm, torch.randint(1000, 9000, (1, 8)), GENERATE.format(10)),
    ]


def many_modules():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(6667)))


def by_hand(variables, precision, device):
    if precision in DTYPES:
        variables["autocast"] = partial(torch.autocast, device, DTYPES[precision])


def with_accelerate(variables, precision, device):
    accelerator = accelerator_for(precision, device)
    model, optimizer = accelerator.prepare(variables["model"], variables["optimizer"])
    variables.update(model=model, optimizer=optimizer, backward=accelerator.backward)


def with_fabric(variables, precision, device):
    fabric, generates = fabric_for(precision, device), hasattr(variables["model"], "generate")
    model, optimizer = fabric.setup(variables["model"], variables["optimizer"])
    if generates:
        model.mark_forward_method("generate")
    variables.update(model=model, optimizer=optimizer, backward=fabric.backward)


def seconds_of(function, device):
    gc.collect()  # or one contender would pay for collecting the models of the others
    wait(device)
    start = Clock.read()
    function()
    wait(device)
    return Clock.read() - start


def first_and_again(workload, model, prepare, precision, device):
    """The seconds of the cell on a model that is new to the kernel, with any set-up, and of the same cell again."""
    model, variables = copy.deepcopy(model).to(device), shell().user_ns
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5)
    variables.update(model=model, optimizer=optimizer, x=workload.x.to(device), torch=torch, F=F)
    variables.update(autocast=nullcontext, backward=torch.Tensor.backward)
    source = workload.source if prepare else f"%%amp {precision} --device {device}\n{workload.source}"

    def run():
        shell().run_cell(source).raise_error()

    def prepare_and_run():
        if prepare:
            prepare(variables, precision, device)
        run()

    times = seconds_of(prepare_and_run, device), seconds_of(run, device)
    variables.update(dict.fromkeys(["model", "optimizer", "output", "loss", "backward"]))
    return times


# Each is set against the hand-written cell of its precision. %%amp needs nothing prepared.
BF16 = {"by hand": by_hand, "`%%amp bf16`": None, "accelerate": with_accelerate, "Fabric": with_fabric}
FP32 = {"plain": by_hand, "`%%amp fp32`": None}


def whole_cells(workloads, device, rounds, seconds, bf16=BF16):
    logging.getLogger("transformers").setLevel(logging.ERROR)
    rows = []
    for workload in workloads:
        torch.manual_seed(0)
        model = workload.build()
        contenders = {
            name: partial(first_and_again, workload, model, prepare, precision, device)
            for precision, group in (("bf16", bf16), ("fp32", FP32))
            for name, prepare in group.items()
        }
        interleaved(contenders, 1)  # the libraries import more as they first run
        gc.freeze()  # or collecting their objects before each cell would take most of a round
        times = interleaved(contenders, rounds, seconds)
        for index, label in ((1, "again"), (0, "first time")):
            row = [f"{workload.name}, {label}"]
            for group in (bf16, FP32):
                reference, *others = ([each[index] for each in times[name]] for name in group)
                row += [milliseconds(statistics.median(reference)), *(ratio(x, reference) for x in others)]
            rows.append(row)
    table(["cell", *bf16, *FP32], rows)

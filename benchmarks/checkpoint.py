"""What converting a bf16 checkpoint to fp16 and back adds to a cell of one call: python benchmarks/checkpoint.py"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import amp_nb

CHECKPOINT, LAYERS, TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 6, 16, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16, num_hidden_layers=LAYERS)
    model, tokens = model.to(device), torch.arange(TOKENS, device=device)[None]
    clock = time.process_time if device == "cpu" else time.perf_counter

    @torch.no_grad()
    def call():
        model(tokens).logits[0, -1, 0].item()

    def cell(calls=1):
        with amp_nb.amp("fp16", device=device, quiet=True, check=False):
            return [seconds(call) for _ in range(calls)]

    def seconds(function):
        start = clock()
        function()
        return clock() - start

    inside = statistics.median(cell(ROUNDS + 2)[2:])
    whole = statistics.median(seconds(cell) for _ in range(ROUNDS))
    print(
        f"a call in an open run {inside * 1e3:.0f} ms, a whole cell {whole * 1e3:.0f} ms: {whole / inside:.1f}"
    )


if __name__ == "__main__":
    main()

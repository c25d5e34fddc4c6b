"""What a language model's training step needs under amp_nb, over what it needs under hand-written AMP.

python benchmarks/large_loss.py peak       a step's peak on CUDA, which the stand-in T4 can show
python benchmarks/large_loss.py time       a step's time; --device cpu or cuda
python benchmarks/large_loss.py length     the longest sequence that a pretrained model with LoRA trains on
"""

import argparse
import gc
import time
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from common import DTYPES, describe, interleaved, ratio, table
from torch import nn

import amp_nb

VOCABULARY, WIDTH, DEPTH, ROWS, LENGTH = 32_000, 32, 4, 2, 512
MIB = 2**20


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, DEPTH)

    def forward(self, tokens, targets=None):
        logits = self.head(self.blocks(self.embed(tokens)))
        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))


def library_model():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": DEPTH}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def given_labels(model, tokens):
    output = model(input_ids=tokens, labels=tokens)
    return output, output.loss


def in_the_loop(model, tokens):
    logits = model(tokens)
    return logits, F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), tokens[:, 1:].reshape(-1))


CASES = {
    "transformers, given `labels`": (library_model, given_labels),
    "the same, keeping only the loss": (library_model, lambda *both: (None, given_labels(*both)[1])),
    "`F.cross_entropy` in `forward`": (Decoder, lambda model, tokens: model(tokens, tokens)),
    "`F.cross_entropy` in the loop": (Decoder, in_the_loop),
}


def train(model, forward, tokens, precision, options, steps):
    """With amp_nb's `options`, or by hand if they are None. Returns each step's seconds and the run's peak."""
    device, by_hand = tokens.device.type, options is None
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5)
    scaler = torch.amp.GradScaler(device, 256.0, enabled=by_hand and precision == "fp16")
    seconds, peak = [], 0
    with nullcontext() if by_hand else amp_nb.amp(precision, device=device, quiet=True, **options):
        for _ in range(steps):
            start = time.perf_counter()
            optimizer.zero_grad()
            with torch.autocast(device, DTYPES[precision]) if by_hand else nullcontext():
                _output, loss = forward(model, tokens)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            loss.item()
            seconds.append(time.perf_counter() - start)
            peak = max(peak, torch.cuda.max_memory_allocated() if device == "cuda" else 0)
    return seconds, peak


def fresh(case, device, precision, options, steps):
    make, forward = CASES[case]
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), device=device)
    return train(make().to(device), forward, tokens, precision, options, steps)


def peaks(options):
    def row(case):
        ways = None, {}, {"recompute": True}
        by_hand, *others = (fresh(case, "cuda", options.precision, each, steps=2)[1] for each in ways)
        return [case, f"{by_hand / MIB:.0f} MiB", *(f"{each / by_hand:.2f}" for each in others)]

    table(["loss", "by hand", "amp_nb", "with `--recompute`"], map(row, CASES))


def times(options):
    def step_seconds(case, way):
        return min(fresh(case, options.device, options.precision, way, steps=4)[0][2:])

    def row(case):
        ways = {"by hand": partial(step_seconds, case, None), "amp_nb": partial(step_seconds, case, {})}
        found = interleaved(ways, options.rounds)
        return [case, ratio(found["amp_nb"], found["by hand"])]

    table(["loss", "step time"], map(row, CASES))


def lengths(options):
    import peft

    layers = {"num_hidden_layers": options.layers} if options.layers else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **layers)
    base.config.use_cache = False
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).cuda().train()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(options.room * MIB / total)

    def fits(length, way):
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        tokens = torch.randint(base.config.vocab_size, (1, length), device="cuda")
        try:
            train(model, given_labels, tokens, options.precision, way, steps=2)
        except torch.OutOfMemoryError:
            return False
        return way is None or way["recompute"] or not amp_nb.last_report().cures

    def longest(way):
        low, high = 0, options.longest // options.step + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle * options.step, way) else (low, middle)
        return low * options.step

    ways = {"by hand": None, "amp_nb": {"recompute": False}, "with `--recompute`": {"recompute": True}}
    table(["", f"tokens in {options.room} MiB"], ([name, longest(way)] for name, way in ways.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["peak", "time", "length"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--precision", choices=DTYPES, default="fp16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, help="keep only this many of the model's layers")
    parser.add_argument("--room", type=int, default=2048, help="in MiB, the weights included")
    parser.add_argument("--step", type=int, default=128, help="the lengths tried are multiples of this")
    parser.add_argument("--longest", type=int, default=8192)
    options = parser.parse_args()
    print(describe(options.device), "\n")
    {"peak": peaks, "time": times, "length": lengths}[options.measure](options)


if __name__ == "__main__":
    main()

"""Peak memory of a training step with grouped-query attention: python benchmarks/attention.py

It needs CUDA. The stand-in T4 will do, since only memory is measured: start it with tests/support/t4/launch.py.
"""

import argparse

import torch
from transformers import AutoModel, LlamaConfig

import amp_nb

# Two of SmolLM2-135M's layers.
CONFIG = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def peak_mib(block, tokens):
    model = AutoModel.from_config(LlamaConfig(vocab_size=256, num_hidden_layers=2, **CONFIG)).cuda()
    batch = torch.randint(256, (1, tokens), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    with block:
        model(batch, use_cache=False).last_hidden_state.square().mean().backward()
        return torch.cuda.max_memory_allocated() / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    tokens = parser.parse_args().tokens
    by_hand = peak_mib(torch.autocast("cuda", torch.float16), tokens)
    ours = peak_mib(amp_nb.amp("fp16", quiet=True), tokens)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {tokens:,} tokens")
    print(f"torch.autocast {by_hand:.0f} MiB, amp_nb {ours:.0f} MiB: {ours / by_hand:.2f}")


if __name__ == "__main__":
    main()

"""GPT-2, written in this library's layers, loads Hugging Face's weights and continues a prompt.

It needs `pip install '.[gpt2]'`. The first run downloads DistilGPT2 (350 MB), which Hugging Face distilled from
OpenAI's GPT-2 and published under the Apache 2.0 licence.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tinygrad_lite as tl
from tinygrad_lite import nn

# Parts of the names in a GPT-2 checkpoint, and what they are in a TransformerEncoderLayer.
RENAMED = {
    "transformer.": "",
    "attn.c_attn.": "self_attn.in_proj_",
    "attn.c_proj": "self_attn.out_proj",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
    "ln_1": "norm1",
    "ln_2": "norm2",
}


class GPT2(nn.Module):
    def __init__(self, vocab_size, n_positions, n_embd, n_head, n_layer, **unused):
        gelu = partial(tl.gelu, approximate="tanh")
        self.wte, self.wpe = nn.Embedding(vocab_size, n_embd), nn.Embedding(n_positions, n_embd)
        self.h = [
            nn.TransformerEncoderLayer(n_embd, n_head, 4 * n_embd, 0, gelu, norm_first=True) for _ in range(n_layer)
        ]
        self.ln_f = nn.LayerNorm(n_embd)

    def forward(self, tokens, at=slice(None)):
        """The logits of the token that follows each of `(steps,)` tokens, or only the one `at` an index."""
        x = self.wte(tokens) + self.wpe.weight[: len(tokens)]
        for block in self.h:
            x = block(x, is_causal=True)
        return self.ln_f(x[at]) @ self.wte.weight.T


def converted(checkpoint):
    """GPT-2 stores the matrices of its blocks transposed, and its causal masks as if they were weights."""
    for name, array in checkpoint.items():
        if not name.endswith((".attn.bias", ".attn.masked_bias")):
            array = array.T if ".c_" in name else array
            for theirs, ours in RENAMED.items():
                name = name.replace(theirs, ours)
            yield name, array


def folder_of(model):
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))


def load(folder):
    model = GPT2(**json.loads((folder / "config.json").read_bytes()))
    model.load_state_dict(dict(converted(load_file(folder / "model.safetensors"))))
    return model.freeze()


def continued(model, tokens, length, temperature):
    """The largest logit after Gumbel noise is a draw from the softmax."""
    for _ in range(length):
        logits = model(np.array(tokens[-model.wpe.num_embeddings :]), at=-1)
        tokens = [*tokens, tl.random.gumbel(logits, temperature).argmax().item()]
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--length", type=int, default=40, help="how many tokens to add")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 always takes the likeliest token")
    options = parser.parse_args()
    if not options.prompt or options.temperature < 0:
        parser.error("pass a prompt that is not empty, and a temperature of at least 0")
    folder = folder_of(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    tokens = tokenizer.encode(options.prompt).ids
    sys.stdout.reconfigure(errors="replace")  # The terminal may lack some of the characters.
    print(tokenizer.decode(continued(load(folder), tokens, options.length, options.temperature)))


if __name__ == "__main__":
    main()

"""Parts for random checkpoints with the published config layouts and tensor names."""

import json
import math
import zlib

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from oar_plugins.dtypes import DTYPES
from oar_runtime.artifact.program import Spec
from oar_runtime.artifact.tensor_file import write_tensors


def write_tokenizer(folder, special, size):
    """Byte-level BPE with no merges. `special` maps strings to ids; other ids up to `size` are words."""
    vocab = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))} | special
    taken = set(vocab.values())
    vocab |= {f"Ġw{i}": i for i in range(size) if i not in taken}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))


def random_tensor(name, shape):
    """Scaled so that activations stay near 1, with no norm or bias left at a value that hides a mistake."""
    noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    noise -= 0.5
    if len(shape) == 1:
        return noise * 0.4 if name.endswith("bias") else noise + 1
    is_table = "embed_tokens" in name or "position_embedding" in name
    noise *= 2 if is_table else math.sqrt(18 / math.prod(shape[1:]))
    return noise


def write_checkpoint(folder, files, shapes, dtype="bf16", tensor=random_tensor):
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    specs = {name: Spec(dtype, tuple(shape)) for name, shape in shapes.items()}
    arrays = (tensor(name, shape).astype(DTYPES[dtype]) for name, shape in shapes.items())
    write_tensors(folder / "model.safetensors", specs, arrays)


def linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def norms(prefix, names, width, bias=False):
    parts = ("weight", "bias") if bias else ("weight",)
    return {f"{prefix}.{name}.{part}": (width,) for name in names.split() for part in parts}


def self_attention(prefix, text):
    width, size = text["hidden_size"], text["head_dim"]
    queries, keys = text["num_attention_heads"] * size, text["num_key_value_heads"] * size
    shapes = linear(f"{prefix}.self_attn.o_proj", width, queries)
    for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
        shapes |= linear(f"{prefix}.self_attn.{part}_proj", outputs, width)
    return shapes


# Small fixtures take these sizes where no trap needs others, so that they share compiled kernels and plans.
SMALL_TEXT = dict(vocab_size=347, hidden_size=72, intermediate_size=104, num_hidden_layers=3)
SMALL_TEXT |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32)


def swiglu(prefix, width, inner, bias=False):
    sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {
        name: shape
        for part, size in sizes.items()
        for name, shape in linear(f"{prefix}.{part}_proj", *size, bias).items()
    }


def qwen3_decoder(prefix, text):
    """Without the head."""
    width = text["hidden_size"]
    shapes = {f"{prefix}.embed_tokens.weight": (text["vocab_size"], width)} | norms(prefix, "norm", width)
    for i in range(text["num_hidden_layers"]):
        layer = f"{prefix}.layers.{i}"
        shapes |= self_attention(layer, text) | norms(f"{layer}.self_attn", "q_norm k_norm", text["head_dim"])
        shapes |= norms(layer, "input_layernorm post_attention_layernorm", width)
        shapes |= swiglu(f"{layer}.mlp", width, text["intermediate_size"])
    return shapes


def faint_table(name, shape):
    """A tied head favours the token that it has just read. A faint table lets the layers outweigh that."""
    return random_tensor(name, shape) * (0.1 if "embed_tokens" in name else 1)

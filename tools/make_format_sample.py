#!/usr/bin/env python3
"""Writes a very small pack in the current format, with the answer that it must always give.

    python tools/make_format_sample.py [--output tests/formats] [--force]

Run it once for each format version. Later releases must open what it wrote, so it replaces nothing unasked.
The model is granite-docling's layout with random weights, and the answer is transformers', in float32.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from oar_builder.artifact.pack import write_pack
from oar_builder.build import Settings, build
from oar_runtime import Engine
from oar_runtime.artifact import FORMAT, Artifact, file_digest
from tests.support.checkpoints import faint_table, write_checkpoint
from tests.support.granite_docling import granite_config, granite_shapes, reference_inputs, write_granite
from tests.support.oracle import noise_image, reference_trace

SAMPLES = Path(__file__).resolve().parents[1] / "tests" / "formats"
MAX_BYTES = 300_000
PROMPT, TOKENS = "Read this.", 16


def write_model(folder: Path) -> Path:
    config = granite_config(small=True)
    config["text_config"] |= dict(intermediate_size=32, num_hidden_layers=2)
    config["vision_config"] |= dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    config["vision_config"] |= dict(num_attention_heads=1)
    write_granite(folder)  # for its tokenizer and preprocessor
    write_checkpoint(folder, {"config.json": config}, granite_shapes(config), tensor=faint_table)
    return folder


def make(work: Path, pack: Path) -> dict[str, object]:
    model, image = write_model(work / "model"), noise_image(24, 12)
    folder = build(
        Settings(
            str(model),
            output=work / "artifact",
            dtype="fp32",
            max_context=512,
            prefill_chunk=64,
            target=("sm89",),
        )
    )
    manifest = Artifact.open(folder).manifest
    replace(manifest, checkpoint=manifest.checkpoint | {"model": "random-weights"}).write(folder)
    write_pack(Artifact.open(folder), pack, compress=True)
    if (size := pack.stat().st_size) >= MAX_BYTES:
        sys.exit(f"The pack has {size:,} bytes, and must have under {MAX_BYTES:,}. Shrink the model.")

    theirs = reference_trace(model, reference_inputs(model, [image], PROMPT), TOKENS)
    with Engine.load(folder, "cpu") as engine:
        if engine.generate(image, prompt=PROMPT, max_new_tokens=TOKENS).token_ids != theirs.token_ids:
            sys.exit("The artifact's tokens are not those of transformers.")
    image.save(pack.with_suffix(".png"))
    logprobs = theirs.logits.max(-1) - np.logaddexp.reduce(theirs.logits.astype(np.float64), -1)
    return {
        "sha256": file_digest(pack),
        "prompt": PROMPT,
        "token_ids": theirs.token_ids,
        "logprobs": logprobs.round(5).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=SAMPLES)
    parser.add_argument("--force", action="store_true", help="replace the sample of an unreleased format")
    arguments = parser.parse_args()
    pack = arguments.output / f"v{FORMAT}.oar"
    if pack.exists() and not arguments.force:
        sys.exit(f"{pack} exists. If no release has written this format, pass --force.")
    with tempfile.TemporaryDirectory() as work:
        made = Path(work, pack.name)
        made.with_suffix(".json").write_text(json.dumps(make(Path(work), made)) + "\n")
        arguments.output.mkdir(parents=True, exist_ok=True)
        for suffix in (".oar", ".png", ".json"):
            pack.with_suffix(suffix).write_bytes(made.with_suffix(suffix).read_bytes())
    print(f"{pack}: {pack.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()

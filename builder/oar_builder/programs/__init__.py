"""The programs that a model compiles to: prefill, decode, verify, the draft models and diffusion."""

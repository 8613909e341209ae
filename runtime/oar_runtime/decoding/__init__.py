"""The decode loop: continuous batching, the KV cache pool and speculative decoding."""

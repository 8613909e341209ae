"""The `cuda` device, which runs TensorRT engines and our kernels in CUDA graphs."""

"""The fused decode step on a CPU: its kernels, generated through LLVM, and the threads that run them."""

// What every kernel of the fused step needs.
//
// Each rounding is written out, so that no two copies of an unrolled loop can round a row differently:
// nvrtc: --fmad=false

// A kernel of 256 threads. A multiprocessor of an H100 holds a block of the running kernel, one of the next, and
// one of a norm between them, if they keep to 112, 112 and 32 registers. Other GPUs have room for one block.
#if __CUDA_ARCH__ == 900
#define FUSED_KERNEL(registers) extern "C" __global__ void __maxnreg__(registers)
#else
#define FUSED_KERNEL(registers) KERNEL(256, 2)
#endif

// Programmatic dependent launch: from sm_90 on, a kernel may start while those before it still run.
// This lets the next one start, as soon as a multiprocessor has room for it.
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until this returns, a thread may read only what no overlapping kernel of the step writes, and may write only
// shared memory. Every thread must call it before it exits, since the next kernel waits for this one alone.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#elif !defined(__CUDA_ARCH__)
  host_grid_dependency_wait();
#endif
}

// Where kernels overlap, a block that has not yet waited fetches only about 16 kB at a time.
// More would queue ahead of the loads that the running kernel needs.
#if __CUDA_ARCH__ >= 900
constexpr bool OVERLAPS = true;
#else
constexpr bool OVERLAPS = false;
#endif

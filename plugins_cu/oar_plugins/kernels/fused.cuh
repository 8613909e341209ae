// What every kernel of the fused step needs.
//
// Each rounding is written out, so that no two copies of an unrolled loop can round a row differently:
// nvrtc: --fmad=false

// Programmatic dependent launch: from sm_90 on, a kernel may start while the one before it still runs.
// This waits for that kernel, and lets the next one start. Until then a thread may read only what no overlapping
// kernel of the step writes, and may write only shared memory. Every thread must call it before it exits, since the
// next kernel waits for this one alone.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#elif !defined(__CUDA_ARCH__)
  host_grid_dependency_wait();
#endif
}

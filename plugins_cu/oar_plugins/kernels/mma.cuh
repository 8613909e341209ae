// The tensor-core and asynchronous instructions of sm_80 and later.
//
// In an m16n8k16 MMA, lane 4g + t holds these elements, two to a register in A and B:
//   A: rows g, g + 8, g, g + 8 at k = 2t, 2t, 2t + 8, 2t + 8    B: column g at k = 2t, 2t + 8
//   C: row g at columns 2t, 2t + 1, and then row g + 8

#ifdef __CUDA_ARCH__

DEVICE char* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<char*>(dynamic_shared_memory);
}

#define MMA(type)                                                                                          \
  DEVICE void mma_##type(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {                \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                          \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                          \
  }
MMA(bf16)
MMA(f16)

DEVICE unsigned shared_address(const void* at) { return unsigned(__cvta_generic_to_shared(at)); }

// Four 8 x 8 matrices from shared memory. Lane i gives the address of row i % 8 of matrix i / 8.
#define LDMATRIX(name, modifier)                                                            \
  DEVICE void name(unsigned (&a)[4], const void* row) {                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])                           \
                 : "r"(shared_address(row))                                                 \
                 : "memory");                                                               \
  }
LDMATRIX(ldmatrix, "")
LDMATRIX(ldmatrix_transposed, ".trans")

// Starts to copy 16 bytes to shared memory, or to write zeros there if the source is not `valid`.
DEVICE void cp_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for data that a step reads once. L2 evicts it first, and so keeps the activations and the kernels' code.
DEVICE void cp_async_once(void* to, const void* from, bool valid) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#endif

// (bits & mask) ^ others. The compiler would spend two instructions on that, having two constants.
DEVICE unsigned merged(unsigned bits, unsigned mask, unsigned others) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
#else
  return (bits & mask) ^ others;
#endif
}

// The sums of two pairs of 16-bit numbers.
template <class T>
DEVICE unsigned add_pairs(unsigned a, unsigned b) {
#ifdef __CUDA_ARCH__
  if constexpr (IS_BF16<T>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3f803f80u), "r"(b));
  else asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  const Pack<T> both = {a, b};
  return rounded_pair<T>(element(both, 0) + element(both, 2), element(both, 1) + element(both, 3));
#endif
}

// C += A B, with sums in float32. Every thread of the warp must call it.
template <class T>
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  if constexpr (IS_BF16<T>) mma_bf16(c, a, b0, b1);
  else mma_f16(c, a, b0, b1);
}

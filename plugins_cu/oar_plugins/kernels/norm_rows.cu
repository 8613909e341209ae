// The work on rows that no matmul takes in: a lookup, a scale, a norm and a residual add. One block a row.

typedef DTYPE T;

KERNEL(THREADS) norm_rows(
    const T* x,            // [rows, WIDTH], or a table of such rows
#if GATHERED
    const int* indices,    // [rows]
#endif
#if NORMED
    const T* norm_weight,  // [WIDTH]
#endif
#if CENTERED
    const T* norm_bias,    // [WIDTH]
#endif
#if ADDED
    const T* residual,     // [rows, WIDTH]
#endif
    T* output) {           // [rows, BEFORE + WIDTH + AFTER]
  const int row = blockIdx.x;
#if NORMED
  Normalizer<T, WIDTH, CENTERED> normalizer;
  normalizer.weight.load(norm_weight);
#endif
#if CENTERED
  normalizer.bias.load(norm_bias);
#endif
  wait_for_previous_kernel();

  Slice<T, WIDTH> slice;
#if GATHERED
  slice.load(x + u64(indices[row]) * WIDTH);
#else
  slice.load(x + row * WIDTH);
#endif
  if (SCALE != 1) slice.map([](float value, int, int) { return value * SCALE; });
#if NORMED
  __shared__ Moments moments;
  normalizer.measure(slice, moments);
  __syncthreads();
  normalizer.apply(slice, moments, EPSILON, NORM_OFFSET);
#endif
#if ADDED
  Slice<T, WIDTH> other;
  other.load(residual + row * WIDTH);
  slice.add(other);
#endif
  slice.store(output + row * (BEFORE + WIDTH + AFTER) + BEFORE);
}

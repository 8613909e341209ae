// The work on rows that no matmul takes in: a lookup, a scale, a norm and a residual add. One block a row.

FUSED_KERNEL(WIDTH <= THREADS * PACK && !CENTERED ? 32 : 128) norm_rows(
    const T* x,            // [rows, WIDTH], or a table of such rows
#if GATHERED
    const int* indices,    // [rows]
#endif
#if POST_NORMED
    const T* post_norm_weight,  // [WIDTH]
#endif
#if NORMED
    const T* norm_weight,  // [WIDTH]
#endif
#if CENTERED
    const T* norm_bias,    // [WIDTH]
#endif
#if ADDED || POST_NORMED
    const T* residual,     // [rows, WIDTH]
#endif
#if POST_NORMED
    T* summed,             // [rows, WIDTH]
#endif
    T* output) {           // [rows, BEFORE + WIDTH + AFTER]
  start_next_kernel();
  const int row = blockIdx.x;
#if POST_NORMED
  Normalizer<T, WIDTH, false> post_norm;
  post_norm.weight.load(post_norm_weight);
#endif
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
#if ADDED || POST_NORMED
  Slice<T, WIDTH> other;
  other.load(residual + row * WIDTH);
#endif
  if (SCALE != 1) slice.map([](float value, int, int) { return value * SCALE; });
#if POST_NORMED
  __shared__ Moments post_moments;
  post_norm.measure(slice, post_moments);
  __syncthreads();
  post_norm.apply(slice, post_moments, EPSILON, NORM_OFFSET);
  slice.add(other);
  slice.store(summed + row * WIDTH);
#endif
#if NORMED
  __shared__ Moments moments;
  normalizer.measure(slice, moments);
  __syncthreads();
  normalizer.apply(slice, moments, EPSILON, NORM_OFFSET);
#endif
#if ADDED
  slice.add(other);
#endif
  slice.store(output + row * (BEFORE + WIDTH + AFTER) + BEFORE);
}

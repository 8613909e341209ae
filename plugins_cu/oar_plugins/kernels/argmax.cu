// The best token of each row and its log-probability. One block a row.

KERNEL(THREADS) argmax(
    const float* __restrict__ logits,  // [rows, VOCAB]
    int* __restrict__ choices,         // [rows]
    float* __restrict__ logprobs) {    // [rows]
  const float* row = logits + u64(blockIdx.x) * VOCAB;
  const float infinity = -minus_infinity();

  // One pass: `total` is relative to `peak`, the thread's best logit so far, which starts finite to spare inf - inf.
  Best own = no_best();
  float peak = -3.40282347e38f, total = 0;
  each_pack(row, [&](const Floats& logits, int first) {
#pragma unroll
    for (int i = 0; i < PACK; i++) {
      const float logit = fminf(logits.at[i], infinity);  // turns NaN into infinity
      if (logit > own.value) own = {logit, first + i};    // tokens come in rising order, so the first of equals stays
    }
    const float top = fmaxf(peak, own.value);
    total *= power_of_two((peak - top) * LOG2_E), peak = top;
#pragma unroll
    for (int i = 0; i < PACK; i++) total += power_of_two((logits.at[i] - peak) * LOG2_E);
  });
  const Best best = block_best(own);
  total = block_sum(total * power_of_two((peak - best.value) * LOG2_E));

  if (threadIdx.x == 0) {
    const int choice = best.value == infinity ? NOT_FINITE : best.value == -infinity ? ALL_MASKED : best.index;
    choices[blockIdx.x] = choice;
    logprobs[blockIdx.x] = choice < 0 ? 0.0f : -logf(total);
  }
}

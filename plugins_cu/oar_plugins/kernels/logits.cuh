// A block of 1024 threads reading one row of logits.

constexpr int THREADS = 1024;

// Calls `visit(logits, first token)` on this thread's packs of the row, in rising order, with -inf past the row's end.
// The row comes from L2, so several packs are in flight at once.
template <class Visit>
DEVICE void each_pack(const float* row, Visit visit) {
  constexpr int AT_ONCE = 4;
#pragma unroll 1
  for (int first = threadIdx.x * PACK; first < VOCAB; first += AT_ONCE * THREADS * PACK) {
    Floats packs[AT_ONCE];
#pragma unroll
    for (int p = 0; p < AT_ONCE; p++) {
      const int token = first + p * THREADS * PACK;
      if constexpr (VOCAB % PACK == 0) {
        const Pack<fp32> pack = token < VOCAB ? load_pack(row + token) : Pack<fp32>{};
#pragma unroll
        for (int i = 0; i < PACK; i++) packs[p].at[i] = element(pack, i);
      } else {
#pragma unroll
        for (int i = 0; i < PACK; i++) packs[p].at[i] = token + i < VOCAB ? row[token + i] : minus_infinity();
      }
    }
#pragma unroll
    for (int p = 0; p < AT_ONCE; p++)
      if (const int token = first + p * THREADS * PACK; token < VOCAB) visit(packs[p], token);
  }
}

// Calls `visit(logit, token)` likewise.
template <class Visit>
DEVICE void each_logit(const float* row, Visit visit) {
  each_pack(row, [&](const Floats& logits, int first) {
#pragma unroll
    for (int i = 0; i < PACK; i++)
      if (VOCAB % PACK == 0 || first + i < VOCAB) visit(logits.at[i], first + i);
  });
}

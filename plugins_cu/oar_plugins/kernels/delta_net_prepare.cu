// The parallel part of a prefill chunk: convolution, unit queries and keys, and the gates.
//
// Grid: (run of rows, stretch of channels). Only the first run reads the ring, so it is the one to refill it.

constexpr int THREADS = 128;
constexpr int RUN = 4;
static_assert(RUN >= TAPS - 1, "the second run must not reach back into the ring");

KERNEL(THREADS) delta_net_prepare(
    const T* __restrict__ mixed,      // [rows, WIDTH]
    const State* __restrict__ state,
    const int* __restrict__ past,     // the chunk's first slot
    const int* __restrict__ last,     // its last row
    const T* __restrict__ taps,       // [TAPS, CONVOLVED]
    const float* __restrict__ rates,  // [2, VALUE_HEADS]: A_log, then dt_bias
    T* ring,                          // [lanes, RING, CONVOLVED]
    float* __restrict__ convolved,    // [rows, CONVOLVED]
    Gates* __restrict__ gates) {      // [rows, VALUE_HEADS]
  const int count = *last + 1, first = blockIdx.x * RUN, end = min(first + RUN, count);
  const int index = blockIdx.y * THREADS + threadIdx.x;
  if (index / 32 * 32 * PACK >= CONVOLVED) return;  // whole warps stay, for the shuffles
  const bool spare = index * PACK >= CONVOLVED;
  const int channel = spare ? 0 : index * PACK;
  ring += state->seat * RING * CONVOLVED;

  for (int row = first; row < end; row++) {
    const Floats x = convolve(mixed, ring, taps, *past, row, channel);
    if (!spare) store_pack(convolved + u64(row) * CONVOLVED + channel, rounded<fp32>(x));
  }
  const int row = first + index / VALUE_HEADS, head = index % VALUE_HEADS;
  if (row < end) gates[row * VALUE_HEADS + head] = gates_of(mixed + u64(row) * WIDTH, rates, head);
  if (first == 0 && !spare)
    for (int kept = max(0, count - (TAPS - 1)); kept < count; kept++) remember(mixed, ring, *past, kept, channel);
}

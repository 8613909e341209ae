// A linear layer for 1 to 64 rows on tensor cores, with the norms before it and the activation after it.
//
// Grid: (BLOCK_ROWS rows, any number of blocks, which share the output channels evenly). Each warp takes the same
// chunks of the inputs for every channel, and the warps' sums are added in order. So a row's result has the same
// bits whatever the row count or the grid.
//
// The weights pass through a ring of STAGES tiles in shared memory, which fills while the kernel before this one
// runs. The rows stay in registers.

typedef OUTPUT_DTYPE Output;

constexpr int STEPS = (INPUTS + SPAN - 1) / SPAN;  // tiles of the ring that one tile of channels takes
constexpr int MAX_HELD = N_TILES <= 2 ? 4 : STEPS > 4 ? 2 : 3;  // steps' worth of the rows in registers
constexpr int ROUNDS = (STEPS + MAX_HELD - 1) / MAX_HELD, HELD = (STEPS + ROUNDS - 1) / ROUNDS;
constexpr int PARTIAL = WARPS * COLUMNS + 8;  // the warps' sums for one row
constexpr int ROWS_A_THREAD = (BLOCK_ROWS * TILE + THREADS - 1) / THREADS;  // in the epilogue

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + power_of_two(-LOG2_E * x)); }

FUSED_KERNEL(NORMED ? 128 : 112) matmul(
    const T* x,                  // [rows, INPUTS]
#if POST_NORMED
    const T* post_norm_weight,   // [INPUTS]
    const T* residual,           // [rows, INPUTS]
#endif
#if NORMED
    const T* norm_weight,        // [INPUTS]
#endif
#if CENTERED
    const T* norm_bias,          // [INPUTS]
#endif
    const Stored* weight,        // [WIDTH, INPUTS], or in int8 [INPUTS, MATRICES * WIDTH]
#if QUANTIZED
    const Output* scales,        // [MATRICES * WIDTH]
#elif GATED
    const T* up_weight,
#endif
#if BIASED
    const T* bias,               // [WIDTH]
#endif
#if ADDED || SIGMOID_GATE
    const T* operand,            // [rows, OUTPUTS]
#endif
#if POST_NORMED
    T* summed,                   // [rows, INPUTS]
#endif
#if KEEPS_NORMED
    T* normed,                   // [rows, INPUTS]
#endif
    Output* output,              // [rows, OUTPUTS]
    int row_count) {
  start_next_kernel();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * BLOCK_ROWS, count = min(BLOCK_ROWS, row_count - first_row);
  const int share = ceil_div(ceil_div(OUTPUTS, GRAIN), gridDim.y) * GRAIN;
  const int begin = blockIdx.y * share, end = min(begin + share, OUTPUTS);
  WeightTile* ring = reinterpret_cast<WeightTile*>(dynamic_shared());
  float* partials = reinterpret_cast<float*>(ring + STAGES);  // [BLOCK_ROWS, PARTIAL]

#if NORMED
  RowNorms<INPUTS, POST_NORMED, CENTERED> norms;
  norms.norm.weight.load(norm_weight);
#endif
#if CENTERED
  norms.norm.bias.load(norm_bias);
#endif
#if POST_NORMED
  norms.post_norm.weight.load(post_norm_weight);
#endif

  int next_channel = begin, next_input = 0;
  const auto fetch_into = [&](WeightTile& tile) {
    if (next_channel < end) {
      tile.fetch(0, weight, next_channel, end, next_input);
#if GATED && QUANTIZED
      tile.fetch(1, weight + WIDTH, next_channel, end, next_input);
#elif GATED
      tile.fetch(1, up_weight, next_channel, end, next_input);
#endif
      if ((next_input += SPAN) >= INPUTS) next_input = 0, next_channel += TILE;
    }
    cp_async_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; stage++) {
    if (OVERLAPS && next_channel < end) cp_async_wait<0>();
    fetch_into(ring[stage]);
  }
  wait_for_previous_kernel();
  if (begin >= end) return;
  x += first_row * INPUTS;

#if NORMED
  // Every block norms its rows into shared memory. One row has code of its own, since most steps have no more.
  T* staged = reinterpret_cast<T*>(partials + BLOCK_ROWS * PARTIAL);
  constexpr int AT_ONCE = Slice<T, INPUTS>::PACKS > 1 ? BLOCK_ROWS / 2 : BLOCK_ROWS;
  __shared__ Moments moments[2][AT_ONCE];
#pragma unroll 1
  for (int done = 0; done < BLOCK_ROWS && (!done || done < count); done += AT_ONCE) {
    [[maybe_unused]] const int offset = (first_row + done) * INPUTS;
    const auto keep_sum = [&](int row, const Slice<T, INPUTS>& sum) {
#if POST_NORMED
      if (blockIdx.y == 0) sum.store(summed + offset + row * INPUTS);
#endif
    };
    const auto keep = [&](int row, const Slice<T, INPUTS>& result) {
      result.store(staged + (done + row) * INPUTS);
#if KEEPS_NORMED
      if (blockIdx.y == 0) result.store(normed + offset + row * INPUTS);
#endif
    };
#if POST_NORMED
    const T* residuals = residual + offset;
#else
    const T* residuals = nullptr;
#endif
    if (count == 1) norms.apply<1>(x, residuals, 1, moments, keep_sum, keep);
    else norms.apply<AT_ONCE>(x + done * INPUTS, residuals, count - done, moments, keep_sum, keep);
    __syncthreads();
  }
  x = staged;
#endif

  Pack<T> held[HELD][2][2];  // by step, by half of the warp's chunk, and for rows g and g + 8
  const auto hold = [&](int round) {
    const int first_input = round * HELD * SPAN + warp * CHUNK + t * PACK;
#pragma unroll
    for (int i = 0; i < 4 * HELD; i++) {
      const int step = i / 4, half = i / 2 % 2, row = g + i % 2 * 8, input = first_input + step * SPAN + half * 32;
      const bool exists = i % 2 * 8 < BLOCK_ROWS && row < count && (ROUNDS * HELD * SPAN == INPUTS || input < INPUTS);
      held[step][half][i % 2] = exists ? load_pack(x + row * INPUTS + input) : Pack<T>{};
    }
  };
  if (ROUNDS == 1) hold(0);

  int stage = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += TILE) {
    // What the epilogue needs is fetched first. There a thread finishes one channel of one or two rows.
    const int column = threadIdx.x % TILE, n = first + column, safe = min(n, end - 1);
    const auto row_at = [&](int i) { return int(threadIdx.x + i * THREADS) / TILE; };
#if QUANTIZED
    const Output scale = scales[safe], up_scale = scales[GATED ? WIDTH + safe : safe];
#else
    const float scale = 1, up_scale = 1;
#endif
#if BIASED
    const T shift = bias[safe];
#endif
#if ADDED || SIGMOID_GATE
    T others[ROWS_A_THREAD];
#pragma unroll
    for (int i = 0; i < ROWS_A_THREAD; i++) others[i] = operand[(first_row + min(row_at(i), count - 1)) * OUTPUTS + safe];
#endif

    float sums[N_TILES][4] = {};
#pragma unroll 1
    for (int round = 0; round < ROUNDS; round++) {
      if (ROUNDS > 1) hold(round);
#pragma unroll
      for (int step = 0; step < HELD; step++) {
        if (ROUNDS * HELD > STEPS && round * HELD + step >= STEPS) break;
        cp_async_wait<STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
          Pack<T> weights[N_TILES];
          ring[stage].read(weights, half);
          const Pack<T>(&rows)[2] = held[step][half];
#pragma unroll
          for (int j = 0; j < 4; j += 2) {
            const unsigned a[4] = {rows[0].words[j], rows[1].words[j], rows[0].words[j + 1], rows[1].words[j + 1]};
#pragma unroll
            for (int i = 0; i < N_TILES; i++) mma<T>(sums[i], a, weights[i].words[j], weights[i].words[j + 1]);
          }
        }
        __syncwarp();
        fetch_into(ring[stage]);
        stage = stage + 1 < STAGES ? stage + 1 : 0;
      }
    }

    if (first > begin) __syncthreads();  // until the last tile's sums have been read
#pragma unroll
    for (int i = 0; i < 4 * N_TILES; i++) {
      const int row = g + i / 2 % 2 * 8, at = warp * COLUMNS + WeightTile::column(i / 4, 2 * t + i % 2);
      if (row < count) partials[row * PARTIAL + at] = sums[i / 4][i % 4];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS_A_THREAD; i++) {
      const int row = row_at(i);
      if (row >= count || n >= end) continue;
      const float* own = partials + row * PARTIAL + column;
      float value = 0, up = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) value += own[w * COLUMNS], up += GATED ? own[w * COLUMNS + TILE] : 0.0f;
      value *= float(scale);
#if BIASED
      value += float(shift);
#endif
      if (GATED) value = value * sigmoid(value) * (up * float(up_scale));
      if (GELU) value = 0.5f * value * (1.0f + erff(value * 0.70710678f));
#if SIGMOID_GATE
      value = sigmoid(value) * float(others[i]);
#elif ADDED
      value += float(others[i]);
#endif
      output[u64(first_row + row) * OUTPUTS + n] = Output(value);
    }
  }
}

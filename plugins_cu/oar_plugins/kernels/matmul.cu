// A linear layer for 1 to 64 rows on tensor cores, with the norms before it and the activation after it.
//
// Grid: (16 rows, tiles of output channels). Each warp takes a fixed stretch of the inputs, and the warps' sums
// are added in order. So a row's result has the same bits whatever the row count or the grid.
//
// A thread holds 8 neighbouring inputs of every 32, of both operands. That is not the order of k that the
// instruction documents, but a sum does not mind, and it lets the weight be read as it is stored. The weight is
// operand B, whose two registers then come straight from one load. As A it would have to be moved, on arrival.

typedef DTYPE T;
typedef OUTPUT_DTYPE Output;

constexpr int BLOCK_ROWS = 16;
constexpr int TILE = QUANTIZED ? 32 : 16, N_TILES = TILE / 8;
constexpr int ROWS_A_THREAD = BLOCK_ROWS * TILE / THREADS;  // in the epilogue
constexpr int TILES = (OUTPUTS + TILE - 1) / TILE;
constexpr int CHANNELS = (OUTPUTS + PADDING) * (QUANTIZED && GATED ? 2 : 1);  // that the weight has
constexpr int CHUNK = 32;
constexpr int SPLITS = GATED ? WARPS / 2 : WARPS;  // when gated, the later warps take the up projection
constexpr int STEPS = ((INPUTS + CHUNK - 1) / CHUNK + SPLITS - 1) / SPLITS;  // chunks that a warp takes
constexpr int MAX_DEPTH = QUANTIZED && (!NORMED || INPUTS % (SPLITS * CHUNK)) ? 4 : 6;  // that 128 registers hold
constexpr int ROUNDS = (STEPS + MAX_DEPTH - 1) / MAX_DEPTH;
constexpr int DEPTH = (STEPS + ROUNDS - 1) / ROUNDS;  // chunks that a warp has in flight
constexpr int AT_ONCE = NORMED ? 1 : DEPTH > 4 ? 3 : DEPTH;  // chunks of x, which comes from L2 unless it is staged
constexpr bool EVEN = SPLITS * ROUNDS * DEPTH * CHUNK == INPUTS;  // then no load needs a test
constexpr int STRIDE = NORMED ? (INPUTS + 31) / 64 * 64 + 32 : INPUTS;  // two staged rows then share no bank

// A thread's share of TILE channels by CHUNK inputs of the weight. Channels past the last repeat it.
struct Chunk {
  unsigned words[8];

#if QUANTIZED
  // Word j has four neighbouring channels of input k + j.
  static DEVICE int channel(int n, int column) { return 4 * column + n; }

  DEVICE void load(const signed char* codes, int first, int k) {
    const signed char* from = codes + min(first + channel(0, threadIdx.x % 32 / 4), (OUTPUTS - 1) / 4 * 4) + u64(k) * CHANNELS;
#pragma unroll
    for (int j = 0; j < 8; j++) load_once(words + j, reinterpret_cast<const unsigned*>(from + j * CHANNELS));
  }

  // Exact, and cheaper than a conversion: the code plus 128 becomes the low bits of 2^23.
  DEVICE float widened(int j, int byte) const {
    return __uint_as_float(__byte_perm(words[j] ^ 0x80808080u, 0x4b000000u, 0x7650 + byte)) - 8388736.0f;
  }

  DEVICE unsigned pair(int n, int j) const {
    const float low = widened(2 * j, n), high = widened(2 * j + 1, n);
    if constexpr (IS_BF16<T>) return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    else return T(low).bits | unsigned(T(high).bits) << 16;
  }
#else
  // Four words for each of two channels.
  static DEVICE int channel(int n, int column) { return 8 * n + column; }

  DEVICE void load(const T* weight, int first, int k) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++) {
      const T* row = weight + u64(min(first + channel(n, threadIdx.x % 32 / 4), OUTPUTS - 1)) * INPUTS;
      load_once(words + 4 * n, reinterpret_cast<const uint4*>(row + k));
    }
  }

  DEVICE unsigned pair(int n, int j) const { return words[4 * n + j]; }
#endif

  // `x` has the same inputs of rows g and g + 8.
  DEVICE void multiply(float (&sums)[N_TILES][4], const Pack<T> (&x)[2]) const {
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const unsigned a[4] = {x[0].words[j], x[1].words[j], x[0].words[j + 1], x[1].words[j + 1]};
#pragma unroll
      for (int n = 0; n < N_TILES; n++) mma<T>(sums[n], a, pair(n, j), pair(n, j + 1));
    }
  }
};

#if NORMED
typedef Slice<T, INPUTS> Share;

// Calls work(row, this thread's share of it) for each row. A few rows' loads are in flight at once.
template <class Work>
DEVICE void for_each_row(const T* from, int stride, int count, Work work) {
  constexpr int BATCH = Share::PACKS == 1 ? 4 : 2;
#pragma unroll 1
  for (int first = 0; first < count; first += BATCH) {
    Share shares[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) shares[i].load(from + min(first + i, count - 1) * stride);
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i < count) work(first + i, shares[i]);
  }
}
#endif

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + power_of_two(-LOG2_E * x)); }

KERNEL(THREADS, 2) matmul(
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
#if QUANTIZED
    const signed char* weight,   // [INPUTS, CHANNELS]
    const Output* scales,        // [CHANNELS]
#else
    const T* weight,             // [CHANNELS, INPUTS]
#if GATED
    const T* up_weight,
#endif
#endif
#if BIASED
    const T* bias,               // [CHANNELS]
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
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = blockIdx.x * BLOCK_ROWS, count = min(BLOCK_ROWS, row_count - first_row);
  __shared__ float partials[WARPS][BLOCK_ROWS][TILE + 1];

#if QUANTIZED
  if (warp >= SPLITS) weight += CHANNELS / 2;
#elif GATED
  if (warp >= SPLITS) weight = up_weight;
#endif
  const int first_input = warp % SPLITS * STEPS * CHUNK + t * PACK;
  const int last_input = min(INPUTS, first_input + STEPS * CHUNK);
  const auto input_of = [&](int round, int d) { return first_input + (round * DEPTH + d) * CHUNK; };
  const auto exists = [&](int round, int d) { return EVEN || input_of(round, d) < last_input; };
  Chunk ring[DEPTH] = {};  // where an input does not exist, stale weights meet zeros
#pragma unroll
  for (int d = 0; d < DEPTH; d++)
    if (exists(0, d)) ring[d].load(weight, blockIdx.y * TILE, input_of(0, d));

#if NORMED
  Normalizer<T, INPUTS, CENTERED> norm;
  norm.weight.load(norm_weight);
#endif
#if CENTERED
  norm.bias.load(norm_bias);
#endif
#if POST_NORMED
  Normalizer<T, INPUTS, false> post_norm;
  post_norm.weight.load(post_norm_weight);
#endif
  wait_for_previous_kernel();
  x += first_row * INPUTS;

#if NORMED
  // Every block norms its rows into shared memory. A thread reads back only what it wrote, until the last barrier.
  T* staged = reinterpret_cast<T*>(dynamic_shared());
  Moments* moments = reinterpret_cast<Moments*>(partials);
  for_each_row(x, INPUTS, count, [&](int row, Share& share) {
    share.store(staged + row * STRIDE);
    norm.measure(share, moments[POST_NORMED ? BLOCK_ROWS + row : row]);
  });
  __syncthreads();
#if POST_NORMED
  for_each_row(residual + first_row * INPUTS, INPUTS, count, [&](int row, Share& share) {
    Share branch;
    branch.load(staged + row * STRIDE);
    post_norm.apply(branch, moments[BLOCK_ROWS + row], EPSILON, NORM_OFFSET);
    share.add(branch);
    share.store(staged + row * STRIDE);
    if (blockIdx.y == 0) share.store(summed + (first_row + row) * INPUTS);
    norm.measure(share, moments[row]);
  });
  __syncthreads();
#endif
  for_each_row(staged, STRIDE, count, [&](int row, Share& share) {
    norm.apply(share, moments[row], EPSILON, NORM_OFFSET);
    share.store(staged + row * STRIDE);
#if KEEPS_NORMED
    if (blockIdx.y == 0) share.store(normed + (first_row + row) * INPUTS);
#endif
  });
  __syncthreads();
  x = staged;
#endif

#pragma unroll 1
  for (int tile = blockIdx.y; tile < TILES; tile += gridDim.y) {
    // What the epilogue needs is fetched first. There a thread finishes one channel of one or two rows.
    const int column = threadIdx.x % TILE, n = tile * TILE + column, safe = min(n, OUTPUTS - 1);
    const auto row_at = [&](int i) { return int(threadIdx.x + i * THREADS) / TILE; };
#if QUANTIZED
    const Output scale = scales[safe], up_scale = scales[GATED ? CHANNELS / 2 + safe : safe];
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
      const auto load_rows = [&](Pack<T>(&pair)[2], int d) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const T* row = x + min(g + 8 * half, count - 1) * STRIDE;  // rows past the last repeat it
          pair[half] = exists(round, d) && count > 8 * half ? load_pack(row + input_of(round, d)) : Pack<T>{};
        }
      };
      Pack<T> rows[DEPTH][2];
      const int next_round = (round + 1) % ROUNDS, next_tile = next_round ? tile : tile + gridDim.y;
#pragma unroll
      for (int d = 0; d < DEPTH; d++) {
#pragma unroll
        for (int ahead = d; ahead < min(d % AT_ONCE ? d : d + AT_ONCE, DEPTH); ahead++) load_rows(rows[ahead], ahead);
        ring[d].multiply(sums, rows[d]);
        if (next_tile < TILES && exists(next_round, d)) ring[d].load(weight, next_tile * TILE, input_of(next_round, d));
      }
    }

#pragma unroll
    for (int i = 0; i < 4 * N_TILES; i++)
      partials[warp][g + i / 2 % 2 * 8][Chunk::channel(i / 4, 2 * t + i % 2)] = sums[i / 4][i % 4];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS_A_THREAD; i++) {
      const int row = row_at(i);
      if (row >= count || n >= OUTPUTS) continue;
      float value = 0, up = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) (w < SPLITS ? value : up) += partials[w][row][column];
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
    __syncthreads();
  }
}

// Attention of a block's query columns over tiles of keys, on tensor cores, and the merge of such partial results.
//
// A column is one head of one row. For the scores a warp takes 16 keys of the tile, and for the weighted values
// 16 channels. In both, a thread has columns 2t and 2t + 1 of every 8, so their running softmax stays in registers.

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int COLUMN_TILES = (BLOCK_ROWS * GROUP + 7) / 8;
constexpr int KEY_TILES = TILE / 16;
constexpr int CHANNEL_TILES = (HEAD_DIM / 16 + WARPS - 1) / WARPS;  // that a warp has
constexpr int STRIDE = HEAD_DIM + 8;                                // eight rows then share no bank
constexpr int PARTIAL = HEAD_DIM + 4;  // weighted values, then the peak score and the total weight

struct alignas(16) Shared {
  T keys[TILE][STRIDE], values[TILE][STRIDE], queries[8 * COLUMN_TILES][STRIDE];
  unsigned weights[COLUMN_TILES][TILE][4];  // of two columns in each word
  float peaks[8 * COLUMN_TILES][KEY_TILES];
  int visible[8 * COLUMN_TILES];
};

// The thread's index, in a form that keeps the compiler from moving what follows from it out of a loop.
// It would hold dozens of addresses in registers, and spill.
DEVICE unsigned fresh_thread_index() {
  unsigned index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

// Only the first `live` tiles of columns are computed. Every thread must call each function, with a barrier between.
struct Softmax {
  unsigned thread;
  float scores[COLUMN_TILES][4], peaks[COLUMN_TILES][2], totals[COLUMN_TILES][2], sums[CHANNEL_TILES][COLUMN_TILES][4];

  DEVICE int column(int n, int i) const { return 8 * n + thread % 4 * 2 + i % 2; }
  DEVICE int channel(int m) const { return (m * WARPS + thread / 32) * 16; }

  DEVICE void reset() {
    *this = {};
#pragma unroll
    for (int i = 0; i < 2 * COLUMN_TILES; i++) peaks[i / 2][i % 2] = NO_SCORE;
  }

  // The masked scores, in base 2, and each warp's peaks.
  DEVICE void score(Shared& shared, int first_slot, int live) {
    thread = fresh_thread_index();
    constexpr int HELD = HEAD_DIM < 64 ? HEAD_DIM / 16 : 4;  // MMAs' worth of the keys in registers
    const int warp = thread / 32, lane = thread % 32;
#pragma unroll
    for (int i = 0; i < 4 * COLUMN_TILES; i++) scores[i / 4][i % 4] = 0;
    if (warp >= KEY_TILES) return;
#pragma unroll
    for (int first = 0; first < HEAD_DIM; first += 16 * HELD) {
      unsigned keys[HELD][4];
#pragma unroll
      for (int k = 0; k < HELD; k++) ldmatrix(keys[k], &shared.keys[16 * warp + lane % 16][first + 16 * k + lane / 16 * 8]);
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        if (n && n >= live) break;
#pragma unroll
        for (int k = 0; k < HELD; k += 2) {
          unsigned query[4];
          ldmatrix(query, &shared.queries[8 * n + lane % 8][(first + 16 * k + lane / 8 * 8) % HEAD_DIM]);
          mma<T>(scores[n], keys[k], query[0], query[1]);
          if constexpr (HELD > 1) mma<T>(scores[n], keys[k + 1], query[2], query[3]);
        }
      }
    }
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; n++) {
      if (n && n >= live) break;
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int seen = shared.visible[column(n, i)] - first_slot - 16 * warp - lane / 4;
        scores[n][i] = seen > 0 ? scores[n][i] * (SCALE * LOG2_E) : minus_infinity();
        scores[n][i + 2] = seen > 8 ? scores[n][i + 2] * (SCALE * LOG2_E) : minus_infinity();
        float peak = fmaxf(scores[n][i], scores[n][i + 2]);
#pragma unroll
        for (int step = 4; step < 32; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, step));
        if (lane < 4) shared.peaks[column(n, i)][warp] = peak;
      }
    }
  }

  // Turns the scores into weights of type T, and fades what earlier tiles gave.
  DEVICE void weigh(Shared& shared, int live) {
    const int warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
#pragma unroll
    for (int n = 0; n < COLUMN_TILES; n++) {
      if (n && n >= live) break;
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float peak = peaks[n][i];
#pragma unroll
        for (int w = 0; w < KEY_TILES; w++) peak = fmaxf(peak, shared.peaks[column(n, i)][w]);
        const float fade = power_of_two(peaks[n][i] - peak);
        peaks[n][i] = peak, totals[n][i] *= fade;
#pragma unroll
        for (int m = 0; m < CHANNEL_TILES; m++) sums[m][n][i] *= fade, sums[m][n][i + 2] *= fade;
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        if (warp < KEY_TILES)
          shared.weights[n][16 * warp + g + 4 * i][t] =
              rounded_pair<T>(power_of_two(scores[n][i] - peaks[n][0]), power_of_two(scores[n][i + 1] - peaks[n][1]));
    }
  }

  // Adds the weighted values. The total weight is the same sum over a channel of ones.
  DEVICE void mix(const Shared& shared, int live) {
    constexpr unsigned ONE = IS_BF16<T> ? 0x3f803f80u : 0x3c003c00u;
    constexpr int HELD = 2 / CHANNEL_TILES;  // times 32 keys in registers
    const unsigned ones[4] = {ONE, 0, ONE, 0};
    const int lane = thread % 32;
    if (channel(0) >= HEAD_DIM) return;
#pragma unroll
    for (int first = 0; first < TILE; first += 32 * HELD) {
      unsigned values[CHANNEL_TILES][2 * HELD][4];
#pragma unroll
      for (int i = 0; i < CHANNEL_TILES * 2 * HELD; i++) {
        const int m = i / (2 * HELD), k = i % (2 * HELD);
        ldmatrix_transposed(values[m][k], &shared.values[first + 16 * k + lane % 8 + lane / 16 * 8][channel(m) + lane / 8 % 2 * 8]);
      }
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        if (n && n >= live) break;
        float total[4] = {totals[n][0], totals[n][1]};
#pragma unroll
        for (int k = 0; k < HELD; k++) {
          unsigned weights[4];
          ldmatrix_transposed(weights, shared.weights[n][first + 32 * k + lane]);
#pragma unroll
          for (int j = 0; j < 2; j++) {
#pragma unroll
            for (int m = 0; m < CHANNEL_TILES; m++) mma<T>(sums[m][n], values[m][2 * k + j], weights[2 * j], weights[2 * j + 1]);
            mma<T>(total, ones, weights[2 * j], weights[2 * j + 1]);
          }
        }
        totals[n][0] = total[0], totals[n][1] = total[1];
      }
    }
  }

  // `partials` is this part's place in the first column's [PARTS, PARTIAL].
  DEVICE void store(float* partials, int columns) const {
#pragma unroll
    for (int j = 0; j < 2 * COLUMN_TILES; j++) {
      const int n = j / 2, i = j % 2;
      if (column(n, i) >= columns) break;
      float* to = partials + column(n, i) * (PARTS * PARTIAL);
#pragma unroll
      for (int m = 0; m < CHANNEL_TILES; m++)
        if (const int at = channel(m) + thread % 32 / 4; at < HEAD_DIM) to[at] = sums[m][n][i], to[at + 8] = sums[m][n][i + 2];
      if (thread < 4) *reinterpret_cast<float2*>(to + HEAD_DIM) = {peaks[n][i], totals[n][i]};
    }
  }
};

// Each part's share in its column's result, into `shares`, which is [columns, PARTS]. A thread takes one part.
DEVICE void share_out(float* shares, const int* visible, const float* partials, int columns) {
  constexpr int EACH = (8 * COLUMN_TILES * PARTS + THREADS - 1) / THREADS;
  const unsigned thread = fresh_thread_index();
  float2 ends[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int at = thread + i * THREADS;
    const bool exists = at < columns * PARTS && at % PARTS * TILE < visible[at / PARTS];
    ends[i] = exists ? __ldcg(reinterpret_cast<const float2*>(partials + at * PARTIAL + HEAD_DIM)) : float2{NO_SCORE, 0};
  }
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    float peak = ends[i].x;
#pragma unroll
    for (int step = 1; step < PARTS; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, step));
    const float weight = power_of_two(ends[i].x - peak);
    float total = ends[i].y * weight;
#pragma unroll
    for (int step = 1; step < PARTS; step *= 2) total += __shfl_xor_sync(WHOLE_WARP, total, step);
    shares[thread + i * THREADS] = __fdividef(weight, total);
  }
}

// Merges each column's parts in order, and calls write(column, first of four channels, their values as two words).
// It overwrites the keys. Other blocks wrote the partials, so `__ldcg` reads them past L1.
template <class Write>
DEVICE void merge(Shared& shared, const float* partials, int columns, Write write) {
  constexpr int QUADS = HEAD_DIM / 4;
  const unsigned thread = fresh_thread_index();
  float* shares = reinterpret_cast<float*>(shared.keys);
#pragma unroll 1
  for (int first = 0; first < columns; first += THREADS / QUADS) {
    const int column = first + thread / QUADS, channel = thread % QUADS * 4;
    const int visible = column < columns ? shared.visible[column] : 0;
    const float* from = partials + (column * (PARTS * PARTIAL) + channel);
    float4 parts[PARTS];
#pragma unroll
    for (int p = 0; p < PARTS; p++) parts[p] = p * TILE < visible ? __ldcg(reinterpret_cast<const float4*>(from + p * PARTIAL)) : float4{};
    if (first == 0) {  // while those loads are in flight
      share_out(shares, shared.visible, partials, columns);
      __syncthreads();
    }
    if (column >= columns) continue;
    float4 sum = {};
#pragma unroll
    for (int p = 0; p < PARTS; p++) {
      const float share = shares[column * PARTS + p];
      sum = {fmaf(parts[p].x, share, sum.x), fmaf(parts[p].y, share, sum.y), fmaf(parts[p].z, share, sum.z), fmaf(parts[p].w, share, sum.w)};
    }
    write(column, channel, rounded_pair<T>(sum.x, sum.y), rounded_pair<T>(sum.z, sum.w));
  }
}

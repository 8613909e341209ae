// Rotary, per-head norms, KV cache write and attention on tensor cores, for 1 to 64 query rows in one launch.
//
// Grid: (up to 16 neighbouring rows of one lane, KV head, part). The rows times the heads of the group are the
// columns of every matmul, so a block reads each key once for all of them. Tile i of a lane's slots belongs to
// part i % PARTS, and this step's keys take their places in those tiles. The last block to finish merges the parts
// in order. So a row's result has the same bits whatever the other rows are, and whichever keys were cached.

constexpr int THREADS = 256, WARPS = THREADS / 32, TEAMS = THREADS / TEAM;
constexpr int BLOCK_ROWS = 16;
constexpr int COLUMN_TILES = BLOCK_ROWS * GROUP / 8;
constexpr int KEY_TILES = TILE / 16;                             // of the scores' matmul
constexpr int CHANNEL_TILES = (HEAD_DIM / 16 + WARPS - 1) / WARPS;  // that a warp has of the values' matmul
constexpr int STRIDE = HEAD_DIM + 8, SCORE_STRIDE = TILE + 4;   // eight rows then share no bank
constexpr int PARTIAL = HEAD_DIM + 4;  // weighted values, then the peak score and the total weight

struct Tile {
  T keys[TILE][STRIDE], values[TILE][STRIDE];
};

// The rows that a block serves, and what it must know of their lane.
struct Queries {
  int first, count;
  int cached;  // the lane's slots below the first one that the step writes
  int fresh;   // and how many it writes
  int visible;  // the most that any of these rows sees
};

// `count` is 0 if the step has fewer blocks' worth of rows.
DEVICE Queries find_queries(const Row* rows, int row_count) {
  Queries found = {0, 0, 0x7fffffff, 0, 0};
  for (int j = 0, block = -1, run = 0; j < row_count; j++) {
    if (!rows[j].visible) {
      run = 0;
      continue;
    }
    if (run == BLOCK_ROWS || (run && rows[j].seat != rows[j - 1].seat)) run = 0;
    if (run++ == 0 && ++block == int(blockIdx.x)) found.first = j;
    if (block == int(blockIdx.x)) found.count++, found.visible = max(found.visible, rows[j].visible);
  }
  for (int j = 0; j < row_count; j++)
    if (rows[j].visible && rows[j].seat == rows[found.first].seat) found.cached = min(found.cached, rows[j].slot), found.fresh++;
  return found;
}

DEVICE unsigned word_at(const T* pair) { return *reinterpret_cast<const unsigned*>(pair); }

// scores[column][key] for the first `live` tiles of columns.
DEVICE void score(const Tile& tile, const T* queries, float* scores, int live) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int key = warp % KEY_TILES * 16;
  for (int n = warp / KEY_TILES; n < live; n += WARPS / KEY_TILES) {
    float sums[4] = {};
#pragma unroll
    for (int k = 0; k < HEAD_DIM; k += 16) {
      unsigned a[4];
      ldmatrix(a, &tile.keys[key + lane % 16][k + lane / 16 * 8]);
      const T* query = queries + (8 * n + g) * STRIDE + k + 2 * t;
      mma<T>(sums, a, word_at(query), word_at(query + 8));
    }
#pragma unroll
    for (int i = 0; i < 4; i++) scores[(8 * n + 2 * t + i % 2) * SCORE_STRIDE + key + g + i / 2 * 8] = sums[i];
  }
}

// Each column's running softmax, in base 2. `fade` is what the last tile did to the weights before it.
struct Softmax {
  float peak[8 * COLUMN_TILES], total[8 * COLUMN_TILES], fade[8 * COLUMN_TILES];
  int visible[8 * COLUMN_TILES];

  // Turns each column's scores into weights of type T, at the start of the same row. Eight threads take a column.
  DEVICE void absorb(float* scores, int first_slot, int live) {
    constexpr int EACH = TILE / 8;
    const int own = threadIdx.x % 8;
    for (int column = threadIdx.x / 8; column < 8 * live; column += THREADS / 8) {
      float* row = scores + column * SCORE_STRIDE;
      const float before = peak[column];
      float score[EACH], top = before, sum = 0;
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        const int key = 8 * i + own;
        score[i] = first_slot + key < visible[column] ? row[key] * (SCALE * LOG2_E) : minus_infinity();
        top = fmaxf(top, score[i]);
      }
#pragma unroll
      for (int step = 4; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(WHOLE_WARP, top, step));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        const T weight(power_of_two(score[i] - top));
        reinterpret_cast<T*>(row)[8 * i + own] = weight;
        sum += float(weight);
      }
#pragma unroll
      for (int step = 4; step; step /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, step);
      if (own == 0) {
        fade[column] = power_of_two(before - top);
        peak[column] = top, total[column] = fmaf(total[column], fade[column], sum);
      }
    }
  }
};

// A warp's channels of every column's weighted values.
struct Mixture {
  float sums[CHANNEL_TILES][COLUMN_TILES][4];

  static DEVICE int channel(int m) { return (m * WARPS + threadIdx.x / 32) * 16; }

  DEVICE void absorb(const Tile& tile, const float* weights, const float* fade, int live) {
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
#pragma unroll
    for (int m = 0; m < CHANNEL_TILES; m++) {
      if (channel(m) >= HEAD_DIM) break;
      unsigned a[KEY_TILES][4];
#pragma unroll
      for (int k = 0; k < KEY_TILES; k++)
        ldmatrix_transposed(a[k], &tile.values[16 * k + lane % 8 + lane / 16 * 8][channel(m) + lane / 8 % 2 * 8]);
#pragma unroll
      for (int n = 0; n < COLUMN_TILES; n++) {
        if (n >= live) break;
        const T* column = reinterpret_cast<const T*>(weights + (8 * n + g) * SCORE_STRIDE) + 2 * t;
#pragma unroll
        for (int i = 0; i < 4; i++) sums[m][n][i] *= fade[8 * n + 2 * t + i % 2];
#pragma unroll
        for (int k = 0; k < KEY_TILES; k++) mma<T>(sums[m][n], a[k], word_at(column + 16 * k), word_at(column + 16 * k + 8));
      }
    }
  }
};

// Four channels of one head's output, from the first `parts` of its partial softmaxes.
DEVICE void merge(const float* partials, int parts, int channel, T* output) {
  float peak = NO_SCORE, total = 0, sums[4] = {};
#pragma unroll 8
  for (int p = 0; p < parts; p++, partials += PARTIAL) {  // __ldcg: other blocks wrote these, so bypass L1
    const float4 part = __ldcg(reinterpret_cast<const float4*>(partials + channel));
    const float2 ends = __ldcg(reinterpret_cast<const float2*>(partials + HEAD_DIM));
    const float top = fmaxf(peak, ends.x), fade = power_of_two(peak - top), weight = power_of_two(ends.x - top);
    const float values[4] = {part.x, part.y, part.z, part.w};
    peak = top, total = fmaf(total, fade, ends.y * weight);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = fmaf(sums[i], fade, values[i] * weight);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) output[channel + i] = T(__fdividef(sums[i], total));
}

KERNEL(THREADS, GROUP * HEAD_DIM > 512 ? 1 : 2) mma_attention(
    const T* qkv,          // [rows, HEADS + 2 KV_HEADS, HEAD_DIM]
    const Row* rows,       // [rows]
#if UNROTATED < HEAD_DIM
    const float* cosines,  // [positions, ROTARY_DIM / 2]
    const float* sines,
#endif
#if NORMED
    const T* norms,        // [2, HEAD_DIM]: for queries, then for keys
#endif
    T* keys,               // [pool, KV_HEADS, HEAD_DIM]
    T* values,
    T* output,             // [rows, HEADS, HEAD_DIM]
    float* partials,       // [rows, HEADS, PARTS, PARTIAL]
    int* arrivals,         // [rows, KV_HEADS], zero between launches
    int row_count) {
  const int kv_head = blockIdx.y, part = blockIdx.z;
  const int team = threadIdx.x / TEAM, channel = threadIdx.x % TEAM * PACK;
#if UNROTATED == HEAD_DIM
  const float *cosines = nullptr, *sines = nullptr;
#endif
#if NORMED
  const T *query_norm = norms, *key_norm = norms + HEAD_DIM;
#else
  const T *query_norm = nullptr, *key_norm = nullptr;
#endif

  // The rows and the cached keys come from kernels that never overlap another, so they are read before the wait.
  __shared__ Row table[MAX_ROWS];
  __shared__ int row_with[MAX_ROWS];  // each slot that the step writes
  __shared__ Softmax softmax;
  if (int(threadIdx.x) < row_count) table[threadIdx.x] = rows[threadIdx.x];
  __syncthreads();
  const Queries mine = find_queries(table, row_count);
  const Row lane = table[mine.first];
  const int tiles = ceil_div(mine.visible, TILE), columns = mine.count * GROUP, live = ceil_div(columns, 8);
  const auto in_cache = [&](int slot) {
    return (u64((slot < lane.shared ? lane.shared_start : lane.start) + slot) * KV_HEADS + kv_head) * HEAD_DIM + channel;
  };
  const auto head_of = [&](int column) { return (mine.first + column / GROUP) * HEADS + kv_head * GROUP + column % GROUP; };

  Tile* buffers = reinterpret_cast<Tile*>(dynamic_shared());
  T* queries = reinterpret_cast<T*>(buffers + 2);                         // [columns, STRIDE]
  float* scores = reinterpret_cast<float*>(queries + 8 * live * STRIDE);  // [columns, SCORE_STRIDE]
  const auto fetch = [&](int index) {
    Tile& tile = buffers[index / PARTS % 2];
    for (int key = team; key < TILE && index < tiles; key += TEAMS) {
      const int slot = index * TILE + key;
      const u64 at = slot < mine.cached ? in_cache(slot) : 0;
      cp_async(&tile.keys[key][channel], keys + at, slot < mine.cached);
      cp_async(&tile.values[key][channel], values + at, slot < mine.cached);
    }
    cp_async_commit();
  };
  fetch(part);
  fetch(part + PARTS);
  wait_for_previous_kernel();

  if (blockIdx.x == 0 && part == PARTS - 1) {
    for (int i = team; i < row_count * GROUP; i += TEAMS)
      if (!table[i / GROUP].visible)
        store_pack(output + (i / GROUP * HEADS + kv_head * GROUP + i % GROUP) * HEAD_DIM + channel, Pack<T>{});
  }
  if (part >= tiles) return;

  if (const int j = threadIdx.x; j < row_count && table[j].visible && table[j].seat == lane.seat)
    row_with[table[j].slot - mine.cached] = j;
  for (int base = 0; base < 8 * live; base += TEAMS) {  // an idle team must still take part in the shuffles
    const int column = base + team, j = mine.first + min(column, columns - 1) / GROUP;
    const T* head = qkv + j * QKV_WIDTH + (kv_head * GROUP + column % GROUP) * HEAD_DIM;
    const Floats query = place(head, query_norm, channel, cosines, sines, table[j].position);
    if (column >= 8 * live) continue;
    store_pack(queries + column * STRIDE + channel, rounded<T>(query));
    if (channel == 0) {
      softmax.peak[column] = NO_SCORE, softmax.total[column] = 0;
      softmax.visible[column] = column < columns ? table[j].visible : 0;
    }
  }

  Mixture mixture = {};
  for (int index = part; index < tiles; index += PARTS) {
    Tile& tile = buffers[index / PARTS % 2];
    cp_async_wait<1>();
    __syncthreads();
    const int begin = max(index * TILE, mine.cached), end = min((index + 1) * TILE, mine.cached + mine.fresh);
    for (int base = begin; base < end; base += TEAMS) {
      const int slot = min(base + team, end - 1), j = row_with[slot - mine.cached];
      const T* head = qkv + j * QKV_WIDTH + (HEADS + kv_head) * HEAD_DIM;
      Pack<T> value = load_pack(head + KV_HEADS * HEAD_DIM + channel);
      Pack<T> key = rounded<T>(place(head, key_norm, channel, cosines, sines, table[j].position));
      float poison = 0;
#pragma unroll
      for (int i = 0; i < PACK; i++) poison = fmaf(element(value, i), 0.0f, poison);
      poison = team_sum(poison);
      if (base + team >= end) continue;
      if (mine.first <= j && j < mine.first + mine.count)
        store_pack(keys + in_cache(slot), key), store_pack(values + in_cache(slot), value);
      // A value that is not finite would reach the rows before it, as 0 times NaN. In the key, the mask stops it.
      if (poison != 0) value = {}, key.words[0] = 0x7fff7fffu;
      store_pack(&tile.keys[slot % TILE][channel], key), store_pack(&tile.values[slot % TILE][channel], value);
    }
    if (begin < end) __syncthreads();
    score(tile, queries, scores, live);
    __syncthreads();
    softmax.absorb(scores, index * TILE, live);
    __syncthreads();
    mixture.absorb(tile, scores, softmax.fade, live);
    __syncthreads();
    fetch(index + 2 * PARTS);
  }

  const auto partial_of = [&](int column) { return partials + (head_of(column) * PARTS + part) * PARTIAL; };
#pragma unroll
  for (int n = 0; n < COLUMN_TILES; n++) {
#pragma unroll
    for (int i = 0; i < 4 * CHANNEL_TILES; i++) {
      const int column = 8 * n + threadIdx.x % 4 * 2 + i % 2;
      const int at = Mixture::channel(i / 4) + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
      if (column < columns && at < HEAD_DIM) partial_of(column)[at] = mixture.sums[i / 4][n][i % 4];
    }
  }
  if (const int column = threadIdx.x; column < columns)
    partial_of(column)[HEAD_DIM] = softmax.peak[column], partial_of(column)[HEAD_DIM + 1] = softmax.total[column];

  if (!arrives_last(arrivals + mine.first * KV_HEADS + kv_head, min(tiles, PARTS))) return;
  for (int i = threadIdx.x; i < columns * HEAD_DIM / 4; i += THREADS) {
    const int column = i / (HEAD_DIM / 4), parts = min(ceil_div(softmax.visible[column], TILE), PARTS);
    merge(partials + head_of(column) * PARTS * PARTIAL, parts, i % (HEAD_DIM / 4) * 4, output + head_of(column) * HEAD_DIM);
  }
}

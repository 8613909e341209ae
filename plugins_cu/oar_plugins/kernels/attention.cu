// Rotary, per-head norms, KV cache write and attention for 1 to 64 query rows, in one launch.
//
// Grid: (row, KV head, part). Part 0 covers the keys of this step and writes the row's own to the KV cache;
// the other parts split the keys that were cached before it. No block reads a cache row that this launch
// writes. A block serves all the query heads of its KV head, so each key is loaded once for them.
// The last block of a (row, KV head) to finish merges the parts in a fixed order: results repeat exactly.

constexpr int THREADS = 128;
constexpr int TEAMS = THREADS / TEAM;
constexpr int DEPTH = sizeof(T) == 2 && GROUP <= 4 ? 4 : 2;  // keys a team has in flight
constexpr int TILE = TEAMS * DEPTH;
constexpr int PARTIAL = HEAD_DIM + 2;  // weighted values, then the peak score and the total weight

// A team's running softmax, in base 2, over the keys it has seen.
struct Running {
  float peak[GROUP], total[GROUP], sum[GROUP][PACK];

  // Every thread of the warp must call this, also where `valid` is false. Invalid values must be zero.
  template <int N>
  DEVICE void absorb(const Floats (&query)[GROUP], const Pack<T> (&key)[N], const Pack<T> (&value)[N],
                     const bool (&valid)[N]) {
#pragma unroll
    for (int g = 0; g < GROUP; g++) {
      float score[N], top = peak[g];
#pragma unroll
      for (int n = 0; n < N; n++) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < PACK; i++) dot += query[g].at[i] * element(key[n], i);
        dot = team_sum(dot);
        score[n] = valid[n] ? dot : minus_infinity();
        top = fmaxf(top, score[n]);
      }
      const float fade = power_of_two(peak[g] - top);
      peak[g] = top;
      total[g] *= fade;
#pragma unroll
      for (int i = 0; i < PACK; i++) sum[g][i] *= fade;
#pragma unroll
      for (int n = 0; n < N; n++) {
        const float weight = power_of_two(score[n] - top);
        total[g] += weight;
#pragma unroll
        for (int i = 0; i < PACK; i++) sum[g][i] += weight * element(value[n], i);
      }
    }
  }
};

// One channel of several partial softmaxes, joined.
struct Merged {
  float peak = NO_SCORE, total = 0, sum = 0;

  DEVICE void add(float other_sum, float other_peak, float other_total) {
    const float top = fmaxf(peak, other_peak);
    const float fade = power_of_two(peak - top), weight = power_of_two(other_peak - top);
    peak = top;
    total = total * fade + other_total * weight;
    sum = sum * fade + other_sum * weight;
  }
};

KERNEL(THREADS, 1) attention(
    const T* __restrict__ qkv,          // [rows, HEADS + 2 KV_HEADS, HEAD_DIM]
    const Row* __restrict__ rows,       // [rows]
#if UNROTATED < HEAD_DIM
    const float* __restrict__ cosines,  // [positions, ROTARY_DIM / 2]
    const float* __restrict__ sines,
#endif
#if NORMED
    const T* __restrict__ norms,        // [2, HEAD_DIM]: for queries, then for keys
#endif
    T* __restrict__ keys,               // [pool, KV_HEADS, HEAD_DIM]
    T* __restrict__ values,
    T* __restrict__ output,             // [rows, HEADS, HEAD_DIM]
    float* partials,                    // [rows, HEADS, parts, PARTIAL]
    int* arrivals) {                    // [rows, KV_HEADS], zero between launches
  const int row_count = gridDim.x, kv_head = blockIdx.y, part = blockIdx.z;
  const int team = threadIdx.x / TEAM, channel = threadIdx.x % TEAM * PACK;
  const int first_head = blockIdx.x * HEADS + kv_head * GROUP;
  const Row row = rows[blockIdx.x];
#if UNROTATED == HEAD_DIM
  const float *cosines = nullptr, *sines = nullptr;
#endif
#if NORMED
  const T *query_norm = norms, *key_norm = norms + HEAD_DIM;
#else
  const T *query_norm = nullptr, *key_norm = nullptr;
#endif

  if (row.visible == 0) {
    if (part == 0)
      for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS) output[first_head * HEAD_DIM + i] = T(0.0f);
    return;
  }

  int cached = row.visible;  // this lane's slots below the first one that the step writes
  for (int j = 0; j < row_count; j++)
    if (rows[j].visible && rows[j].seat == row.seat) cached = min(cached, rows[j].slot);
  const int span = max(1, ceil_div(cached, (gridDim.z - 1) * TILE)) * TILE;
  const int parts = 1 + ceil_div(cached, span);
  if (part >= parts) return;

  Floats query[GROUP];
  Running running = {};
#pragma unroll
  for (int g = 0; g < GROUP; g++) {
    const T* head = qkv + blockIdx.x * QKV_WIDTH + (kv_head * GROUP + g) * HEAD_DIM;
    query[g] = place(head, query_norm, channel, cosines, sines, row.position);
#pragma unroll
    for (int i = 0; i < PACK; i++) query[g].at[i] *= SCALE * LOG2_E;
    running.peak[g] = NO_SCORE;
  }
  const auto in_cache = [&](int slot) {
    return (u64((slot < row.shared ? row.shared_start : row.start) + slot) * KV_HEADS + kv_head) * HEAD_DIM + channel;
  };

  if (part == 0) {
    for (int base = 0; base < row_count; base += TEAMS) {
      const int turn = base + team;
      const bool in_lane = turn < row_count && rows[turn].visible && rows[turn].seat == row.seat;
      const int j = in_lane ? turn : blockIdx.x;  // an idle team must still take part in the shuffles
      const T* head = qkv + j * QKV_WIDTH + (HEADS + kv_head) * HEAD_DIM;
      const Floats rotated = place(head, key_norm, channel, cosines, sines, rows[j].position);
      Pack<T> key[1] = {}, value[1] = {};
      bool valid[1] = {false};
      if (in_lane) {
        const Pack<T> fresh = load_pack(head + KV_HEADS * HEAD_DIM + channel);
        key[0] = rounded<T>(rotated);  // as later steps will read it
        valid[0] = rows[j].slot < row.visible;
        if (valid[0]) value[0] = fresh;
        if (j == int(blockIdx.x)) {
          store_pack(keys + in_cache(row.slot), key[0]);
          store_pack(values + in_cache(row.slot), fresh);
        }
      }
      running.absorb(query, key, value, valid);
    }
  } else {
    const int end = min(cached, part * span);
    for (int base = (part - 1) * span; base < end; base += TILE) {
      Pack<T> key[DEPTH] = {}, value[DEPTH] = {};
      bool valid[DEPTH];
#pragma unroll
      for (int n = 0; n < DEPTH; n++) {
        const int slot = base + n * TEAMS + team;
        valid[n] = slot < end;
        if (valid[n]) key[n] = load_pack(keys + in_cache(slot)), value[n] = load_pack(values + in_cache(slot));
      }
      running.absorb(query, key, value, valid);
    }
  }

  // Teams to one partial for the block.
  __shared__ float teams[TEAMS][GROUP][PARTIAL];
#pragma unroll
  for (int g = 0; g < GROUP; g++) {
#pragma unroll
    for (int i = 0; i < PACK; i++) teams[team][g][channel + i] = running.sum[g][i];
    if (channel == 0) teams[team][g][HEAD_DIM] = running.peak[g], teams[team][g][HEAD_DIM + 1] = running.total[g];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS) {
    const int g = i / HEAD_DIM, c = i % HEAD_DIM;
    Merged merged;
    for (int t = 0; t < TEAMS; t++) merged.add(teams[t][g][c], teams[t][g][HEAD_DIM], teams[t][g][HEAD_DIM + 1]);
    float* partial = partials + ((first_head + g) * gridDim.z + part) * PARTIAL;
    partial[c] = merged.sum;
    if (c == 0) partial[HEAD_DIM] = merged.peak, partial[HEAD_DIM + 1] = merged.total;
  }

  // Partials to the output, by whichever block arrives last.
  if (!arrives_last(arrivals + blockIdx.x * KV_HEADS + kv_head, parts)) return;
  for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS) {
    const float* partial = partials + (first_head + i / HEAD_DIM) * gridDim.z * PARTIAL;
    Merged merged;
#pragma unroll 8
    for (int p = 0; p < parts; p++, partial += PARTIAL)  // __ldcg: other blocks wrote these, so bypass L1
      merged.add(__ldcg(partial + i % HEAD_DIM), __ldcg(partial + HEAD_DIM), __ldcg(partial + HEAD_DIM + 1));
    output[first_head * HEAD_DIM + i] = T(merged.sum / merged.total);
  }
}

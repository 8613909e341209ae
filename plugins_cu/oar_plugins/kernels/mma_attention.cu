// Rotary, per-head norms, KV cache write and attention on tensor cores, for 1 to 64 query rows in one launch.
//
// Grid: (1, any number of blocks). A task is a group of neighbouring rows from one lane, a KV head, and some of the
// lane's parts: the fewer the groups, the fewer the parts. The rows times the heads that share the KV head are the
// columns of every matmul, so a task reads each key once for all of them.
//
// Tile i of a lane's slots belongs to part i % PARTS, and this step's keys take their places in those tiles. The last
// task to finish merges the parts in order. So a row's result has the same bits whatever the other rows are,
// whichever keys were cached, and whatever the grid.

static_assert(sizeof(Shared) <= SHARED_BYTES);
constexpr int TEAMS = THREADS / TEAM, TEAMS_A_WARP = 32 / TEAM;

// A thread's team, and the first of its channels in the team's head.
struct Member {
  int team, channel;
};

DEVICE Member member() {
  const unsigned thread = fresh_thread_index();
  return {int(thread / TEAM), int(thread % TEAM * PACK)};
}

FUSED_KERNEL(112) mma_attention(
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
    float* partials,       // [KV_HEADS, rows, GROUP, PARTS, PARTIAL]
    int* arrivals,         // [rows, KV_HEADS], zero between launches
    int row_count) {
  start_next_kernel();
#if UNROTATED == HEAD_DIM
  const float *cosines = nullptr, *sines = nullptr;
#endif
#if NORMED
  const T *query_norm = norms, *key_norm = norms + HEAD_DIM;
#else
  const T *query_norm = nullptr, *key_norm = nullptr;
#endif

  // The rows and the cached keys come from kernels that never overlap another, so they are read before the wait.
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  __shared__ Row table[MAX_ROWS];
  __shared__ int row_with[MAX_ROWS];  // each slot that the step writes
  if (const int j = threadIdx.x; j < MAX_ROWS) table[j] = j < row_count ? rows[j] : Row{};
  __syncthreads();
  const QueryGroups groups(table);
  const int pairs = groups.size() * KV_HEADS, splits = max(1, min(int(gridDim.y) / max(pairs, 1), PARTS));

#pragma unroll 1
  for (int task = blockIdx.y; task < pairs * splits; task += gridDim.y) {
    const int kv_head = task % KV_HEADS, split = task / pairs;
    const Queries mine = groups.at(task % pairs / KV_HEADS);
    const Row& lane = table[mine.first];
    const int tiles = ceil_div(mine.visible, TILE), parts = min(tiles, PARTS);
    const int columns = mine.count * GROUP, live = ceil_div(columns, 8);
    if (split >= parts) continue;

    const auto in_cache = [&](T* cache, int slot, int channel) {
      const unsigned row = (slot < lane.shared ? lane.shared_start : lane.start) + slot;
      return cache + (kv_head * HEAD_DIM + channel) + u64(row) * (KV_HEADS * HEAD_DIM);
    };
    // The cached slots of a tile, and zeros past the lane's end.
    const auto fetch = [&](T(&to)[TILE][STRIDE], T* cache, int tile, int first_key, int end_key) {
      const auto [team, channel] = member();
#pragma unroll 2
      for (int key = first_key + team; key < min(end_key, TILE); key += TEAMS)
        if (const int slot = tile * TILE + key; slot < mine.cached || slot >= mine.written)
          cp_async_once(&to[key][channel], in_cache(cache, slot, channel), slot < mine.cached);
    };
    constexpr int AHEAD = 2 * TEAMS;  // keys in 8 kB
#pragma unroll 1
    for (int i = 0; i < 2 * ceil_div(TILE, AHEAD); i++) {
      const bool later = i >= ceil_div(TILE, AHEAD);
      const int key = i % ceil_div(TILE, AHEAD) * AHEAD;
      if (OVERLAPS) cp_async_wait<2>();
      fetch(later ? shared.values : shared.keys, later ? values : keys, split, key, key + AHEAD);
      cp_async_commit();
    }
    if (const int j = threadIdx.x; j < MAX_ROWS && table[j].visible && table[j].seat == lane.seat)
      row_with[table[j].slot - mine.cached] = j;
    if (const int column = threadIdx.x; column < 8 * COLUMN_TILES)
      shared.visible[column] = column < columns ? table[mine.first + column / GROUP].visible : 0;
    __syncthreads();
    wait_for_previous_kernel();

    // The first warps take the queries and the last ones the new keys. An idle team still takes part in the shuffles.
    const auto [team, channel] = member();
#pragma unroll 1
    for (int base = team / TEAMS_A_WARP * TEAMS_A_WARP; base < columns; base += TEAMS) {
      const int own = base + team % TEAMS_A_WARP, column = min(own, columns - 1), j = mine.first + column / GROUP;
      const T* head = qkv + j * QKV_WIDTH + (kv_head * GROUP + column % GROUP) * HEAD_DIM;
      const Floats query = place(head, query_norm, channel, cosines, sines, table[j].position);
      if (own < columns) store_pack(&shared.queries[column][channel], rounded<T>(query));
    }

    float* own_partials = partials + (kv_head * row_count + mine.first) * (GROUP * PARTS * PARTIAL);
    Softmax softmax;
    softmax.reset();
#pragma unroll 1
    for (int tile = split;;) {
      const auto [team, channel] = member();
      const int begin = max(tile * TILE, mine.cached), end = min((tile + 1) * TILE, mine.written);
#pragma unroll 1
      for (int base = begin + (TEAMS - 1 - team) / TEAMS_A_WARP * TEAMS_A_WARP; base < end; base += TEAMS) {
        const int own = base + team % TEAMS_A_WARP, slot = min(own, end - 1), j = row_with[slot - mine.cached];
        const T* head = qkv + j * QKV_WIDTH + (HEADS + kv_head) * HEAD_DIM;
        Pack<T> value = load_pack(head + KV_HEADS * HEAD_DIM + channel);
        Pack<T> key = rounded<T>(place(head, key_norm, channel, cosines, sines, table[j].position));
        float poison = 0;
#pragma unroll
        for (int i = 0; i < PACK; i++) poison = fmaf(element(value, i), 0.0f, poison);
        poison = team_sum(poison);
        if (own >= end) continue;
        if (mine.first <= j && j < mine.first + mine.count)
          store_pack(in_cache(keys, slot, channel), key), store_pack(in_cache(values, slot, channel), value);
        // A value that is not finite would reach the rows before it, as 0 times NaN. In the key, the mask stops it.
        if (poison != 0) value = {}, key.words[0] = 0x7fff7fffu;
        store_pack(&shared.keys[slot - tile * TILE][channel], key), store_pack(&shared.values[slot - tile * TILE][channel], value);
      }

      const int part = tile % PARTS;
      const bool ends_part = tile + PARTS >= tiles, more = !ends_part || part + splits < parts;
      const int next = ends_part ? part + splits : tile + PARTS;
      cp_async_wait<1>();
      __syncthreads();
      softmax.score(shared, tile * TILE, live);
      __syncthreads();
      if (more) fetch(shared.keys, keys, next, 0, TILE);
      cp_async_commit();
      softmax.weigh(shared, live);
      cp_async_wait<1>();
      __syncthreads();
      softmax.mix(shared, live);
      if (ends_part) softmax.store(own_partials + part * PARTIAL, columns);
      if (!more) break;
      if (ends_part) softmax.reset();
      __syncthreads();
      fetch(shared.values, values, tile = next, 0, TILE);
      cp_async_commit();
    }

    if (arrives_last(arrivals + mine.first * KV_HEADS + kv_head, min(parts, splits)))
      merge(shared, own_partials, columns, [&](int column, int at, unsigned low, unsigned high) {
        const int head = (mine.first + column / GROUP) * HEADS + kv_head * GROUP + column % GROUP;
        *reinterpret_cast<u64*>(output + head * HEAD_DIM + at) = low | u64(high) << 32;
      });
    __syncthreads();
  }

  wait_for_previous_kernel();
  for (int j = gridDim.y - 1 - blockIdx.y; j < row_count; j += gridDim.y)
    if (!table[j].visible)
      for (int i = threadIdx.x * PACK; i < HEADS * HEAD_DIM; i += THREADS * PACK) store_pack(output + j * HEADS * HEAD_DIM + i, Pack<T>{});
}

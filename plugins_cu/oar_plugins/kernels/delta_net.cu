// A step of the gated delta net, from the convolution to the gated norm, in one launch.
//
// Grid: (row, value head). The block at a lane's first row does all of that lane's rows, and the others leave.
// The stored matrix holds only slots that are committed. A step's own rows go to the journal, from which
// the next step replays those below its first slot: that is the whole of rollback.
// A block alone touches its matrix, journal and mark, and no ring slot is both read and written.

constexpr int THREADS = 256;
constexpr int LINES = HEAD_DIM * TEAM / THREADS;
constexpr int PACKS = HEAD_DIM / PACK;
constexpr int ENTRY = 2 * HEAD_DIM + 4;  // a key, the deltas, the decay's logarithm, and padding

KERNEL(THREADS) delta_net(
    const T* __restrict__ mixed,      // [rows, WIDTH]
    const Row* __restrict__ rows,     // [rows]
    const T* __restrict__ taps,       // [TAPS, CONVOLVED]
    const float* __restrict__ rates,  // [2, VALUE_HEADS]: A_log, then dt_bias
    const float* __restrict__ norm,   // [HEAD_DIM]
    T* ring,                          // [lanes, RING, CONVOLVED]
    float* __restrict__ matrices,     // [lanes, VALUE_HEADS, HEAD_DIM, HEAD_DIM]
    int* marks,                       // [lanes, VALUE_HEADS]: the first slot that the matrix lacks
    float* journal,                   // [lanes, VALUE_HEADS, STEP_ROWS, ENTRY], from the mark on
    T* __restrict__ output) {         // [rows, VALUE_HEADS, HEAD_DIM]
  const int first = blockIdx.x, head = blockIdx.y, thread = threadIdx.x, line = thread / TEAM * LINES;
  const Row row = rows[first];
  output += first * VALUE_WIDTH + head * HEAD_DIM;
  if (row.visible == 0) {
    if (thread < HEAD_DIM) output[thread] = T(0.0f);
    return;
  }
  const int other = thread % 32;  // each warp counts the lane's rows for itself
  const bool in_lane = other < int(gridDim.x) && rows[other].visible && rows[other].seat == row.seat;
  if (first > 0 && rows[first - 1].visible && rows[first - 1].seat == row.seat) return;

  const int owner = row.seat * VALUE_HEADS + head;
  mixed += first * WIDTH, ring += row.seat * RING * CONVOLVED, journal += owner * STEP_ROWS * ENTRY;
  matrices += (u64(owner) * HEAD_DIM + line) * HEAD_DIM;
  Lines<LINES> lines;
  lines.load(matrices);  // first, so that it arrives during the convolution
  const int accepted = max(0, min(row.slot - marks[owner], STEP_ROWS));
  const int count = int(sum_over<32>(in_lane));

  __shared__ Four replayed[STEP_ROWS][ENTRY / 4], fresh[STEP_ROWS][3][HEAD_DIM / 4];  // query, key, value
  __shared__ Gates gates[STEP_ROWS];
  for (int i = thread; i < accepted * ENTRY / 4; i += THREADS)
    replayed[i / (ENTRY / 4)][i % (ENTRY / 4)] = load_four(journal + 4 * i);
  if (THREADS - 1 - thread < count)  // the last warp has least else to do
    gates[THREADS - 1 - thread] = gates_of(mixed + (THREADS - 1 - thread) * WIDTH, rates, head);
  for (int i = thread; i - other < count * 3 * PACKS; i += THREADS) {  // whole warps, for the shuffles
    const int r = min(i / (3 * PACKS), count - 1), kind = i / PACKS % 3, at = i % PACKS * PACK;
    const int channel = kind * KEY_WIDTH + (kind < 2 ? head / GROUP : head) * HEAD_DIM + at;
    const Floats x = convolve(mixed, ring, taps, row.slot, r, channel);
    if (i >= count * 3 * PACKS) continue;
#pragma unroll
    for (int j = 0; j < PACK; j += 4) fresh[r][kind][(at + j) / 4] = {{x.at[j], x.at[j + 1], x.at[j + 2], x.at[j + 3]}};
    if (kind == 2 || head % GROUP == 0) remember(mixed, ring, row.slot, r, channel);
  }
  __syncthreads();

  float deltas[LINES], answers[LINES];
  for (int r = 0; r < accepted; r++) {
    const float* entry = reinterpret_cast<const float*>(replayed[r]);
#pragma unroll
    for (int n = 0; n < LINES; n++) deltas[n] = entry[HEAD_DIM + line + n];
    lines.update(entry, expf(entry[2 * HEAD_DIM]), deltas);
  }
  if (accepted) lines.store(matrices);
  if (thread == 0) marks[owner] = row.slot;

  for (int r = 0; r < count; r++) {
    float *query = reinterpret_cast<float*>(fresh[r]), *key = query + HEAD_DIM, *values = key + HEAD_DIM + line;
    float* entry = journal + r * ENTRY;
    lines.learn(key, values, expf(gates[r].log_decay), gates[r].beta, deltas);
    lines.times(query, answers);
    __syncwarp();  // the whole team has read the values that its answers replace
    if (thread % TEAM == 0)
#pragma unroll
      for (int n = 0; n < LINES; n++) entry[HEAD_DIM + line + n] = deltas[n], values[n] = answers[n];
    if (thread < HEAD_DIM) entry[thread] = key[thread];
    if (thread == THREADS - 1) entry[2 * HEAD_DIM] = gates[r].log_decay;
  }
  __syncthreads();

  static_assert(STEP_ROWS * PACKS <= THREADS, "one pack a thread");
  if ((thread - other) / PACKS >= count) return;
  const int r = min(thread / PACKS, count - 1), at = thread % PACKS * PACK;
  const Pack<T> z = load_pack(mixed + r * WIDTH + CONVOLVED + head * HEAD_DIM + at);
  const Pack<fp32> weight = load_pack(norm + at);
  Floats x;
#pragma unroll
  for (int i = 0; i < PACK; i++) x.at[i] = fresh[r][2][(at + i) / 4].at[i % 4];
  const float scale = 1 / sqrtf(squared_length(x) / HEAD_DIM + EPSILON);
#pragma unroll
  for (int i = 0; i < PACK; i++) x.at[i] *= scale * element(weight, i) * element(z, i) * sigmoid(element(z, i));
  if (thread / PACKS < count) store_pack(output + r * VALUE_WIDTH + at, rounded<T>(x));
}

// The sequential part of a prefill chunk: the delta rule, row after row, with the matrix in registers.
//
// Grid: (slice of a matrix's lines, value head). Rows pass through shared memory a tile at a time, and
// the next tile is on its way into registers while this one is used.

constexpr int THREADS = 128;
constexpr int SLICE = THREADS / TEAM;
constexpr int TILE = 16;
constexpr int FOURS = HEAD_DIM / 4;
constexpr int LOADS = TILE * 2 * FOURS / THREADS;

// A block has a multiprocessor to itself; told nothing, the assembler spills to make room for more.
#define ALONE THREADS, 1
extern "C" __global__ void __launch_bounds__(ALONE) delta_net_scan(
    const float* __restrict__ convolved,  // [rows, CONVOLVED]
    const Gates* __restrict__ gates,      // [rows, VALUE_HEADS]
    const State* __restrict__ state,
    const int* __restrict__ past,         // the chunk's first slot. At 0 the matrix starts from zero.
    const int* __restrict__ last,         // its last row
    float* __restrict__ matrices,         // [lanes, VALUE_HEADS, HEAD_DIM, HEAD_DIM]
    int* __restrict__ marks,              // [lanes, VALUE_HEADS]: the first slot that the matrix lacks
    float* __restrict__ output) {         // [rows, VALUE_HEADS, HEAD_DIM]
  const int head = blockIdx.y, thread = threadIdx.x, team = thread / TEAM, count = *last + 1;
  const int owner = state->seat * VALUE_HEADS + head, first_line = blockIdx.x * SLICE;
  matrices += (u64(owner) * HEAD_DIM + first_line + team) * HEAD_DIM;
  output += head * HEAD_DIM + first_line + team;
  Lines<1> line = {};
  if (*past) line.load(matrices);

  __shared__ Four vectors[TILE][2][FOURS], values[TILE][SLICE / 4];  // a query and a key; this slice's values
  __shared__ float decays[TILE], betas[TILE];
  Four next_vectors[LOADS], next_values;
  Gates next_gates;
  const auto fetch = [&](int first) {  // rows past the end repeat the last one
    const auto at = [&](int r) { return convolved + u64(min(first + r, count - 1)) * CONVOLVED; };
#pragma unroll
    for (int n = 0; n < LOADS; n++) {
      const int i = n * THREADS + thread;
      next_vectors[n] = load_four(at(i / (2 * FOURS)) + i / FOURS % 2 * KEY_WIDTH + head / GROUP * HEAD_DIM + i % FOURS * 4);
    }
    next_values = load_four(at(thread / (SLICE / 4) % TILE) + 2 * KEY_WIDTH + head * HEAD_DIM + first_line + thread * 4 % SLICE);
    next_gates = gates[min(first + thread % TILE, count - 1) * VALUE_HEADS + head];
  };
  const auto advance = [&](int first, int r) {
    const float* query = reinterpret_cast<const float*>(vectors[r]);
    float delta[1], answer[1];
    line.learn(query + HEAD_DIM, reinterpret_cast<const float*>(values[r]) + team, decays[r], betas[r], delta);
    line.times(query, answer);
    if (thread % TEAM == 0) output[u64(first + r) * VALUE_WIDTH] = answer[0];
  };

  fetch(0);
  for (int first = 0; first < count; first += TILE) {
    __syncthreads();  // the tile before is used up
#pragma unroll
    for (int n = 0; n < LOADS; n++) {
      const int i = n * THREADS + thread;
      vectors[i / (2 * FOURS)][i / FOURS % 2][i % FOURS] = next_vectors[n];
    }
    if (thread < TILE * SLICE / 4) values[thread / (SLICE / 4)][thread % (SLICE / 4)] = next_values;
    if (thread < TILE) decays[thread] = expf(next_gates.log_decay), betas[thread] = next_gates.beta;
    __syncthreads();
    if (first + TILE < count) {
      fetch(first + TILE);
#pragma unroll 4  // a row's answer overlaps the next row's update
      for (int r = 0; r < TILE; r++) advance(first, r);
    } else {
      for (int r = 0; first + r < count; r++) advance(first, r);
    }
  }
  line.store(matrices);
  if (blockIdx.x == 0 && thread == 0) marks[owner] = *past + count;
}

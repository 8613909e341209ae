// Appends a draft head's choice to its lane, and keeps the head's state for the next pass. One block a lane.

typedef DTYPE T;
constexpr int THREADS = 128;

KERNEL(THREADS) propose_head(
    const int* __restrict__ choices,  // [LANES]
    const T* __restrict__ source,     // [LANES, WIDTH]
    State* state,
    int* history,
    T* __restrict__ rings) {          // [lanes, RING, WIDTH]
  const int lane = blockIdx.x;
  state += lane;
  if (!wants_head_draft(state)) return;
  const int at = state->count + state->drafts;
  T* kept = rings + u64(state->seat * RING + (at - 1) % RING) * WIDTH;
  for (int i = threadIdx.x * PACK; i < WIDTH; i += THREADS * PACK) store_pack(kept + i, load_pack(source + lane * WIDTH + i));
  __syncthreads();  // every thread has read the state
  if (threadIdx.x == 0) {
    history[lane * STRIDE + at] = max(choices[lane], 0);  // a failed draft is only a wrong one
    state->drafts++;
  }
}

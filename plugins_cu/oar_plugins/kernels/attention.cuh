// What the two attention kernels share: a head's norm and rotation, and the choice of the block that merges.

typedef DTYPE T;

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int TEAM = HEAD_DIM / PACK;  // threads that share a head, each holding PACK channels
constexpr int ROTARY_DIM = HEAD_DIM - UNROTATED;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM;
constexpr float NO_SCORE = -1e30f;  // finite, so that a part with no visible key makes no inf - inf

// Every thread of the warp must call the next four functions together.

DEVICE float team_sum(float x) {
#pragma unroll
  for (int step = TEAM / 2; step; step /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

// RMSNorm of the head that a team holds. `weights` are those of this thread's channels.
DEVICE void normalize(Floats& x, const T* weights) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < PACK; i++) squares += x.at[i] * x.at[i];
  const float scale = 1 / sqrtf(team_sum(squares) / HEAD_DIM + EPSILON);
  const Pack<T> weight = load_pack(weights);
#pragma unroll
  for (int i = 0; i < PACK; i++) x.at[i] *= scale * (NORM_OFFSET ? NORM_OFFSET + element(weight, i) : element(weight, i));
}

DEVICE Floats rotate(const Floats& own, int channel, const float* cosines, const float* sines, int position) {
#if UNROTATED == HEAD_DIM
  return own;
#else
  constexpr int HALF = ROTARY_DIM / 2;
  Floats rotated;
  const int angles = position * HALF + (INTERLEAVED ? channel / 2 / PACK * PACK : channel) % HALF;
  const Pack<fp32> cosine = load_pack(cosines + angles), sine = load_pack(sines + angles);
  const bool later = INTERLEAVED && channel / PACK % 2;  // pairs share an angle, so two threads share a pack
#pragma unroll
  for (int i = 0; i < PACK; i++) {
    const int angle = INTERLEAVED ? i / 2 : i, other = INTERLEAVED ? angle + PACK / 2 : angle;
    const float c = later ? element(cosine, other) : element(cosine, angle);
    const float s = later ? element(sine, other) : element(sine, angle);
    const bool first = INTERLEAVED ? i % 2 == 0 : channel < HALF;
    const float partner = INTERLEAVED ? own.at[i ^ 1] : __shfl_xor_sync(WHOLE_WARP, own.at[i], HALF / PACK);
    rotated.at[i] = UNROTATED && channel >= ROTARY_DIM ? own.at[i] : own.at[i] * c + (first ? -partner : partner) * s;
  }
  return rotated;
#endif
}

// This thread's channels of a query or key, normed and rotated to `position`.
DEVICE Floats place(const T* head, const T* norm, int channel, const float* cosines, const float* sines,
                    int position) {
  const Pack<T> stored = load_pack(head + channel);
  Floats x;
#pragma unroll
  for (int i = 0; i < PACK; i++) x.at[i] = element(stored, i);
  if (NORMED && NORM_FIRST) normalize(x, norm + channel);
  x = rotate(x, channel, cosines, sines, position);
  if (NORMED && !NORM_FIRST) normalize(x, norm + channel);
  return x;
}

// Whether this is the last of `blocks` to get here, and so sees what they all wrote. It leaves `arrived` at zero.
DEVICE bool arrives_last(int* arrived, int blocks) {
  __shared__ bool last;
  __syncthreads();  // after which one thread can release what the whole block wrote
  if (blocks == 1) return true;
  if (threadIdx.x == 0) {
    int before;
#ifdef __CUDA_ARCH__
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(__cvta_generic_to_global(arrived)), "r"(blocks - 1) : "memory");
#else
    before = atomicExch(arrived, (*arrived + 1) % blocks);
#endif
    last = before == blocks - 1;
  }
  __syncthreads();
  return last;
}

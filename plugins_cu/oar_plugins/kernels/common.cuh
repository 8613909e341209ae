// Helpers for every kernel. State, Options, Row and the kernel's constants are declared above this text.

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)  // threads, and blocks that must fit an SM

typedef unsigned long long u64;
constexpr unsigned WHOLE_WARP = 0xffffffffu;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Element types, named as in Python. Each converts to and from float, rounding to nearest even.

typedef float fp32;

struct bf16 {
  unsigned short bits;
  bf16() = default;
  DEVICE explicit bf16(float x) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    bits = host_float_to_bf16(x);
#endif
  }
  DEVICE explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct fp16 {
  unsigned short bits;
  fp16() = default;
  DEVICE explicit fp16(float x) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    bits = host_float_to_fp16(x);
#endif
  }
  DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    return host_fp16_to_float(bits);
#endif
  }
};

// 2 to the power x, in one instruction: exp2f spends three more on results too small to matter here.
DEVICE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}
constexpr float LOG2_E = 1.44269504089f;

// Eight neighbouring elements, moved with 128-bit loads and stores. They are held as the words that were
// loaded: as 16-bit members, the compiler would spend two instructions on each to split and rejoin them.
constexpr int PACK = 8;

struct Floats {
  float at[PACK];
};

template <class T>
struct Pack {
  static constexpr int WORDS = PACK * sizeof(T) / 4;
  unsigned words[WORDS];
};

template <class T>
DEVICE Pack<T> load_pack(const T* from) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < pack.WORDS; i += 4) {
    const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
    pack.words[i] = four.x, pack.words[i + 1] = four.y, pack.words[i + 2] = four.z, pack.words[i + 3] = four.w;
  }
  return pack;
}

template <class T>
DEVICE void store_pack(T* to, const Pack<T>& pack) {
#pragma unroll
  for (int i = 0; i < pack.WORDS; i += 4)
    reinterpret_cast<uint4*>(to)[i / 4] = {pack.words[i], pack.words[i + 1], pack.words[i + 2], pack.words[i + 3]};
}

DEVICE float element(const Pack<fp32>& pack, int i) { return __uint_as_float(pack.words[i]); }

DEVICE float element(const Pack<bf16>& pack, int i) {
  return __uint_as_float(i % 2 ? pack.words[i / 2] & 0xffff0000u : pack.words[i / 2] << 16);
}

DEVICE float element(const Pack<fp16>& pack, int i) {
  fp16 half;
  half.bits = pack.words[i / 2] >> i % 2 * 16;
  return float(half);
}

template <class T>
constexpr bool IS_BF16 = false;
template <>
constexpr bool IS_BF16<bf16> = true;

// Two numbers of a 16-bit type in a word. Converting them together is several times as fast as one at a time.
template <class T>
DEVICE unsigned rounded_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  unsigned pair;
  if constexpr (IS_BF16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return T(low).bits | unsigned(T(high).bits) << 16;
#endif
}

template <class T>
DEVICE Pack<T> rounded(const Floats& x) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < pack.WORDS; i++) {
    if constexpr (sizeof(T) == 4) pack.words[i] = __float_as_uint(x.at[i]);
    else pack.words[i] = rounded_pair<T>(x.at[2 * i], x.at[2 * i + 1]);
  }
  return pack;
}

// Rows of a step that hold a token: the pending one, then the drafts that can still be used.
DEVICE int live_rows(const State* state, int rows) {
  if (state->status != RUNNING) return 0;
  return min(min(1 + state->drafts, rows), state->limit - state->count);
}

// Before its first pass a lane has kept no state for a draft head to start from.
DEVICE bool wants_head_draft(const State* lane) {
  return lane->status == RUNNING && lane->passes > 0 && lane->drafts < min(lane->head_drafts, lane->limit - lane->count - 1);
}

DEVICE Row row_of(const State* lane, int slot, int visible, int position) {
  return {lane->start, slot, visible, position, lane->seat, lane->shared, lane->shared_start};
}

// Lanes take a step's rows in order. Rows that are left over count on from the last lane's, and are not live.
struct Place {
  int lane, index;
  bool live;
};

DEVICE Place place_of(const State* states, int lanes, int row, int rows) {
  for (int lane = 0, first = 0;; lane++) {
    const int end = first + live_rows(states + lane, rows - first);
    if (row < end || lane == lanes - 1) return {lane, row - first, row < end};
    first = end;
  }
}

// Block-wide reductions for blocks of 1024 threads. Every thread gets the result, in a fixed order of sums.

DEVICE float block_sum(float x) {
  __shared__ float warps[32];
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = warps[threadIdx.x % 32];
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

struct Best {
  float value;
  int index;

  DEVICE void offer(float other, int at) {
    if (other > value || (other == value && at < index)) value = other, index = at;
  }
  DEVICE void share_in_warp() {
    for (int step = 16; step; step /= 2) {
      const float other = __shfl_xor_sync(WHOLE_WARP, value, step);
      offer(other, __shfl_xor_sync(WHOLE_WARP, index, step));
    }
  }
};

DEVICE Best no_best() { return {minus_infinity(), 0x7fffffff}; }

// The largest value, and among equals the lowest index. Synchronize the block before calling it again.
DEVICE Best block_best(Best best) {
  __shared__ Best warps[32];
  best.share_in_warp();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = best;
  __syncthreads();
  best = warps[threadIdx.x % 32];
  best.share_in_warp();
  return best;
}

// RMSNorm and LayerNorm of rows that a block of 256 threads holds, with sums in an order fixed by the width.

typedef DTYPE T;
constexpr int THREADS = 256, WARPS = THREADS / 32;

// One thread's share of a row: every 256th pack. What lies past the row's end is zero.
template <class T, int SIZE>
struct Slice {
  static constexpr int PACKS = (SIZE / PACK + THREADS - 1) / THREADS;
  Pack<T> packs[PACKS];

  static DEVICE int column(int p) { return (p * THREADS + threadIdx.x) * PACK; }

  DEVICE void load(const T* row) {
#pragma unroll
    for (int p = 0; p < PACKS; p++) packs[p] = column(p) < SIZE ? load_pack(row + column(p)) : Pack<T>{};
  }

  DEVICE void store(T* row) const {
#pragma unroll
    for (int p = 0; p < PACKS; p++)
      if (column(p) < SIZE) store_pack(row + column(p), packs[p]);
  }

  // Replaces each element by change(element, pack, index in the pack), rounded.
  template <class Change>
  DEVICE void map(Change change) {
#pragma unroll
    for (int p = 0; p < PACKS; p++) {
      Floats x;
#pragma unroll
      for (int i = 0; i < PACK; i++) x.at[i] = column(p) < SIZE ? change(element(packs[p], i), p, i) : 0.0f;
      packs[p] = rounded<T>(x);
    }
  }

  DEVICE void add(const Slice& other) {
    map([&](float x, int p, int i) { return x + element(other.packs[p], i); });
  }
};

// Each warp's sums over one row, in shared memory.
struct alignas(16) Moments {
  float squares[WARPS], sums[WARPS];
};

// A norm's weights, in registers. Only a LayerNorm has a bias.
template <class T, int SIZE, bool LAYER_NORM>
struct Normalizer {
  Slice<T, SIZE> weight, bias;

  // Every thread must call this, and pass a barrier before it calls `apply`.
  DEVICE void measure(const Slice<T, SIZE>& x, Moments& moments) const {
    float squares = 0, sum = 0;
#pragma unroll
    for (int p = 0; p < x.PACKS; p++) {
#pragma unroll
      for (int i = 0; i < PACK; i++) {
        const float value = element(x.packs[p], i);
        squares = fmaf(value, value, squares), sum += value;
      }
    }
#pragma unroll
    for (int step = 16; step; step /= 2) {
      squares += __shfl_xor_sync(WHOLE_WARP, squares, step);
      if (LAYER_NORM) sum += __shfl_xor_sync(WHOLE_WARP, sum, step);
    }
    if (threadIdx.x % 32 == 0) {
      moments.squares[threadIdx.x / 32] = squares;
      if (LAYER_NORM) moments.sums[threadIdx.x / 32] = sum;
    }
  }

  DEVICE void apply(Slice<T, SIZE>& x, const Moments& moments, float epsilon, float offset) const {
    float squares = 0, sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) squares += moments.squares[w], sum += LAYER_NORM ? moments.sums[w] : 0.0f;
    const float mean = sum * (1.0f / SIZE), variance = fmaf(-mean, mean, squares * (1.0f / SIZE));
    const float scale = rsqrtf((variance < 0 ? 0.0f : variance) + epsilon);
    x.map([&](float value, int p, int i) {
      const float gain = offset ? offset + element(weight.packs[p], i) : element(weight.packs[p], i);
      if constexpr (LAYER_NORM) return fmaf((value - mean) * scale, gain, element(bias.packs[p], i));
      else return value * scale * gain;
    });
  }
};

// A matmul's norms, for a few rows at once. With POST_NORM, a row first gets an RMSNorm and is added to its residual.
template <int SIZE, bool POST_NORM, bool LAYER_NORM>
struct RowNorms {
  Normalizer<T, SIZE, false> post_norm;
  Normalizer<T, SIZE, LAYER_NORM> norm;

  // Gives `keep_sum` each row after that add, and `keep` each after the last norm. It takes up to ROWS of `count`.
  template <int ROWS, int ROOM, class KeepSum, class Keep>
  DEVICE void apply(const T* x, const T* residual, int count, Moments (&moments)[2][ROOM], KeepSum keep_sum, Keep keep) const {
    Slice<T, SIZE> rows[ROWS], residuals[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      rows[i].load(x + min(i, count - 1) * SIZE);  // rows past the last repeat it
      if (POST_NORM) residuals[i].load(residual + min(i, count - 1) * SIZE);
    }
    if constexpr (POST_NORM) {
#pragma unroll
      for (int i = 0; i < ROWS; i++) post_norm.measure(rows[i], moments[1][i]);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        post_norm.apply(rows[i], moments[1][i], EPSILON, NORM_OFFSET);
        rows[i].add(residuals[i]);
        if (i < count) keep_sum(i, rows[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) norm.measure(rows[i], moments[0][i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      norm.apply(rows[i], moments[0][i], EPSILON, NORM_OFFSET);
      if (i < count) keep(i, rows[i]);
    }
  }
};

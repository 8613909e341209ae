// Replaces argmax's choices with draws under temperature, top-k and top-p. One block a row.
//
// Each token races with an exponential clock seeded by (seed, output index, token), and the first to ring
// wins. That needs no sort and no prefix sum, and a row draws the same token alone or in a verify block.

constexpr float UNIT = 4294967296.0f;  // masses are summed in fixed point, so their order cannot matter

DEVICE u64 mix(u64 x) {  // the SplitMix64 step
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

// An unsigned integer that sorts as the float does, with -0 equal to 0.
DEVICE unsigned rank_of(float x) {
  const unsigned bits = __float_as_uint(x == 0 ? 0.0f : x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A 64-bit sum in shared memory. A 64-bit atomic there is a compare-and-swap loop, and 32-bit ones are native.
struct Bin {
  unsigned low, high;

  DEVICE void add(u64 weight) {
    const unsigned before = atomicAdd(&low, unsigned(weight));
    if (const unsigned carry = (before + weight) >> 32) atomicAdd(&high, carry);
  }
  DEVICE u64 total() const { return u64(high) << 32 | low; }
};

template <int COUNT, class Term>
DEVICE u64 sum_of(Term term) {
  u64 sum = 0;
#pragma unroll
  for (int i = 0; i < COUNT; i++) sum += term(i);
  return sum;
}

// The highest rank such that the logits at or above it weigh at least `needed(total weight)`.
// Found a byte at a time, from histograms. Most logits share their first byte, so each bin has several copies.
template <class Weigh, class Needed>
DEVICE unsigned cutoff(const float* row, Weigh weigh, Needed needed) {
  constexpr int COPIES = 8;
  __shared__ Bin bins[256][COPIES];
  __shared__ u64 weights[256], sixteens[16], missing;
  __shared__ unsigned found;
  unsigned prefix = 0;
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int i = threadIdx.x; i < 256 * COPIES; i += THREADS) bins[i / COPIES][i % COPIES] = {};
    __syncthreads();
    each_logit(row, [&](float logit, int) {
      const unsigned rank = rank_of(logit);
      if ((rank ^ prefix) >> shift > 255) return;
      if (const u64 weight = weigh(logit)) bins[rank >> shift & 255][threadIdx.x % COPIES].add(weight);
    });
    __syncthreads();
    if (threadIdx.x < 256) weights[threadIdx.x] = sum_of<COPIES>([&](int i) { return bins[threadIdx.x][i].total(); });
    __syncthreads();
    if (threadIdx.x < 16) sixteens[threadIdx.x] = sum_of<16>([&](int i) { return weights[16 * threadIdx.x + i]; });
    __syncthreads();
    if (threadIdx.x == 0) {
      u64 left = shift == 24 ? needed(sum_of<16>([&](int i) { return sixteens[i]; })) : missing;
      int bin = 255;
      for (; bin > 15 && sixteens[bin / 16] < left; bin -= 16) left -= sixteens[bin / 16];
      for (; bin > 0 && weights[bin] < left; bin--) left -= weights[bin];
      missing = left, found = prefix | unsigned(bin) << shift;
    }
    __syncthreads();
    prefix = found;
  }
  return prefix;
}

KERNEL(THREADS) sample(
    const State* __restrict__ state,
    const Options* __restrict__ options,
    const float* __restrict__ logits,   // [rows, VOCAB]
    int* choices,                       // [rows]
    float* logprobs,                    // [rows]
    float* __restrict__ confidences) {  // [rows]
  const float* row = logits + u64(blockIdx.x) * VOCAB;
  const Place place = place_of(state, LANES, blockIdx.x, gridDim.x);
  state += place.lane, options += place.lane;
  const int greedy = choices[blockIdx.x];
  const float temperature = options->temperature;
  if (greedy < 0 || temperature == 0) {
    if (threadIdx.x == 0) confidences[blockIdx.x] = greedy < 0 ? 0.0f : expf(logprobs[blockIdx.x]);
    return;
  }
  const float peak = row[greedy];
  const auto scaled = [=](float logit) { return (logit - peak) / temperature; };

  unsigned lowest = 0;
  const int top_k = options->top_k;
  if (top_k > 0 && top_k < VOCAB)
    lowest = cutoff(row, [](float) { return u64(1); }, [=](u64) { return u64(top_k); });
  const double top_p = options->top_p;
  if (top_p < 1) {
    const auto mass = [=](float logit) { return rank_of(logit) < lowest ? 0 : u64(expf(scaled(logit)) * UNIT); };
    lowest = cutoff(row, mass, [=](u64 total) { return u64(ceil(top_p * total)); });
  }

  const u64 seed = u64(options->seed_high) << 32 | options->seed_low;
  const u64 stream = mix(mix(seed) + u64(state->count - state->prompt + place.index));
  Best best = no_best();
  float total = 0;
  each_logit(row, [&](float logit, int token) {
    if (rank_of(logit) < lowest) return;
    const float uniform = fminf((float(unsigned(mix(stream + token) >> 32)) + 0.5f) / UNIT, 0.99999994f);
    best.offer(scaled(logit) - logf(-log1pf(-uniform)), token);
    total += expf(scaled(logit));
  });
  best = block_best(best);
  total = block_sum(total);

  if (threadIdx.x == 0) {
    choices[blockIdx.x] = best.index;
    logprobs[blockIdx.x] += row[best.index] - peak;
    confidences[blockIdx.x] = expf(scaled(row[best.index])) / total;
  }
}

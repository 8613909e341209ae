// What the two expert kernels share: matmuls with weights of 32, 16 or 8 bits.

constexpr int SLOTS = TOP_K + SHARED, TOTAL = ROUTED + SHARED;

#if QUANTIZED
struct Stored {
  signed char code;
};

DEVICE Pack<Stored> load_weights(const Stored* from) {
  const u64 codes = *reinterpret_cast<const u64*>(from);
  return {{unsigned(codes), unsigned(codes >> 32)}};
}

// The code becomes the low bits of 2^23. An integer conversion would be slower than the memory.
DEVICE float element(const Pack<Stored>& pack, int i) {
  const unsigned from_zero = (pack.words[i / 4] ^ 0x80808080u) >> i % 4 * 8 & 0xff;
  return __uint_as_float(0x4b000000u | from_zero) - (0x1p23f + 128);
}
#else
typedef DTYPE Stored;
DEVICE Pack<Stored> load_weights(const Stored* from) { return load_pack(from); }
#endif

DEVICE float dot(const Pack<DTYPE>& x, const Pack<Stored>& weights) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < PACK; i++) sum += element(x, i) * element(weights, i);
  return sum;
}

DEVICE float sum_of_lanes(float x) {
  for (int step = 16; step; step /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}

// A matmul's weights on their way through shared memory: TILE output channels by SPAN inputs at a time.
//
// Each warp copies, and later reads, only its own CHUNK of the inputs, so the warps need no barrier between them.
// `read` gives a thread 8 neighbouring inputs of every 32. That is not the order of k that the MMA documents, but a
// sum does not mind, as long as the other operand has the same order.

constexpr int CHUNK = 64, SPAN = WARPS * CHUNK;
constexpr int MATRICES = GATED ? 2 : 1;  // the gate's, and then the up projection's
constexpr int COLUMNS = MATRICES * TILE, N_TILES = COLUMNS / 8;
constexpr int WIDTH = OUTPUTS + PADDING;  // the channels of one matrix

DEVICE bool input_exists(int input) { return INPUTS % SPAN == 0 || input < INPUTS; }

#if QUANTIZED

typedef signed char Stored;
constexpr int GRAIN = TILE;  // a block's channels start at a multiple of this

// The codes in bytes 0 and 2, as two numbers of type T. They go into the mantissas of a power of two, which is
// then taken away. A bf16 has room for only seven bits, so there the sign bit doubles what is taken away.
DEVICE unsigned widened(unsigned codes) {
  if constexpr (IS_BF16<T>) return add_pairs<T>(merged(codes, 0x007f007fu, 0x43004300u), merged(codes, 0x00800080u, 0xc300c300u));
  else return add_pairs<T>(merged(codes, 0x00ff00ffu, 0x64806480u), 0xe480e480u);
}

// The weight is [in, out]. A piece has 16 channels of one input, so several blocks share a line, and L2 must keep it.
struct WeightTile {
  static constexpr int ACROSS = TILE / 16;
  uint4 pieces[WARPS][MATRICES][ACROSS * CHUNK];

  // Swizzled, so that neither the copies nor the reads share a bank.
  static DEVICE int place(int input, int piece) { return piece * CHUNK + (input ^ (input >> 2 & 6) ^ piece * 4); }

  // The channel of the tile that is column i of MMA n.
  static DEVICE int column(int n, int i) { return n / 2 * 16 + 2 * i + n % 2; }

  DEVICE void fetch(int matrix, const Stored* weight, int first, int end, int first_input) {
    const int warp = threadIdx.x / 32, own = threadIdx.x % 32 / ACROSS, piece = threadIdx.x % ACROSS;
    const int input = first_input + warp * CHUNK + own, channel = first + 16 * piece;
    const Stored* from = weight + (u64(input) * MATRICES * WIDTH + channel);
#pragma unroll
    for (int i = 0; i < CHUNK; i += 32 / ACROSS) {
      uint4* to = &pieces[warp][matrix][place(own + i, piece)];
      if constexpr (WIDTH % 16 == 0) cp_async(to, from + i * MATRICES * WIDTH, input_exists(input + i) && channel < end);
      else {
        const unsigned* words = reinterpret_cast<const unsigned*>(from + i * MATRICES * WIDTH);
        const auto word = [&](int w) { return input_exists(input + i) && channel + 4 * w < end ? words[w] : 0; };
        *to = {word(0), word(1), word(2), word(3)};
      }
    }
  }

  // Transposed as if it were 16-bit, a word holds two channels of two inputs.
  DEVICE void read(Pack<T> (&packs)[N_TILES], int half) const {
    const int lane = threadIdx.x % 32, input = 32 * half + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
#pragma unroll
    for (int n = 0; n < N_TILES; n += 2) {
      unsigned codes[4];
      ldmatrix_transposed(codes, &pieces[threadIdx.x / 32][n / 2 / ACROSS][place(input, n / 2 % ACROSS)]);
#pragma unroll
      for (int j = 0; j < 4; j++) packs[n].words[j] = widened(codes[j]), packs[n + 1].words[j] = widened(codes[j] >> 8);
    }
  }
};

#else

typedef T Stored;
constexpr int GRAIN = 1;

// The weight is [out, in]. A piece has 8 inputs of one channel.
struct WeightTile {
  uint4 pieces[WARPS][COLUMNS * CHUNK / PACK];

  static DEVICE int place(int channel, int piece) { return channel * (CHUNK / PACK) + (piece ^ channel % 2 * 4); }
  static DEVICE int column(int n, int i) { return 8 * n + i; }

  DEVICE void fetch(int matrix, const Stored* weight, int first, int end, int first_input) {
    const int warp = threadIdx.x / 32, own = threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
    const int input = first_input + warp * CHUNK + piece * PACK;
    const Stored* from = weight + (u64(first + own) * INPUTS + input);
    uint4* to = &pieces[warp][place(matrix * TILE + own, piece)];
#pragma unroll
    for (int i = 0; i < TILE; i += 4) cp_async_once(to + place(i, 0), from + i * INPUTS, input_exists(input) && first + own + i < end);
  }

  DEVICE void read(Pack<T> (&packs)[N_TILES], int half) const {
    const uint4* from = &pieces[threadIdx.x / 32][place(threadIdx.x % 32 / 4, 4 * half + threadIdx.x % 4)];
#pragma unroll
    for (int n = 0; n < N_TILES; n++) packs[n] = load_pack(reinterpret_cast<const T*>(from + place(8 * n, 0)));
  }
};

#endif

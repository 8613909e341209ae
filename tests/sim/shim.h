// Runs a CUDA kernel on the host, with a fiber for each thread.
//
// A warp runs as far as it can before the next one starts, so a missing __syncthreads shows in one of the
// two orders. Shuffles and the tensor-core instructions need all 32 lanes. An asynchronous copy poisons its target
// when it starts, and lands only when it is waited for.

#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using std::max;
using std::min;

struct Index { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) float2 { float x, y; };
static Index threadIdx, blockIdx, blockDim, gridDim;

template <class To, class From> To same_bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline unsigned short host_float_to_fp16(float x) { return same_bits<unsigned short>(_Float16(x)); }
inline float host_fp16_to_float(unsigned short x) { return same_bits<_Float16>(x); }
inline unsigned short host_float_to_bf16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T atomicExch(T* at, T x) { return std::exchange(*at, x); }
template <class T> T atomicAdd(T* at, T x) { return std::exchange(*at, *at + x); }
template <class T> T atomicOr(T* at, T x) { return std::exchange(*at, *at | x); }
inline void __threadfence() {}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const unsigned long long bytes = x | (unsigned long long)y << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffsll(unsigned long long x) { return __builtin_ffsll(x); }

namespace shim {

enum Waiting { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum Outcome { FINE, DIVERGED, BAD_ADDRESS, NEVER_WAITED };
constexpr int MAX_THREADS = 1024, STACK = (64 << 10) + 320;  // uneven, so that the stacks share no cache sets

typedef void* Place[5];  // for the compiler's own jumps, which are cheaper than the C library's
struct Copy { uint4* to; uint4 data; int group; };
struct Fiber {
  Place place; char* stack; bool started; Waiting waiting; int parity; unsigned posted[2];
  std::deque<Copy> copies; int groups; bool waited;
};
constexpr int MAX_SHARED = 128 << 10, PAGE = 4096;
static char* shared;  // the dynamic shared memory, which ends at a guard page
static unsigned shared_bytes;
static bool overlapping;
static Fiber fibers[MAX_THREADS];
static Place scheduler;
static sigjmp_buf on_fault;
static void (*body)();

__attribute__((noipa)) static void jump(Place to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) static void pause(Waiting why) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.waiting = why;
  if (!__builtin_setjmp(fiber.place)) jump(scheduler);
}

static void fiber_main() {
  for (;;) body(), pause(DONE);
}

// Only a fiber's first run goes through ucontext, whose switches each cost a system call.
__attribute__((noipa)) static void resume(int thread) {
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (__builtin_setjmp(scheduler)) return;
  if (std::exchange(fiber.started, true)) jump(fiber.place);
  static ucontext_t context;
  getcontext(&context);
  if (!fiber.stack) fiber.stack = static_cast<char*>(malloc(STACK));
  context.uc_stack = {fiber.stack, 0, STACK};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

static bool run_warp(int first, int lanes, bool backwards) {
  for (;;) {
    int shuffling = 0;
    for (int i = 0; i < lanes; i++) {
      const int thread = first + (backwards ? lanes - 1 - i : i);
      if (fibers[thread].waiting == READY) resume(thread);
      shuffling += fibers[thread].waiting == AT_SHUFFLE;
    }
    if (shuffling != 32) return shuffling == 0;
    for (int i = 0; i < lanes; i++) fibers[first + i].waiting = READY;
  }
}

static bool run_block(int threads, bool backwards) {
  const int warps = (threads + 31) / 32;
  for (int t = 0; t < threads; t++) fibers[t].waiting = READY, fibers[t].parity = fibers[t].waited = 0, fibers[t].copies.clear();
  memset(shared, 0xff, shared_bytes);
  for (bool more = true; std::exchange(more, false);) {
    for (int w = 0; w < warps; w++) {
      const int first = 32 * (backwards ? warps - 1 - w : w);
      if (!run_warp(first, min(32, threads - first), backwards)) return false;
    }
    for (int t = 0; t < threads; t++)
      if (fibers[t].waiting == AT_BARRIER) fibers[t].waiting = READY, more = true;
  }
  return true;
}

static Outcome run_grid(bool backwards) {
  if (sigsetjmp(on_fault, 1)) return BAD_ADDRESS;
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  for (unsigned i = 0; i < blocks; i++) {
    const unsigned block = backwards ? blocks - 1 - i : i;
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    if (!run_block(blockDim.x, backwards)) return DIVERGED;
    for (unsigned t = 0; t < blockDim.x; t++)
      if (overlapping && !fibers[t].waited) return NEVER_WAITED;
  }
  return FINE;
}

// Guard pages raise SIGSEGV, and the compiler's alignment checks SIGILL or SIGTRAP.
static Outcome launch(const unsigned* shape, bool backwards) {
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  static char* pages = static_cast<char*>(mmap(0, MAX_SHARED + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + MAX_SHARED, PAGE, PROT_NONE);
  shared_bytes = shape[4], shared = pages + MAX_SHARED - shared_bytes, overlapping = shape[5];
  const int signals[] = {SIGSEGV, SIGILL, SIGTRAP};
  struct sigaction ours = {}, theirs[3];
  ours.sa_handler = [](int) { siglongjmp(on_fault, 1); };
  for (int i = 0; i < 3; i++) sigaction(signals[i], &ours, theirs + i);
  const Outcome outcome = run_grid(backwards);
  for (int i = 0; i < 3; i++) sigaction(signals[i], theirs + i, nullptr);
  if (outcome != FINE)
    for (Fiber& fiber : fibers) fiber.started = false;
  return outcome;
}

template <class... Arguments, size_t... I>
void call(void (*kernel)(Arguments...), void** arguments, std::index_sequence<I...>) {
  kernel(same_bits<Arguments>(arguments[I])...);
}
template <class... Arguments> constexpr int arity(void (*)(Arguments...)) { return sizeof...(Arguments); }
template <class... Arguments> constexpr int pointers(void (*)(Arguments...)) { return (std::is_pointer_v<Arguments> + ...); }

// Where element `i` of a lane's fragment lies. Elements count through the registers, low half first.
struct At { int row, column; };
constexpr At a_at(int lane, int i) { return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8}; }  // m, k
constexpr At b_at(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }                  // k, n
constexpr At c_at(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }                  // m, n
// For ldmatrix, the row is the lane that gave its address.
constexpr At loaded_at(int lane, int i, bool transposed) {
  const int across = lane % 4 * 2 + i % 2, down = lane / 4;
  return transposed ? At{i / 2 * 8 + across, down} : At{i / 2 * 8 + down, across};
}

// One warp runs at a time, and its lanes are at most one instruction apart, so two of each are enough.
static struct { float a[16][16], b[16][8]; const unsigned short* rows[32]; } operands[2];

template <class Widen>
void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Widen widen) {
  const int lane = threadIdx.x % 32;
  auto& posted = operands[fibers[threadIdx.x].parity ^= 1];
  for (int i = 0; i < 8; i++) posted.a[a_at(lane, i).row][a_at(lane, i).column] = widen(a[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; i++) posted.b[b_at(lane, i).row][b_at(lane, i).column] = widen((i < 2 ? b0 : b1) >> i % 2 * 16);
  pause(AT_SHUFFLE);
  float sums[4] = {};
  for (int k = 0; k < 16; k++)
    for (int i = 0; i < 4; i++) sums[i] += posted.a[c_at(lane, i).row][k] * posted.b[k][c_at(lane, i).column];
  for (int i = 0; i < 4; i++) c[i] += sums[i];
}

static void ldmatrix(unsigned (&a)[4], const void* row, bool transposed) {
  const int lane = threadIdx.x % 32;
  auto& posted = operands[fibers[threadIdx.x].parity ^= 1];
  if (reinterpret_cast<size_t>(row) % 16) raise(SIGILL);
  posted.rows[lane] = static_cast<const unsigned short*>(row);
  pause(AT_SHUFFLE);
  const auto element = [&](int i) { return posted.rows[loaded_at(lane, i, transposed).row][loaded_at(lane, i, transposed).column]; };
  for (int i = 0; i < 4; i++) a[i] = element(2 * i) | unsigned(element(2 * i + 1)) << 16;
}

}  // namespace shim

inline void __syncthreads() { shim::pause(shim::AT_BARRIER); }

template <class T> T __shfl_xor_sync(unsigned, T x, int step) {
  const int parity = shim::fibers[threadIdx.x].parity ^= 1;
  shim::fibers[threadIdx.x].posted[parity] = same_bits<unsigned>(x);
  shim::pause(shim::AT_SHUFFLE);
  return same_bits<T>(shim::fibers[threadIdx.x ^ step].posted[parity]);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const int parity = shim::fibers[threadIdx.x].parity ^= 1;
  shim::fibers[threadIdx.x].posted[parity] = vote;
  shim::pause(shim::AT_SHUFFLE);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; lane++) votes |= shim::fibers[threadIdx.x / 32 * 32 + lane].posted[parity] << lane;
  return votes;
}

inline void __syncwarp() { shim::pause(shim::AT_SHUFFLE); }
inline void host_grid_dependency_wait() { shim::fibers[threadIdx.x].waited = true; }
inline char* dynamic_shared() { return shim::shared; }
inline void ldmatrix(unsigned (&a)[4], const void* row) { shim::ldmatrix(a, row, false); }
inline void ldmatrix_transposed(unsigned (&a)[4], const void* row) { shim::ldmatrix(a, row, true); }

inline void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  shim::mma(c, a, b0, b1, [](unsigned bits) { return __uint_as_float(bits << 16); });
}
inline void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  shim::mma(c, a, b0, b1, host_fp16_to_float);
}

inline void cp_async(void* to, const void* from, bool valid) {
  shim::Fiber& fiber = shim::fibers[threadIdx.x];
  fiber.copies.push_back({static_cast<uint4*>(to), valid ? *static_cast<const uint4*>(from) : uint4{}, fiber.groups});
  *static_cast<uint4*>(to) = {~0u, ~0u, ~0u, ~0u};
}
inline void cp_async_once(void* to, const void* from, bool valid) { cp_async(to, from, valid); }
inline void cp_async_commit() { shim::fibers[threadIdx.x].groups++; }
template <int PENDING> void cp_async_wait() {
  shim::Fiber& fiber = shim::fibers[threadIdx.x];
  for (; !fiber.copies.empty() && fiber.copies[0].group < fiber.groups - PENDING; fiber.copies.pop_front())
    *fiber.copies[0].to = fiber.copies[0].data;
}

#define EXPORT_KERNEL(kernel)                                                                        \
  extern "C" int host_arity() { return shim::arity(kernel); }                                        \
  extern "C" int host_pointers() { return shim::pointers(kernel); }                                  \
  extern "C" int host_launch(void** pointers, const unsigned* shape, int backwards) {                \
    static void** arguments;                                                                         \
    arguments = pointers;                                                                            \
    shim::body = [] { shim::call(kernel, arguments, std::make_index_sequence<shim::arity(kernel)>()); }; \
    return shim::launch(shape, backwards);                                                           \
  }

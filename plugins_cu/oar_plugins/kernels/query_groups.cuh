// How a step's rows fall into groups of up to BLOCK_ROWS neighbours from one lane.
// Each warp works that out for itself, in masks that have a bit for each row.

// The rows that a block serves, and what it must know of their lane.
struct Queries {
  int first, count;
  int cached;   // the lane's slots below the first one that the step writes
  int written;  // and those up to its last
  int visible;  // the most that any of these rows sees
};

static_assert(MAX_ROWS == 64, "a thread looks at two rows");

// Every thread of the warp must call these together.

template <class Test>
DEVICE u64 rows_where(Test test) {
  const int row = threadIdx.x % 32;
  const unsigned low = __ballot_sync(WHOLE_WARP, test(row));
  return low | u64(__ballot_sync(WHOLE_WARP, test(row + 32))) << 32;
}

template <class Value>
DEVICE int largest_of_rows(Value value) {
  int largest = max(value(threadIdx.x % 32), value(threadIdx.x % 32 + 32));
#pragma unroll
  for (int step = 16; step; step /= 2) largest = max(largest, __shfl_xor_sync(WHOLE_WARP, largest, step));
  return largest;
}

struct QueryGroups {
  const Row* table;  // MAX_ROWS of them
  u64 live, firsts;

  static DEVICE u64 up_to(int row) { return (u64(2) << row) - 1; }

  DEVICE explicit QueryGroups(const Row* rows) : table(rows) {
    live = rows_where([&](int j) { return rows[j].visible > 0; });
    const u64 lanes = live & rows_where([&](int j) { return !j || !rows[j - 1].visible || rows[j - 1].seat != rows[j].seat; });
    firsts = live & rows_where([&](int j) { return (j - 63 + __clzll(lanes & up_to(j))) % BLOCK_ROWS == 0; });
  }

  DEVICE int size() const { return __popcll(firsts); }

  DEVICE Queries at(int group) const {
    const u64 members = live & rows_where([&](int j) { return __popcll(firsts & up_to(j)) == group + 1; });
    const int first = __ffsll(members) - 1, seat = table[first].seat;
    const u64 lane = live & rows_where([&](int j) { return table[j].seat == seat; });
    const int written = largest_of_rows([&](int j) { return lane >> j & 1 ? table[j].slot + 1 : 0; });
    const int visible = largest_of_rows([&](int j) { return members >> j & 1 ? table[j].visible : 0; });
    return {first, __popcll(members), written - __popcll(lane), written, visible};
  }
};

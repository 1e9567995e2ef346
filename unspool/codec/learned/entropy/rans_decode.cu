// Interleaved rANS: one block a tile, of which one warp decodes, a thread a lane. rans.py reads the same bytes.
// A tile's time is that warp's latency, so the whole block first lists the few symbols that are coded, and fetches their
// bytes. The warp then finds each symbol with one load, from the buckets that buckets.py explains.

// One block a tile: record which tile each cell belongs to, and each hyper-latent's table.
extern "C" __global__ void prepare_cells(const Tile* tiles, const i64* affine, const short* choices, int choice_count,
                                         int channels, int* cell_tiles, short* tables) {
  const Tile tile = tiles[blockIdx.x];
  const int cells = tile.cell_rows() * tile.cell_columns();
  for (int cell = threadIdx.x; cell < cells; cell += blockDim.x) cell_tiles[tile.first_cell + cell] = blockIdx.x;
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    const i64 value = affine[channel] + affine[channels + channel] * tile.step + affine[2 * channels + channel] * tile.tune;
    const short table = choices[clamped(value >> FIXED_POINT_BITS, choice_count - 1)];
    for (int cell = 0; cell < cells; ++cell) tables[(tile.first_cell + cell) * channels + channel] = table;
  }
}

struct Lookup {
  const int2* scales;    // for each table: where its buckets are, and the shift that picks one
  const uint4* buckets;  // start of the first entry, frequencies of it and the next, and both their symbols
  const int* starts;
  const u32* entries;
  const u16* shortcuts;
  int idle_table;  // Its one symbol is certain, so it leaves a state as it is, and that symbol is its own number.
};

// The warp's lanes, and their place in the stream.
struct Lanes {
  const u8* bytes;
  u32 before, state, cursor;  // `before` has a bit for each earlier lane.

  // Takes this lane's bytes, which follow `skipped` more than the earlier lanes take here, and returns where they end.
  __device__ u32 refill(u32 shrunk, u32 skipped) {
    const bool one = shrunk < LOWEST_STATE, two = shrunk < (LOWEST_STATE >> 8);
    const u32 ones = __ballot_sync(WARP, one), twos = __ballot_sync(WARP, two);
    const u32 at = cursor + skipped + __popc(ones & before) + __popc(twos & before);
    state = __funnelshift_l(__byte_perm(bytes[at], bytes[at + 1], 0x0400), shrunk, two ? 16 : one ? 8 : 0);
    cursor += __popc(ones) + __popc(twos);
    return at + one + two;
  }

  // One symbol for each lane. Returns whether this lane's bucket held it. Unless all did, nothing of use is left.
  __device__ bool step(const uint4* buckets, int2 scale, short& symbol, u32& shrunk) {
    const float above = __int_as_float(0x4b00ffff ^ state & 0xffff) - 8388607.0f;  // 2^16 - slot, converted sooner
    const uint4 bucket = __ldg(buckets + (u32)(scale.x + (__float_as_int(above) >> scale.y)));
    const u32 high = state >> 16, past = (state & 0xffff) - bucket.x;
    const bool second = past >= bucket.y;
    symbol = second ? bucket.w >> 16 : bucket.w;
    shrunk = second ? bucket.z * high + (past - bucket.y) : bucket.y * high + past;
    refill(shrunk, 0);
    return past < bucket.y + bucket.z;
  }

  // The same for any symbols: those that no bucket holds are searched for.
  __device__ short careful_step(const Lookup& lookup, int table) {
    Lanes ahead = *this;
    short symbol;
    u32 shrunk;
    const bool found = ahead.step(lookup.buckets, __ldg(lookup.scales + table), symbol, shrunk);
    if (__all_sync(WARP, found)) return *this = ahead, symbol;
    bool escape = false;
    if (!found) {
      const u32 slot = state & 0xffff;
      const int first = lookup.starts[table];
      int place = lookup.shortcuts[table << 8 | slot >> 8];
      u32 entry = lookup.entries[first + place];
      while (slot - (entry & 0xffff) >= entry >> 16) entry = lookup.entries[first + ++place];
      shrunk = (entry >> 16) * (state >> 16) + slot - (entry & 0xffff);
      symbol = place & 1 ? (place + 1) >> 1 : -(place >> 1);
      escape = first + place + 1 == lookup.starts[table + 1];
    }
    const u32 escapes = __ballot_sync(WARP, escape), at = refill(shrunk, 2 * __popc(escapes & before));
    cursor += 2 * __popc(escapes);
    return escape ? bytes[at] | bytes[at + 1] << 8 : symbol;
  }
};

// Steps are taken this many at a time with no branch between them, and taken again with care if any missed.
constexpr int RUN = 4;

// Between kernels, a tile keeps its lanes' states and then its cursor in this many words of `resume`.
constexpr int RESUME = 33;

// Calls store(place, a group's symbols) for the pass's table numbers. Leaves the lanes in `resume`, and returns to one
// warp whether they are not as a stream's end leaves them, and to the others -1.
template <typename Store>
__device__ inline int decode_pass(const Lookup& lookup, const Tile& tile, const u8* coded, int lanes, const Pass& pass, const short* tables,
                                  int channels, int first_coded_table, u32 state, u32 cursor, u32* resume, Store store) {
  constexpr int MOST = DECODE_THREADS * GROUP, AHEAD = 2 * RUN * 32;
  __shared__ short list[MOST + AHEAD + 1];  // Idle tables follow the listed ones, and lanes that a tile lacks use the last.
  __shared__ uint4 fetched[MOST / 4 + 4 * RUN + 2];  // A symbol takes at most four bytes, and a run that missed a few more.
  __shared__ u32 shared_cursor;
  const int lane = threadIdx.x & 31;
  const u32 length = tile.length;
  // Blocks that share a multiprocessor should decode on different ones of its schedulers.
  const bool decodes = __shfl_sync(WARP, threadIdx.x >> 5, 0) == (blockIdx.x * 0x9e3779b1u >> 24) % (DECODE_THREADS / 32);
  if (threadIdx.x == 0) list[MOST + AHEAD] = lookup.idle_table;

  Group group;
  group.load(tables, pass, channels, threadIdx.x);
  for (int first = 0; first < pass.latents * (channels / GROUP); first += DECODE_THREADS) {
    const u32 listed = group.coded(first_coded_table);
    const i64 place = group.place;
    int count;
    const int start = sum_before<DECODE_THREADS>(__popc(listed), count);
    const u32 lead = (i64)(coded + cursor) & 15, wanted = lead + min(4 * count, (int)(length + 1 - cursor));
    for (u32 part = threadIdx.x; 16 * part < wanted; part += DECODE_THREADS)
      start_copy(fetched, part, (const uint4*)(coded + cursor - lead) + part);
    end_copies();
    short* at = list + start;
#pragma unroll
    for (int n = 0; n < GROUP; ++n)
      if (listed >> n & 1) *at++ = half_of(group.words, n);
    for (int n = threadIdx.x; n < AHEAD; n += DECODE_THREADS) list[count + n] = lookup.idle_table;
    group.load(tables, pass, channels, first + DECODE_THREADS + threadIdx.x);
    wait_for_copies<0>();
    __syncthreads();

    if (decodes) {
      const u32 stride = kept(lane < lanes ? lanes : 0);
      u32 own = lane < lanes ? lane : MOST + AHEAD;
      Lanes warp{(const u8*)fetched, kept((1u << lane) - 1), state, lead};
      // Tables are looked up a run ahead, since they do not depend on the state.
      int2 scales[RUN], coming[RUN];
#pragma unroll
      for (int n = 0; n < RUN; ++n) coming[n] = __ldg(lookup.scales + list[own + n * stride]);
      for (int left = count; left > 0; left -= RUN * lanes, own += RUN * stride) {
#pragma unroll
        for (int n = 0; n < RUN; ++n) scales[n] = coming[n], coming[n] = __ldg(lookup.scales + list[own + (RUN + n) * stride]);
        Lanes ahead = warp;
        short symbols[RUN];
        u32 shrunk;
        bool found = true;
#pragma unroll
        for (int n = 0; n < RUN; ++n) found &= ahead.step(lookup.buckets, scales[n], symbols[n], shrunk);
        if (__builtin_expect(__all_sync(WARP, found), 1)) {
#pragma unroll
          for (int n = 0; n < RUN; ++n) list[own + n * stride] = symbols[n];
          warp = ahead;
        } else {
#pragma unroll 1
          for (int n = 0; n < RUN; ++n) list[own + n * stride] = warp.careful_step(lookup, list[own + n * stride]);
        }
      }
      // Pass the states round, so that the first thread holds the lane whose turn is next.
      state = __shfl_sync(WARP, warp.state, lane < lanes ? (lane + count) % lanes : lane);
      if (lane == 0) shared_cursor = min(cursor + warp.cursor - lead, length + 1);
    }
    __syncthreads();

    cursor = shared_cursor;
    u32 words[GROUP / 2] = {};
    at = list + start;
#pragma unroll
    for (int n = 0; n < GROUP; ++n)
      if (listed >> n & 1) words[n / 2] |= (u32)(u16)*at++ << n % 2 * 16;
    if (place >= 0) store(place, words);
  }
  if (!decodes) return -1;
  resume[lane] = state;
  if (lane == 0) resume[32] = cursor;
  return __any_sync(WARP, state != LOWEST_STATE || cursor != length) != 0;
}

#define DECODE_PARAMETERS                                                                                           \
  const Tile *tiles, const u8 *bytes, const int2 *scales, const uint4 *buckets, const int *starts, const u32 *entries, \
      const u16 *shortcuts, int idle_table, u32 *resume
#define LOOKUP Lookup{scales, buckets, starts, entries, shortcuts, idle_table}

// `prefix` is the number of bytes before a tile's states.
extern "C" __global__ void __launch_bounds__(DECODE_THREADS)
    decode_hyper(DECODE_PARAMETERS, int prefix, int channels, const short* tables, signed char* hyper) {
  const Tile tile = tiles[blockIdx.x];
  const int lane = threadIdx.x & 31, stated = prefix ? bytes[tile.start + prefix - 1] % ON_TRELLIS : tile.lanes;
  const int lanes = min(max(stated, 1), 32);
  const u8* word = bytes + tile.start + prefix + 4 * lane;
  const u32 state = lane < lanes ? word[0] | word[1] << 8 | word[2] << 16 | (u32)word[3] << 24 : LOWEST_STATE;
  const bool invalid = __any_sync(WARP, state < LOWEST_STATE) || lanes != stated || prefix + 4 * lanes > tile.length;
  const u32 cursor = invalid ? tile.length + 1 : prefix + 4 * lanes;
  decode_pass(LOOKUP, tile, bytes + tile.start, lanes, Pass(tile), tables, channels, 0, max(state, LOWEST_STATE), cursor,
              resume + RESUME * blockIdx.x, [&](i64 place, const u32* words) {
    u32 levels[GROUP / 4] = {};
#pragma unroll
    for (int n = 0; n < GROUP; ++n) levels[n / 4] |= (max(-127, min(127, half_of(words, n))) & 0xff) << n % 4 * 8;
    store_words<GROUP / 4>(hyper + place, levels);
  });
}

// Replaces each table number of the pass with its symbol. A tile's fault is written after each pass; the last stands.
extern "C" __global__ void __launch_bounds__(DECODE_THREADS)
    decode_latents(DECODE_PARAMETERS, int parity, int channels, short* values, u8* faults) {
  const Tile tile = tiles[blockIdx.x];
  const int first_coded_table = parity == ALL_LATENTS ? 0 : bytes[tile.start + parity];
  const int lanes = parity == ALL_LATENTS ? tile.lanes : min(max(bytes[tile.start + PREFIX_BYTES - 1] % ON_TRELLIS, 1), 32);
  resume += RESUME * blockIdx.x;
  const int fault = decode_pass(LOOKUP, tile, bytes + tile.start, lanes, Pass(tile, parity), values, channels, first_coded_table,
                                resume[threadIdx.x & 31], resume[32], resume,
                                [&](i64 place, const u32* words) { store_words<GROUP / 2>(values + place, words); });
  if (fault >= 0 && threadIdx.x % 32 == 0) faults[blockIdx.x] = fault;
}

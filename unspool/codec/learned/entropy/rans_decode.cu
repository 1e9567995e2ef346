// Interleaved rANS: one warp a tile, one thread a lane. rans.py reads the same bytes.
// A tile's time is one warp's latency, so whatever does not depend on the state is loaded a run of steps ahead.

// One block a tile: record which tile each cell belongs to, and each hyper-latent's table.
extern "C" __global__ void prepare_cells(const Tile* tiles, const i64* affine, const short* choices, int choice_count,
                                         int channels, int* cell_tiles, short* tables) {
  const Tile tile = tiles[blockIdx.x];
  const int cells = tile.cell_rows() * tile.cell_columns();
  for (int cell = threadIdx.x; cell < cells; cell += blockDim.x) cell_tiles[tile.first_cell + cell] = blockIdx.x;
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    const i64 choice = (affine[channel] + affine[channels + channel] * tile.step) >> FIXED_POINT_BITS;
    const short table = choices[clamped(choice, choice_count - 1)];
    for (int cell = 0; cell < cells; ++cell) tables[(tile.first_cell + cell) * channels + channel] = table;
  }
}

constexpr int RUN = 8;

// A hostile stream may read past its tile, by at most the four bytes a symbol of two runs. The upload has room.
struct Reader {
  const uint4* summaries;  // first entry, escape entry, frequency of 0, frequencies of 1 and -1 unless they are escapes
  const u32* entries;
  const u16* shortcuts;
  const u8* coded;
  u32 length, cursor, state;
  u32 window;  // this lane's byte of those that come next

  __device__ int next_symbol(u32 table, uint4 summary) {
    const u32 slot = state & 0xffff, high = state >> 16, before = (1u << threadIdx.x) - 1;
    state = summary.z * high + slot;
    // Most steps are all zeros and need no new byte.
    if (!__any_sync(WARP, (slot >= summary.z) | (state < LOWEST_STATE))) return 0;

    // The warp takes every branch together: lanes that part and meet again are slower than wasted work.
    const u32 one_end = summary.z + (summary.w & 0xffff), minus_one = summary.w >> 16;
    int symbol;
    bool escape = false;
    if (__any_sync(WARP, slot >= one_end + minus_one)) {
      const u32* row = entries + summary.x;
      u32 place = __ldg(shortcuts + (table << 8 | slot >> 8)), entry = __ldg(row + place);
#pragma unroll 1
      for (;;) {
        const bool past = slot - (entry & 0xffff) >= entry >> 16;
        if (!__any_sync(WARP, past)) break;
        entry = __ldg(row + (place += past));
      }
      state = (entry >> 16) * high + slot - (entry & 0xffff);
      symbol = place & 1 ? (int)(place + 1) >> 1 : -(int)(place >> 1);
      escape = summary.x + place == summary.y;
    } else {
      const bool nonzero = slot >= summary.z, negative = slot >= one_end;
      const u32 frequency = negative ? minus_one : nonzero ? summary.w & 0xffff : summary.z;
      state = frequency * high + slot - (negative ? one_end : nonzero ? summary.z : 0);
      symbol = nonzero - 2 * negative;
    }

    const bool one = state < LOWEST_STATE, two = state < (LOWEST_STATE >> 8);
    const u32 ones = __ballot_sync(WARP, one);
    const bool rare = __any_sync(WARP, two | escape);
    u32 at = __popc(ones & before);
    const u32 byte = __shfl_sync(WARP, window, at);
    if (__builtin_expect(rare, 0)) {
      const u32 twos = __ballot_sync(WARP, two), escapes = __ballot_sync(WARP, escape);
      at += cursor + __popc(twos & before) + 2 * __popc(escapes & before);
      cursor += __popc(twos) + 2 * __popc(escapes);
      if (one) state = state << 8 | __ldg(coded + at++);
      if (two) state = state << 8 | __ldg(coded + at++);
      if (escape) symbol = (short)(__ldg(coded + at) | __ldg(coded + at + 1) << 8);
    } else {
      state = one ? state << 8 | byte : state;
    }
    cursor += __popc(ones);
    window = __ldg(coded + (cursor + threadIdx.x));
    return symbol;
  }

  // One symbol for each table number. `output` may be `ids`. LANES is `lanes`, or 0 to leave that to run time.
  template <int LANES, typename Symbol>
  __device__ void read(const short* ids, Symbol* output, int count, int lanes) {
    const int stride = LANES ? LANES : lanes;
    int steps = count / stride;
    ids += threadIdx.x, output += threadIdx.x;
    window = __ldg(coded + (cursor + threadIdx.x));
    auto store = [&](int k, int symbol) { output[k * stride] = sizeof(Symbol) == 1 ? max(-127, min(127, symbol)) : symbol; };
    for (; steps % RUN; --steps, ids += stride, output += stride) store(0, next_symbol(*ids, __ldg(summaries + *ids)));
    if (!steps) return;

    u32 table[RUN], coming[RUN];
    uint4 summary[RUN];
#pragma unroll
    for (int k = 0; k < RUN; ++k) coming[k] = ids[k * stride];
    for (; steps; steps -= RUN, output += RUN * stride) {
      if (steps > RUN) ids += RUN * stride;
#pragma unroll
      for (int k = 0; k < RUN; ++k) {
        table[k] = coming[k];
        summary[k] = __ldg(summaries + table[k]);
        coming[k] = ids[k * stride];
      }
      cursor = min(cursor, length + 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(coded + (cursor + 32 * (threadIdx.x & 7))));
      if (steps > 8 * RUN) asm volatile("prefetch.global.L2 [%0];" ::"l"(ids + 6 * RUN * stride + 7 * threadIdx.x));
#pragma unroll
      for (int k = 0; k < RUN; ++k) store(k, next_symbol(table[k], summary[k]));
    }
  }
};

// `resume` holds 33 words a tile: the lanes' states and the cursor.
extern "C" __global__ void __launch_bounds__(32)
    decode_hyper(const Tile* tiles, const u8* bytes, const uint4* summaries, const u32* entries, const u16* shortcuts,
                 int channels, const short* ids, signed char* hyper, u32* resume) {
  const Tile tile = tiles[blockIdx.x];
  if (threadIdx.x >= tile.lanes) return;
  const u8* word = bytes + tile.start + 4 * threadIdx.x;
  const u32 state = word[0] | word[1] << 8 | word[2] << 16 | (u32)word[3] << 24;
  Reader reader{summaries, entries, shortcuts, bytes + tile.start, (u32)tile.length, 4 * (u32)tile.lanes, state};
  const i64 first = tile.first_cell * channels;
  reader.read<0>(ids + first, hyper + first, tile.cell_rows() * tile.cell_columns() * channels, tile.lanes);
  resume[33 * blockIdx.x + threadIdx.x] = reader.state;
  if (threadIdx.x == 0) resume[33 * blockIdx.x + 32] = min(reader.cursor, reader.length + 1);
}

extern "C" __global__ void __launch_bounds__(32)
    decode_latents(const Tile* tiles, const u8* bytes, const uint4* summaries, const u32* entries, const u16* shortcuts,
                   int channels, short* all_values, const u32* resume, u8* faults) {
  const Tile tile = tiles[blockIdx.x];
  if (threadIdx.x >= tile.lanes) return;
  resume += 33 * blockIdx.x;
  Reader reader{summaries, entries, shortcuts, bytes + tile.start, (u32)tile.length, resume[32], resume[threadIdx.x]};
  short* values = all_values + tile.first_latent * channels;
  const int count = tile.rows * tile.columns * channels;
  if (tile.lanes == 32) {
    reader.read<32>(values, values, count, 32);
  } else {
    reader.read<0>(values, values, count, tile.lanes);
  }
  const bool fault = __any_sync(WARP, reader.state != LOWEST_STATE || reader.cursor != tile.length);
  if (threadIdx.x == 0) faults[blockIdx.x] = fault;
}

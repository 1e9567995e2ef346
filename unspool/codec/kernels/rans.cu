// Interleaved rANS: one warp a tile, one thread a lane. rans.py codes the same bytes.
// A tile's time is one warp's latency, so whatever does not depend on the state is loaded a run of steps ahead.

constexpr u32 LOWEST_STATE = 1u << 24;
constexpr int RUN = 8;

struct Tables {
  const uint4* summaries;  // first entry, escape entry, frequency of 0, frequencies of 1 and -1 unless they are escapes
  const u32* entries;
  const u16* shortcuts;
};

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

// Decode one symbol for each table number. Reads stop at the tile's last byte whatever the stream says.
template <typename Store>
__device__ inline void decode_run(const u8* coded, u32 last, u32& cursor, u32& state, const short* ids, int steps,
                                  int lanes, Tables tables, Store store) {
  const int lane = threadIdx.x;
  const bool working = lane < lanes;
  const u32 before = (1u << lane) - 1;
  int coming[RUN];
#pragma unroll
  for (int k = 0; k < RUN; ++k) coming[k] = working && k < steps ? ids[k * lanes + lane] : 0;

  for (int first = 0; first < steps; first += RUN) {
    int table[RUN];
    uint4 summary[RUN];
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      table[k] = coming[k];
      summary[k] = __ldg(tables.summaries + table[k]);
      coming[k] = working && first + RUN + k < steps ? ids[(first + RUN + k) * lanes + lane] : 0;
    }
    asm volatile("prefetch.global.L1 [%0];" ::"l"(coded + min(cursor + 32 * (lane & 7), last)));
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      const bool active = working && first + k < steps;
      const u32 slot = state & 0xffff;
      u32 next = summary[k].z * (state >> 16) + slot;
      int symbol = 0;
      // Most steps are all zeros and need no new byte.
      if (__any_sync(WARP, active && (slot >= summary[k].z || next < LOWEST_STATE))) {
        const u32 zero_end = summary[k].z, one_end = zero_end + (summary[k].w & 0xffff);
        u32 place = (slot >= zero_end) + (slot >= one_end);
        u32 entry = place == 0 ? zero_end << 16
                  : place == 1 ? zero_end | summary[k].w << 16
                               : one_end | summary[k].w & 0xffff0000;
        if (slot >= one_end + (summary[k].w >> 16)) {
          place = __ldg(tables.shortcuts + table[k] * 256 + (slot >> 8));
          const u32* entries = tables.entries + summary[k].x;
          entry = __ldg(entries + place);
          while (slot >= (entry & 0xffff) + (entry >> 16)) entry = __ldg(entries + ++place);
        }
        next = (entry >> 16) * (state >> 16) + slot - (entry & 0xffff);
        symbol = place & 1 ? (int)(place + 1) >> 1 : -(int)(place >> 1);

        const bool one = active && next < LOWEST_STATE, two = active && next < (LOWEST_STATE >> 8);
        const bool escape = active && summary[k].x + place == summary[k].y;
        const u32 ones = __ballot_sync(WARP, one), twos = __ballot_sync(WARP, two);
        const u32 escapes = __ballot_sync(WARP, escape);
        u32 at = cursor + __popc(ones & before) + __popc(twos & before) + 2 * __popc(escapes & before);
        cursor += __popc(ones) + __popc(twos) + 2 * __popc(escapes);
        const u32 byte0 = __ldg(coded + min(at, last)), byte1 = __ldg(coded + min(at + 1, last));
        if (one) next = next << 8 | byte0;
        if (two) next = next << 8 | byte1;
        if (escape) {
          at += one + two;
          symbol = (short)(coded[min(at, last)] | coded[min(at + 1, last)] << 8);
        }
      }
      if (active) {
        state = next;
        store((first + k) * lanes + lane, symbol);
      }
    }
  }
}

// `resume` holds 33 words a tile: the lanes' states and the cursor.
extern "C" __global__ void __launch_bounds__(32)
    decode_hyper(const Tile* tiles, const u8* bytes, const uint4* summaries, const u32* entries, const u16* shortcuts,
                 int channels, const short* ids, signed char* hyper, u32* resume) {
  const Tile tile = tiles[blockIdx.x];
  const int lane = threadIdx.x, lanes = tile.lanes;
  const u8* coded = bytes + tile.start;
  u32 state = LOWEST_STATE, cursor = 4 * lanes;
  if (lane < lanes) {
    const u8* word = coded + 4 * lane;
    state = word[0] | word[1] << 8 | word[2] << 16 | (u32)word[3] << 24;
  }
  signed char* output = hyper + tile.first_cell * channels;
  decode_run(coded, tile.length - 1, cursor, state, ids + tile.first_cell * channels,
             tile.cell_rows() * tile.cell_columns() * channels / lanes, lanes, Tables{summaries, entries, shortcuts},
             [=](int index, int symbol) { output[index] = max(-127, min(127, symbol)); });
  resume[33 * blockIdx.x + lane] = state;
  if (lane == 0) resume[33 * blockIdx.x + 32] = cursor;
}

extern "C" __global__ void __launch_bounds__(32)
    decode_latents(const Tile* tiles, const u8* bytes, const uint4* summaries, const u32* entries, const u16* shortcuts,
                   int channels, short* all_values, const u32* resume, u8* faults) {
  const Tile tile = tiles[blockIdx.x];
  u32 state = resume[33 * blockIdx.x + threadIdx.x], cursor = resume[33 * blockIdx.x + 32];
  short* values = all_values + tile.first_latent * channels;
  decode_run(bytes + tile.start, tile.length - 1, cursor, state, values,
             (int)(tile.rows * tile.columns) * channels / (int)tile.lanes, tile.lanes,
             Tables{summaries, entries, shortcuts}, [=](int index, int symbol) { values[index] = symbol; });
  const bool fault = __any_sync(WARP, state != LOWEST_STATE || cursor != tile.length);
  if (threadIdx.x == 0) faults[blockIdx.x] = fault;
}

// Write symbols backwards from `cursor`.
template <typename Symbol>
__device__ inline void encode_run(u8* coded, u32& cursor, u32& state, const Symbol* symbols, const short* ids,
                                  int steps, int lanes, Tables tables, const u32* reciprocals) {
  const int lane = threadIdx.x;
  const bool working = lane < lanes;
  const u32 before = (1u << lane) - 1;
  int coming_symbol[RUN], coming_table[RUN];
#pragma unroll
  for (int k = 0; k < RUN; ++k) coming_symbol[k] = coming_table[k] = 0;

  // The first pass only loads.
  for (int top = steps - 1 + RUN; top >= 0; top -= RUN) {
    int symbol[RUN];
    u32 entry[RUN], reciprocal[RUN];
    bool escaped[RUN];
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      symbol[k] = coming_symbol[k];
      const uint4 summary = __ldg(tables.summaries + coming_table[k]);
      const u32 place = min(summary.x + (symbol[k] > 0 ? 2 * symbol[k] - 1 : -2 * symbol[k]), summary.y);
      entry[k] = __ldg(tables.entries + place);
      reciprocal[k] = __ldg(reciprocals + place);
      escaped[k] = place == summary.y;
      if (working && top - RUN - k >= 0) {
        coming_symbol[k] = symbols[(top - RUN - k) * lanes + lane];
        coming_table[k] = ids[(top - RUN - k) * lanes + lane];
      }
    }
#pragma unroll
    for (int k = 0; k < RUN; ++k) {
      const bool active = working && top - k >= 0 && top - k < steps;
      const u32 frequency = entry[k] >> 16;
      const bool one = active && state >> 16 >= frequency, two = active && state >> 24 >= frequency;
      const bool escape = active && escaped[k];
      const u32 ones = __ballot_sync(WARP, one), twos = __ballot_sync(WARP, two);
      const u32 escapes = __ballot_sync(WARP, escape);
      cursor -= __popc(ones) + __popc(twos) + 2 * __popc(escapes);
      u8* at = coded + (cursor + __popc(ones & before) + __popc(twos & before) + 2 * __popc(escapes & before));
      if (two) at[0] = state >> 8;
      if (one) at[two] = state;
      if (escape) at[one + two] = symbol[k];
      if (escape) at[one + two + 1] = symbol[k] >> 8;
      state >>= 8 * (one + two);
      u32 quotient = __umulhi(state, reciprocal[k]);  // Exact, or one too small.
      quotient += state - quotient * frequency >= frequency;
      if (active) state += quotient * (0x10000 - frequency) + (entry[k] & 0xffff);
    }
  }
}

// Each tile gets `room` bytes, enough for four a symbol, and fills them from the end.
extern "C" __global__ void __launch_bounds__(32)
    encode_tiles(const Tile* tiles, const uint4* summaries, const u32* entries, const u32* reciprocals,
                 int hyper_channels, const signed char* hyper, const short* hyper_ids, int channels,
                 const short* symbols, const short* ids, int room, u8* bytes, int* starts) {
  const Tile tile = tiles[blockIdx.x];
  const int lane = threadIdx.x, lanes = tile.lanes;
  const Tables tables{summaries, entries, nullptr};
  u8* coded = bytes + (i64)blockIdx.x * room;
  u32 state = LOWEST_STATE, cursor = room;
  const i64 first = tile.first_latent * channels, first_hyper = tile.first_cell * hyper_channels;
  encode_run(coded, cursor, state, symbols + first, ids + first, (int)(tile.rows * tile.columns) * channels / lanes,
             lanes, tables, reciprocals);
  encode_run(coded, cursor, state, hyper + first_hyper, hyper_ids + first_hyper,
             tile.cell_rows() * tile.cell_columns() * hyper_channels / lanes, lanes, tables, reciprocals);
  cursor -= 4 * lanes;
  if (lane < lanes)
    for (int k = 0; k < 4; ++k) coded[cursor + 4 * lane + k] = state >> 8 * k;
  if (lane == 0) starts[blockIdx.x] = cursor;
}

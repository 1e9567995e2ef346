// Interleaved rANS: one block a tile. rans.py writes the same bytes.
// Only the chain of a lane's states is serial, so the whole block looks tables up before it and packs bytes after it.

constexpr int CHAIN = 16, ENCODE_WARPS = 16;

// A symbol's `work` is its table entry, and the reciprocal of its frequency with the lowest bit set for an escape.
// The entry is replaced by the state's low bytes, and how many bits of them are shifted out.
__device__ inline void encode_step(u32& state, uint2 work, u32& shifted_out) {
  const u32 frequency = work.x >> 16;
  const u32 bits = state >> 24 >= frequency ? 16 : state >> 16 >= frequency ? 8 : 0;
  shifted_out = (state & 0xffff) | bits << 16;
  state >>= bits;
  const u32 estimate = __umulhi(state, work.y & ~1), rest = state - estimate * frequency;  // At most two too small.
  const u32 quotient = estimate + (rest >= frequency) + (rest >= 2 * frequency);
  state += quotient * (0x10000 - frequency) + (work.x & 0xffff);
}

template <int LANES>
__device__ inline u32 encode_lane(uint2* work, int count, int lanes) {
  const int stride = LANES ? LANES : lanes;
  int steps = count / stride;
  u32 state = LOWEST_STATE;
  work += count - stride + threadIdx.x;
  for (; steps % CHAIN; --steps, work -= stride) encode_step(state, *work, work->x);
  if (!steps) return state;
  uint2 now[CHAIN], coming[CHAIN];
#pragma unroll
  for (int k = 0; k < CHAIN; ++k) coming[k] = work[-k * stride];
  for (; steps; steps -= CHAIN, work -= CHAIN * stride) {
    const uint2* ahead = steps > CHAIN ? work - CHAIN * stride : work;
#pragma unroll
    for (int k = 0; k < CHAIN; ++k) now[k] = coming[k], coming[k] = ahead[-k * stride];
#pragma unroll
    for (int k = 0; k < CHAIN; ++k) encode_step(state, now[k], work[-k * stride].x);
  }
  return state;
}

// A tile's `room` in `all_work` and in `bytes` is enough for its symbols, and for four bytes each and the states.
extern "C" __global__ void __launch_bounds__(32 * ENCODE_WARPS)
    encode_tiles(const Tile* tiles, const uint4* summaries, const u32* entries, const u32* reciprocals,
                 int hyper_channels, const signed char* hyper, const short* hyper_ids, int channels,
                 const short* symbols, const short* ids, int room, uint2* all_work, u8* bytes, int* lengths) {
  __shared__ u32 warp_bytes[ENCODE_WARPS];
  const Tile tile = tiles[blockIdx.x];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, lanes = tile.lanes;
  const int hypers = tile.cell_rows() * tile.cell_columns() * hyper_channels;
  const int count = hypers + tile.rows * tile.columns * channels;
  uint2* work = all_work + (i64)blockIdx.x * room;
  u8* coded = bytes + (i64)blockIdx.x * room * 4;
  hyper += tile.first_cell * hyper_channels, hyper_ids += tile.first_cell * hyper_channels;
  symbols += tile.first_latent * channels, ids += tile.first_latent * channels;
  auto symbol_at = [&](int index) -> int { return index < hypers ? __ldg(hyper + index) : __ldg(symbols + index - hypers); };

#pragma unroll 8
  for (int index = threadIdx.x; index < count; index += 32 * ENCODE_WARPS) {
    const int symbol = symbol_at(index);
    const uint4 summary = __ldg(summaries + __ldg(index < hypers ? hyper_ids + index : ids + index - hypers));
    const u32 place = min(summary.x + (symbol > 0 ? 2 * symbol - 1 : -2 * symbol), summary.y);
    work[index] = make_uint2(__ldg(entries + place), __ldg(reciprocals + place) & ~1 | place == summary.y);
  }
  __syncthreads();

  if (threadIdx.x < lanes) {
    const u32 state = lanes == 32 ? encode_lane<32>(work, count, 32) : encode_lane<0>(work, count, lanes);
    for (int k = 0; k < 4; ++k) coded[4 * lane + k] = state >> 8 * k;
  }
  __syncthreads();

  const int share = (count / 32 + ENCODE_WARPS - 1) / ENCODE_WARPS * 32;
  const int first = warp * share + lane, end = min(count, (warp + 1) * share);
  u32 total = 0;
#pragma unroll 8
  for (int index = first; index < end; index += 32) total += (work[index].x >> 19) + 2 * (work[index].y & 1);
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(WARP, total, distance);
  warp_bytes[warp] = total;
  __syncthreads();

  u32 cursor = 4 * lanes;
  for (int earlier = 0; earlier < warp; ++earlier) cursor += warp_bytes[earlier];
  const u32 before = (1u << lane) - 1;
  uint2 coming = first < end ? work[first] : uint2{};
  for (int index = first; index < end; index += 32) {
    const uint2 done = coming;
    if (index + 32 < end) coming = work[index + 32];
    const bool one = done.x >> 19 >= 1, two = done.x >> 19 == 2, escape = done.y & 1;
    const u32 ones = __ballot_sync(WARP, one), twos = __ballot_sync(WARP, two), escapes = __ballot_sync(WARP, escape);
    u8* at = coded + (cursor + __popc(ones & before) + __popc(twos & before) + 2 * __popc(escapes & before));
    cursor += __popc(ones) + __popc(twos) + 2 * __popc(escapes);
    if (two) *at++ = done.x >> 8;
    if (one) *at++ = done.x;
    if (escape) at[0] = symbol_at(index), at[1] = symbol_at(index) >> 8;
  }
  if (threadIdx.x == 32 * ENCODE_WARPS - 1) lengths[blockIdx.x] = cursor;
}

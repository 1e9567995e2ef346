// Interleaved rANS: one block a tile. rans.py writes the same bytes.
// Only the chain of a lane's states is serial, so the whole block lists the coded symbols before it and packs bytes after it.

constexpr int CHAIN = 16, FETCHED = 8, ENCODE_WARPS = ENCODE_THREADS / 32;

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
  int steps = (count - (int)threadIdx.x + stride - 1) / stride;
  u32 state = LOWEST_STATE;
  work += (steps - 1) * stride + threadIdx.x;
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

// A tile's `room`, in `all_work` and `all_listed`, is enough for its symbols, and in `bytes` for four bytes each and the
// states. `skips` has the first coded table of each of a tile's two passes, and is null if there is one pass.
extern "C" __global__ void __launch_bounds__(ENCODE_THREADS)
    encode_tiles(const Tile* tiles, const int* starts, const u32* entries, const u32* reciprocals,
                 int hyper_channels, const signed char* hyper, const short* hyper_tables, int channels,
                 const short* symbols, const short* tables, const int* skips, int room, uint2* all_work,
                 short* all_listed, u8* bytes, int* lengths) {
  __shared__ u32 warp_bytes[ENCODE_WARPS];
  const Tile tile = tiles[blockIdx.x];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5, prefix = skips ? PREFIX_BYTES : 0;
  uint2* work = all_work + (i64)blockIdx.x * room;
  short* listed = all_listed + (i64)blockIdx.x * room;
  u8* coded = bytes + (i64)blockIdx.x * room * 4;
  auto work_for = [&](int symbol, int table) {
    const int escape = __ldg(starts + table + 1) - 1;
    const int place = min(__ldg(starts + table) + (symbol > 0 ? 2 * symbol - 1 : -2 * symbol), escape);
    return make_uint2(__ldg(entries + place), __ldg(reciprocals + place) & ~1 | place == escape);
  };
  auto add = [&](int index, int symbol, uint2 made) {
    work[index] = made;
    if (made.y & 1) listed[index] = symbol;
  };

  const int hyper_count = tile.cell_rows() * tile.cell_columns() * hyper_channels;
  const i64 first_place = tile.first_latent * channels;
  int count = hyper_count;
  hyper += tile.first_cell * hyper_channels, hyper_tables += tile.first_cell * hyper_channels;
  for (int n = threadIdx.x; n < count; n += ENCODE_THREADS) add(n, hyper[n], work_for(hyper[n], hyper_tables[n]));
  for (int number = 0; number < (skips ? 2 : 1); ++number) {
    const Pass pass(tile, skips ? number : ALL_LATENTS);
    const int first_coded_table = skips ? skips[2 * blockIdx.x + number] : 0;
    if (skips && threadIdx.x == 0) coded[number] = first_coded_table;
    for (int first = 0; first < pass.latents * (channels / GROUP); first += ENCODE_THREADS) {
      Group group;
      group.load(tables, pass, channels, first + threadIdx.x);
      u32 left = group.coded(first_coded_table);
      int added, at = count + sum_before<ENCODE_THREADS>(__popc(left), added);
      for (; left; left &= left - 1) work[at++].x = group.place - first_place + __ffs(left) - 1;
      count += added;
      __syncthreads();
    }
  }
  // So far `work` has only the latents' places. Each entry takes three loads in turn, so a thread fetches several at once.
  symbols += first_place, tables += first_place;
  for (int first = hyper_count + threadIdx.x; first < count; first += FETCHED * ENCODE_THREADS) {
    u32 places[FETCHED];
    short found[FETCHED];
    uint2 made[FETCHED];
#pragma unroll
    for (int k = 0; k < FETCHED; ++k) places[k] = first + k * ENCODE_THREADS < count ? work[first + k * ENCODE_THREADS].x : 0;
#pragma unroll
    for (int k = 0; k < FETCHED; ++k) made[k] = work_for(found[k] = __ldg(symbols + places[k]), __ldg(tables + places[k]));
#pragma unroll
    for (int k = 0; k < FETCHED; ++k)
      if (first + k * ENCODE_THREADS < count) add(first + k * ENCODE_THREADS, found[k], made[k]);
  }
  __syncthreads();
  if (threadIdx.x < 32) work[count + lane] = make_uint2(0, 0);  // The last warp that packs bytes finds none here.

  const int lanes = max((int)tile.lanes, skips ? min((count + LANE_SYMBOLS - 1) / LANE_SYMBOLS, 32) : 0);
  if (skips && threadIdx.x == 0) coded[PREFIX_BYTES - 1] = lanes;
  if (threadIdx.x < lanes) {
    const u32 state = lanes == 32 ? encode_lane<32>(work, count, 32) : encode_lane<0>(work, count, lanes);
    for (int k = 0; k < 4; ++k) coded[prefix + 4 * lane + k] = state >> 8 * k;
  }
  __syncthreads();

  count = (count + 31) / 32 * 32;
  const int share = (count / 32 + ENCODE_WARPS - 1) / ENCODE_WARPS * 32;
  const int first = warp * share + lane, end = min(count, (warp + 1) * share);
  u32 total = 0;
#pragma unroll 8
  for (int index = first; index < end; index += 32) total += (work[index].x >> 19) + 2 * (work[index].y & 1);
  for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(WARP, total, distance);
  warp_bytes[warp] = total;
  __syncthreads();

  u32 cursor = prefix + 4 * lanes;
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
    if (escape) at[0] = listed[index], at[1] = listed[index] >> 8;
  }
  if (threadIdx.x == ENCODE_THREADS - 1) lengths[blockIdx.x] = cursor;
}

// A pass over a tile's latents, and listing the symbols of it that are coded.

// The latents whose row and column add up to `parity`, or ALL_LATENTS, in the order of the stream.
struct Pass {
  i64 first;
  int parity, columns, latents;

  __device__ Pass(const Tile& tile, int parity) : first(tile.first_latent), parity(parity), columns(tile.columns) {
    const int all = tile.rows * tile.columns;
    latents = parity == ALL_LATENTS ? all : (all + 1 - parity) / 2;
  }

  // The tile's cells, taken as latents.
  __device__ Pass(const Tile& tile)
      : first(tile.first_cell), parity(ALL_LATENTS), columns(0), latents(tile.cell_rows() * tile.cell_columns()) {}

  __device__ i64 latent(int number) const {
    if (parity == ALL_LATENTS) return first + number;
    return first + 2 * number + (columns & 1 ? parity : (2 * number / columns + parity) & 1);
  }
};

// A thread lists this many neighbouring channels of one latent at a time.
constexpr int GROUP = 32;

struct Group {
  u32 words[GROUP / 2];
  i64 place;  // of its first value, or -1 past the end of the pass

  __device__ void load(const short* values, const Pass& pass, int channels, int number) {
    const int groups = channels / GROUP, latent = number / groups;
    place = latent < pass.latents ? pass.latent(latent) * channels + (number - latent * groups) * GROUP : -1;
#pragma unroll
    for (int n = 0; n < GROUP / 8; ++n) {
      const uint4 part = place < 0 ? make_uint4(~0u, ~0u, ~0u, ~0u) : __ldcg((const uint4*)(values + place) + n);
      words[4 * n] = part.x, words[4 * n + 1] = part.y, words[4 * n + 2] = part.z, words[4 * n + 3] = part.w;
    }
  }

  // When it holds table numbers: a bit for each symbol that is coded.
  __device__ u32 coded(int first_coded_table) const {
    u32 mask = 0;
#pragma unroll
    for (int n = 0; n < GROUP; ++n) mask |= (u32)(half_of(words, n) >= first_coded_table) << n;
    return mask;
  }
};

// The sum of `count` over the block's earlier threads, and over all. Two calls need a barrier between them.
template <int THREADS>
__device__ inline int sum_before(int count, int& total) {
  __shared__ int warp_sums[THREADS / 32];
  const int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  int sum = count;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(WARP, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int other = 0; other < THREADS / 32; ++other) {
    total += warp_sums[other];
    if (other < warp) sum += warp_sums[other];
  }
  return sum - count;
}

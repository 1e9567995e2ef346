// The context network's input for each latent of the second pass: its features, its neighbours' activity and their signs.

__device__ inline void load_symbols(const short* symbols, i64 latent, int channels, int first, u32 (&words)[8]) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const uint4 part = latent < 0 ? make_uint4(0, 0, 0, 0) : __ldg((const uint4*)(symbols + latent * channels + first) + n);
    words[4 * n] = part.x, words[4 * n + 1] = part.y, words[4 * n + 2] = part.z, words[4 * n + 3] = part.w;
  }
}

// Threads (x, y) make the block's row y. Each takes 16 channels of all four neighbours, and 16 features at a time.
extern "C" __global__ void context_rows(const Tile* tiles, const int* cell_tiles, int positions, const uint4* features,
                                        int feature_count, const short* symbols, int channels, const u8* activity,
                                        uint4* rows, int row_stride) {
  const int position = blockIdx.x * blockDim.y + threadIdx.y;
  const Place place(tiles, cell_tiles, position, positions, SECOND_PASS_DENSITY);
  const int latent = place.latent();
  if (latent < 0) return;
  uint4* row = rows + (i64)position * (row_stride / 16);
  features += (16 * place.tile->first_cell + place.row * place.columns + place.column) * (feature_count / 16);
  for (int part = threadIdx.x; part < feature_count / 16; part += blockDim.x) row[part] = __ldg(features + part);
  row += feature_count / 16;

  // A neighbour past the tile's edge is replaced by the opposite one, if there is one.
  const int columns = place.tile->columns, first = 16 * threadIdx.x;
  const int up = place.row > 0 ? latent - columns : -1, down = place.row + 1 < place.tile->rows ? latent + columns : -1;
  const int left = place.column > 0 ? latent - 1 : -1, right = place.column + 1 < columns ? latent + 1 : -1;
  const int neighbours[4] = {up < 0 ? down : up, down < 0 ? up : down, left < 0 ? right : left, right < 0 ? left : right};
  int totals[16] = {};
#pragma unroll
  for (int side = 0; side < 4; ++side) {
    u32 words[8];
    load_symbols(symbols, neighbours[side], channels, first, words);
#pragma unroll
    for (int n = 0; n < 16; ++n) totals[n] += abs(half_of(words, n));
    if (first < channels - SIGNED_CHANNELS) continue;
    u32 levels[4] = {};
#pragma unroll
    for (int n = 0; n < 16; ++n) levels[n / 4] |= min(max(128 + SIGNED_FACTOR * half_of(words, n), 0), 255) << n % 4 * 8;
    row[(first + (side + 1) * SIGNED_CHANNELS) / 16] = make_uint4(levels[0], levels[1], levels[2], levels[3]);
  }
  u32 levels[4] = {};
#pragma unroll
  for (int n = 0; n < 16; ++n) levels[n / 4] |= __ldg(activity + min(totals[n], 255)) << n % 4 * 8;
  row[threadIdx.x] = make_uint4(levels[0], levels[1], levels[2], levels[3]);
}

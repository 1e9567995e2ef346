// Replaces the symbols of the tiles that are on the trellis with their levels, as trellis.py does.
// The blocks (x, *) share tile x, and a thread takes a latent.
extern "C" __global__ void follow_trellis(const Tile* tiles, const u8* bytes, int octets, uint4* values, u8* on_trellis) {
  const Tile& tile = tiles[blockIdx.x];
  const bool is_on = bytes[tile.start + PREFIX_BYTES - 1] & ON_TRELLIS;
  if (blockIdx.y == 0 && threadIdx.x == 0) on_trellis[blockIdx.x] = is_on;
  if (!is_on) return;
  for (int latent = blockIdx.y * blockDim.x + threadIdx.x; latent < tile.rows * tile.columns; latent += gridDim.y * blockDim.x) {
    uint4* own = values + (tile.first_latent + latent) * octets;
    int state = 0;
#pragma unroll 4
    for (int octet = 0; octet < octets; ++octet) {
      const uint4 loaded = own[octet];
      const u32 symbols[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      const bool is_empty = !(loaded.x | loaded.y | loaded.z | loaded.w);
      if (is_empty && !state) continue;
      u32 levels[4] = {};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int symbol = half_of(symbols, n), offset = state & 1 ? TRELLIS_ODD_OFFSET : TRELLIS_EVEN_OFFSET;
        const int level = symbol ? min(TRELLIS_SPACING * abs(symbol) + offset, LARGEST_LEVEL) : 0;
        levels[n / 2] |= (u32)(u16)(symbol < 0 ? -level : level) << n % 2 * 16;
        state = (state ^ (state & 1) * TRELLIS_FEEDBACK ^ (symbol & 1) * TRELLIS_PARITY_TAPS) >> 1;
      }
      if (!is_empty) store_words<4>(own + octet, levels);
    }
  }
}

// Filling the encoder's fixed windows. Edges are repeated as far as the next whole unit.

// Block (x, y) is one 8x8 square of the window, and a thread is one of its 192 values.
extern "C" __global__ void fill_blocks(const u8* image, int sample_bytes, int width, int bands, int top, int left,
                                       int rows, int columns, int first_band, int band_step, int low0, int high0,
                                       int low1, int high1, int low2, int high2, float log_step, float vision,
                                       f16* blocks, f16* inside, f16* log_step_input, f16* vision_input) {
  const bool within = blockIdx.y / 2 * 16 < rows && blockIdx.x / 2 * 16 < columns;
  const int channel = threadIdx.x % 3;
  float value = 0;
  if (within) {
    const i64 row = top + min((int)(8 * blockIdx.y + threadIdx.x / 24), rows - 1);
    const int column = left + min((int)(8 * blockIdx.x + threadIdx.x / 3 % 8), columns - 1);
    const i64 place = (row * width + column) * bands + first_band + channel * band_step;
    const int sample = sample_bytes == 2 ? ((const u16*)image)[place] : image[place];
    const int low = channel == 0 ? low0 : channel == 1 ? low1 : low2;
    const int high = channel == 0 ? high0 : channel == 1 ? high1 : high2;
    value = (float)(sample - low) / max(high - low, 1) - 0.5f;
  }
  blocks[(blockIdx.y * gridDim.x + blockIdx.x) * 192 + threadIdx.x] = bounded_f16(value);
  if (threadIdx.x || (blockIdx.x | blockIdx.y) & 1) return;
  inside[blockIdx.y / 2 * (gridDim.x / 2) + blockIdx.x / 2] = bounded_f16(within);
  if (blockIdx.x + blockIdx.y == 0) *log_step_input = bounded_f16(log_step), *vision_input = bounded_f16(vision);
}

// Along one axis of a window, which holds `count` latents in tiles of `side`, a tile every `pitch`.
struct WindowPlace {
  int tile, inner, length;  // `inner` counts from the tile's start

  __device__ WindowPlace(int position, int count, int side, int pitch)
      : tile(position / pitch), inner(position % pitch), length(min(side, count - tile * side)) {}
  __device__ bool within() const { return (inner & ~3) < length; }
};

// Block (x, y) is one latent of the window, and a thread is eight of its channels.
extern "C" __global__ void fill_latents(const uint4* latents, int row_stride, int rows, int columns, int side, int pitch,
                                        float log_step, float vision, uint4* features, f16* inside, f16* log_step_input,
                                        f16* vision_input) {
  const WindowPlace y(blockIdx.y, rows, side, pitch), x(blockIdx.x, columns, side, pitch);
  const bool within = y.within() && x.within();
  const i64 source = (i64)(y.tile * side + min(y.inner, y.length - 1)) * row_stride + x.tile * side + min(x.inner, x.length - 1);
  const int target = blockIdx.y * gridDim.x + blockIdx.x;
  features[target * blockDim.x + threadIdx.x] = within ? latents[source * blockDim.x + threadIdx.x] : uint4{};
  if (threadIdx.x) return;
  inside[target] = bounded_f16(within);
  if (target == 0) *log_step_input = bounded_f16(log_step), *vision_input = bounded_f16(vision);
}

// Block (x, y) is one cell of the window. Each tile's cells go end to end, in room enough for a whole tile's.
extern "C" __global__ void take_cells(const f16* window, int channels, int rows, int columns, int side, int pitch,
                                      int tiles_across, f16* cells) {
  const WindowPlace y(4 * blockIdx.y, rows, side, pitch), x(4 * blockIdx.x, columns, side, pitch);
  if (!y.within() || !x.within()) return;
  const int cell = (y.tile * tiles_across + x.tile) * (side * side / 16) + y.inner / 4 * ((x.length + 3) / 4) + x.inner / 4;
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x)
    cells[cell * channels + channel] = window[(blockIdx.y * gridDim.x + blockIdx.x) * channels + channel];
}

struct TileSource {
  Tile tile;
  const u8* latents;
  i64 row_bytes;
  const f16* cells;
};

// Block (x, y) copies row x of tile y's latents to the tiles' buffer, and rounds a share of its cells.
extern "C" __global__ void join_tiles(const TileSource* sources, int channels, int hyper_channels, uint4* latents,
                                      signed char* hyper) {
  const TileSource& source = sources[blockIdx.y];
  const Tile& tile = source.tile;
  const int parts = blockIdx.x < tile.rows ? tile.columns * channels / 8 : 0;
  const uint4* row = (const uint4*)(source.latents + blockIdx.x * source.row_bytes);
  latents += (tile.first_latent + blockIdx.x * tile.columns) * (channels / 8);
  for (int part = threadIdx.x; part < parts; part += blockDim.x) latents[part] = row[part];
  const int values = tile.cell_rows() * tile.cell_columns() * hyper_channels;
  for (int n = blockIdx.x * blockDim.x + threadIdx.x; n < values; n += gridDim.x * blockDim.x)
    hyper[tile.first_cell * hyper_channels + n] = (int)fminf(fmaxf(rintf(widen(source.cells[n])), -127), 127);
}

// Moving between images and the canvas. Block (x, y) handles the page's row x of piece y.

// Dequantize into a page that starts as zeros. A thread takes eight channels of every (blockDim.y)th latent.
extern "C" __global__ void gather(const Tile* __restrict__ tiles, const Piece* __restrict__ pieces,
                                  const uint4* __restrict__ symbols, const uint4* __restrict__ means,
                                  const float* __restrict__ channel_steps, int page_top, int page_columns,
                                  uint4* __restrict__ latents, f16* __restrict__ inside) {
  const Piece& piece = pieces[blockIdx.y];
  const int row = page_top + (int)blockIdx.x - (int)piece.canvas_top;
  if (row < 0 || row >= piece.rows) return;
  const int octets = blockDim.x, octet = threadIdx.x, side = piece.tile_side;
  const int plane_row = piece.top + row, left = piece.left, columns = piece.columns;
  const Tile* tile_row = tiles + piece.first_tile + plane_row / side * piece.tiles_across;
  const i64 first_target = (i64)blockIdx.x * page_columns + piece.canvas_left;
  float steps[8];
#pragma unroll
  for (int n = 0; n < 8; ++n)
    steps[n] = exp2f(channel_steps[8 * octet + n] + channel_steps[8 * (octets + octet) + n] * (tile_row->step / 256.0f));

  for (int column = threadIdx.y; column < columns; column += blockDim.y) {
    const Tile& tile = tile_row[(left + column) / side];
    const i64 source = (tile.first_latent + plane_row % side * tile.columns + (left + column) % side) * octets + octet;
    const uint4 symbol = symbols[source], mean = means[source];
    auto pair = [&](u32 symbol_pair, u32 mean_pair, int n) {
      return bounded_f16((short)symbol_pair * steps[n] + widen(mean_pair)) |
             bounded_f16((short)(symbol_pair >> 16) * steps[n + 1] + widen(mean_pair >> 16)) << 16;
    };
    latents[(first_target + column) * octets + octet] = make_uint4(
        pair(symbol.x, mean.x, 0), pair(symbol.y, mean.y, 2), pair(symbol.z, mean.z, 4), pair(symbol.w, mean.w, 6));
    if (octet == 0) inside[first_target + column] = bounded_f16(1.0f);
  }
}

// Write the pixels to keep. A thread takes one sample of a row, for the 16 pixel rows of a row of latents.
extern "C" __global__ void scatter(const Piece* __restrict__ pieces, const f16* __restrict__ blocks, int page_top,
                                   int page_columns, int keep_from, u8* __restrict__ output) {
  const Piece& piece = pieces[blockIdx.y];
  const int canvas_row = keep_from + blockIdx.x;
  const int first_row = 16 * (canvas_row - (int)piece.canvas_top) - (int)piece.keep_top, height = piece.keep_height;
  if (first_row <= -16 || first_row >= height) return;
  const int bands = piece.bands, samples = piece.keep_width * bands, left = 16 * piece.canvas_left + piece.keep_left;
  const bool wide = piece.sample_bytes == 2;
  const i64 stride = piece.output_width * piece.output_bands;
  const int block_row = 2 * page_columns * 192;
  blocks += (i64)2 * (canvas_row - page_top) * block_row;
  output += piece.output_start;

  for (int sample = threadIdx.x; sample < samples; sample += blockDim.x) {
    const int column = bands == 3 ? sample / 3 : sample, band = sample - column * bands, x = left + column;
    const f16* source = blocks + (x >> 3) * 192 + (x & 7) * 3 + band;
    const int low = piece.ranges[2 * band];
    const float span = piece.ranges[2 * band + 1] - low;
    const i64 first_target = first_row * stride + column * piece.output_bands + band;
    float values[16];
#pragma unroll
    for (int y = 0; y < 16; ++y) {
      const f16* at = source + (y >> 3) * block_row + (y & 7) * 24;
      values[y] = bands == 3 ? widen(at[0]) : (widen(at[0]) + widen(at[1]) + widen(at[2])) / 3;
    }
#pragma unroll
    for (int y = 0; y < 16; ++y) {
      if ((u32)(first_row + y) >= height) continue;
      const int level = low + (int)(fminf(fmaxf(values[y] + 0.5f, 0.0f), 1.0f) * span + 0.5f);
      if (wide) {
        ((u16*)output)[first_target + y * stride] = level;
      } else {
        output[first_target + y * stride] = level;
      }
    }
  }
}

// Moving between images and the canvas. In gather and scatter, the blocks (*, y) share piece y's rows on the sheet.

// Dequantize into a sheet that starts as zeros. A thread takes eight channels of every (blockDim.y)th latent.
extern "C" __global__ void gather(const Tile* __restrict__ tiles, const Piece* __restrict__ pieces,
                                  const uint4* __restrict__ symbols, int mean_channels, const f16* __restrict__ means,
                                  const f16* __restrict__ gains, const u8* __restrict__ on_trellis,
                                  const float* __restrict__ channel_steps,
                                  const float* __restrict__ vision_marks, int sheet_top, int sheet_rows, int sheet_columns,
                                  uint4* __restrict__ latents, f16* __restrict__ inside) {
  const Piece& piece = pieces[blockIdx.y];
  const int above = sheet_top - (int)piece.canvas_top, end_row = min((int)piece.rows, above + sheet_rows);
  int row = max(above, 0) + blockIdx.x;
  if (row >= end_row) return;
  const int octets = blockDim.x, octet = threadIdx.x, side = piece.tile_side, left = piece.left, columns = piece.columns;
  tiles += piece.first_tile;
  float steps[8], marks[8];
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    marks[n] = vision_marks[8 * octet + n] * (int)tiles->tune;
    steps[n] = exp2f(channel_log_step(channel_steps, 8 * octets, 8 * octet + n, tiles->step, tiles->tune));
  }

  for (int column = threadIdx.y;; column += blockDim.y) {
    for (; column >= columns; column -= columns) row += gridDim.x;
    if (row >= end_row) return;
    const int plane_row = piece.top + row;
    const int number = plane_row / side * piece.tiles_across + (left + column) / side;
    const Tile& tile = tiles[number];
    const i64 latent = tile.first_latent + plane_row % side * tile.columns + (left + column) % side;
    const i64 place = mean_place(latent, 8 * octet, 8 * octets, mean_channels);
    const uint4 symbol = symbols[latent * octets + octet], mean = place < 0 ? make_uint4(0, 0, 0, 0) : *(const uint4*)(means + place);
    const float gain = exp2f(log_gain(gains, latent, 8 * octet)) * (on_trellis && on_trellis[piece.first_tile + number] ? 1.0f / PARTS : 1.0f);
    auto pair = [&](u32 symbol_pair, u32 mean_pair, int n) {
      return bounded_f16((short)symbol_pair * gain * steps[n] + widen(mean_pair) + marks[n]) |
             bounded_f16((short)(symbol_pair >> 16) * gain * steps[n + 1] + widen(mean_pair >> 16) + marks[n + 1]) << 16;
    };
    const i64 target = (i64)(row - above) * sheet_columns + piece.canvas_left + column;
    latents[target * octets + octet] = make_uint4(
        pair(symbol.x, mean.x, 0), pair(symbol.y, mean.y, 2), pair(symbol.z, mean.z, 4), pair(symbol.w, mean.w, 6));
    if (octet == 0) inside[target] = bounded_f16(1.0f);
  }
}

// Moves each latent's channels to its 2x2 finer places. A row of those takes `parts` of 16 bytes, and a thread moves one.
// Gutters become zero.
extern "C" __global__ void unfold(const uint4* __restrict__ folded, const f16* __restrict__ inside, int columns, int parts,
                                  uint4* __restrict__ features) {
  const int place = blockIdx.x * blockDim.x + threadIdx.x, pair = place / parts;
  if (pair >= 2 * columns) return;
  const i64 row = (i64)blockIdx.y * 2 * columns * parts;
  const uint4 part = folded[row + place];
  features[row + (pair % 2 * columns + pair / 2) * parts + place % parts] = inside[blockIdx.y * columns + pair / 2] ? part : uint4{};
}

// A warp takes one latent's 2x2 finer places.
extern "C" __global__ void clear_gutters(const f16* __restrict__ inside, int columns, int parts, uint4* __restrict__ features) {
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (column >= columns || inside[blockIdx.y * columns + column]) return;
  features += ((i64)blockIdx.y * 2 * columns + column) * parts;
  for (int part = threadIdx.x & 31; part < parts; part += 32) features[part] = features[columns * parts + part] = uint4{};
}

__device__ inline int sample_of(float value, int low, float span) {
  return low + (int)(fminf(fmaxf(value + 0.5f, 0.0f), 1.0f) * span + 0.5f);
}

// Write the pixels to keep of one row of latents. A thread takes one sample of a row, for its 16 pixel rows.
__device__ inline void scatter_row(const Piece& piece, int canvas_row, const f16* __restrict__ blocks, int sheet_top,
                                   int sheet_columns, u8* __restrict__ output) {
  const int first_row = 16 * (canvas_row - (int)piece.canvas_top) - (int)piece.keep_top, height = piece.keep_height;
  if (first_row <= -16 || first_row >= height) return;
  const int bands = piece.bands, samples = piece.keep_width * bands, left = 16 * piece.canvas_left + piece.keep_left;
  const bool wide = piece.sample_bytes == 2;
  const i64 stride = piece.output_width * piece.output_bands;
  const int block_row = 2 * sheet_columns * 192;
  blocks += (i64)2 * (canvas_row - sheet_top) * block_row;
  output += piece.output_start;

  // Whole rows of blocks, of 8-bit RGB and nothing else, are the usual case. A thread takes one, in a few wide accesses.
  if (!wide && bands == 3 && piece.output_bands == 3 && ((left | samples | stride | piece.output_start) & 7) == 0 &&
      (i64)blocks % 16 == 0) {
    const int lows[3] = {(int)piece.low0, (int)piece.low1, (int)piece.low2};
    const float spans[3] = {(float)(piece.high0 - piece.low0), (float)(piece.high1 - piece.low1), (float)(piece.high2 - piece.low2)};
    for (int part = threadIdx.x; part < samples / 24 * 16; part += blockDim.x) {
      const int y = part & 15, block = part >> 4;
      if ((u32)(first_row + y) >= height) continue;
      const uint4* source = (const uint4*)(blocks + (y >> 3) * block_row + (left / 8 + block) * 192 + (y & 7) * 24);
      uint2* target = (uint2*)(output + (first_row + y) * stride + 24 * block);
#pragma unroll
      for (int third = 0; third < 3; ++third) {
        const uint4 halves = source[third];
        const u32 words[4] = {halves.x, halves.y, halves.z, halves.w};
        u32 levels[2] = {};
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int band = (8 * third + n) % 3;
          levels[n / 4] |= sample_of(widen(half_of(words, n)), lows[band], spans[band]) << n % 4 * 8;
        }
        target[third] = make_uint2(levels[0], levels[1]);
      }
    }
    return;
  }

  for (int sample = threadIdx.x; sample < samples; sample += blockDim.x) {
    const int column = bands == 3 ? sample / 3 : sample, band = sample - column * bands, x = left + column;
    const f16* source = blocks + (x >> 3) * 192 + (x & 7) * 3 + band;
    const int low = (&piece.low0)[2 * band];
    const float span = (&piece.high0)[2 * band] - low;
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
      const int level = sample_of(values[y], low, span);
      if (wide) {
        ((u16*)output)[first_target + y * stride] = level;
      } else {
        output[first_target + y * stride] = level;
      }
    }
  }
}

extern "C" __global__ void scatter(const Piece* __restrict__ pieces, const f16* __restrict__ blocks, int sheet_top,
                                   int sheet_columns, int keep_from, int keep_to, u8* __restrict__ output) {
  const Piece& piece = pieces[blockIdx.y];
  const int end = min(keep_to, (int)(piece.canvas_top + piece.rows));
  for (int row = max(keep_from, (int)piece.canvas_top) + blockIdx.x; row < end; row += gridDim.x)
    scatter_row(piece, row, blocks, sheet_top, sheet_columns, output);
}

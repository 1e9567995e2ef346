// One layer of the integer scale network on tensor cores, for all tiles at once, each zero-padded alone.
// A warp computes 32 positions by 64 outputs. gpu.py orders the weights so that every load is contiguous and
// each thread ends up with 16 neighbouring outputs.

#define MMA_8X8X16(type, c0, c1, a, b)                                                                  \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
      : "+r"(c0), "+r"(c1)                                                                              \
      : "r"(a), "r"(b))
#if __CUDA_ARCH__ >= 800 && !defined(SMALL_MMA)
#define MMA(type)                                                                                                     \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                                                \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#else
#define MMA(type)                        \
  MMA_8X8X16(type, c[0], c[1], a0, b0); \
  MMA_8X8X16(type, c[2], c[3], a1, b0); \
  MMA_8X8X16(type, c[0], c[1], a2, b1); \
  MMA_8X8X16(type, c[2], c[3], a3, b1)
#endif

template <bool SIGNED>
__device__ inline void multiply_add(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  if (SIGNED) {
    MMA("s8");
  } else {
    MMA("u8");
  }
}

struct LayerShape {
  int positions, level, inputs, outputs, size;  // A cell has 2^level positions a side.
};

// Where a position lies. One past the end has no rows, so nothing is read or written for it.
struct Place {
  const Tile* tile;
  int row, column, rows, columns;

  __device__ void find(const Tile* tiles, const int* cell_tiles, int position, LayerShape shape) {
    const bool real = position < shape.positions;
    tile = tiles + (real ? cell_tiles[position >> 2 * shape.level] : 0);
    rows = real ? tile->cell_rows() << shape.level : 0;
    columns = tile->cell_columns() << shape.level;
    const int inner = position - (int)(tile->first_cell << 2 * shape.level);
    row = inner / columns;
    column = inner - row * columns;
  }
};

// Calls finish(place, first output, 16 fixed-point values) for each of this thread's four positions.
template <bool SIGNED, typename Finish>
__device__ inline void convolve(const Tile* tiles, const int* cell_tiles, const u8* __restrict__ input,
                                const uint4* __restrict__ weights, const int* __restrict__ multipliers,
                                const longlong2* __restrict__ offsets, LayerShape shape, Finish finish) {
  const int lane = threadIdx.x & 31, quarter = lane & 3, output_blocks = shape.outputs / 64;
  const int output_block = blockIdx.x % output_blocks;
  const int first_position = blockIdx.x / output_blocks * blockDim.x + (threadIdx.x & ~31) + (lane >> 2);
  Place places[4];
#pragma unroll
  for (int p = 0; p < 4; ++p) places[p].find(tiles, cell_tiles, first_position + 8 * p, shape);

  int sums[2][8][4] = {};
  const int depth = shape.inputs / 64, reach = shape.size / 2;
  weights += (i64)output_block * shape.size * shape.size * depth * 256 + lane;
  for (int down = -reach; down <= reach; ++down) {
    for (int across = -reach; across <= reach; ++across) {
      const uint4* sources[4];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const Place& place = places[p];
        const bool inside = (u32)(place.row + down) < place.rows && (u32)(place.column + across) < place.columns;
        const i64 position = first_position + 8 * p + down * place.columns + across;
        sources[p] = inside ? (const uint4*)(input + position * shape.inputs) + quarter : nullptr;
      }
      for (int k = 0; k < depth; ++k, weights += 256) {
        uint4 a[4];
#pragma unroll
        for (int p = 0; p < 4; ++p) a[p] = sources[p] ? __ldg(sources[p] + 4 * k) : make_uint4(0, 0, 0, 0);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const uint4 b = __ldg(weights + 32 * j);
#pragma unroll
          for (int h = 0; h < 2; ++h) {
            multiply_add<SIGNED>(sums[h][j], a[2 * h].x, a[2 * h + 1].x, a[2 * h].y, a[2 * h + 1].y, b.x, b.y);
            multiply_add<SIGNED>(sums[h][j], a[2 * h].z, a[2 * h + 1].z, a[2 * h].w, a[2 * h + 1].w, b.z, b.w);
          }
        }
      }
    }
  }

  const int first_output = 64 * output_block + 16 * quarter;
  int factors[16], step = 1 << 30;
  i64 addends[16];
#pragma unroll
  for (int n = 0; n < 16; ++n) factors[n] = multipliers[first_output + n];
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    if (!places[p].rows) continue;
    // Loading these for every position would take longer than the convolution, and neighbours mostly share a step.
    if (step != (int)places[p].tile->step) {
      step = places[p].tile->step;
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const longlong2 offset = offsets[first_output + n];  // bias, slope
        addends[n] = offset.x + offset.y * step;
      }
    }
    i64 values[16];
#pragma unroll
    for (int n = 0; n < 16; ++n) values[n] = (i64)sums[p / 2][n / 2][p % 2 * 2 + n % 2] * factors[n] + addends[n];
    finish(places[p], first_output, values);
  }
}

template <bool SIGNED>
__device__ inline void hidden(const Tile* tiles, const int* cell_tiles, const u8* input, const uint4* weights,
                              const int* multipliers, const longlong2* offsets, LayerShape shape, int upsample,
                              u8* output) {
  const int channels = shape.outputs / (upsample * upsample);
  convolve<SIGNED>(tiles, cell_tiles, input, weights, multipliers, offsets, shape,
                   [=](const Place& place, int first, const i64(&values)[16]) {
    u32 words[4] = {};
#pragma unroll
    for (int n = 0; n < 16; ++n) words[n / 4] |= (u32)clamped(values[n] >> FIXED_POINT_BITS, 255) << n % 4 * 8;
    const int corner = first / channels;
    const int row = place.row * upsample + corner / 2, column = place.column * upsample + corner % 2;
    const i64 position =
        (place.tile->first_cell << 2 * shape.level) * upsample * upsample + row * place.columns * upsample + column;
    *(uint4*)(output + position * channels + first % channels) = make_uint4(words[0], words[1], words[2], words[3]);
  });
}

#define LAYER_PARAMETERS                                                                                            \
  const Tile *tiles, const int *cell_tiles, const u8 *input, const uint4 *weights, const int *multipliers, \
      const longlong2 *offsets, int positions, int level, int inputs, int outputs, int size
#define LAYER_ARGUMENTS \
  tiles, cell_tiles, input, weights, multipliers, offsets, LayerShape{positions, level, inputs, outputs, size}

extern "C" __global__ void __launch_bounds__(128, 3) first_layer(LAYER_PARAMETERS, int upsample, u8* output) {
  hidden<true>(LAYER_ARGUMENTS, upsample, output);
}

extern "C" __global__ void __launch_bounds__(128, 3) hidden_layer(LAYER_PARAMETERS, int upsample, u8* output) {
  hidden<false>(LAYER_ARGUMENTS, upsample, output);
}

// The first half of the outputs choose tables and the second half are means. Positions past a tile's edge are dropped.
extern "C" __global__ void __launch_bounds__(128, 3)
    last_layer(LAYER_PARAMETERS, const short* __restrict__ choices, int choice_count, short* tables, f16* means) {
  const int channels = outputs / 2;
  convolve<false>(LAYER_ARGUMENTS, [=](const Place& place, int first, const i64(&values)[16]) {
    if (place.row >= place.tile->rows || place.column >= place.tile->columns) return;
    u32 words[8] = {};
    if (first < channels) {
#pragma unroll
      for (int n = 0; n < 16; ++n)
        words[n / 2] |= (u32)choices[clamped(values[n] >> FIXED_POINT_BITS, choice_count - 1)] << n % 2 * 16;
    } else {
#pragma unroll
      for (int n = 0; n < 16; ++n)
        words[n / 2] |= bounded_f16((float)values[n] * (1.0f / (1 << FIXED_POINT_BITS))) << n % 2 * 16;
    }
    const i64 latent = place.tile->first_latent + place.row * place.tile->columns + place.column;
    uint4* target = (uint4*)((first < channels ? (f16*)tables : means) + latent * channels + first % channels);
    target[0] = make_uint4(words[0], words[1], words[2], words[3]);
    target[1] = make_uint4(words[4], words[5], words[6], words[7]);
  });
}

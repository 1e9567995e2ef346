// One layer of the integer networks on tensor cores, for all tiles at once, each zero-padded alone.
// A block of 4x2 warps computes 128 positions by 128 outputs at a time, from inputs and weights that are copied to
// shared memory two steps ahead. gpu.py orders the weights so that every load is contiguous and each thread ends up
// with 8 neighbouring outputs of 8 positions.

#define MMA_8X8X16(type, c0, c1, a, b)                                                                  \
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8." type ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
      : "+r"(c0), "+r"(c1)                                                                              \
      : "r"(a), "r"(b))
#if __CUDA_ARCH__ >= 800 && !defined(BEFORE_AMPERE)
#define MMA(type)                                                                                                     \
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8." type ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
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

// A layer runs at 2^density positions of each cell: 1, 4 or 16 in a square, or the 8 latents that are not anchors.
constexpr int SECOND_PASS_DENSITY = 3;

// Where a position lies. One past the end has no rows, so nothing is read or written for it.
struct Place {
  const Tile* tile;
  int row, column, rows, columns;

  __device__ Place(const Tile* tiles, const int* cell_tiles, int position, int positions, int density) {
    const bool real = position < positions, alternate = density == SECOND_PASS_DENSITY;
    tile = tiles + (real ? cell_tiles[position >> density] : 0);
    rows = real ? tile->cell_rows() << (density + 1) / 2 : 0;
    columns = tile->cell_columns() << (density + 1) / 2;
    const int inner = (position - (int)(tile->first_cell << density)) << alternate;
    row = inner / columns;
    column = inner - row * columns + (alternate & ~row);
  }

  // Cells reach past a tile's edge, and there this is -1.
  __device__ int latent() const {
    return rows && row < tile->rows && column < tile->columns ? tile->first_latent + row * tile->columns + column : -1;
  }
};

struct Layer {
  const Tile* tiles;
  const int* cell_tiles;
  const uint4* input;
  const uint4* weights;
  const int* multipliers;
  const longlong2* offsets;  // [tune][output]: bias, slope
  int positions, density, inputs, input_stride, outputs, size;
};

// What finishing a position needs to know: where its outputs go, or -1, and its tile's columns, step and tuning.
struct Target {
  int place, columns, step, tune;
};

// Calls finish(target, first output, 8 fixed-point values) for this thread's 8 positions, and each 64 outputs of its warp.
template <bool SIGNED, typename PlaceOf, typename Finish>
__device__ inline void convolve(const Layer& layer, PlaceOf place_of, Finish finish) {
  constexpr u32 STAGE = 1024, WEIGHTS = 4 * LAYER_POSITIONS, STAGES = 3;  // A stage holds inputs, then each side's weights.
  __shared__ uint4 staged[STAGES * STAGE];
  const int lane = threadIdx.x & 31, side = threadIdx.x >> 5 & 1, first_row = threadIdx.x >> 6 << 5;
  const int first_position = blockIdx.x * LAYER_POSITIONS + first_row;
  const int reach = layer.size / 2, taps = layer.size * layer.size, depth = layer.inputs / 64, steps = taps * depth;
  const int output_blocks = layer.outputs / 64, stride = layer.input_stride / 16;

  // Each lane finds one of the warp's positions, and the others ask it.
  const Place own(layer.tiles, layer.cell_tiles, first_position + lane, layer.positions, layer.density);
  const int own_place = own.rows ? place_of(own, first_position + lane) : -1;
  const int own_setting = 2 * own.tile->step + own.tile->tune, own_columns = own.columns;
  u32 own_taps = 0;
  for (int tap = 0; tap < taps; ++tap)
    own_taps |= ((u32)(own.row + tap / 3 - reach) < own.rows && (u32)(own.column + tap % 3 - reach) < own.columns) << tap;

  // A thread copies a quarter of two positions' 64 inputs, and two parts of its side's weights.
  const int copied_row = 16 * side + (lane >> 2);
  const u32 input_target = kept((first_row + 16 * side) * 4 + lane), weight_target = kept(WEIGHTS + 256 * side + first_row + lane);
  u32 input_sources[2], weight_source, copy_stage = 0;
  bool inside[2];
  int copy_block = 2 * blockIdx.y + side - 2 * gridDim.y, copy_tap = taps - 1, copies_left = 0;
  auto copy_next = [&] {
    if (copies_left == 0) {
      copies_left = depth;
      if (++copy_tap == taps) {
        copy_tap = 0, copy_block += 2 * gridDim.y;
        weight_source = min(copy_block, output_blocks - 1) * steps * 256 + first_row + lane;
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int row = copied_row + 8 * n, columns = __shfl_sync(WARP, own_columns, row);
        inside[n] = __shfl_sync(WARP, own_taps, row) >> copy_tap & 1;
        const u32 position = first_position + row + (copy_tap / 3 - reach) * columns + copy_tap % 3 - reach;
        input_sources[n] = inside[n] ? position * stride + (lane & 3) : 0;
      }
    }
    if (copy_block - side < output_blocks) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        start_copy(staged, copy_stage + input_target + 32 * n, layer.input + input_sources[n], inside[n]);
        start_copy(staged, copy_stage + weight_target + 128 * n, layer.weights + weight_source + 128 * n);
      }
    }
    end_copies();
    input_sources[0] += 4, input_sources[1] += 4, weight_source += 256, --copies_left;
    copy_stage = copy_stage == (STAGES - 1) * STAGE ? 0 : copy_stage + STAGE;
  };
  copy_next(), copy_next();

  const u32 own_inputs = kept(4 * first_row + lane), own_weights = kept(WEIGHTS + 256 * side + lane);
  u32 stage = 0;
  for (int block = 2 * blockIdx.y + side; block - side < output_blocks; block += 2 * gridDim.y) {
    int sums[4][4][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage = stage == (STAGES - 1) * STAGE ? 0 : stage + STAGE) {
      wait_for_copies<1>();
      __syncthreads();
      copy_next();
      if (block >= output_blocks) continue;
      uint4 b[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) b[j] = staged[stage + own_inputs + 32 * j];
#pragma unroll
      for (int part = 0; part < 8; ++part) {
        const uint4 a = staged[stage + own_weights + 32 * part];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          multiply_add<SIGNED>(sums[part % 4][j], a.x, a.y, a.z, a.w, part < 4 ? b[j].x : b[j].z, part < 4 ? b[j].y : b[j].w);
      }
    }
    if (block >= output_blocks) continue;

    const int first = 64 * block + 8 * (lane >> 2);
    int multipliers[8], setting = 1 << 30;
    i64 addends[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) multipliers[n] = __ldg(layer.multipliers + first + n);
#pragma unroll
    for (int p = 0; p < 8; ++p) {
      const int row = p / 2 * 8 + 2 * (lane & 3) + p % 2, wanted = __shfl_sync(WARP, own_setting, row);
      const Target target{__shfl_sync(WARP, own_place, row), __shfl_sync(WARP, own_columns, row), wanted >> 1, wanted & 1};
      if (__any_sync(WARP, wanted != setting)) {  // Neighbours mostly share their setting.
        setting = wanted;
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const longlong2 offset = __ldg(layer.offsets + target.tune * layer.outputs + first + n);
          addends[n] = offset.x + offset.y * target.step;
        }
      }
      i64 values[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) values[n] = (i64)sums[n / 2][p / 2][n % 2 * 2 + p % 2] * multipliers[n] + addends[n];
      if (target.place >= 0) finish(target, first, values);
    }
  }
}

// A checkpoint's bounds keep the whole part within 32 bits.
__device__ inline int whole_part(i64 value, int highest) { return min(max((int)(value >> FIXED_POINT_BITS), 0), highest); }

__device__ inline float as_float(i64 value) { return (float)value * (1.0f / (1 << FIXED_POINT_BITS)); }

template <bool SIGNED>
__device__ inline void hidden(const Layer& layer, int upsample, u8* output, int output_stride) {
  const int channels = layer.outputs / (upsample * upsample);
  auto place_of = [&](const Place& place, int position) -> int {
    if (upsample == 1) return position;
    return (place.tile->first_cell << (layer.density + 2)) + 4 * place.row * place.columns + 2 * place.column;
  };
  convolve<SIGNED>(layer, place_of, [&](const Target& target, int first, const i64 (&values)[8]) {
    u32 words[2] = {};
#pragma unroll
    for (int n = 0; n < 8; ++n) words[n / 4] |= whole_part(values[n], 255) << n % 4 * 8;
    const int corner = (first >= channels) + (first >= 2 * channels) + (first >= 3 * channels);
    const int position = target.place + (corner & 2) * target.columns + (corner & 1);
    *(uint2*)(output + (i64)position * output_stride + (first - corner * channels)) = make_uint2(words[0], words[1]);
  });
}

template <typename Half>
__device__ inline void store_halves(void* target, Half half) {
  u32 words[4] = {};
#pragma unroll
  for (int n = 0; n < 8; ++n) words[n / 2] |= (u32)half(n) << n % 2 * 16;
  store_words<4>(target, words);
}

#define LAYER_PARAMETERS                                                                                   \
  const Tile *tiles, const int *cell_tiles, const uint4 *input, const uint4 *weights, const int *multipliers, \
      const longlong2 *offsets, int positions, int density, int inputs, int input_stride, int outputs, int size
#define LAYER Layer{tiles, cell_tiles, input, weights, multipliers, offsets, positions, density, inputs, input_stride, outputs, size}
#define LAYER_KERNEL extern "C" __global__ void __launch_bounds__(LAYER_THREADS, 2)

LAYER_KERNEL first_layer(LAYER_PARAMETERS, int upsample, u8* output, int output_stride) {
  hidden<true>(LAYER, upsample, output, output_stride);
}

LAYER_KERNEL hidden_layer(LAYER_PARAMETERS, int upsample, u8* output, int output_stride) {
  hidden<false>(LAYER, upsample, output, output_stride);
}

#define LAST_PARAMETERS \
  LAYER_PARAMETERS, int channels, const short *choices, int choice_count, short *tables, int mean_channels, f16 *means, f16 *gains

// The first outputs choose tables, and the rest go to `floats`. Positions past a tile's edge are dropped.
template <typename Floats>
__device__ inline void last(const Layer& layer, int channels, const short* choices, int choice_count, short* tables, Floats floats) {
  auto place_of = [](const Place& place, int) { return place.latent(); };
  convolve<false>(layer, place_of, [&](const Target& target, int first, const i64 (&values)[8]) {
    if (first >= channels) return floats(target, first - channels, values);
    store_halves(tables + (i64)target.place * channels + first,
                 [&](int n) { return __ldg((const u16*)choices + whole_part(values[n], choice_count - 1)); });
  });
}

LAYER_KERNEL last_layer(LAST_PARAMETERS) {
  last(LAYER, channels, choices, choice_count, tables, [&](const Target& target, int first, const i64 (&values)[8]) {
    const bool is_mean = first < mean_channels;
    const float bound = is_mean ? LATENT_BOUND : GAIN_BOUND;
    f16* row = is_mean ? means + (i64)target.place * mean_channels : gains + (i64)target.place * GAINS - mean_channels;
    store_halves(row + first, [&](int n) { return bounded_f16(fminf(fmaxf(as_float(values[n]), -bound), bound)); });
  });
}

// The second pass's tables, and shifts to the means of its last channels.
LAYER_KERNEL last_context_layer(LAST_PARAMETERS, const float* channel_steps) {
  last(LAYER, channels, choices, choice_count, tables, [&](const Target& target, int first, const i64 (&values)[8]) {
    first += channels - SIGNED_CHANNELS;
    f16* place = means + mean_place(target.place, first, channels, mean_channels);
    const uint4 mean = *(const uint4*)place;
    const u32 words[4] = {mean.x, mean.y, mean.z, mean.w};
    const float gain = log_gain(gains, target.place, first);
    store_halves(place, [&](int n) {
      const float log_step = channel_log_step(channel_steps, channels, first + n, target.step, target.tune);
      return bounded_f16(widen(half_of(words, n)) + as_float(values[n]) * exp2f(log_step + gain));
    });
  });
}

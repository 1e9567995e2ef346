// The tables that plan.py builds, and what all kernels share. No header is included, so that no toolkit is needed.
typedef long long i64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;
typedef unsigned short f16;

struct Tile {
  i64 start, length, rows, columns, first_latent, first_cell, step, lanes;
  __device__ int cell_rows() const { return (int)(rows + 3) >> 2; }
  __device__ int cell_columns() const { return (int)(columns + 3) >> 2; }
};

struct Piece {
  i64 canvas_top, canvas_left, rows, columns, top, left, first_tile, tiles_across, tile_side;
  i64 keep_top, keep_left, keep_height, keep_width;
  i64 output_start, output_width, output_bands, sample_bytes, bands, ranges[6];
};

constexpr u32 WARP = 0xffffffffu;
constexpr u32 LOWEST_STATE = 1u << 24;
constexpr int FIXED_POINT_BITS = 30;
constexpr float LATENT_BOUND = 1024.0f;

__device__ inline float widen(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

__device__ inline u32 bounded_f16(float value) {
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(fminf(fmaxf(value, -LATENT_BOUND), LATENT_BOUND)));
  return result;
}

__device__ inline int clamped(i64 value, int highest) { return value < 0 ? 0 : value > highest ? highest : (int)value; }

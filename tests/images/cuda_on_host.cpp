// Runs the resizing kernels without a GPU. Their threads never wait for each other, so they can run one by one.
#include <math.h>

#define __device__
#define __global__
#define asm(...)
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

#include "source.cu"

extern "C" void launch_resample(unsigned blocks, unsigned bands, unsigned count, unsigned threads, unsigned, unsigned,
                                Resampled *images, long long *band_offsets, float *terms, int height, int width,
                                int is_half, void *result) {
  gridDim = {blocks, bands, count}, blockDim = {threads, 1, 1};
  for (blockIdx.z = 0; blockIdx.z < count; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < bands; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
          resample(images, band_offsets, terms, height, width, is_half, result);
}

extern "C" void launch_resample_rgb8(unsigned pixels, unsigned count, Resampled *images, int is_cubic, int sample_bytes,
                                     const float *terms, void *result) {
  blockDim = {1, 1, 1}, threadIdx = {0, 0, 0};
  for (blockIdx.y = 0; blockIdx.y < count; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < pixels; ++blockIdx.x)
      resample_rgb8(images, is_cubic, sample_bytes, terms[0], terms[1], terms[2], terms[3], terms[4], terms[5], result);
}

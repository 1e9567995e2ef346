// Resizes, crops and normalizes any number of images in one launch. resizing.py explains the filter.

// cuda_fp16.h would need the toolkit's headers at run time.
__device__ unsigned short half_bits(float value) {
  unsigned short bits = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The source samples along one axis that make one of the result's. `Real` is the type in which they are found.
template <typename Real>
struct Taps {
  int first, count;
  float offset, radius;  // the first one's distance from the centre, and the distance at which a lobe ends

  __device__ Taps(int position, int source_size, int size, int lobes = 1)
      : first(position), count(1), offset(0.f), radius(1.f) {
    if (source_size == size) return;
    const Real half = 0.5, scale = Real(source_size) / size, centre = (position + half) * scale, reach = fmax(scale, Real(1));
    first = int(fmax(centre - lobes * reach + half, Real(0)));
    count = int(fmin(centre + lobes * reach + half, Real(source_size))) - first;
    offset = float(first + half - centre), radius = float(reach);
  }
  // In proportion only, so sums are divided by the sum of their weights.
  __device__ float weight(float tap) const { return fmaxf(radius - fabsf(offset + tap), 0.f); }
  // Of two lobes: Catmull-Rom's spline, which is Pillow's bicubic filter.
  __device__ float cubic_weight(float tap) const {
    const float x = fabsf(offset + tap) * (1.f / radius);
    return x < 1.f ? (1.5f * x - 2.5f) * x * x + 1.f : ((2.5f - 0.5f * x) * x - 4.f) * x + 2.f;
  }
};

template <typename Sample>
__device__ float filtered(const Resampled &image, const char *band, const Taps<double> &rows, const Taps<double> &columns) {
  float sum = 0.f, row_weights = 0.f, column_weights = 0.f;
  for (int column = 0; column < columns.count; ++column) column_weights += columns.weight(column);
  for (int row = 0; row < rows.count; ++row) {
    const char *sample = band + (rows.first + row) * image.row_stride + columns.first * image.column_stride;
    float row_sum = 0.f;
    for (int column = 0; column < columns.count; ++column, sample += image.column_stride)
      row_sum += columns.weight(column) * float(*reinterpret_cast<const Sample *>(sample));
    sum += rows.weight(row) * row_sum;
    row_weights += rows.weight(row);
  }
  return sum / (row_weights * column_weights);
}

// A thread makes one sample: blockIdx.y is its band, and blockIdx.z its image.
// `band_offsets` is [image, band], in bytes. `terms` is [image, term, band]. `result` is N,C,H,W.
extern "C" __global__ void resample(const Resampled *images, const long long *band_offsets, const float *terms,
                                    int height, int width, int is_half, void *result) {
  const unsigned pixel = blockIdx.x * blockDim.x + threadIdx.x, pixels = unsigned(height) * width;
  if (pixel >= pixels) return;
  const int band = blockIdx.y, bands = gridDim.y;
  const Resampled &image = images[blockIdx.z];
  const Taps<double> rows(image.top + pixel / width, image.height, image.resized_height);
  const Taps<double> columns(image.left + pixel % width, image.width, image.resized_width);
  const char *start = reinterpret_cast<const char *>(image.address + band_offsets[blockIdx.z * bands + band]);
  const float sample = image.sample_type == UINT8    ? filtered<unsigned char>(image, start, rows, columns)
                       : image.sample_type == UINT16 ? filtered<unsigned short>(image, start, rows, columns)
                       : image.sample_type == INT16  ? filtered<short>(image, start, rows, columns)
                                                     : filtered<float>(image, start, rows, columns);
  const float *term = terms + blockIdx.z * 5 * bands + band;
  const float value = ((term[0] + term[bands] * sample) / term[2 * bands] - term[3 * bands]) / term[4 * bands];
  const long long place = (image.slot * bands + band) * pixels + pixel;
  if (is_half)
    static_cast<unsigned short *>(result)[place] = half_bits(value);
  else
    static_cast<float *>(result)[place] = value;
}

// For whole 8-bit RGB images, with a thread for each pixel of image blockIdx.y. As in Pillow, resizing gives whole levels.
// `result` is N,3,H,W, of uint8 or else of scaled floats, as `sample_bytes` says.
extern "C" __global__ void resample_rgb8(const Resampled *images, int is_cubic, int sample_bytes, float red_scale,
                                         float green_scale, float blue_scale, float red_shift, float green_shift,
                                         float blue_shift, void *result) {
  const Resampled &image = images[blockIdx.y];
  const unsigned width = image.resized_width, pixels = image.resized_height * width;
  const unsigned pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= pixels) return;
  const Taps<float> rows(pixel / width, image.height, image.resized_height, 1 + is_cubic);
  const Taps<float> columns(pixel % width, image.width, width, 1 + is_cubic);
  const long long row_stride = image.row_stride, step = image.column_stride;
  const unsigned char *corner = (const unsigned char *)image.address + rows.first * row_stride + columns.first * step;
  float sums[3] = {}, weights = 0.f;
  // Converting integers to floats is slow, so taps are counted in floats, and samples are put into a float's low bits.
  const float row_count = rows.count, column_count = columns.count;
#pragma unroll 1
  for (float row = 0; row < row_count; ++row, corner += row_stride) {
    const float row_weight = is_cubic ? rows.cubic_weight(row) : rows.weight(row);
    const unsigned char *sample = corner;
#pragma unroll 1
    for (float column = 0; column < column_count; ++column, sample += step) {
      const float weight = row_weight * (is_cubic ? columns.cubic_weight(column) : columns.weight(column));
      for (int band = 0; band < 3; ++band) sums[band] += weight * (__int_as_float(0x4b000000 | sample[band]) - 8388608.f);
      weights += weight;
    }
  }
  const float scales[3] = {red_scale, green_scale, blue_scale}, shifts[3] = {red_shift, green_shift, blue_shift};
  for (int band = 0; band < 3; ++band) {
    const float level = fminf(fmaxf(floorf(sums[band] * (1.f / weights) + 0.5f), 0.f), 255.f);
    const long long place = (image.slot * 3 + band) * pixels + pixel;
    if (sample_bytes == 1)
      static_cast<unsigned char *>(result)[place] = level;
    else if (sample_bytes == 2)
      static_cast<unsigned short *>(result)[place] = half_bits(level * scales[band] + shifts[band]);
    else
      static_cast<float *>(result)[place] = level * scales[band] + shifts[band];
  }
}

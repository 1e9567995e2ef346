// Resizes, crops and normalizes any number of images in one launch. resizing.py explains the filter.
// A thread makes one sample: blockIdx.y is its band, and blockIdx.z its image.

// cuda_fp16.h would need the toolkit's headers at run time.
__device__ unsigned short half_bits(float value) {
  unsigned short bits = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The source samples along one axis that make one of the result's.
struct Taps {
  int first, count;
  float offset, radius;  // the first one's distance from the centre, and the distance at which weights end

  __device__ Taps(int position, int source_size, int size) : first(position), count(1), offset(0.f), radius(1.f) {
    if (source_size == size) return;
    const double scale = double(source_size) / size, centre = (position + 0.5) * scale, reach = fmax(scale, 1.0);
    first = int(fmax(centre - reach + 0.5, 0.0));
    count = int(fmin(centre + reach + 0.5, double(source_size))) - first;
    offset = float(first + 0.5 - centre), radius = float(reach);
  }
  // In proportion only, so sums are divided by the sum of their weights.
  __device__ float weight(int tap) const { return fmaxf(radius - fabsf(offset + tap), 0.f); }
};

template <typename Sample>
__device__ float filtered(const Resampled &image, const char *band, const Taps &rows, const Taps &columns) {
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

// `band_offsets` is [image, band], in bytes. `terms` is [image, term, band]. `result` is N,C,H,W.
extern "C" __global__ void resample(const Resampled *images, const long long *band_offsets, const float *terms,
                                    int height, int width, int is_half, void *result) {
  const unsigned pixel = blockIdx.x * blockDim.x + threadIdx.x, pixels = unsigned(height) * width;
  if (pixel >= pixels) return;
  const int band = blockIdx.y, bands = gridDim.y;
  const Resampled &image = images[blockIdx.z];
  const Taps rows(image.top + pixel / width, image.height, image.resized_height);
  const Taps columns(image.left + pixel % width, image.width, image.resized_width);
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

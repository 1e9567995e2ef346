// One thread a pixel. Both kernels write packed 8-bit RGB.

__device__ inline unsigned char to_byte(float value) { return fminf(fmaxf(value + 0.5f, 0.f), 255.f); }

__device__ inline float sample(const unsigned char* surface, int sample_bytes, long long index) {
  return sample_bytes == 1 ? surface[index] : reinterpret_cast<const unsigned short*>(surface)[index];
}

// The surface is a Y plane followed by interleaved U,V at half size, or by whole U and V planes. It has no padding.
// `matrix` is 3x4: each row weighs the raw Y, U, V and 1.
extern "C" __global__ void yuv_to_rgb(const unsigned char* surface, int sample_bytes, int subsampled, int height,
                                      int width, const float* matrix, unsigned char* rgb) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= width || row >= height) return;
  const long long plane = (long long)height * width, pixel = (long long)row * width + column;
  const long long chroma = plane + (subsampled ? (long long)(row / 2) * width + (column & ~1) : pixel);
  const float y = sample(surface, sample_bytes, pixel);
  const float u = sample(surface, sample_bytes, chroma);
  const float v = sample(surface, sample_bytes, chroma + (subsampled ? 1 : plane));
  for (int band = 0; band < 3; ++band) {
    const float* weights = matrix + 4 * band;
    rgb[3 * pixel + band] = to_byte(weights[0] * y + weights[1] * u + weights[2] * v + weights[3]);
  }
}

// The source samples under a triangle that widens when shrinking, as in Pillow's bilinear filter.
struct Taps {
  float centre, radius;
  int first, end;
  __device__ Taps(int position, int source_size, int size) {
    const float scale = float(source_size) / size;
    centre = (position + 0.5f) * scale;
    radius = fmaxf(scale, 1.f);
    first = fmaxf(centre - radius + 0.5f, 0.f);
    end = fminf(centre + radius + 0.5f, source_size);
  }
  __device__ float weight(int index) const { return fmaxf(1.f - fabsf(index + 0.5f - centre) / radius, 0.f); }
};

// Strides are in bytes and may be negative, which is how the source is turned. At equal sizes this is a copy.
extern "C" __global__ void resample(const unsigned char* source, int source_height, int source_width,
                                    long long row_stride, long long column_stride, int height, int width,
                                    unsigned char* rgb) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
  if (column >= width || row >= height) return;
  const Taps rows(row, source_height, height), columns(column, source_width, width);
  float sums[3] = {0.f, 0.f, 0.f}, total = 0.f;
  for (int y = rows.first; y < rows.end; ++y) {
    for (int x = columns.first; x < columns.end; ++x) {
      const float weight = rows.weight(y) * columns.weight(x);
      for (int band = 0; band < 3; ++band) sums[band] += weight * source[y * row_stride + x * column_stride + band];
      total += weight;
    }
  }
  for (int band = 0; band < 3; ++band) rgb[3 * ((long long)row * width + column) + band] = to_byte(sums[band] / total);
}

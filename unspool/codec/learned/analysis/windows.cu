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

// Block (x, y) is one latent of the window, and a thread is eight of its channels.
extern "C" __global__ void fill_latents(const uint4* latents, int row_stride, int rows, int columns, float log_step,
                                        float vision, uint4* features, f16* inside, f16* log_step_input, f16* vision_input) {
  const bool within = (blockIdx.y & ~3) < rows && (blockIdx.x & ~3) < columns;
  const i64 source = (i64)min((int)blockIdx.y, rows - 1) * row_stride + min((int)blockIdx.x, columns - 1);
  const int target = blockIdx.y * gridDim.x + blockIdx.x;
  features[target * blockDim.x + threadIdx.x] = within ? latents[source * blockDim.x + threadIdx.x] : uint4{};
  if (threadIdx.x) return;
  inside[target] = bounded_f16(within);
  if (target == 0) *log_step_input = bounded_f16(log_step), *vision_input = bounded_f16(vision);
}

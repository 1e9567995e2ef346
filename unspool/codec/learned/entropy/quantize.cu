// Rounding one pass's latents to symbols. Block (x, y) is the pass's latent x in tile y, and a thread is a channel.

#define QUANTIZE_PARAMETERS                                                                                          \
  const Tile *tiles, int parity, const f16 *latents, const f16 *means, const f16 *gains, const short *tables, \
      int channels, int mean_channels, const float *channel_steps

// Calls use(place, table, latent less its mean in steps).
template <typename Use>
__device__ inline void for_each_residual(QUANTIZE_PARAMETERS, Use use) {
  const Tile& tile = tiles[blockIdx.y];
  const Pass pass(tile, parity);
  if (blockIdx.x >= pass.latents) return;
  const i64 latent = pass.latent(blockIdx.x);
  for (int channel = threadIdx.x; channel < channels; channel += blockDim.x) {
    const i64 place = latent * channels + channel;
    const float log_step = channel_log_step(channel_steps, channels, channel, tile.step, tile.tune);
    const i64 mean = mean_place(latent, channel, channels, mean_channels);
    const float step = exp2f(log_step + log_gain(gains, latent, channel));
    use(place, tables[place], (widen(latents[place]) - (mean < 0 ? 0 : widen(means[mean]))) / step);
  }
}

// Lowers each tile's first coded table until no large value is skipped.
extern "C" __global__ void limit_skips(QUANTIZE_PARAMETERS, int* skips) {
  int* skip = skips + 2 * blockIdx.y + parity;
  for_each_residual(tiles, parity, latents, means, gains, tables, channels, mean_channels, channel_steps, [=](i64, int table, float residual) {
    if (fabsf(residual) > LARGEST_SKIPPED && table < *skip) atomicMin(skip, table);
  });
}

extern "C" __global__ void quantize(QUANTIZE_PARAMETERS, const int* skips, const float* rounding, int rounding_columns,
                                    short* symbols, u8* overflowed) {
  const int first_coded_table = skips ? skips[2 * blockIdx.y + parity] : 0;
  for_each_residual(tiles, parity, latents, means, gains, tables, channels, mean_channels, channel_steps, [=](i64 place, int table, float residual) {
    if (!(fabsf(residual) < 3e38f)) *overflowed = 1;
    const float distance = fminf(fabsf(residual), 32766);
    const float threshold = rounding[table * rounding_columns + min((int)distance, rounding_columns - 1)];
    const int magnitude = table < first_coded_table ? 0 : (int)(distance + (1 - threshold));
    symbols[place] = residual < 0 ? -magnitude : magnitude;
  });
}

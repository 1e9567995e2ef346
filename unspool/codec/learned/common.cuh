// What all kernels share, beside the declarations in kernels.py. No header is included, so that no toolkit is needed.
typedef long long i64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;
typedef unsigned short f16;

constexpr u32 WARP = 0xffffffffu;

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

// Copies 16 bytes to shared[index], or zeros unless `real`. From Ampere on, that happens in the background.
#if __CUDA_ARCH__ >= 800 && !defined(BEFORE_AMPERE)
__device__ inline void start_copy(uint4* shared, u32 index, const uint4* source, bool real = true) {
  const u32 target = (u32)__cvta_generic_to_shared(shared) + 16 * index;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(real ? 16 : 0) : "memory");
}
__device__ inline void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATEST_LEFT>
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LATEST_LEFT) : "memory"); }
#else
__device__ inline void start_copy(uint4* shared, u32 index, const uint4* source, bool real = true) {
  shared[index] = real ? *source : make_uint4(0, 0, 0, 0);
}
__device__ inline void end_copies() {}
template <int LATEST_LEFT>
__device__ inline void wait_for_copies() {}
#endif

// Keeps a value in a register, where the compiler would work it out again in every round of a loop.
__device__ inline u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline int clamped(i64 value, int highest) { return value < 0 ? 0 : value > highest ? highest : (int)value; }

// Half n of some words, as a signed number.
__device__ inline int half_of(const u32* words, int n) { return n & 1 ? (int)words[n / 2] >> 16 : (short)words[n / 2]; }

template <int COUNT>
__device__ inline void store_words(void* target, const u32* words) {
#pragma unroll
  for (int n = 0; n < COUNT / 4; ++n) ((uint4*)target)[n] = make_uint4(words[4 * n], words[4 * n + 1], words[4 * n + 2], words[4 * n + 3]);
}

// log2 of a channel's quantizer step, before any gain.
__device__ inline float channel_log_step(const float* channel_steps, int channels, int channel, int step, int tune) {
  return channel_steps[channel] + channel_steps[channels + channel] * ((float)step / STEP_OCTAVE) +
         channel_steps[2 * channels + channel] * tune;
}

// `gains` is null for a checkpoint that has none.
__device__ inline float log_gain(const f16* gains, i64 latent, int channel) {
  return gains ? widen(gains[latent * GAINS + channel / CHANNELS_A_GAIN]) : 0.0f;
}

// Only the last `mean_channels` have a mean.
__device__ inline i64 mean_place(i64 latent, int channel, int channels, int mean_channels) {
  return channel < channels - mean_channels ? -1 : (latent + 1) * mean_channels + channel - channels;
}

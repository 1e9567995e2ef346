// Runs the kernels without a GPU. Each lane of a warp is a coroutine, and a barrier passes control to the next one.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __popc __builtin_popcount
#define __clz __builtin_clz
using std::abs;
using std::max;
using std::min;

struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[32];
static void *paused[32][5];
static unsigned started;

// swapcontext makes a system call, so it only starts each lane.
__attribute__((noinline)) static void resume(unsigned lane) {
  threadIdx.x = lane;
  if (lane < started) __builtin_longjmp(paused[lane], 1);
  setcontext(&contexts[started++]);
}

__attribute__((noinline)) static void __syncwarp() {
  if (!__builtin_setjmp(paused[threadIdx.x])) resume((threadIdx.x + 1) % 32);
}

template <class Value> static Value __ldg(const Value *address) { return *address; }
static void atomicAdd(unsigned *target, unsigned value) { *target += value; }

// Every lane's value. Two sets take turns, so that a lane that runs ahead does not overwrite what others have yet to read.
static const unsigned *exchange(unsigned value) {
  static unsigned values[2][32], turns[32];
  unsigned *set = values[turns[threadIdx.x]++ % 2];
  set[threadIdx.x] = value;
  __syncwarp();
  return set;
}

template <class Value> static Value __shfl_up_sync(unsigned, Value value, unsigned distance) {
  const unsigned *values = exchange(value);
  return threadIdx.x < distance ? value : values[threadIdx.x - distance];
}

static unsigned __shfl_xor_sync(unsigned, unsigned value, unsigned mask) {
  const unsigned *values = exchange(value);
  return values[threadIdx.x ^ mask];
}

static unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned *votes = exchange(vote);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= votes[lane] << lane;
  return lanes;
}

#include "kernels.cu"

static void launch(unsigned blocks, std::function<void()> kernel) {
  static char stacks[32][32768];
  static std::function<void()> body;
  body = kernel;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (int lane = 0; lane < 32; ++lane) {
      getcontext(&contexts[lane]);
      contexts[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
      contexts[lane].uc_link = &scheduler;
      makecontext(&contexts[lane], [] { if (body(), threadIdx.x < 31) __syncwarp(); }, 0);
    }
    threadIdx.x = 0, started = 1;
    swapcontext(&scheduler, &contexts[0]);
  }
}

extern "C" void launch_decode_tiles(int blocks, ExactTile *tiles, unsigned char *faults) {
  launch(blocks, [=] { decode_tiles(tiles, faults); });
}

extern "C" void launch_count_values(int blocks, unsigned char *samples, long long count, int bands, int sample_bytes,
                                    unsigned *counts) {
  launch(blocks, [=] { count_values(samples, count, bands, sample_bytes, counts); });
}

extern "C" void launch_count_tokens(int blocks, ExactTile *tiles, unsigned short *rank_of, unsigned *counts, int copies) {
  launch(blocks, [=] { count_tokens(tiles, rank_of, counts, copies); });
}

extern "C" void launch_encode_tiles(int blocks, ExactTile *tiles, unsigned short *rank_of, int *spans, unsigned short *slots,
                                    unsigned char *coded, int *lengths) {
  launch(blocks, [=] { encode_tiles(tiles, rank_of, spans, slots, coded, lengths); });
}

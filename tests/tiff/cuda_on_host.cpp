// Runs the kernels without a GPU. Each CUDA thread is a coroutine, and a barrier passes control to the next one.
#include <ucontext.h>

#include <algorithm>
#include <functional>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
using std::max;
using std::min;

static struct { unsigned x, y; } threadIdx, blockIdx;
static ucontext_t scheduler, contexts[1024];

static void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }
static void atomicMin(int *target, int value) { *target = min(*target, value); }

static unsigned __brev(unsigned bits) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed = reversed << 1 | (bits >> bit & 1);
  return reversed;
}

static unsigned __shfl_up_sync(unsigned, unsigned value, unsigned step) {
  static unsigned values[1024];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x % 32 >= step) value = values[threadIdx.x - step];
  __syncthreads();
  return value;
}

#include "source.cu"

static void launch(unsigned columns, unsigned rows, std::function<void()> kernel) {
  static char stacks[THREADS][16384];
  static std::function<void()> body;
  static int running;
  body = kernel;
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < columns; ++blockIdx.x) {
      for (int thread = 0; thread < THREADS; ++thread) {
        getcontext(&contexts[thread]);
        contexts[thread].uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
        contexts[thread].uc_link = &scheduler;
        makecontext(&contexts[thread], [] { body(), --running; }, 0);
      }
      for (running = THREADS; running;)
        for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) swapcontext(&scheduler, &contexts[threadIdx.x]);
    }
}

extern "C" void launch_decode_lzw(int segments, unsigned char *packed, int *table, unsigned char *out, int capacity) {
  launch(segments, 1, [=] { decode_lzw(packed, table, out, capacity); });
}

extern "C" void launch_decode_deflate(int segments, unsigned char *packed, int *table, unsigned char *out,
                                      int capacity) {
  launch(segments, 1, [=] { decode_deflate(packed, table, out, capacity); });
}

extern "C" void launch_check_adler(int segments, unsigned char *packed, int *table, unsigned char *out, int capacity) {
  launch(segments, 1, [=] { check_adler(packed, table, out, capacity); });
}

extern "C" void launch_restore_rows(int height, unsigned char *rows, int width, int bands, int bytes, int swapped,
                                    int differenced) {
  launch(height, bands, [=] { restore_rows(rows, width, bands, bytes, swapped, differenced); });
}

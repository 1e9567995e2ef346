// LZW decoding, byte swapping and horizontal un-differencing. Every kernel runs in blocks of THREADS threads.

constexpr int CODES_EACH = 8;
constexpr int MAX_CODES = THREADS * CODES_EACH;  // more than fit between two Clear codes
constexpr int CLEAR = 256, END = 257, FIRST_ENTRY = 258, PAST_INPUT = 0xffff;

// The sum of `value` over this thread and those before it; `total` gets the whole block's.
__device__ unsigned running_sum(unsigned value, unsigned &total) {
  __shared__ unsigned warp_sums[THREADS / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int step = 1; step < 32; step *= 2) {
    const unsigned below = __shfl_up_sync(0xffffffffu, value, step);
    if (lane >= step) value += below;
  }
  if (lane == 31) warp_sums[warp] = value;
  __syncthreads();
  total = 0;
  for (int other = 0; other < THREADS / 32; ++other) {
    if (other < warp) value += warp_sums[other];
    total += warp_sums[other];
  }
  __syncthreads();
  return value;
}

// Codes widen from 9 to 12 bits at fixed counts after a Clear, so the position of each is known in advance.
__device__ int bits_before(int index) {
  return 9 * index + max(index - 254, 0) + max(index - 766, 0) + max(index - 1790, 0);
}

__device__ int read_code(const unsigned char *input, int size, int run_start, int index) {
  const int start = run_start + bits_before(index), stop = run_start + bits_before(index + 1);
  if (stop > size * 8) return PAST_INPUT;
  const int byte = start / 8;
  const int window = input[byte] << 16 | input[byte + 1] << 8 | (byte + 2 < size ? input[byte + 2] : 0);
  return window >> (24 - (stop - byte * 8)) & ((1 << (stop - start)) - 1);
}

// One block decodes one strip or tile, all the codes between two Clears at once. No dictionary is built: entry
// FIRST_ENTRY + j is the string of code j followed by the first byte of code j + 1.
//
// `table` holds each segment's start and size in `packed`. The size is replaced by the number of bytes decoded, or by
// -1 for a stream that is irregular in any way. Nothing is read or written outside the segment, whatever it holds.
extern "C" __global__ void __launch_bounds__(THREADS)
    decode_lzw(const unsigned char *packed, int *table, unsigned char *unpacked, int capacity) {
  __shared__ unsigned short codes[MAX_CODES];
  __shared__ unsigned char first_bytes[MAX_CODES];
  __shared__ int run_length;
  const unsigned char *input = packed + table[2 * blockIdx.x];
  const int size = table[2 * blockIdx.x + 1], mine = threadIdx.x * CODES_EACH;
  unsigned char *output = unpacked + (long long)blockIdx.x * capacity;

  int run_start = 9, written = 0;
  int closing = read_code(input, size, 0, 0) == CLEAR ? CLEAR : PAST_INPUT;
  // Encoders clear only once the dictionary has grown. A stream of bare Clears would occupy the GPU for minutes.
  for (int runs_left = size / 256 + 4; closing == CLEAR && runs_left; --runs_left) {
    if (threadIdx.x == 0) run_length = MAX_CODES - 1;
    __syncthreads();
    // A run ends at a Clear, at the End, or at a code that is not in the dictionary yet.
    int first_stop = MAX_CODES;
    for (int index = MAX_CODES - THREADS + threadIdx.x; index >= 0; index -= THREADS) {
      const int code = read_code(input, size, run_start, index);
      codes[index] = code;
      if (code == CLEAR || code == END || code >= FIRST_ENTRY + index) first_stop = index;
    }
    if (first_stop < MAX_CODES) atomicMin(&run_length, first_stop);
    __syncthreads();
    const int count = run_length;
    closing = codes[count];

    unsigned my_bytes = 0, run_bytes;
    for (int index = mine; index < min(mine + CODES_EACH, count); ++index) {
      int code = codes[index];
      for (++my_bytes; code >= FIRST_ENTRY; ++my_bytes) code = codes[code - FIRST_ENTRY];
      first_bytes[index] = code;
    }
    const unsigned my_end = running_sum(my_bytes, run_bytes);
    if (run_bytes > (unsigned)(capacity - written)) {
      closing = PAST_INPUT;
      break;
    }
    unsigned char *cursor = output + written + my_end;
    for (int index = min(mine + CODES_EACH, count) - 1; index >= mine; --index) {
      int code = codes[index];
      for (; code >= FIRST_ENTRY; code = codes[code - FIRST_ENTRY]) *--cursor = first_bytes[code - FIRST_ENTRY + 1];
      *--cursor = code;
    }
    written += run_bytes;
    run_start += bits_before(count + 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) table[2 * blockIdx.x + 1] = closing == END ? written : -1;
}

// One block restores one band (blockIdx.y) of one row (blockIdx.x) in place. Differenced samples have at most 32 bits.
extern "C" __global__ void __launch_bounds__(THREADS)
    restore_rows(unsigned char *rows, int width, int bands, int sample_bytes, int swapped, int differenced) {
  unsigned carried = 0;
  for (int first = 0; first < width; first += THREADS) {
    const int column = first + threadIdx.x, bytes = column < width ? sample_bytes : 0;
    unsigned char *sample = rows + (((long long)blockIdx.x * width + column) * bands + blockIdx.y) * sample_bytes;
    unsigned long long value = 0;
    for (int byte = 0; byte < bytes; ++byte) value = value << 8 | sample[swapped ? byte : bytes - 1 - byte];
    if (differenced) {
      unsigned total;
      value = carried + running_sum((unsigned)value, total);
      carried += total;
    }
    for (int byte = 0; byte < bytes; ++byte) sample[byte] = value >> 8 * byte;
  }
}

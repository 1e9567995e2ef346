// Deflate decoding, and its checksum. Follows kernels.cu in one module.

constexpr int WARP = 32;
constexpr int LOOKUP_BITS = 11, LOOKUP_SIZE = 1 << LOOKUP_BITS, LONGEST_CODE = 15;
constexpr int END_OF_BLOCK = 256, LITERALS_AND_LENGTHS = 286, DISTANCES = 30;
constexpr int NO_SYMBOL = 511;
constexpr unsigned ADLER_MODULUS = 65521;

// Loads whole aligned words, one ahead of need. What lies past the segment is noticed by `bytes_used`.
struct BitReader {
  const unsigned *words;
  unsigned long long window;
  unsigned upcoming;
  int held, next, last, skipped;

  __device__ BitReader(const unsigned char *packed, int start, int size) {
    words = (const unsigned *)packed + start / 4, skipped = start % 4, last = (skipped + size - 1) / 4;
    window = 0, held = 0, next = 0, upcoming = words[0];
    take(8 * skipped);
  }
  __device__ unsigned peek() {
    if (held < 32) {
      window |= (unsigned long long)upcoming << held, held += 32;
      upcoming = words[min(++next, last)];
    }
    return window;
  }
  __device__ void drop(int count) { window >>= count, held -= count; }
  __device__ int take(int count) {
    const int bits = peek() & ((1u << count) - 1);
    drop(count);
    return bits;
  }
  __device__ int bytes_used() const { return 4 * next - held / 8 - skipped; }
};

struct HuffmanCode {
  unsigned short lookup[LOOKUP_SIZE];  // symbol * 16 + length, or 0 for a longer code
  unsigned short symbols[288], ends[LONGEST_CODE + 1];  // symbols by length, and where each length's end
  int unused;  // code space, in units of the longest code

  __device__ int search(unsigned bits, int longest) const {
    for (int length = 1, rank = 0; length <= longest; ++length, bits >>= 1) {
      rank = 2 * rank + (bits & 1);
      const int first = ends[length - 1], count = ends[length] - first;
      if (rank < count) return symbols[first + rank] * 16 + length;
      rank -= count;
    }
    return 0;
  }

  __device__ void build(const unsigned char *lengths, int count) {
    __syncthreads();
    if (threadIdx.x <= LONGEST_CODE) {  // one thread for each length
      int place = 0;
      for (int symbol = 0; symbol < count; ++symbol) place += lengths[symbol] && lengths[symbol] < threadIdx.x;
      for (int symbol = 0; symbol < count; ++symbol)
        if (threadIdx.x && lengths[symbol] == threadIdx.x) symbols[place++] = symbol;
      ends[threadIdx.x] = place;
    }
    __syncthreads();
    for (int bits = threadIdx.x; bits < LOOKUP_SIZE; bits += WARP) lookup[bits] = search(bits, LOOKUP_BITS);
    if (threadIdx.x == 0) {
      unused = 1;
      for (int length = 1; length <= LONGEST_CODE; ++length) unused = 2 * unused - (ends[length] - ends[length - 1]);
    }
    __syncthreads();
  }

  __device__ int read(BitReader &input) const {
    const unsigned bits = input.peek();
    int entry = lookup[bits % LOOKUP_SIZE];
    if (!entry && !(entry = search(bits, LONGEST_CODE))) return NO_SYMBOL;
    input.drop(entry % 16);
    return entry / 16;
  }
};

__device__ bool read_codes(BitReader &input, bool fixed, HuffmanCode &literals, HuffmanCode &distances) {
  __shared__ unsigned char lengths[288 + 32];
  int literal_count = 288, distance_count = 32;
  if (fixed) {
    for (int symbol = threadIdx.x; symbol < 288 + 32; symbol += WARP)
      lengths[symbol] = symbol < 144 ? 8 : symbol < 256 ? 9 : symbol < 280 ? 7 : symbol < 288 ? 8 : 5;
  } else {
    literal_count = 257 + input.take(5), distance_count = 1 + input.take(5);
    if (literal_count > LITERALS_AND_LENGTHS || distance_count > DISTANCES) return false;
    const int listed = 4 + input.take(4), total = literal_count + distance_count;
    for (int place = 0; place < 19; ++place) {
      // RFC 1951's order: 16, 17, 18, 0, then 8, 7, 9, 6, ... 1, 15.
      const int symbol = place < 4 ? (16 + place) % 19 : place % 2 ? 9 - place / 2 : 6 + place / 2;
      const int length = place < listed ? input.take(3) : 0;
      if (threadIdx.x == 0) lengths[symbol] = length;
    }
    distances.build(lengths, 19);  // for now, the code that the lengths are written in
    if (distances.unused) return false;
    for (int filled = 0, length = 0; filled < total;) {
      const int symbol = distances.read(input);
      const int run = symbol < 16 ? 1 : symbol < 18 ? 3 + input.take(symbol - 14) : 11 + input.take(7);
      if (filled + run > total || (symbol == 16 && !filled)) return false;
      if (symbol != 16) length = symbol < 16 ? symbol : 0;
      for (int index = threadIdx.x; index < run; index += WARP) lengths[filled + index] = length;
      filled += run;
    }
  }
  literals.build(lengths, literal_count);
  distances.build(lengths + literal_count, distance_count);
  const int used = distances.ends[LONGEST_CODE];
  return !literals.unused && (!distances.unused || (used <= 1 && distances.ends[1] == used));
}

__device__ bool read_symbols(BitReader &input, const HuffmanCode &literals, const HuffmanCode &distances,
                             unsigned char *output, int &written, int capacity) {
  // A match's last byte is stored only at the next match, so that decoding goes on while it is being loaded.
  int owed_place = -1, owed_byte = 0;
  while (true) {
    while (written + 2 <= capacity) {  // most of a photograph is literals with short codes, so take two at a time
      const unsigned bits = input.peek();
      const unsigned first = literals.lookup[bits % LOOKUP_SIZE];
      const unsigned second = literals.lookup[(bits >> first % 16) % LOOKUP_SIZE];
      if (max(first - 1, second - 1) >= END_OF_BLOCK * 16) break;
      if (threadIdx.x < 2) output[written + threadIdx.x] = (threadIdx.x ? second : first) / 16;
      input.drop(first % 16 + second % 16), written += 2;
    }
    const int symbol = literals.read(input);
    if (symbol < END_OF_BLOCK) {
      if (written == capacity) return false;
      if (threadIdx.x == 0) output[written] = symbol;
      ++written;
      continue;
    }
    if (owed_place >= 0) output[owed_place] = owed_byte, owed_place = -1;
    if (symbol == END_OF_BLOCK || symbol >= LITERALS_AND_LENGTHS) return symbol == END_OF_BLOCK;
    int rank = symbol - 257, extra = rank / 4 - 1;
    const int length = rank == 28 ? 258 : 3 + (rank < 8 ? rank : ((4 + rank % 4) << extra) + input.take(extra));
    rank = distances.read(input), extra = rank / 2 - 1;
    if (rank >= DISTANCES) return false;
    const int distance = 1 + (rank < 4 ? rank : ((2 + rank % 2) << extra) + input.take(extra));
    if (distance > written || length > capacity - written) return false;
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < length; index += WARP) {
      if (owed_place >= 0) output[owed_place] = owed_byte;
      owed_place = written + index;
      owed_byte = output[written - distance + (index < distance ? index : index % distance)];
    }
    written += length;
  }
}

// Returns the number of bytes decoded, or -1.
__device__ int inflate(BitReader &input, int size, unsigned char *output, int capacity) {
  __shared__ HuffmanCode literals, distances;
  const int method = input.take(8), flags = input.take(8);
  if (method % 16 != 8 || method / 16 > 7 || (method * 256 + flags) % 31 || flags & 32) return -1;
  int written = 0;
  // Each block costs a table. A stream of empty ones would occupy the GPU for minutes.
  for (int blocks_left = capacity / 1024 + 8; blocks_left; --blocks_left) {
    const int is_last = input.take(1), kind = input.take(2);
    if (kind == 0) {
      input.drop(input.held % 8);
      const int length = input.take(16);
      if ((length ^ input.take(16)) != 0xffff || length > capacity - written) return -1;
      for (const int stop = written + length; written < stop; ++written) {
        const int byte = input.take(8);
        if (threadIdx.x == 0) output[written] = byte;
      }
    } else {
      if (kind == 3 || !read_codes(input, kind == 1, literals, distances)) return -1;
      if (!read_symbols(input, literals, distances, output, written, capacity)) return -1;
    }
    if (input.bytes_used() > size - 4) return -1;
    if (is_last) return written;
  }
  return -1;
}

// One warp decodes one strip or tile. Its threads all follow the same bits, and share out the tables and the copies.
// The arguments and the answers are decode_lzw's.
extern "C" __global__ void __launch_bounds__(WARP)
    decode_deflate(const unsigned char *packed, int *table, unsigned char *unpacked, int capacity) {
  const int start = table[2 * blockIdx.x], size = table[2 * blockIdx.x + 1];
  BitReader input(packed, start, size);
  const int written = inflate(input, size, unpacked + (long long)blockIdx.x * capacity, capacity);
  __syncthreads();
  if (threadIdx.x == 0) table[2 * blockIdx.x] = start + input.bytes_used(), table[2 * blockIdx.x + 1] = written;
}

// `table` holds where each segment's Adler-32 is in `packed`, and its decoded size, which becomes -1 if they disagree.
extern "C" __global__ void __launch_bounds__(THREADS)
    check_adler(const unsigned char *packed, int *table, const unsigned char *unpacked, int capacity) {
  const int size = table[2 * blockIdx.x + 1];
  if (size < 0) return;
  const unsigned char *bytes = unpacked + (long long)blockIdx.x * capacity, *stored = packed + table[2 * blockIdx.x];
  unsigned long long plain = 0, weighted = 0;
  for (int index = threadIdx.x; index < size; index += THREADS)
    plain += bytes[index], weighted += (unsigned long long)(size - index) * bytes[index];
  unsigned low, high;
  running_sum(plain % ADLER_MODULUS, low);
  running_sum(weighted % ADLER_MODULUS, high);
  low = (low + 1) % ADLER_MODULUS, high = (high + size) % ADLER_MODULUS;
  if (threadIdx.x == 0 && (high != stored[0] * 256u + stored[1] || low != stored[2] * 256u + stored[3]))
    table[2 * blockIdx.x + 1] = -1;
}

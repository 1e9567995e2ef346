// Deflate decoding, and its checksum. Follows kernels.cu in one module.
//
// One block decodes one strip or tile, in passes. In a pass each thread takes SHARE_BITS of the input, and guesses that
// a code starts there. Huffman codes soon fall into step after a wrong start, so most threads end in the right place
// anyway. Each starts again from where its neighbour ended, until they all agree.

constexpr int SHARE_BITS = 192, PASS_BYTES = 16384;
constexpr int LOOKUP_BITS = 11, LOOKUP_SIZE = 1 << LOOKUP_BITS, LONGEST_CODE = 15, CODE_SPACE = 1 << LONGEST_CODE;
constexpr int END_OF_BLOCK = 256, LITERALS_AND_LENGTHS = 286, DISTANCES = 30;
constexpr int NO_SYMBOL = 511;
constexpr int LAST_LITERAL = 255;  // a pass notes each byte as itself, or as this plus the distance back to its source
constexpr unsigned ADLER_MODULUS = 65521;

enum Outcome { MORE, FULL, BLOCK_ENDED, IRREGULAR };

// Loads whole aligned words, and none past the segment. Callers compare `position` with `stop`.
struct BitReader {
  const unsigned *words;
  int position, stop;

  __device__ unsigned peek() const {
    const unsigned at = position, last = stop / 32;
    return ((unsigned long long)words[min(at / 32 + 1, last)] << 32 | words[min(at / 32, last)]) >> at % 32;
  }
  __device__ int take(int count) {
    const int bits = peek() & ((1u << count) - 1);
    position += count;
    return bits;
  }
  __device__ void skip_to_byte() { position = (position + 7) / 8 * 8; }
};

struct HuffmanCode {
  unsigned short lookup[LOOKUP_SIZE];  // symbol * 16 + length, or 0 for a longer code
  unsigned short symbols[288];  // in the order of their codes
  int ends[LONGEST_CODE + 1], spaces[LONGEST_CODE + 1];  // symbols and code space used up to each length

  __device__ bool is_complete() const { return spaces[LONGEST_CODE] == CODE_SPACE; }

  __device__ int search(unsigned bits, int shortest, int longest) const {
    const int code = __brev(bits) >> (32 - LONGEST_CODE);
    for (int length = shortest; length <= longest; ++length)
      if (code < spaces[length])
        return symbols[ends[length - 1] + ((code - spaces[length - 1]) >> (LONGEST_CODE - length))] * 16 + length;
    return 0;
  }

  __device__ void build(const unsigned char *lengths, int count) {
    __syncthreads();
    const int thread = threadIdx.x, length = thread < count ? lengths[thread] : 0;
    int place = 0, end = 0, space = 0;
    if (thread <= max(count, LONGEST_CODE))
      for (int symbol = 0; symbol < count; ++symbol) {
        const int other = lengths[symbol];
        place += other && (other < length || (other == length && symbol < thread));
        if (other && other <= thread) ++end, space += CODE_SPACE >> other;
      }
    if (length) symbols[place] = thread;
    if (thread <= LONGEST_CODE) ends[thread] = end, spaces[thread] = space;
    __syncthreads();
    for (int bits = thread; bits < LOOKUP_SIZE; bits += THREADS) lookup[bits] = search(bits, 1, LOOKUP_BITS);
    __syncthreads();
  }

  __device__ int read(BitReader &input) const {
    const unsigned bits = input.peek();
    unsigned entry = lookup[bits % LOOKUP_SIZE];
    if (!entry && !(entry = search(bits, LOOKUP_BITS + 1, LONGEST_CODE))) return NO_SYMBOL;
    input.position += entry % 16;
    return entry / 16;
  }
};

struct Codes {
  HuffmanCode literals, distances;
};

// Every thread follows the same bits here.
__device__ bool read_codes(BitReader &input, bool fixed, Codes &codes) {
  __shared__ unsigned char lengths[288 + 32];
  HuffmanCode &literals = codes.literals, &distances = codes.distances;
  const int thread = threadIdx.x;
  int literal_count = 288, distance_count = 32;
  if (fixed) {
    if (thread < 288 + 32)
      lengths[thread] = thread < 144 ? 8 : thread < 256 ? 9 : thread < 280 ? 7 : thread < 288 ? 8 : 5;
  } else {
    literal_count = 257 + input.take(5), distance_count = 1 + input.take(5);
    if (literal_count > LITERALS_AND_LENGTHS || distance_count > DISTANCES) return false;
    const int listed = 4 + input.take(4), total = literal_count + distance_count;
    for (int place = 0; place < 19; ++place) {
      // RFC 1951's order: 16, 17, 18, 0, then 8, 7, 9, 6, ... 1, 15.
      const int symbol = place < 4 ? (16 + place) % 19 : place % 2 ? 9 - place / 2 : 6 + place / 2;
      const int length = place < listed ? input.take(3) : 0;
      if (thread == symbol) lengths[symbol] = length;
    }
    distances.build(lengths, 19);  // for now, the code that the lengths are written in
    if (!distances.is_complete()) return false;
    for (int filled = 0, length = 0; filled < total;) {
      const int symbol = distances.read(input);
      const int run = symbol < 16 ? 1 : symbol < 18 ? 3 + input.take(symbol - 14) : 11 + input.take(7);
      if (filled + run > total || (symbol == 16 && !filled)) return false;
      if (symbol != 16) length = symbol < 16 ? symbol : 0;
      if (thread < run) lengths[filled + thread] = length;
      filled += run;
    }
  }
  literals.build(lengths, literal_count);
  distances.build(lengths + literal_count, distance_count);
  const int used = distances.ends[LONGEST_CODE];
  return literals.is_complete() && (distances.is_complete() || (used <= 1 && distances.ends[1] == used));
}

// Reads the symbols that start before bit `until`, advancing `bytes` up to `room`. Without `notes` it only counts.
__device__ Outcome read_share(BitReader &input, int until, const Codes &codes, int &bytes, int room, int written,
                              volatile unsigned short *notes) {
  while (input.position < until) {
    const int start = input.position, symbol = codes.literals.read(input);
    int length = 1, note = symbol;
    if (symbol >= LITERALS_AND_LENGTHS || start >= input.stop) return IRREGULAR;
    if (symbol == END_OF_BLOCK) return BLOCK_ENDED;
    if (symbol > END_OF_BLOCK) {
      int rank = symbol - 257, extra = rank / 4 - 1;
      length = rank == 28 ? 258 : 3 + (rank < 8 ? rank : ((4 + rank % 4) << extra) + input.take(extra));
      rank = codes.distances.read(input), extra = rank / 2 - 1;
      if (rank >= DISTANCES) return IRREGULAR;
      const int distance = 1 + (rank < 4 ? rank : ((2 + rank % 2) << extra) + input.take(extra));
      if (notes && distance > written + bytes) return IRREGULAR;
      note = LAST_LITERAL + distance;
    }
    if (bytes + length > room) {
      input.position = start;
      return FULL;
    }
    if (notes)
      for (int index = 0; index < length; ++index) notes[bytes + index] = note;
    bytes += length;
  }
  return MORE;
}

// Follows each note back to a byte. Threads shorten the chains for each other, and an old note is as true as a new one.
__device__ void write_pass(volatile unsigned short *notes, int count, unsigned char *output) {
  for (int index = threadIdx.x; index < count; index += THREADS) {
    int note = notes[index];
    while (note > LAST_LITERAL) {
      const int source = index - (note - LAST_LITERAL), earlier = source < 0 ? output[source] : notes[source];
      notes[index] = note = earlier <= LAST_LITERAL ? earlier : note + earlier - LAST_LITERAL;
    }
    output[index] = note;
  }
}

__device__ Outcome decode_pass(BitReader &input, const Codes &codes, unsigned char *output, int &written,
                               int capacity) {
  __shared__ unsigned short notes[PASS_BYTES];
  __shared__ int ends[THREADS], first_event, pass_end, pass_bytes, pass_outcome, irregular;
  const int thread = threadIdx.x, room = min(PASS_BYTES, capacity - written);
  int start = input.position + thread * SHARE_BITS, my_bytes, my_end, event;
  const int until = start + SHARE_BITS;
  bool moved = true;
  Outcome outcome;
  do {
    if (moved) {
      input.position = start, my_bytes = 0;
      outcome = read_share(input, until, codes, my_bytes, room, written, nullptr);
      ends[thread] = outcome == MORE ? input.position : until;
    }
    if (thread == 0) first_event = 2 * THREADS - 1, irregular = 0;
    unsigned total;
    my_end = running_sum(my_bytes, total);
    // An even event is a thread that started in the wrong place. An odd one is the thread that ends the pass.
    moved = thread && start != ends[thread - 1];
    if (moved) start = ends[thread - 1];
    if (moved || outcome != MORE || my_end > room) atomicMin(&first_event, 2 * thread + !moved);
    __syncthreads();
    event = first_event;
    __syncthreads();
  } while (event % 2 == 0);

  if (thread <= event / 2) {
    int bytes = my_end - my_bytes;
    input.position = start;
    outcome = read_share(input, until, codes, bytes, room, written, notes);
    if (outcome == IRREGULAR || (outcome == FULL && !bytes)) irregular = 1;
    if (thread == event / 2) pass_end = input.position, pass_bytes = bytes, pass_outcome = outcome;
  }
  __syncthreads();
  if (irregular) return IRREGULAR;
  write_pass(notes, pass_bytes, output + written);
  input.position = pass_end, written += pass_bytes, outcome = Outcome(pass_outcome);
  __syncthreads();
  return outcome;
}

// Returns the number of bytes decoded, or -1.
__device__ int inflate(BitReader &input, unsigned char *output, int capacity) {
  __shared__ Codes codes;
  const int method = input.take(8), flags = input.take(8);
  if (method % 16 != 8 || method / 16 > 7 || (method * 256 + flags) % 31 || flags & 32) return -1;
  int written = 0;
  // Each block costs a table. A stream of empty ones would occupy the GPU for minutes.
  for (int blocks_left = capacity / 1024 + 8; blocks_left; --blocks_left) {
    const int is_last = input.take(1), kind = input.take(2);
    if (kind == 0) {
      input.skip_to_byte();
      const int length = input.take(16);
      if ((length ^ input.take(16)) != 0xffff || length > capacity - written) return -1;
      if (input.position + 8 * length > input.stop) return -1;
      const unsigned char *stored = (const unsigned char *)input.words + input.position / 8;
      for (int index = threadIdx.x; index < length; index += THREADS) output[written + index] = stored[index];
      input.position += 8 * length, written += length;
    } else {
      if (kind == 3 || !read_codes(input, kind == 1, codes)) return -1;
      for (Outcome outcome = MORE; outcome != BLOCK_ENDED;)
        if ((outcome = decode_pass(input, codes, output, written, capacity)) == IRREGULAR) return -1;
    }
    if (input.position > input.stop) return -1;
    if (is_last) return written;
  }
  return -1;
}

// The arguments and the answers are decode_lzw's, but each start is also replaced, by that of the checksum.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    decode_deflate(const unsigned char *packed, int *table, unsigned char *unpacked, int capacity) {
  const int start = table[2 * blockIdx.x], size = table[2 * blockIdx.x + 1];
  BitReader input = {(const unsigned *)packed + start / 4, start % 4 * 8, (start % 4 + max(size - 4, 0)) * 8};
  const int written = inflate(input, unpacked + (long long)blockIdx.x * capacity, capacity);
  input.skip_to_byte();
  __syncthreads();
  if (threadIdx.x == 0) table[2 * blockIdx.x] = start / 4 * 4 + input.position / 8, table[2 * blockIdx.x + 1] = written;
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

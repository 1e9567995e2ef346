// Checking and decoding tiles, with a warp for each.

constexpr unsigned CRC_POLYNOMIAL = 0xedb88320u;
constexpr int RING_WORDS = 512;  // of the stream, fetched half at a time

__device__ unsigned times_x(unsigned polynomial) { return polynomial >> 1 ^ (polynomial & 1 ? CRC_POLYNOMIAL : 0); }

__device__ unsigned crc_product(unsigned first, unsigned second) {
  unsigned product = 0;
  for (; first; first <<= 1, second = times_x(second)) product ^= first >> 31 ? second : 0;
  return product;
}

// Each lane takes a part. A part's CRC times x to the power of the bits that follow it is its share of the whole's.
__device__ unsigned warp_crc32(const unsigned char *bytes, long long length) {
  __shared__ unsigned table[256];
  for (int byte = threadIdx.x; byte < 256; byte += LANES) {
    unsigned entry = byte;
    for (int bit = 0; bit < 8; ++bit) entry = times_x(entry);
    table[byte] = entry;
  }
  __syncwarp();
  const long long end = length * (threadIdx.x + 1) / LANES;
  unsigned crc = ~0u;
#pragma unroll 8
  for (long long at = length * threadIdx.x / LANES; at < end; ++at) crc = crc >> 8 ^ table[(crc ^ bytes[at]) & 255];
  crc = ~crc;
  unsigned power = 1u << 23;  // x to the 8
  for (long long after = length - end; after; after >>= 1, power = crc_product(power, power))
    if (after & 1) crc = crc_product(crc, power);
  for (int distance = LANES / 2; distance; distance /= 2) crc ^= __shfl_xor_sync(ALL_LANES, crc, distance);
  return crc;
}

// Rounds as a division does, given the rounded reciprocal, in fewer instructions.
__device__ inline float divided(float value, const float *divisor) {
  const float reciprocal = __ldg(divisor + 1), quotient = value * reciprocal;
  return fmaf(fmaf(-quotient, __ldg(divisor), value), reciprocal, quotient);
}

// `row` and `column` are the tile's own, and may lie outside the region.
__device__ void write_sample(const ExactTile &tile, int band, int row, int column, int sample) {
  const long long y = tile.top + row, x = tile.left + column;
  if (y < 0 || y >= tile.height || x < 0 || x >= tile.width) return;
  if (tile.terms) {
    const float *terms = (const float *)tile.terms + 5 * band;
    ((float *)tile.image)[(band * tile.height + y) * tile.width + x] = divided(divided(sample, terms) - __ldg(terms + 2), terms + 3);
  } else {
    const long long place = (y * tile.width + x) * tile.bands + band;
    if (tile.sample_bytes == 2) ((unsigned short *)tile.image)[place] = sample;
    else ((unsigned char *)tile.image)[place] = sample;
  }
}

struct Decoder {
  const ExactTile &tile;
  const unsigned char *bytes;
  unsigned short *ring;
  long long words, cursor, fetched;
  unsigned state;
  int number;  // of the band
  bool is_valid;

  // A step reads at most two words a lane. Past its end, a damaged stream reads as zeros.
  __device__ void fetch() {
    if (cursor + 2 * LANES <= fetched) return;
    __syncwarp();
#pragma unroll
    for (int part = 0; part < RING_WORDS / 2; part += LANES) {
      const long long word = fetched + part + threadIdx.x;
      ring[word & (RING_WORDS - 1)] = word < words ? bytes[2 * word] | bytes[2 * word + 1] << 8 : 0;
    }
    fetched += RING_WORDS / 2;
    __syncwarp();
  }

  __device__ void refill() {
    const unsigned low = __ballot_sync(ALL_LANES, state < LOWEST_STATE);
    if (state < LOWEST_STATE) state = state << 16 | ring[((int)cursor + lanes_before(low)) & (RING_WORDS - 1)];
    cursor += __popc(low);
  }

  __device__ int rank(const int *band, const Sample &sample) {
    fetch();
    const int *model = (const int *)tile.model;
    int folded = 0;
    if (sample.is_active) {
      const int bucket = state >> BUCKET_BITS & (TOKENS - 1);
      const uint2 both = __ldg((const uint2 *)(model + band[AT_BUCKETS]) + band[AT_TABLES + sample.context] * TOKENS + bucket);
      const int cutoff = both.x & 127, beyond = (int)(state & ((1 << BUCKET_BITS) - 1)) - cutoff;
      const unsigned entry = beyond < 0 ? bucket | both.x >> 7 << 6 | cutoff << 19 : both.y;
      state = (entry >> 6 & 0x1fff) * (state >> SLOT_BITS) + (entry >> 19) + beyond;
      folded = entry & 63;
    }
    refill();
    if (folded >= PLAIN_TOKENS) {
      const int bits = (folded >> 2) - 2;
      folded = (4 | (folded & 3)) << bits | (state & ((1 << bits) - 1));
      state >>= bits;
    }
    refill();
    const int rank = (sample.guess - ((folded >> 1 ^ -(folded & 1) ^ sample.flip) - sample.flip)) & 0xffff;

    if (sample.is_active && rank >= band[AT_COUNT]) {
      is_valid = false;
    } else if (sample.is_active) {
      const int level = band[AT_STRIDE] ? band[AT_FIRST] + rank * band[AT_STRIDE] : __ldg(model + band[AT_LEVELS] + rank);
      write_sample(tile, number, sample.row, sample.column, level);
    }
    return rank;
  }
};

__device__ void copy_plain_tile(const ExactTile &tile, const unsigned char *bytes) {
  const int columns = tile.columns, pixels = tile.rows * columns;
  for (int pixel = threadIdx.x; pixel < pixels; pixel += LANES)
    for (int band = 0; band < tile.bands; ++band) {
      const unsigned char *at = bytes + (pixel * tile.bands + band) * tile.sample_bytes;
      const int sample = tile.sample_bytes == 2 ? at[0] | at[1] << 8 : at[0];
      write_sample(tile, band, pixel / columns, pixel % columns, tile.is_signed ? (short)sample : sample);
    }
}

__device__ int decode_tile(const ExactTile &tile, const unsigned char *bytes) {
  __shared__ unsigned short ring[RING_WORDS];
  if (warp_crc32(bytes, tile.length) != tile.checksum) return BAD_CHECKSUM;
  if (tile.length == tile.rows * tile.columns * tile.bands * tile.sample_bytes) {
    copy_plain_tile(tile, bytes);
    return 0;
  }
  const int lane = threadIdx.x, lanes = min((int)tile.rows, LANES);
  if (!tile.model || tile.length % 2 || tile.length < 4 * lanes) return BAD_STREAM;

  Decoder decoder = {tile, bytes, ring, tile.length / 2, 2 * lanes, 0, LOWEST_STATE, 0, true};
  decoder.fetch();
  if (lane < lanes) decoder.state = ring[2 * lane] | (unsigned)ring[2 * lane + 1] << 16;
  decoder.is_valid = decoder.state >= LOWEST_STATE;
  for (;; ++decoder.number) {
    if (__ballot_sync(ALL_LANES, !decoder.is_valid) || decoder.cursor > decoder.words) return BAD_STREAM;
    if (decoder.number == tile.bands) break;
    walk(tile, decoder.number, decoder);
  }
  return __ballot_sync(ALL_LANES, decoder.state != LOWEST_STATE) || decoder.cursor != decoder.words ? BAD_STREAM : 0;
}

// A tile's `start` counts from the table's own address.
extern "C" __global__ void __launch_bounds__(LANES) decode_tiles(const ExactTile *tiles, unsigned char *faults) {
  const ExactTile tile = tiles[blockIdx.x];
  const int fault = decode_tile(tile, (const unsigned char *)tiles + tile.start);
  if (threadIdx.x == 0) faults[blockIdx.x] = fault;
}

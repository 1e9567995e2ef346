// Counting tokens and writing streams, with a warp for each tile. cpu.py writes the same bytes.

// `counts` is [bands, values of the sample type].
extern "C" __global__ void count_values(const unsigned char *samples, long long count, int bands, int sample_bytes,
                                        unsigned *counts) {
  for (long long at = blockIdx.x * LANES + threadIdx.x; at < count; at += COUNTING_WARPS * LANES) {
    const int sample = sample_bytes == 2 ? ((const unsigned short *)samples)[at] : samples[at];
    atomicAdd(counts + (at % bands << 8 * sample_bytes) + sample, 1u);
  }
}

__device__ int plain_bits(int folded) { return folded < PLAIN_TOKENS ? 0 : 29 - __clz(folded); }

__device__ int token_of(int folded) {
  const int bits = plain_bits(folded);
  return bits ? 4 * bits + 4 + (folded >> bits) : folded;
}

// Gives the wavefront one band's ranks, and either counts their tokens or records them.
struct Recorder {
  const ExactTile &tile;
  int number;  // of the band
  const unsigned short *rank_of;
  unsigned *counts;
  int *records;

  __device__ int rank(const int *, const Sample &sample) {
    int rank = 0, record = NO_SAMPLE;
    if (sample.is_active) {
      const long long place = ((tile.top + sample.row) * tile.width + tile.left + sample.column) * tile.bands + number;
      rank = tile.sample_bytes == 2 ? rank_of[(long long)number << 16 | ((const unsigned short *)tile.image)[place]]
                                    : rank_of[number << 8 | ((const unsigned char *)tile.image)[place]];
      const int residual = (short)(((sample.guess - rank) ^ sample.flip) - sample.flip);
      const int folded = (2 * residual ^ residual >> 15) & 0xffff;
      record = sample.context << 16 | folded;
      if (counts) atomicAdd(counts + sample.context * TOKENS + token_of(folded), 1u);
    }
    if (records) records[sample.step * LANES + threadIdx.x] = record;
    return rank;
  }
};

// `counts` is [copies, bands, CONTEXTS, TOKENS]. With only one copy, all warps would queue for the same few counters.
extern "C" __global__ void __launch_bounds__(LANES)
    count_tokens(const ExactTile *tiles, const unsigned short *rank_of, unsigned *counts, int copies) {
  const ExactTile tile = tiles[blockIdx.x];
  for (int number = 0; number < tile.bands; ++number) {
    unsigned *own = counts + (blockIdx.x % copies * tile.bands + number) * CONTEXTS * TOKENS;
    Recorder recorder = {tile, number, rank_of, own, nullptr};
    walk(tile, number, recorder);
  }
}

struct Writer {
  unsigned short *end;
  int room, written;  // words
  unsigned state;

  // rANS writes backwards, and the decoder's lanes read in ascending order.
  __device__ void spill(bool is_full) {
    const unsigned full = __ballot_sync(ALL_LANES, is_full);
    written = min(written + __popc(full), room + 1);
    if (is_full && written <= room) end[lanes_before(full) - written] = state;
    if (is_full) state >>= 16;
  }
};

// A tile's stream ends at its `start` in `coded`. Its length is 0 if it would be no shorter than the tile's samples.
// After a tile's `carried` there is as much room again for each band's records.
extern "C" __global__ void __launch_bounds__(LANES)
    encode_tiles(const ExactTile *tiles, const unsigned short *rank_of, const int *spans, const unsigned short *slots,
                 unsigned char *coded, int *lengths) {
  const ExactTile tile = tiles[blockIdx.x];
  const int lane = threadIdx.x, lanes = min((int)tile.rows, LANES), steps = wavefront_steps(tile.rows, tile.columns);
  for (int number = 0; number < tile.bands; ++number) {
    Recorder recorder = {tile, number, rank_of, nullptr, (int *)tile.carried + (number + 1LL) * steps * LANES};
    walk(tile, number, recorder);
  }

  const int room = (tile.rows * tile.columns * tile.bands * tile.sample_bytes - 1) / 2;
  Writer writer = {(unsigned short *)(coded + tile.start), room, 0, LOWEST_STATE};
  for (int number = tile.bands - 1; number >= 0; --number) {
    const int *records = (const int *)tile.carried + (number + 1LL) * steps * LANES + lane;
    const int *tables = (const int *)tile.model + number * BAND_WORDS + AT_TABLES;
    for (int step = steps - 1; step >= 0; --step) {
      const int record = records[step * LANES];
      const bool is_active = record != NO_SAMPLE;
      const int folded = is_active ? record & 0xffff : 0, bits = plain_bits(folded);
      const long long table = is_active ? tables[record >> 16] : 0;
      const unsigned span = spans[table * TOKENS + token_of(folded)], frequency = span >> 16;
      writer.spill(bits && writer.state >> (32 - bits));
      writer.state = writer.state << bits | (folded & ((1 << bits) - 1));
      writer.spill(is_active && writer.state >> (32 - SLOT_BITS) >= frequency);
      if (is_active) {
        const unsigned slot = slots[(table << SLOT_BITS) + (span & 0xffff) + writer.state % frequency];
        writer.state = writer.state / frequency << SLOT_BITS | slot;
      }
    }
  }
  const int words = writer.written + 2 * lanes;
  if (words <= room && lane < lanes) {
    writer.end[2 * lane - words] = writer.state;
    writer.end[2 * lane + 1 - words] = writer.state >> 16;
  }
  if (lane == 0) lengths[blockIdx.x] = words <= room ? 2 * words : 0;
}

// One band of one tile, by one warp. wavefront.py explains the order, and computes the same numbers on the CPU.
//
// A lane keeps its neighbours in registers and slides them along its row. At each step it takes one new column of them
// from the lane above. The first lane takes its own from the last, which passed that way `pitch - LANES * LAG` steps ago.

constexpr unsigned ALL_LANES = 0xffffffffu;

struct Passed {
  unsigned ranks;  // the lane's own, and in the high half the one above it
  int error, mean;
};

struct Sample {
  int step, row, column;
  bool is_active;  // or the lane is in a margin or past the last row
  int context;
  int guess;
  int flip;  // -1 to negate the residual, or 0
};

__device__ int row_pitch(int columns) { return max(columns + 2 * MARGIN, LANES * LAG); }

__device__ int wavefront_steps(int rows, int columns) {
  return (rows - 1) / LANES * row_pitch(columns) + (rows - 1) % LANES * LAG + MARGIN + columns;
}

// `coder.rank(band, sample)` reads or writes the sample. Every lane calls it at every step.
template <class Coder>
__device__ void walk(const ExactTile &tile, int number, Coder &coder) {
  __shared__ __align__(16) int band[BAND_WORDS];
  __shared__ Passed delayed[LARGEST_TILE + 2 * MARGIN - LANES * LAG + 1];
  const int lane = threadIdx.x, rows = tile.rows, columns = tile.columns;
  __syncwarp();
  for (int word = lane; word < BAND_WORDS; word += LANES) band[word] = ((const int *)tile.model)[number * BAND_WORDS + word];
  __syncwarp();

  const int pitch = row_pitch(columns), steps = wavefront_steps(rows, columns), delay = pitch - LANES * LAG + 1;
  const int highest = 64 * (band[AT_COUNT] - 1), calm = band[AT_CALM], busy = band[AT_BUSY];
  const bool is_last = number + 1 == tile.bands, is_stepped = band[AT_STEPPED];
  unsigned scale[SCALE_WEIGHTS];
#pragma unroll
  for (int place = 0; place < SCALE_WEIGHTS; ++place) scale[place] = band[AT_SCALE_WEIGHTS + place];

  int w, ww, n, nw, ne, nww, nee, nn, nnw, nne, nnww, nnee;
  w = ww = n = nw = ne = nww = nee = nn = nnw = nne = nnww = nnee = band[AT_SEED];
  int error_w, error_ww, error_n, error_nw, error_ne, error_nww, error_nee, mean_w;
  error_w = error_ww = error_n = error_nw = error_ne = error_nww = error_nee = mean_w = band[AT_SEED_ERROR];
  int *carried = (int *)tile.carried + lane;
  int row = lane, column = -MARGIN - LAG * lane, turn = 0, next_carried = number ? carried[0] : 0;

  for (int step = 0; step < steps; ++step) {
    const int newer = (short)next_carried, older = next_carried >> 16;
    if (number && step + 1 < steps) next_carried = carried[(step + 1) * LANES];

    Passed above = {__shfl_up_sync(ALL_LANES, w | (unsigned)n << 16, 1), __shfl_up_sync(ALL_LANES, error_w, 1),
                    __shfl_up_sync(ALL_LANES, mean_w, 1)};
    // Above the tile lie the first row's own samples, delayed.
    if (lane == 0) above = step + LAG <= pitch ? Passed{w * 0x10001u, error_w, mean_w} : delayed[turn];
    __syncwarp();
    nww = nw, nw = n, n = ne, ne = nee, nee = above.ranks & 0xffff;
    nnww = nnw, nnw = nn, nn = nne, nne = nnee, nnee = above.ranks >> 16;
    error_nww = error_nw, error_nw = error_n, error_n = error_ne, error_ne = error_nee, error_nee = above.error;

    const int across = abs(w - ww) + abs(n - nw) + abs(n - ne), down = abs(w - nw) + abs(n - nn) + abs(ne - nne);
    const int activity = across + down;
    const int kind = row < 2 ? CLASSES - 2 + row
                             : 3 * ((activity > calm) + (activity > busy)) + (across > 2 * down) + 2 * (down > 2 * across);
    const uint4 *weights = (const uint4 *)(band + AT_WEIGHTS + kind * CLASS_WORDS);
    const uint4 a = weights[0], b = weights[1], c = weights[2], d = weights[3];
    const unsigned sum = a.x * w + a.y * n + a.z * nw + a.w * ne + b.x * ww + b.y * nn + b.z * nww + b.w * nee +
                         c.x * nnw + c.y * nne + c.z * nnww + c.w * nnee + d.x * min(min(w, n), min(nw, ne)) +
                         d.y * max(max(w, n), max(nw, ne)) + d.z * newer + d.w * older + weights[4].x;
    const int median = min(max(w + n - nw, min(w, n)), max(w, n));
    const int guess = min(max(is_stepped ? 64 * median : (int)sum >> 4, 0), highest);
    const int whole = (guess + 32) >> 6, fraction = guess - 64 * whole;

    const int mean = (mean_w + above.mean) >> 1;
    const unsigned expected = scale[0] * error_w + scale[1] * error_n + scale[2] * (error_nw + error_ne) +
                              scale[3] * (error_ww + error_nww + error_nee) + scale[4] * mean + scale[5] * activity +
                              scale[6] * whole + scale[7] * abs(newer) + scale[8];
    const int bounded = min(max((int)expected >> 7, 4), (1 << 21) - 1), octave = 29 - __clz(bounded);
    const int grade = 4 * octave + (bounded >> octave & 3);
    const bool is_fine = grade < FINE_GRADES;
    const int context = is_stepped ? 1 + 8 * min(octave, STEPPED_OCTAVES - 1) + (w == nw) + 2 * (n == nw) + 4 * (n == ne)
                        : is_fine  ? 1 + 4 * grade + min(abs(fraction) >> 3, 3)
                                   : 1 + 3 * FINE_GRADES + grade;
    const bool is_flipped = is_stepped ? w + n + nw + ne < 4 * whole : is_fine && fraction < 0;
    const bool is_active = row < rows && column >= 0 && column < columns;

    const int rank =
        coder.rank(band, Sample{step, row, column, is_active, activity | newer ? context : 0, whole, -is_flipped});

    const int residual = 64 * rank - guess;
    if (!is_last) carried[step * LANES] = (unsigned)newer << 16 | (min(max(residual >> 4, -32767), 32767) & 0xffff);
    ww = w, error_ww = error_w;
    if (is_active) {
      w = rank, error_w = abs(residual), mean_w = mean + ((error_w - mean) >> 3);
    } else if (column == -MARGIN) {
      w = nee, error_w = error_nee, mean_w = above.mean;
    }
    if (++column == pitch - MARGIN) column = -MARGIN, row += LANES;
    if (lane == LANES - 1) delayed[turn] = {w | (unsigned)n << 16, error_w, mean_w};
    if (++turn == delay) turn = 0;
    __syncwarp();
  }
}

__device__ int lanes_before(unsigned lanes) { return __popc(lanes & ((1u << threadIdx.x) - 1)); }

// Reads a row's scales for `many_tokens`, well ahead of their use.
//
// The copy engine can't: it needs rows that start at multiples of 16 bytes. So each thread of a
// quad loads one scale word, and the four hand them round over the next steps.

constexpr int STEPS_PER_LOAD = 4 / SCALE_WORDS_PER_STEP;

struct ScaleReader {
  // A row's scales may start anywhere, so a scale word is cut from the two aligned words around it.
  const u8* aligned_start;
  u32 misalignment;
  u32 current_word, next_low, next_high;

  __device__ ScaleReader(const Weight& weight, u32 row, u32 width) {
    const u8* start = first_scale(weight, row, width);
    misalignment = SWIZZLED ? 0 : u64(start) % 4;
    aligned_start = start - misalignment;
  }

  // As assembly, so that the compiler leaves the load this early.
  __device__ static u32 load(const u8* address) {
    u32 value;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
    return value;
  }

  // Starts to load the scales from `step` on. It touches no word that lies wholly outside the row.
  __device__ void prefetch(int step, int width) {
    const int index = step * SCALE_WORDS_PER_STEP + threadIdx.x % 4;
    const int blocks_left = u32(width) / BLOCK - 4 * index;
    const u8* address = aligned_start + index * SCALE_WORD_STRIDE;
    next_low = next_high = 0;
    if (!HAS_BLOCK_SCALES) return;
    if (blocks_left > 0) next_low = load(address);
    if (misalignment && blocks_left > 4 - int(misalignment)) next_high = load(address + 4);
  }

  __device__ void take_prefetched() {
    current_word = __funnelshift_r(next_low, next_high, 8 * misalignment);
  }

  // The scale bytes of this thread's piece, `steps` after the step that was prefetched.
  __device__ u32 scales(u32 steps, int piece) const {
    const u32 block = u32(piece_column(0, piece)) / BLOCK;
    const u32 scale_word =
        __shfl_sync(WHOLE_WARP, current_word, steps * SCALE_WORDS_PER_STEP + block / 4, 4);
    if (FLOAT8) return scale_word;
    return pick_bytes(scale_word, 0, (NVFP4 ? 0x4410 : 0x4440) + block % 4 * (NVFP4 ? 0x11 : 1));
  }
};

// The largest scale byte of each of two rows, from `first_step` to `last_column`.
// A whole warp calls this.
__device__ inline void find_largest_scales(ScaleReader readers[2], int first_step, int last_column,
                                           u32 largest[2]) {
  constexpr int LOADS = 8;
  // A maximum of 16-bit halves has that of their high bytes as its own high byte.
  u32 halves[2] = {};
  for (int step = first_step; step * STEP < last_column; step += LOADS * STEPS_PER_LOAD) {
    u32 lows[LOADS][2], highs[LOADS][2];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
#pragma unroll
      for (int r = 0; r < 2; r++) {
        readers[r].prefetch(step + i * STEPS_PER_LOAD, last_column);
        lows[i][r] = readers[r].next_low, highs[i][r] = readers[r].next_high;
      }
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const int index = (step + i * STEPS_PER_LOAD) * SCALE_WORDS_PER_STEP + threadIdx.x % 4;
      const int blocks_inside = max(last_column / BLOCK - 4 * index, 0);
      const u32 inside = __funnelshift_lc(WHOLE_WARP, 0, 8 * blocks_inside);
#pragma unroll
      for (int r = 0; r < 2; r++) {
        const u32 four =
            __funnelshift_r(lows[i][r], highs[i][r], 8 * readers[r].misalignment) & inside;
        halves[r] = __vimax3_u16x2(halves[r], four, four << 8);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < 2; r++) {
    largest[r] = max(halves[r] >> 24, halves[r] >> 8 & 0xFF);
    largest[r] = max(largest[r], __shfl_xor_sync(WHOLE_WARP, largest[r], 1));
    largest[r] = max(largest[r], __shfl_xor_sync(WHOLE_WARP, largest[r], 2));
  }
}

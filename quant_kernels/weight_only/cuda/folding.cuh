// MXFP4 weights as E4M3, for FP8 tensor cores, which take no block scales.
//
// Each row gets one scale, from its largest block scale. A block whose scale is 2^d smaller has
// its elements made 2^d smaller instead. That is exact up to d = 14, and rounds beyond.

// E4M3 holds E2M1's largest value, 6, times 2^6.
constexpr int LIFT = 6;
// From this distance on, all elements round to zero.
constexpr int FARTHEST = 19;

// For each d, the eight magnitudes of E2M1 times 2^(LIFT - d), as E4M3.
struct FoldingTable {
  uint2 magnitudes[FARTHEST + 1];

  __device__ void fill() {
    for (int index = threadIdx.x; index < 8 * (FARTHEST + 1); index += blockDim.x) {
      const float element = __uint_as_float(fp4_pair(index % 8, 0) << 16) * 0x1p126f;
      const float value = element * (1 << LIFT) / (1 << index / 8);
      u16 code;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(code) : "f"(value));
      ((u8*)magnitudes)[index] = code;
    }
  }

  __device__ uint2 of_block(u32 scale, u32 largest_scale) const {
    return magnitudes[min(largest_scale - scale, FARTHEST)];
  }
};

// What a row's sums must be multiplied by.
__device__ inline float folded_row_scale(u32 largest_scale) {
  return widened_pair(e8m0_pair(largest_scale)).x / (1 << LIFT);
}

// A word's eight E2M1 codes as two words of E4M3, in their own order.
__device__ inline void fold_octet(u32 codes, uint2 magnitudes, u32 words[2]) {
#pragma unroll
  for (int i = 0; i < 2; i++) {
    // 1. Each code's three low bits pick its magnitude from the table.
    const u32 unsigned_four =
        pick_bytes(magnitudes.x, magnitudes.y, (codes & 0x77777777) >> 16 * i);
    // 2. An odd code's sign is the top bit of a byte, and an even one's is after a shift.
    const u32 signs = pick_bytes(codes << 4, codes, i ? 0x7362 : 0x5140);
    words[i] = select_bits(0x80808080, signs, unsigned_four);
  }
}

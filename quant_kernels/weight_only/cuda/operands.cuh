// Which elements each thread takes, and how it turns them into operands of the tensor cores.
//
// The weights are the left operand of a tensor-core instruction (an MMA), and the tokens the right.
// In an MMA, a quad of four neighbouring threads shares each row, and takes its columns in turns.
// But a sum over K may take its terms in any order, if both operands agree. So here each thread
// takes a *piece*, 16 neighbouring bytes of codes, which come in one load and under one scale (two
// in NVFP4). The tokens are then put in the order that the weights happen to come in.
//
//   step     128 columns of a row. Each thread of the quad has 32 of them, in one or two pieces.
//   octet    8 neighbouring columns of a piece. A thread has four in each step.
//   pair     two 16-bit values in one register. An MMA takes two pairs from each of its rows.
//
// Macros: BITS is 4 for E2M1 elements or 8 for E4M3. Blocks have an E8M0 scale for 32 elements, or
// with NVFP4 an E4M3 scale for 16, or with FLOAT8 an fp32 scale for a step, or without
// HAS_BLOCK_SCALES none. SWIZZLED says that the scales are in cuBLAS's layout.

constexpr int STEP = 128;
constexpr int OCTETS = 4;
constexpr int PIECE_COLUMNS = 128 / BITS;
constexpr int PIECES = 32 / PIECE_COLUMNS;
constexpr int OCTETS_PER_PIECE = OCTETS / PIECES;
constexpr int BLOCK = NVFP4 ? 16 : 32;  // The elements for each byte of scales.
constexpr int SCALE_WORDS_PER_STEP = STEP / BLOCK / 4;
// What NVFP4's sums must be multiplied by. See `factor_of`.
constexpr float SUM_FACTOR = NVFP4 ? 256 : 1;

__device__ inline int piece_column(int step, int piece) {
  return step * STEP + (piece * 4 + threadIdx.x % 4) * PIECE_COLUMNS;
}

__device__ inline int octet_column(int step, int octet) {
  return piece_column(step, octet / OCTETS_PER_PIECE) + octet % OCTETS_PER_PIECE * 8;
}

// A row past the end of the tile stands for its last one. Its results are never stored.
__device__ inline u32 stored_row(const RowTile& tile, int row) {
  return tile.first + min(row, tile.count - 1);
}

// Four neighbouring bytes of a row's scales are a *scale word*. This is how far the next one is.
constexpr int SCALE_WORD_STRIDE = SWIZZLED ? 512 : 4;

// A row's first scale. The swizzled layout has tiles of 128 rows by one scale word.
__device__ inline const u8* first_scale(const Weight& weight, u32 row, u32 width) {
  const u32 blocks = width / BLOCK;
  if (!SWIZZLED) return weight.scales + u64(row) * blocks;
  return weight.scales + u64(row / 128) * ((blocks + 3) / 4) * 512 +
         (row % 32 * 16 + row % 128 / 32 * 4);
}

__device__ inline u32 word(const uint4& four, int index) {
  return index == 0 ? four.x : index == 1 ? four.y : index == 2 ? four.z : four.w;
}

// ---- Pairs of bf16 ----

constexpr u32 NAN_PAIR = 0x7FFF7FFF;

__device__ constexpr u32 power_of_two(int exponent) { return (exponent + 127) * 0x00800080; }

// Ampere has only a multiply-add for bf16, but adding -0 changes nothing.
__device__ inline u32 multiply(u32 a, u32 b) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000));
  return result;
}

// The bits of `chosen` where `mask` is set, and of `other` elsewhere, in one instruction.
__device__ inline u32 select_bits(u32 mask, u32 chosen, u32 other) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(chosen), "r"(other), "r"(mask));
  return result;
}

// Each hex digit of `selector` picks a byte of the eight in `low` and `high`. With 8 added, it
// gives that byte's top bit, eight times over.
__device__ inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// ---- Dequantizing ----
//
// An element becomes bf16 by moving bits: its sign to bit 15, and its exponent and mantissa to
// either side of bit 7, as bf16 has them. That gives its value times a fixed power of two, for the
// smaller exponent bias, and subnormals come out right too.

// Pair i of a word's eight E2M1 codes, times 2^-126. It holds elements i and i + 4.
__device__ inline u32 fp4_pair(u32 codes, int i) {
  // 1. Move each sign 6 bits away from its magnitude, for two codes of each half at once.
  const u32 apart = i < 2 ? select_bits(0x88008800, codes << 8, codes << 2)
                          : select_bits(0x88008800, codes, codes >> 6);
  // 2. The odd code is in place, and the even one is 4 bits below it.
  return (i % 2 ? apart : apart << 4) & 0x81C081C0;
}

// Pair i of a word's four E4M3 codes, times 2^-120. It holds elements 2i and 2i + 1.
__device__ inline u32 fp8_pair(u32 codes, int i) {
  const u32 sign_extended = pick_bytes(codes, 0, i ? 0xB3A2 : 0x9180);
  return (sign_extended << 4) & 0x87F087F0;
}

// Sets the top bit of each byte that is an E4M3 NaN: adding 1 to its magnitude carries into it.
__device__ inline u32 nan_carries(u32 codes) { return (codes & 0x7F7F7F7F) + 0x01010101; }

// Two weights in the dtype of x, which saturates.
__device__ inline u32 weight_pair(float low, float high) {
  u32 pair;
  if (FP16)
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float2 widened_pair(u32 bf16_pair) {
  return {__uint_as_float(bf16_pair << 16), __uint_as_float(bf16_pair & 0xFFFF0000)};
}

// The values of elements 2i and 2i + 1 of a word's four E4M3 codes.
__device__ inline float2 fp8_values(u32 codes, int i) {
#if __CUDA_ARCH__ >= 890
  float2 values;
  asm("{.reg .b32 pair; .reg .b16 low, high;"
      " cvt.rn.f16x2.e4m3x2 pair, %2; mov.b32 {low, high}, pair;"
      " cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "h"(u16(codes >> 16 * i)));
  return values;
#else
  // Moving bits loses a NaN, so set all the bits of each element that was one.
  const u32 nans = pick_bytes(nan_carries(codes), 0, i ? 0xBBAA : 0x9988);
  return widened_pair(multiply(fp8_pair(codes, i), power_of_two(120)) | nans);
#endif
}

// Float8's scales are no powers of two, so each weight is rounded from fp32, as `dequantize` does.
__device__ inline void dequantize_float8_octet(const uint4& codes, u32 scale_word, int octet,
                                               u32 pairs[4]) {
  const float scale = HAS_BLOCK_SCALES ? __uint_as_float(scale_word) : 1;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 values = fp8_values(word(codes, 2 * octet + i / 2), i % 2);
    pairs[i] = weight_pair(values.x * scale, values.y * scale);
  }
}

// An E8M0 byte is bf16's exponent field, but for two: 0 is the subnormal 2^-127, and 255 is NaN.
__device__ inline u32 e8m0_pair(u32 scale) {
  return scale == 255 ? NAN_PAIR : max(scale * 0x00800080, 0x00400040);
}

constexpr int FIXED_EXPONENT = BITS == 4 ? 126 : 120;

// Whether one bf16 factor can hold both the fixed power of two and each scale of the whole warp,
// given a thread's largest. That saves a multiplication, and fails only for huge weights or a NaN.
// 8-bit weights don't ask, since they wait for memory either way.
__device__ inline bool takes_one_factor(u32 largest_scale) {
  return NVFP4 || (BITS == 4 && __all_sync(WHOLE_WARP, largest_scale + FIXED_EXPONENT < 255));
}

// The factor of the first or the second half of a piece.
template <bool ONE_FACTOR>
__device__ inline u32 factor_of(const uint4& codes, u32 scales, int half) {
  if (NVFP4) {
    // Times 2^118, the most that bf16 has room for. That leaves the weights 2^-8 of their value.
    const u32 both = multiply(multiply(fp8_pair(scales, 0), power_of_two(120)), power_of_two(118));
    return pick_bytes(nan_carries(scales) & 0x8080 ? NAN_PAIR : both, 0, half ? 0x3232 : 0x1010);
  }
  if (ONE_FACTOR) return (scales + FIXED_EXPONENT) * 0x00800080;
  // Moving bits loses an element's NaN. A NaN factor does the same to the row's sums.
  const u32 carries =
      nan_carries(codes.x) | nan_carries(codes.y) | nan_carries(codes.z) | nan_carries(codes.w);
  return BITS == 8 && carries & 0x80808080 ? NAN_PAIR : e8m0_pair(scales);
}

// The four pairs of weights in an octet of a piece, in the dtype of x.
template <bool ONE_FACTOR>
__device__ inline void dequantize_octet(const uint4& codes, u32 scales, int octet, u32 pairs[4]) {
  if (FLOAT8) return dequantize_float8_octet(codes, scales, octet, pairs);
  const u32 factor = factor_of<ONE_FACTOR>(codes, scales, 2 * octet / OCTETS_PER_PIECE);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    u32 pair = BITS == 4 ? fp4_pair(word(codes, octet), i)
                         : fp8_pair(word(codes, 2 * octet + i / 2), i % 2);
    if (!ONE_FACTOR) pair = multiply(pair, power_of_two(FIXED_EXPONENT));
    pair = multiply(pair, factor);
    const float2 values = widened_pair(pair);
    pairs[i] = FP16 ? weight_pair(values.x, values.y) : pair;
  }
}

// ---- The tokens ----

// An octet of a token, or zeros outside of x.
__device__ inline uint4 load_token_octet(const Problem& problem, const TokenTile& tile, int token,
                                         int column) {
  if (token >= tile.count || column >= problem.length) return {};
  return *(const uint4*)((const u16*)problem.x + u64(tile.first + token) * problem.x_stride +
                         column);
}

// Pair i of a token's octet, which matches pair i of `dequantize_octet`.
__device__ inline u32 token_pair(const uint4& octet, int i) {
  if (BITS == 8) return word(octet, i);
  return pick_bytes(word(octet, i / 2), word(octet, i / 2 + 2), i % 2 ? 0x7632 : 0x5410);
}

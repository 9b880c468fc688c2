// The weight-only GEMM for a few tokens, where reading the weights is nearly all the work.
//
// A program takes TILE_ROWS rows, and its warps take the steps of K in turns. Each warp:
//
//   1. loads its pieces of UNROLL steps, all at once and straight into registers;
//   2. dequantizes them an octet at a time, and multiplies by the tokens;
//   3. at the end, leaves its sums in shared memory, where they are added in a fixed order.
//
// Macros: with LOADS_AHEAD, a warp starts its next loads before it multiplies.

#include "problem.cuh"
#include "operands.cuh"

// One MMA takes 16 rows and 8 tokens.
constexpr int MMA_ROWS = TILE_ROWS / 16, MMA_TOKENS = TILE_TOKENS / 8;
constexpr int THREAD_ROWS = 2 * MMA_ROWS;

// `upper` and `lower` are two pairs from each of the thread's two rows, which are 8 apart.
__device__ inline void mma(float sums[4], const u32 upper[2], const u32 lower[2],
                           const u32 tokens[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32"
#if FP16
      ".f16.f16"
#else
      ".bf16.bf16"
#endif
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(tokens[0]), "r"(tokens[1]));
}

// Loads this thread's pieces of one row, and their scales.
struct Row {
  const u8* first_codes;
  const u8* first_scales;

  Row() = default;

  __device__ Row(const Weight& weight, u32 row, u32 width) {
    const u32 block = piece_column(0, 0) / BLOCK;
    first_codes = weight.codes + u64(row) * (width / 8 * BITS) + threadIdx.x % 4 * 16;
    first_scales = first_scale(weight, row, width);
    if (!FLOAT8) first_scales += block / 4 * SCALE_WORD_STRIDE + block % 4;
  }

  // Codes are read only once, so they pass by the L1 cache, and leave it to the tokens.
  __device__ uint4 codes(int step, int piece) const {
    uint4 four;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "l"(first_codes + (step * PIECES + piece) * 64));
    return four;
  }

  __device__ u32 scales(int step, int piece) const {
    const u8* scales = first_scales + step * SCALE_WORDS_PER_STEP * SCALE_WORD_STRIDE;
    if (FLOAT8) return HAS_BLOCK_SCALES ? *(const u32*)scales : 0;
    return NVFP4 ? *(const u16*)scales : scales[piece * 2];
  }
};

// What a thread loads at once: its pieces of UNROLL steps. Past the end of a row, they are zero.
struct Pieces {
  uint4 codes[UNROLL * PIECES][THREAD_ROWS] = {};
  u32 scales[UNROLL * PIECES][THREAD_ROWS] = {};

  Pieces() = default;

  __device__ Pieces(const Row rows[THREAD_ROWS], int step, int width) {
#pragma unroll
    for (int p = 0; p < UNROLL * PIECES; p++) {
      if (piece_column(step, p) >= width) continue;
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; r++) {
        codes[p][r] = rows[r].codes(step + p / PIECES, p % PIECES);
        scales[p][r] = rows[r].scales(step + p / PIECES, p % PIECES);
      }
    }
  }

  __device__ u32 largest_scale() const {
    u32 largest = 0;
#pragma unroll
    for (int p = 0; p < UNROLL * PIECES; p++)
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; r++) largest = max(largest, scales[p][r]);
    return largest;
  }
};

// sums += pieces @ tokens.T, for the pieces from `step` on.
template <bool ONE_FACTOR>
__device__ inline void multiply_pieces(float sums[MMA_ROWS][MMA_TOKENS][4], const Pieces& pieces,
                                       int step, const Problem& problem, const TokenTile& tokens) {
#pragma unroll
  for (int octet = 0; octet < UNROLL * OCTETS; octet++) {
    u32 x[MMA_TOKENS][4], weights[THREAD_ROWS][4];
#pragma unroll
    for (int m = 0; m < MMA_TOKENS; m++) {
      const int token = 8 * m + threadIdx.x % 32 / 4;
      const uint4 values = load_token_octet(problem, tokens, token, octet_column(step, octet));
#pragma unroll
      for (int i = 0; i < 4; i++) x[m][i] = token_pair(values, i);
    }
    const int p = octet / OCTETS_PER_PIECE, in_piece = octet % OCTETS_PER_PIECE;
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; r++)
      dequantize_octet<ONE_FACTOR>(pieces.codes[p][r], pieces.scales[p][r], in_piece, weights[r]);
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2)
#pragma unroll
      for (int r = 0; r < MMA_ROWS; r++)
#pragma unroll
        for (int m = 0; m < MMA_TOKENS; m++)
          mma(sums[r][m], &weights[2 * r][pair], &weights[2 * r + 1][pair], &x[m][pair]);
  }
}

// 512 threads of 128 registers fill a multiprocessor.
extern "C" __global__ void __launch_bounds__(512, 1)
    few_tokens(const __grid_constant__ Problem problem) {
  const int warps = blockDim.x / 32, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  let_next_kernel_start();
  if (problem.bounds) wait_for_earlier_kernels();
  const TokenTile tokens = token_tile(problem, blockIdx.x % problem.token_tiles);
  if (tokens.count == 0) return;
  const RowTile tile = row_tile(problem, blockIdx.x / problem.token_tiles, tokens.group);
  Row rows[THREAD_ROWS];
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; r++)
    rows[r] = Row(tile.weight, stored_row(tile, 8 * r + quad), problem.width);
  wait_for_earlier_kernels();

  float sums[MMA_ROWS][MMA_TOKENS][4] = {};
  Pieces next;
  if (LOADS_AHEAD) next = Pieces(rows, warp * UNROLL, problem.width);
#pragma unroll 1
  for (int step = warp * UNROLL; step * STEP < problem.width; step += warps * UNROLL) {
    // 1. Load.
    const Pieces pieces = LOADS_AHEAD ? next : Pieces(rows, step, problem.width);
    if (LOADS_AHEAD) next = Pieces(rows, step + warps * UNROLL, problem.width);
    // 2. Dequantize and multiply.
    if (takes_one_factor(pieces.largest_scale()))
      multiply_pieces<true>(sums, pieces, step, problem, tokens);
    else
      multiply_pieces<false>(sums, pieces, step, problem, tokens);
  }

  // 3. Add the warps' sums. The 4 spare columns spread a warp's stores over the memory's banks.
  extern __shared__ __align__(16) float parts[][TILE_TOKENS][TILE_ROWS + 4];
  constexpr int FOURS = TILE_ROWS / 4;  // The threads that store one token's outputs.
  const int first_of_four = threadIdx.x % FOURS * 4;
  const FourOutputs outputs(problem, tile, first_of_four, SUM_FACTOR);
#pragma unroll
  for (int r = 0; r < MMA_ROWS; r++)
#pragma unroll
    for (int m = 0; m < MMA_TOKENS; m++)
#pragma unroll
      for (int i = 0; i < 4; i++)
        parts[warp][8 * m + threadIdx.x % 4 * 2 + i % 2][16 * r + quad + i / 2 * 8] = sums[r][m][i];
  __syncthreads();
  for (int token = threadIdx.x / FOURS; token < tokens.count; token += blockDim.x / FOURS) {
    float4 total = {};
#pragma unroll 4
    for (int part = 0; part < warps; part++) total += *(float4*)&parts[part][token][first_of_four];
    outputs.store(tokens.first + token, total);
  }
}

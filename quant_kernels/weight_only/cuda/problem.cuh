// What the kernels compute:
//
//   out[m, n] = round(round(sum_k(x[m, k] * weight[n, k]) + bias[n]) + residual[m, n])
//
// Up to three weights may be joined, as if their rows were stacked. Or one weight is a stack of
// `groups` experts, of which each multiplies its own run of tokens.
//
// Macros: a program takes TILE_ROWS rows of one weight and TILE_TOKENS tokens. FP16 says that x,
// the biases and the output are fp16, and not bf16.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

constexpr bool HAS_ROW_SCALES = NVFP4 || !HAS_BLOCK_SCALES;

struct Weight {
  const u8* codes;
  const u8* scales;         // Those of the blocks, if there are any.
  const float* row_scales;  // NVFP4's tensor scale, or Float8's scales of whole rows. May be null.
  const u16* bias;          // May be null.
};

struct Problem {
  const u8* x;
  u8* arranged_x;             // Written by `arrange_tokens`, for `many_tokens`.
  const float* token_scales;  // Null unless x is FP8.
  const u16* residual;        // May be null.
  const int* bounds;  // Null without experts. Expert g has tokens bounds[g] to bounds[g + 1].
  u16* out;
  Weight weights[3];
  int outputs[3];  // The rows of each weight, or of each expert. 0 for an absent weight.
  int groups;
  int tokens;
  int token_tiles;  // With experts, the most that the tokens could need.
  int x_stride;     // In elements.
  int length;       // K, the columns of x. A multiple of 8.
  int width;        // K with the weights' padding. A multiple of 32.
  int row_scale_stride;  // 1, or 0 if all of a weight's rows have the same.
};

__device__ inline int ceil_div(int n, int divisor) { return (n + divisor - 1) / divisor; }

// A kernel that starts early calls this before it reads or writes anything.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct TokenTile {
  int group;
  int first;
  int count;  // 0 for a spare tile.
};

// The tokens of the tile at `index`. Each expert's tokens start a new tile. A whole warp calls
// this.
__device__ inline TokenTile token_tile(const Problem& problem, int index) {
  if (!problem.bounds) {
    const int first = index * TILE_TOKENS;
    return {0, first, min(problem.tokens - first, TILE_TOKENS)};
  }
  // Each lane looks at one expert, and a running sum over the lanes counts their tiles.
  const int lane = threadIdx.x % 32;
  for (int group = lane; group - lane < problem.groups; group += 32) {
    const int start = problem.bounds[min(group, problem.groups)];
    const int stop = problem.bounds[min(group + 1, problem.groups)];
    const int tiles = ceil_div(stop - start, TILE_TOKENS);
    int tiles_so_far = tiles;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(WHOLE_WARP, tiles_so_far, distance);
      if (lane >= distance) tiles_so_far += earlier;
    }
    if (const u32 lanes_past_index = __ballot_sync(WHOLE_WARP, tiles_so_far > index)) {
      const int owner = __ffs(lanes_past_index) - 1;
      const int first = start + (index - (tiles_so_far - tiles)) * TILE_TOKENS;
      const int count = min(stop - first, TILE_TOKENS);
      return {group - lane + owner, __shfl_sync(WHOLE_WARP, first, owner),
              __shfl_sync(WHOLE_WARP, count, owner)};
    }
    index -= __shfl_sync(WHOLE_WARP, tiles_so_far, 31);
  }
  return {0, 0, 0};
}

struct RowTile {
  int which;  // Of the joined weights.
  Weight weight;
  int first;  // Among the weight's rows, those of earlier experts included.
  int count;
  int first_output;  // Among the output's columns.
};

// The rows of the tile at `index`. Each weight's rows start a new tile.
__device__ inline RowTile row_tile(const Problem& problem, int index, int group) {
  int which = 0, earlier_outputs = 0;
  while (index * TILE_ROWS >= problem.outputs[which]) {
    index -= ceil_div(problem.outputs[which], TILE_ROWS);
    earlier_outputs += problem.outputs[which];
    which++;
  }
  const int first = index * TILE_ROWS, outputs = problem.outputs[which];
  return {which, problem.weights[which], group * outputs + first, min(outputs - first, TILE_ROWS),
          earlier_outputs + first};
}

// Two floats, rounded to the output's dtype and put in one register.
__device__ inline u32 rounded(float low, float high) {
  u32 pair;
  if (FP16)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float widened(u16 bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if (FP16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The last step, for four neighbouring rows of a tile: it scales their sums, adds the bias and the
// residual, and stores the result.
struct FourOutputs {
  const Problem& problem;
  int column, count, stride;
  float factor[4], bias[4] = {};

  __device__ FourOutputs(const Problem& problem, const RowTile& rows, int row, float sum_factor)
      : problem(problem), column(rows.first_output + row), count(min(rows.count - row, 4)) {
    const Weight& weight = rows.weight;
    stride = problem.outputs[0] + problem.outputs[1] + problem.outputs[2];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int stored = rows.first + row + i;
      factor[i] = sum_factor;
      if (HAS_ROW_SCALES && i < count)
        factor[i] *= weight.row_scales[stored * problem.row_scale_stride];
      if (weight.bias && i < count) bias[i] = widened(weight.bias[stored]);
    }
  }

  // Whether `store` may take its short way, of one wide store.
  __device__ bool are_plain() const {
    return count == 4 && column % 4 == 0 && stride % 4 == 0 && !problem.residual;
  }

  template <bool ARE_PLAIN = false>
  __device__ void store(int token, float4 sums, float token_scale = 1) const {
    const auto output = [&](float sum, int i) { return sum * (factor[i] * token_scale) + bias[i]; };
    const u32 pairs[2] = {rounded(output(sums.x, 0), output(sums.y, 1)),
                          rounded(output(sums.z, 2), output(sums.w, 3))};
    const u64 place = u64(token) * stride + column;
    if (ARE_PLAIN) {
      *(uint2*)(problem.out + place) = {pairs[0], pairs[1]};
      return;
    }
    u16 results[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      results[i] = pairs[i / 2] >> i % 2 * 16;
      if (problem.residual && i < count)
        results[i] = rounded(widened(results[i]) + widened(problem.residual[place + i]), 0);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (i < count) problem.out[place + i] = results[i];
  }
};

__device__ inline void operator+=(float4& total, float4 part) {
  total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
}

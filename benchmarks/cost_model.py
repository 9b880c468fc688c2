"""A model, not a measurement: one Llama-3-70B layer's step on 8 to 1,024 GPUs.

Tensor and sequence parallelism run inside a node of eight, and FSDP across nodes.
"""

from collections.abc import Iterator

from benchmarks.measure import Row, print_table

TENSOR_PARALLEL, TOKENS, WIDTH, SEQUENCE = 8, 16384, 8192, 4096
# One rank's K and N, and whether a gather comes before the GEMM or a sum after it.
LAYERS = {
    "qkv": (WIDTH, 1280, True),
    "o": (1024, WIDTH, False),
    "gate and up": (WIDTH, 7168, True),
    "down": (3584, WIDTH, False),
}

# GEMMs, attention and casts are at an H200's rates. The links are at their nominal ones.
BF16_FLOPS, FP8_FLOPS, ATTENTION_FLOPS, MEMORY_RATE = 730e12, 1240e12, 420e12, 4.0e12
NVLINK_RATE, NETWORK_RATE, HOP_SECONDS = 450e9, 50e9, 10e-6
BF16_BYTES, MX_BYTES = 2, 33 / 32
ASSUMED_CHUNKING_COST = 0.10


def _ring(elements: float, size: float, ranks: int, rate: float) -> float:
    return (ranks - 1) * (elements * size / ranks / rate + HOP_SECONDS)


def step_seconds(gpus: int, quantized: bool, sent: float, pipelined: bool) -> float:
    """`sent` is the bytes of each gathered element. Sums always travel in bf16."""

    def transfer(size: float) -> float:
        return _ring(TOKENS * WIDTH, size, TENSOR_PARALLEL, NVLINK_RATE)

    def with_gemm(gemm: float, size: float) -> float:
        if not pipelined:
            return gemm + transfer(size)
        # The shorter of the two shows by one chunk.
        pair = gemm * (1 + ASSUMED_CHUNKING_COST), transfer(size)
        return max(pair) + min(pair) / TENSOR_PARALLEL

    # Causal attention: two products forward and five backward, on half of the square.
    busy = 7 * TOKENS * SEQUENCE * WIDTH / TENSOR_PARALLEL / ATTENTION_FLOPS
    for k, n, gathers in LAYERS.values():
        gemm = 2 * TOKENS * k * n / (FP8_FLOPS if quantized else BF16_FLOPS)
        busy += with_gemm(gemm, sent) + with_gemm(gemm, BF16_BYTES)
        # The weight gradient gathers its operand, unless a bf16 gradient has been gathered already.
        busy += max(gemm, transfer(sent)) if gathers or sent < BF16_BYTES else gemm
        # A cast reads two bytes twice and writes one twice.
        busy += quantized * 6 * (TOKENS * (k + n) + k * n) / MEMORY_RATE
    weights = sum(k * n for k, n, _ in LAYERS.values())
    nodes = gpus // TENSOR_PARALLEL
    sharding = sum(_ring(weights, size, nodes, NETWORK_RATE) for size in (sent, sent, BF16_BYTES))
    return max(busy, sharding)


def rows() -> Iterator[Row]:
    contenders = {
        "bf16": (False, BF16_BYTES, False),
        "MXFP8, bf16 gathers": (True, BF16_BYTES, False),
        "MXFP8, bulk": (True, MX_BYTES, False),
        "MXFP8, pipeline": (True, MX_BYTES, True),
    }
    for gpus in (8, 16, 64, 256, 1024):
        times = {name: step_seconds(gpus, *setup) for name, setup in contenders.items()}
        yield {"GPUs": gpus} | {name: f"{time * 1000:.1f}" for name, time in times.items()}


if __name__ == "__main__":
    print_table("modelled ms per layer", list(rows()))

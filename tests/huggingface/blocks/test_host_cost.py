"""What a fused block's step costs the host, on a Hopper card's real path with the GPU stubbed.

`EXPECTTEST_ACCEPT=1` rewrites the counts of launches and allocations.
"""

import collections

import peft
import pytest
import torch
from expecttest import assert_expected_inline
from transformers import AutoConfig, AutoModel

import mxtensor as mx
from tests.training.linear.test_plans import described

WIDTH = 2048


def converted_model(family="llama"):
    """Llama-3.2-1B's sizes, which decide the kernels. No kernel runs, so any values will do."""
    config = AutoConfig.for_model(
        family,
        head_dim=64,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_hidden_layers=1,
        vocab_size=8,
    )
    with torch.device("meta"):
        model = AutoModel.from_config(config).bfloat16()
    return mx.convert_to_mx(model.to_empty(device="cpu"))


def block_step(model, tokens=256):
    block = model.layers[0]
    x = torch.zeros(1, tokens, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    table = torch.zeros(1, tokens, 64, dtype=torch.bfloat16)
    inputs = [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]

    def step():
        y = block(x, position_embeddings=(table, table))
        torch.autograd.grad(y, inputs, x.detach())

    return step


def cost(card, step):
    step()
    launches, allocations, frames = card.count(step)
    counts = sorted(collections.Counter(launches).items())
    lines = [f"{count} {kernel}" for kernel, count in counts]
    return "\n".join([*lines, f"{allocations} allocations"]), sum(frames.values())


def test_a_fused_blocks_step(stubbed_gpu):
    counts, frames = cost(stubbed_gpu, block_step(converted_model()))
    assert_expected_inline(
        counts,
        """\
1 activation_backward_kernel
3 amax_kernel
11 cast_kernel
12 cublas
2 norm_backward_kernel
2 norm_kernel
2 rotate_kernel
6 rows_kernel
2 sum_lines_kernel
61 allocations""",
    )
    assert frames <= 290


@pytest.mark.parametrize(("family", "most_frames"), [("qwen3", 340), ("gemma3_text", 410)])
def test_the_norms_of_q_and_k_share_the_rotations_node(family, most_frames, stubbed_gpu):
    step = block_step(converted_model(family))
    step()
    launches, _, frames = stubbed_gpu.count(step)
    # Attention's input, the rotation, attention's output, the MLP, and Gemma's two other norms.
    assert frames["run_node"] == (4 if family == "qwen3" else 6)
    assert launches.count("rotate_kernel") == 2
    assert sum(frames.values()) <= most_frames


def test_a_fused_blocks_step_with_lora(stubbed_gpu):
    model = converted_model()
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), model)
    counts, frames = cost(stubbed_gpu, block_step(model))
    assert_expected_inline(
        counts,
        """\
1 activation_backward_kernel
4 cast_kernel
8 cublas
1 evaluate_kernel
2 norm_backward_kernel
2 norm_kernel
2 rotate_kernel
12 rows_kernel
2 sum_lines_kernel
48 allocations""",
    )
    assert frames <= 480


@pytest.mark.parametrize("tokens", [256, 131])
def test_its_plans_launch_what_the_code_would(tokens, stubbed_gpu):
    model = converted_model()
    block_step(model)()
    step = block_step(model, tokens)
    step()
    stubbed_gpu.stream = 7
    stubbed_gpu.count(step)
    planned = described(stubbed_gpu)
    with mx.trace():
        stubbed_gpu.count(step)
    assert planned == described(stubbed_gpu)
    assert {stream for _, stream, _ in stubbed_gpu.arguments} == {7}

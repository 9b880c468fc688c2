"""An op on a quantized tensor equals that op on its dequantized values, or raises."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mxtensor as mx
from tests.support.helpers import assert_same, varied
from tests.tensor.test_casts import CASTS, every_cast

QUANTIZED = (mx.MXTensor, mx.Float8Tensor)
LAYOUTS = CASTS | {
    "mxfp8 unswizzled": lambda x, **options: mx.to_mx(x, swizzle=False, **options),
    "nvfp4 unswizzled": lambda x, **options: mx.to_mx(x, "nvfp4", swizzle=False, **options),
    "mxfp6 square": lambda x, **options: mx.to_mx(x, "mxfp6_e2m3", block=(32, 32), **options),
}


def values(tensor):
    return tensor.dequantize() if isinstance(tensor, QUANTIZED) else tensor


def draw_op(draw, shape):
    """A random op that is valid for the shape, as source text in terms of `t`."""
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    other, size = draw(st.integers(0, len(shape) - 1)), shape[dim]
    position = st.sampled_from([0, 1, 16, 32, 33, 64, 128, -1, size])
    start, stop, colons = draw(position), draw(position), ":," * (dim % len(shape))
    factor = draw(st.sampled_from([n for n in (1, 2, 3, 32, 64, 128) if size % n == 0]))
    ops = [
        f"t.transpose({dim}, {other})",
        f"t.permute({draw(st.permutations(range(len(shape))))})",
        f"t.movedim({dim}, {other}).contiguous()",
        f"t.unflatten({dim}, ({size // factor}, {factor}))",
        f"t.flatten({min(dim % len(shape), other)}, {max(dim % len(shape), other)})",
        f"t.reshape({list(reversed(shape))})",
        f"t.unsqueeze({dim})",
        "t.squeeze()",
        f"t[{colons}{start}:{stop}]",
        f"t[{colons}{start}::2]",
        f"t.split({draw(st.sampled_from([2, 32, 64, 128]))}, {dim})[-1]",
        f"t.chunk(2, {dim})[0]",
        f"torch.cat([t, t[{colons}{start}:]], {dim})",
        f"torch.cat([t.clone(), t], {dim})",
        f"torch.stack([t, t], {dim})",
        "t[None].expand(2, *t.shape)",
        f"t.flip({dim})",
        "t.detach().clone()",
        "t.to(torch.bfloat16)",
        "t.to(torch.float32)",
    ]
    if size and shape[other]:
        picks = f"torch.tensor({draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=3))})"
        both = [":"] * len(shape)
        both[other], both[dim] = "torch.tensor([0])", f"{picks}[:, None]"
        ops += [
            f"t.select({dim}, {size // 2})",
            f"t.unbind({dim})[-1]" if size < 9 else f"t.narrow({dim}, 0, 8)",
            f"t.index_select({dim}, {picks})",
            f"t[{colons}{picks} - {size}]",
            f"t[{colons}torch.arange({size}) % 2 == 0]",
            f"t[{', '.join(both)}]",
        ]
    return draw(st.sampled_from(ops))


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=60)
@given(data=st.data())
def test_random_chains_of_ops(name, data):
    shape = data.draw(st.sampled_from([(256,), (130, 70), (3, 128), (2, 64, 5), (2, 3, 4, 96)]))
    torch.manual_seed(0)
    x = varied(*shape, dtype=data.draw(st.sampled_from([torch.float32, torch.bfloat16])))
    tensor = LAYOUTS[name](x, axis=data.draw(st.integers(0, len(shape) - 1)))
    plain = tensor.dequantize()
    with torch.inference_mode(data.draw(st.booleans())):
        for _ in range(5):
            if not isinstance(tensor, QUANTIZED) or plain.numel() > 50000:
                break
            op = draw_op(data.draw, plain.shape)
            tensor, plain = (eval(op, {"torch": torch, "t": t}) for t in (tensor, plain))
            assert_same(values(tensor), plain)


WHOLE_BLOCKS = {
    "transpose": lambda t: t.transpose(0, 2).contiguous(),
    "view": lambda t: t.view(12, 256),
    "reshape": lambda t: t.transpose(0, 1).reshape(2, 6, 256),
    "rows": lambda t: t[:, 1:],
    "columns": lambda t: t[..., 128:],
    "select": lambda t: t[1],
    "index": lambda t: t[torch.tensor([2, 0])],
    "split": lambda t: t.split(128, -1)[1],
    "cat": lambda t: torch.cat(t.chunk(2, 1)[::-1], 1),
    "stack": lambda t: torch.stack([t[0], t[2]]),
    "embedding": lambda t: F.embedding(torch.tensor([[3, 1]], device=t.device), t[0]),
    "to": lambda t: t.to(torch.bfloat16),
}


@every_cast
def test_ops_that_keep_blocks_whole_stay_quantized_and_never_cast(cast, device):
    tensor = cast(varied(3, 4, 256, device=device))
    for name, op in WHOLE_BLOCKS.items():
        with mx.trace() as log:
            result = op(tensor)
        assert (type(result), log.events) == (type(tensor), []), name
        assert_same(result.dequantize(), op(tensor.dequantize()))


@pytest.mark.parametrize("cast", [mx.to_mx, mx.to_float8])
def test_compiled_ops_take_and_return_quantized_tensors(cast, device):
    def run(t):
        return [op(t) for op in WHOLE_BLOCKS.values()]

    tensor = cast(varied(3, 4, 256, device=device))
    for got, want in zip(torch.compile(run, fullgraph=True)(tensor), run(tensor), strict=True):
        assert_same(got.dequantize(), want.dequantize())


def test_other_ops_dequantize():
    tensor = mx.to_mx(varied(4, 64))
    for op in (torch.sum, torch.relu, lambda t: t * t, lambda t: t.flip(1), lambda t: t.int()):
        assert type(op(tensor)) is torch.Tensor
        assert_same(op(tensor), op(tensor.dequantize()))
    assert tensor.tolist() == tensor.dequantize().tolist() == tensor.numpy().tolist()
    assert_same(torch.zeros(4, 64).add_(tensor), tensor.dequantize())


def test_gradients_flow_through_views():
    x = varied(4, 64).requires_grad_()
    mx.to_mx(x).t()[32:].reshape(-1).sum().backward()
    assert_same(x.grad, (torch.arange(64) >= 32).float().expand(4, -1))


@pytest.mark.parametrize(
    "write",
    [
        "t.add_(1)",
        "t.zero_()",
        "t.t_()",
        "t *= 2",
        "t[0] = 1",
        "t[:, 3:5] = 0",
        "t[1].copy_(t[0])",
        "t.data = t.clone()",
        "t.apply_(abs)",
        "t.addmm_(t[:, :4], t)",
        "torch.mm(t[:, :4], t, out=t)",
        "torch.add(t, 1, out=t)",
        "torch._foreach_mul_([t], 2.0)",
    ],
)
def test_writes_raise_and_change_nothing(write):
    tensor = mx.to_mx(varied(4, 64))
    before = tensor.dequantize()
    with pytest.raises(
        RuntimeError, match=r"(MXTensor|DequantizedView).*(dequantize|whole tensor)"
    ):
        exec(write, {"torch": torch, "t": tensor})
    assert_same(tensor.dequantize(), before)


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"folded"}))
def test_copy_takes_the_same_format_as_it_is_and_quantizes_anything_else(name, device):
    cast, x = LAYOUTS[name], varied(40, 70, device=device)
    target = cast(varied(40, 70, device=device))
    transposed, source = target.t(), cast(x, rounding="stochastic")
    assert_same(target.copy_(source).dequantize(), source.dequantize())
    transposed.copy_(x.t())
    assert_same(target.dequantize(), cast(x).dequantize())
    assert_same(transposed.dequantize(), cast(x).dequantize().t())


def test_a_part_taken_before_a_write_refuses_to_give_old_values():
    tensor = mx.to_mx(varied(4, 64))
    part, kept, before = tensor[1:], tensor[1:].clone(), tensor.dequantize()
    tensor.copy_(varied(4, 64))
    assert_same(kept.dequantize(), before[1:])
    with pytest.raises(RuntimeError, match="taken before copy_"):
        part.dequantize()


@pytest.mark.gpu
@every_cast
def test_pinning(cast):
    tensor = cast(varied(4, 64))
    pinned = tensor.pin_memory()
    assert (tensor.is_pinned(), pinned.is_pinned()) == (False, True)
    assert_same(pinned.to("cuda", non_blocking=True).dequantize().cpu(), tensor.dequantize())


def test_a_row_slice_can_enter_a_compiled_function():
    part = mx.to_mx(varied(4, 64))[1:]
    run = torch.compile(lambda t: t.dequantize() + 1, backend="aot_eager", fullgraph=True)
    assert_same(run(part), part.dequantize() + 1)


def test_a_column_slice_of_one_row_is_aligned():
    assert mx.to_float8(varied(1, 80))[:, 8:72].qdata.data_ptr() % 16 == 0


def test_sharing_memory_and_dlpack():
    tensor = mx.to_mx(varied(4, 64))
    assert not tensor.is_shared()
    assert tensor.share_memory_().is_shared()
    assert_same(torch.from_dlpack(tensor), tensor.dequantize())


def test_forward_mode_gradients_raise_rather_than_give_zero():
    x = varied(4, 64)
    with pytest.raises(TypeError, match="forward-mode"):
        torch.func.jvp(lambda x: mx.to_mx(x).dequantize(), (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        mx.to_mx(torch.autograd.forward_ad.make_dual(x, x))


def test_out_and_in_place_matmuls_go_through_a_backend():
    a, b, start = mx.to_mx(varied(4, 64)), mx.to_mx(varied(8, 64)).t(), varied(4, 8)
    with mx.trace() as log:
        got = torch.mm(a, b, out=torch.empty(0)), start.clone().addmm_(a, b, alpha=2)
    assert [event.backend for event in log.events if event.op == "matmul"] == ["emulated"] * 2
    assert_same(got, (a @ b, start.addmm(a, b, alpha=2)))
    along_batch = mx.to_mx(varied(2, 4, 4), axis=0)
    with mx.use_backend("cublas"), pytest.raises(RuntimeError, match="neither operand"):
        torch.bmm(along_batch, along_batch)

"""NVFP4 with a tensor scale for each row, as stacked experts with a global scale each have."""

import copy
import pickle

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mxtensor as mx
from mxtensor.quant_kernels.formats.packed import Packed
from mxtensor.quant_kernels.formats.scheme import PACKED_FORMATS
from mxtensor.tensor.classes import wrap
from tests.support.helpers import assert_same, matmuls, relative_error
from tests.support.language_models import TOKENS, logits, small

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def from_codes(*shape, device="cpu", dtype=torch.float32, swizzled=False):
    """A tensor of random codes with a global scale for each index of dimension 0, and its values."""
    codes = torch.randint(16, shape, dtype=torch.uint8)
    codes[..., ::16] = 7  # Each block reaches 6, as a cast's does.
    scales = (torch.rand(*shape[:-1], shape[-1] // 16) * 400 + 8).to(torch.float8_e4m3fn)
    outer = (torch.rand(shape[0]) * 4).exp2().mul(1e-5).reciprocal().reciprocal()
    outer = outer.view(-1, *[1] * (len(shape) - 1)).expand(*shape[:-1], 1)
    elements = torch.cat([FP4, -FP4])[codes.long()]
    values = elements * scales.float().repeat_interleave(16, -1) * outer
    parts = codes[..., ::2] | codes[..., 1::2] << 4, scales.view(torch.uint8), outer
    scheme = PACKED_FORMATS["nvfp4"].replace(swizzled=swizzled)
    matrices = [part.flatten(0, -2).contiguous().to(device) for part in parts]
    packed = Packed.assemble(*matrices, scheme, shape[-1])
    return wrap(packed, shape, range(len(shape)), dtype), values.to(device, dtype)


KEEP_THE_CODES = {
    "expert": lambda t: t[2],
    "row": lambda t: t[1, 3],
    "rows": lambda t: t[:, 1:4],
    "columns": lambda t: t[..., 16:48],
    "index": lambda t: t[torch.tensor([2, 0, 2])],
    "nothing": lambda t: t[:0],
    "transposed": lambda t: t.permute(2, 0, 1),
    "reordered": lambda t: t.transpose(0, 1).reshape(15, 48),
    "split": lambda t: t.chunk(3, 1)[1],
    "expanded": lambda t: t[1:2, 2:3].expand(2, 4, 48),
    "cat": lambda t: torch.cat([t[2:], t.clone()[:1]], 1),
    "cat with one row": lambda t: torch.cat([t[0, :1], t[1]]),
    "stack": lambda t: torch.stack([t[2], t[0]]),
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
}
DEQUANTIZE = {
    "rewrapped": lambda t: t.reshape(5, 144),
    "cat of single rows": lambda t: torch.cat([t[0, :1], t[1, :1]]),
    "cat of repeated rows": lambda t: torch.cat([t[i, :1].expand(2, 48) for i in (0, 1)]),
    "cat along the blocks": lambda t: torch.cat([t[0], t[1]], 1),
}


@pytest.mark.parametrize("swizzled", [False, True])
def test_each_op_equals_that_op_on_the_values(swizzled):
    tensor, values = from_codes(3, 5, 48, swizzled=swizzled)
    assert tensor.tensor_scale.shape == (3, 5, 1)
    assert tensor.mT.tensor_scale.shape == (3, 1, 5)
    for name, op in (KEEP_THE_CODES | DEQUANTIZE).items():
        result = op(tensor)
        assert isinstance(result, mx.MXTensor) == (name in KEEP_THE_CODES), name
        assert torch.equal(result + 0, op(values)), name


def test_dequantizing_either_way_round(device):
    tensor, values = from_codes(70, 80, device=device)
    assert_same((tensor.dequantize(), tensor.t().dequantize()), (values, values.t()))


def test_copies_between_one_scale_and_many():
    tensor, values = from_codes(3, 5, 48)
    single = mx.to_mx(torch.randn(3, 5, 48), "nvfp4")
    assert_same(from_codes(3, 5, 48)[0].copy_(tensor).dequantize(), values)
    assert_same(tensor.clone().copy_(values).dequantize(), values)
    assert_same(tensor.clone().copy_(single).dequantize(), single.dequantize())
    assert_same(single.copy_(tensor).dequantize(), mx.to_mx(values, "nvfp4").dequantize())


def test_matmuls(device):
    dtype, tolerance = (torch.float32, 1e-6) if device == "cpu" else (torch.bfloat16, 8e-3)
    stack, values = from_codes(3, 32, 64, device=device, dtype=dtype)
    x, offs = torch.randn(3, 64).to(device, dtype), torch.tensor([2, 2, 3]).int().to(device)
    rows, row_values = from_codes(3, 64, device=device, dtype=dtype)
    for a, plain in (x, x), (rows, row_values):
        want = torch.cat([plain[:2] @ values[0].T, plain[2:] @ values[2].T])
        assert relative_error(F.grouped_mm(a, stack.mT, offs=offs), want) < tolerance
        assert relative_error(a @ stack.mT, plain @ values.mT) < tolerance
        assert relative_error(a @ stack.view(96, 64).T, plain @ values.view(96, 64).T) < tolerance
        wide = torch.addmm(a.new_zeros(1), a.T, rows, alpha=2)
        assert relative_error(wide, 2 * plain.T @ row_values) < tolerance


def test_backends_that_take_one_scale_refuse(pretend):
    pretend((10, 0))
    (a, a_values), (b, b_values) = from_codes(16, 64), from_codes(32, 64)
    mx.backends.register("eager_to_run", lambda *_: None, print)
    try:
        with mx.trace() as log:
            assert relative_error(a @ b.T, a_values @ b_values.T) < 1e-6
    finally:
        mx.backends.unregister("eager_to_run")
    assert matmuls(log)[0].backend == "emulated"
    assert matmuls(log)[0].reason.count("for each row") == 2


def test_a_tied_table_and_its_head():
    table, values = from_codes(40, 48)
    model = nn.Sequential(nn.Embedding(40, 48), nn.Linear(48, 40, bias=False))
    model[1].weight = model[0].weight
    mx.quantize_weights(model, "nvfp4", filter_fn=lambda *_: True)
    model.load_state_dict({"0.weight": table, "1.weight": table})
    want = values[TOKENS] @ values.T
    assert relative_error(model(TOKENS), want) < 1e-6
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(TOKENS), want) < 1e-6


def test_it_is_offloaded_in_place_of_a_weight_with_one_scale(tmp_path):
    weight, values = from_codes(40, 48)
    with torch.device("meta"):
        model = mx.quantize_weights(
            nn.Sequential(nn.Linear(48, 40, bias=False), nn.Identity()), "nvfp4"
        )
    torch.save({"0.weight": weight}, tmp_path / "weights.bin")
    accelerate.load_checkpoint_and_dispatch(
        model, str(tmp_path / "weights.bin"), {"0": "disk", "1": "cpu"}, offload_folder=tmp_path
    )
    x = torch.randn(2, 48)
    assert relative_error(model(x), x @ values.T) < 1e-6


def test_experts_load_run_and_take_an_update_without_rounding_again():
    twin = small("mixtral")
    model = mx.quantize_weights(copy.deepcopy(twin), {"*.experts": "nvfp4"})
    state, prefix = model.state_dict(), "model.layers.0.mlp.experts."
    for name in prefix + "gate_up_proj", prefix + "down_proj":
        state[name], twin.get_parameter(name).data = from_codes(*state[name].shape)
    model.load_state_dict(state)
    assert_same(model.state_dict(), twin.state_dict())
    assert relative_error(logits(model), logits(twin)) < 1e-5
    for each in model, twin:
        each(TOKENS, labels=TOKENS).loss.backward()
    grads = [each.get_input_embeddings().weight.grad for each in (model, twin)]
    assert relative_error(*grads) < 1e-5

    weight, before = (each.get_parameter(prefix + "down_proj").data for each in (model, twin))
    update = torch.zeros_like(before)
    update[1] = -before[1] / 2
    weight.add_(update)
    torch.testing.assert_close(weight.dequantize(), before + update, rtol=1e-6, atol=0)

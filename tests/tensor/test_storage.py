import copy
import io
import pickle

import pytest
import torch
from torch import nn

import mxtensor as mx
from mxtensor.tensor import storage
from tests.support.helpers import assert_same, varied
from tests.tensor.test_casts import every_cast


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


@every_cast
def test_save_pickle_and_deepcopy_keep_the_bytes(cast, device):
    tensor = cast(varied(3, 40, 5, dtype=torch.bfloat16, device=device), axis=1).transpose(0, 2)
    for twin in (reloaded(tensor), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        assert repr(twin) == repr(tensor)
        assert_same(twin.dequantize(), tensor.dequantize())
        assert twin.qdata.data_ptr() != tensor.qdata.data_ptr()
    assert reloaded(tensor, map_location="cpu").device.type == "cpu"


class Frozen(nn.Module):
    def __init__(self, cast):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(10, 64), nn.Linear(64, 48)
        for layer in (self.embedding, self.linear):
            layer.weight = nn.Parameter(cast(layer.weight.detach()), requires_grad=False)
        self.register_buffer("offset", cast(varied(48)))

    def forward(self, ids):
        return self.linear(self.embedding(ids)) + self.offset


@every_cast
def test_frozen_parameters_and_buffers_move_load_and_copy(cast, device):
    model, other, ids = Frozen(cast).to(device), Frozen(cast).to(device), torch.tensor([[1, 9, 4]])
    ids = ids.to(device)
    other.load_state_dict(reloaded(model.state_dict()))
    assert_same(other(ids), model(ids))
    assert_same(copy.deepcopy(model)(ids), model(ids))
    weight = reloaded(model.bfloat16().linear.weight)
    assert isinstance(weight, nn.Parameter)
    assert isinstance(weight, mx.MXTensor | mx.Float8Tensor)
    assert (weight.dtype, weight.requires_grad) == (torch.bfloat16, False)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("cast", [mx.to_mx, lambda x: mx.to_mx(x, "nvfp4"), mx.to_float8])
def test_export(cast, strict):
    model, ids = Frozen(cast), torch.tensor([[1, 9, 4]])
    program = torch.export.export(model, (ids,), strict=strict)
    assert_same(program.module()(ids), model(ids))
    assert_same(program.run_decompositions().module()(ids), model(ids))


def test_export_of_a_model_that_holds_no_quantized_tensor():
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return mx.to_mx(x).dequantize(torch.float16)

    x = varied(5, 64)
    program = torch.export.export(Rounding(), (x,))
    assert_same(program.module()(x), Rounding()(x))
    assert_same(program.run_decompositions().module()(x), Rounding()(x))


@pytest.mark.parametrize("strict", [True, False])
def test_export_of_a_model_that_casts(strict):
    class Dynamic(Frozen):
        def forward(self, x):
            return (
                self.linear(mx.to_mx(x))
                + mx.to_float8(x).dequantize()[:, :48]
                + self.offset.dequantize()
            )

    model, x = Dynamic(mx.to_mx), varied(5, 64)
    program = torch.export.export(model, (x,), strict=strict)
    x = varied(5, 64)
    assert_same(program.module()(x), model(x))
    assert_same(program.run_decompositions().module()(x), model(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format version 3.*upgrade"),
        ({"version": None}, "is damaged: its format version is None$"),
        (
            {"shape": (5, 96)},
            r"needs codes as torch.uint8 \(5, 96\), but has torch.uint8 \(5, 64\)",
        ),
        ({"scales": torch.zeros(3, dtype=torch.uint8)}, "needs scales as"),
        ({"tensor_scale": torch.ones(1, 1)}, "needs tensor_scale as None"),
        ({"order": (0, 0)}, "order"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"format": "mxfp3"}, "unknown format 'mxfp3'"),
    ],
)
def test_a_damaged_or_newer_tensor_is_refused_by_name(change, message, monkeypatch):
    tensor = mx.to_mx(varied(5, 64))
    state = storage.stored_state(tensor) | change
    monkeypatch.setattr(storage, "stored_state", lambda tensor: state)
    with pytest.raises(ValueError, match=message):
        reloaded(tensor)


def test_a_frozen_parameter_that_a_new_dtype_would_change_is_dequantized():
    model = Frozen(lambda x: mx.to_mx(x.bfloat16(), "nvfp4"))
    weight, want = model.linear.weight, model.linear.weight.dequantize().float()
    assert model.float().linear.weight is weight
    assert type(weight) is nn.Parameter
    assert_same(weight.data, want)

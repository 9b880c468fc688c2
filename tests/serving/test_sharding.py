"""Packed weights under PyTorch's own `fully_shard`, against the same model on one rank."""

import copy

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import mxtensor as mx
from mxtensor.serving import weight_shard
from mxtensor.serving.packing import stored_bytes
from tests.compat.v2 import write_shards
from tests.support.helpers import assert_same, assert_same_bytes, varied
from tests.support.language_models import TOKENS, assert_same_model, logits, on_meta, small
from tests.support.live_tensors import new_tensors, storage_bytes
from tests.support.ranks import bytes_sent, on_ranks, own
from tests.tensor.test_row_tensor_scales import from_codes

ROW_SCALES = "nvfp4 with a tensor scale per row"
FORMATS = [
    ROW_SCALES,
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "float8_tensorwise",
    "float8_rowwise",
    "float8_blockwise",
]
WHOLE = StateDictOptions(full_state_dict=True)
BATCH = torch.arange(60).view(12, 5)


def mesh_of(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def packed_layer(rows, columns, format, device="cpu", bias=True):
    layer = nn.Linear(columns, rows, bias, device)
    layer.weight.data = varied(rows, columns, device=device)
    if format == ROW_SCALES:
        weight, _ = from_codes(rows, columns, device=device)
        mx.quantize_weights(layer, "nvfp4", filter_fn=lambda *_: True)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        return layer
    return mx.quantize_weights(layer, format, filter_fn=lambda *_: True)


def sharded(model, mesh, **options):
    """The language model, with a `fully_shard` call for each block and one for the rest."""
    for module in model.modules():
        if type(module).__name__.endswith(("DecoderLayer", "GPT2Block")):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def with_lora(model):
    torch.manual_seed(1)
    transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)


def train(model, batch):
    """The trainable parameters after two steps, each in full."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(trainable.values(), 1.0)
    for _ in range(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: getattr(p, "full_tensor", p.detach)() for name, p in trainable.items()}


def output_and_grad(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


def check_layers_keep_their_bytes(mesh, *shapes):
    for format in FORMATS:
        for rows, columns in shapes:
            layer = packed_layer(rows, columns, format, mesh.device_type)
            twin = copy.deepcopy(layer)
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
            x = torch.randn(5, columns, device=mesh.device_type)
            for _ in range(2):
                assert_same(output_and_grad(layer, x), output_and_grad(twin, x))
            weight = get_model_state_dict(layer, options=WHOLE)["weight"]
            assert_same_bytes(weight._packed, twin.weight._packed)
            assert_same(layer.weight.full_tensor() * 1, twin.weight.dequantize())


def check_qlora(mesh, family, format, *, checkpointing=False, **options):
    model = mx.quantize_weights(small(family), format).to(mesh.device_type)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = with_lora(model).train(checkpointing)
    batch = BATCH.to(mesh.device_type)
    report = [(r.recipe, r.fused) for r in mx.explain(model).layers]
    with mx.trace() as one:
        want = train(copy.deepcopy(model), batch)
    with mx.trace() as several:
        got = train(sharded(model, mesh, **options), own(batch, 0))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)
    assert [(r.recipe, r.fused) for r in mx.explain(model).layers] == report
    assert all(value.any() for value in got.values())
    # The same GEMMs, so the weights ran packed, and the same blocks ran fused.
    assert [(e.op, e.backend) for e in several.events] == [(e.op, e.backend) for e in one.events]


def check_mixed_precision(mesh):
    layer = packed_layer(70, 64, "nvfp4", mesh.device_type)
    twin = copy.deepcopy(layer).bfloat16()
    layer.weight.requires_grad_()  # As FSDP leaves a weight that it has moved to the GPU.
    fully_shard(layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    x = torch.randn(5, 64, device=mesh.device_type)
    assert_same(layer(x), twin(x.bfloat16()))
    layer.unshard()
    assert (layer.weight.format, layer.weight.dtype) == ("nvfp4", torch.bfloat16)


def check_memory_and_traffic(mesh, format):
    with new_tensors() as alive:
        model = nn.Sequential(*(packed_layer(256, 256, format, bias=False) for _ in range(2)))
        packed = stored_bytes(model.parameters())
        for module in *model, model:
            fully_shard(module, mesh=mesh)
        with bytes_sent() as sent:
            model(torch.randn(2, 256, requires_grad=True)).sum().backward()
        assert 0.5 <= storage_bytes(alive()) / packed <= 0.51
    # Each layer is gathered for the forward pass, and again for the backward pass.
    assert 1.0 <= sum(sent) / packed <= 1.02


def packed_llama():
    """A new random model, whose packed head is tied to its embedding."""
    return mx.quantize_weights(small("llama"), "nvfp4", filter_fn=lambda *_: True)


def check_saving(mesh, folder):
    model = packed_llama()
    twin = copy.deepcopy(model)
    assert sharded(model, mesh).get_memory_footprint() == twin.get_memory_footprint()
    with torch.inference_mode():
        assert_same(logits(model), logits(twin))
    options = {"max_new_tokens": 3, "do_sample": False}
    assert_same(model.generate(TOKENS, **options), twin.generate(TOKENS, **options))

    state = get_model_state_dict(model, options=WHOLE)
    with pytest.raises(TypeError, match="is sharded"):
        mx.save(model, folder / "whole")
    whole = packed_llama()
    if dist.get_rank() == 0:
        whole.load_state_dict(state)
        mx.save(whole, folder / "whole")
        assert_same_model(mx.load(on_meta(twin), folder / "whole", device="cpu"), twin)

    dcp.save(model.state_dict(), checkpoint_id=folder / "shards")
    other = sharded(packed_llama(), mesh)
    dcp.load(other.state_dict(), checkpoint_id=folder / "shards")
    assert_same(logits(other), logits(twin))


def check_refusals(mesh):
    def layer(format="mxfp4", **options):
        return fully_shard(packed_layer(48, 64, format), mesh=mesh, **options)

    with pytest.raises(ValueError, match="only be sharded along dimension 0"):
        layer(shard_placement_fn=lambda p: Shard(p.ndim - 1))
    model, whole = layer(), packed_layer(48, 64, "mxfp4").state_dict()
    with pytest.raises(ValueError, match="packed and sharded, so it can't be unpacked"):
        mx.convert_from_mx(model)
    with pytest.raises(RuntimeError, match="can't run on a shard of a packed weight"):
        model.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="can't run on a shard of a packed weight"):
        model.weight.to_local().sum()
    with pytest.raises(RuntimeError, match="pack or load the model as the one that was saved"):
        model.load_state_dict(layer("nvfp4").state_dict())
    for from_rank0 in False, True:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=from_rank0)
        with pytest.raises(ValueError, match="'weight' is packed and sharded, so it takes no"):
            set_model_state_dict(model, dict(whole), options=options)
    with pytest.raises(ValueError, match="turn off fsdp_cpu_ram_efficient_loading"):
        accelerate.utils.fsdp2_load_full_state_dict(None, model, whole)

    model = fully_shard(nn.Sequential(packed_layer(48, 64, "mxfp4")), mesh=mesh)
    before = model[0].weight.full_tensor()
    model.unshard()
    with pytest.warns(UserWarning, match="packed no layer"):
        mx.quantize_weights(model, "mxfp8", filter_fn=lambda *_: True)
    with pytest.raises(RuntimeError, match="can't write through"):
        model[0].weight.data.mul_(2)
    model.reshard()
    assert_same_bytes(model[0].weight.full_tensor()._packed, before._packed)


@on_ranks(2)
def test_two_ranks_train_and_save_as_one_does(tmp_path):
    mesh = mesh_of()
    check_memory_and_traffic(mesh, "nvfp4")
    check_memory_and_traffic(mesh, "float8_blockwise")
    check_layers_keep_their_bytes(mesh, (200, 160))
    check_mixed_precision(mesh)
    check_qlora(mesh, "llama", "nvfp4", checkpointing=True)
    check_saving(mesh, tmp_path)
    check_refusals(mesh)


@on_ranks(3)
def test_three_ranks_with_uneven_shards_train_as_one_does(tmp_path):
    mesh = mesh_of()
    check_layers_keep_their_bytes(mesh, (35, 160), (1, 32))
    # The third rank has none of the four experts. GPT-2's blocks run along the sharded dimension.
    check_qlora(mesh, "gpt_oss", "mxfp4", checkpointing=True)
    check_qlora(mesh, "gpt2", "float8_rowwise", offload_policy=CPUOffloadPolicy(pin_memory=False))

    # A checkpoint of three shards loads into a model on the meta device that has one, thrice over.
    layer = packed_layer(70, 64, "nvfp4")
    twin = copy.deepcopy(layer)
    dcp.save(fully_shard(layer, mesh=mesh).state_dict(), checkpoint_id=tmp_path)
    replicas = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    other = fully_shard(copy.deepcopy(twin).to("meta"), mesh=replicas).to_empty(device="cpu")
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    x = torch.randn(5, 64)
    assert_same(other(x), twin(x))
    weight = get_model_state_dict(other, options=WHOLE)["weight"]
    assert_same_bytes(weight._packed, twin.weight._packed)


@pytest.mark.exhaustive
@on_ranks(4)
def test_four_ranks_shard_and_replicate():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    check_layers_keep_their_bytes(mesh, (384, 64), (35, 160), (1, 32))
    check_qlora(mesh, "llama", "mxfp4")
    check_qlora(mesh, "mixtral", "float8_blockwise")
    with pytest.raises(ValueError, match="pass True or False as reshard_after_forward"):
        fully_shard(packed_layer(48, 64, "mxfp4"), mesh=mesh_of(), reshard_after_forward=2)


@pytest.mark.gpu
@on_ranks(1, backend="nccl")
def test_one_nccl_rank_runs_the_gathered_weights_packed():
    torch.cuda.set_device(0)
    mesh = mesh_of("cuda")
    for format in "mxfp4", ROW_SCALES, "float8_blockwise":
        layer = packed_layer(256, 256, format).bfloat16()  # FSDP moves it to the GPU.
        twin = copy.deepcopy(layer).to("cuda")
        offload = {"offload_policy": CPUOffloadPolicy()} if format == "mxfp4" else {}
        fully_shard(layer, mesh=mesh, reshard_after_forward=True, **offload)
        for tokens in 1, 1, 64, 64:
            x = torch.randn(tokens, 256, device="cuda", dtype=torch.bfloat16)
            assert_same(output_and_grad(layer, x), output_and_grad(twin, x))
    check_qlora(mesh, "mixtral", "mxfp4")


def test_stored_shards_open_and_are_checked():
    stored = torch.load(write_shards.PATH)
    first, second = stored["shards"]
    whole = first.new_zeros(stored["values"].shape)
    whole.narrow(0, 0, len(first)).copy_(first)
    whole.narrow(0, len(first), len(second)).copy_(second)
    assert_same(whole.weight().dequantize(), stored["values"])
    _, (version, runs, *rest) = first.__reduce_ex__(None)
    with pytest.raises(ValueError, match="upgrade mxtensor"):
        weight_shard.restore_shard(version + 1, runs, *rest)
    with pytest.raises(ValueError, match="damaged: it needs rows of"):
        weight_shard.restore_shard(version, runs[:, 1:], *rest)

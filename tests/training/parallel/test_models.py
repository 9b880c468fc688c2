"""Converted models under PyTorch's parallelisms and our styles, against one rank."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import mxtensor as mx
from mxtensor.distributed import FusedColwiseParallel, FusedConfig, FusedRowwiseParallel
from tests.support.helpers import assert_same, matmuls, relative_error
from tests.support.ranks import exact, on_ranks, own
from tests.training.parallel.models import assert_trains_alike, blocks, train, whole

PIPELINE = FusedConfig(strategy="pipeline")


def tensor_parallel(model, mesh, fused=False, **options):
    rowwise = FusedRowwiseParallel if fused else RowwiseParallel
    parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": rowwise(**options)})


def sequence_parallel(model, mesh, fused=False, **options):
    colwise = FusedColwiseParallel if fused else ColwiseParallel
    rowwise = FusedRowwiseParallel if fused else RowwiseParallel
    plan = {
        "0": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        ),
        "*.norm": SequenceParallel(),
        "*.up": colwise(input_layouts=Shard(1), **options),
        "*.down": rowwise(output_layouts=Shard(1), **options),
        "1": PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def shard(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)


LAYOUTS = {
    "fsdp": shard,
    "tp": tensor_parallel,
    "sp": sequence_parallel,
    "fused tp": lambda model, mesh: tensor_parallel(model, mesh, True, config=PIPELINE),
    "fused sp": lambda model, mesh: sequence_parallel(model, mesh, True),
    "pipelined sp": lambda model, mesh: sequence_parallel(model, mesh, True, config=PIPELINE),
}


def compile_blocks(model, backend="aot_eager"):
    for block in model:
        block.compile(backend=backend, fullgraph=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks()
def test_models_train_as_on_one_rank_whenever_they_are_converted(layout):
    mesh = init_device_mesh("cpu", (2,))
    replica = (dist.get_rank(), 2) if layout == "fsdp" else (0, 1)
    for converts_first, compiles in (True, False), (False, False), (True, True):
        model = mx.convert_to_mx(blocks()) if converts_first else blocks()
        if compiles and layout == "fsdp":
            # FSDP's hooks stay outside the graph.
            for block in model:
                block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
        LAYOUTS[layout](model, mesh)
        mx.convert_to_mx(model)
        if compiles and layout != "fsdp":
            compile_blocks(model)
        with mx.trace() as log:
            assert_trains_alike(model, mx.convert_to_mx(blocks()), *replica)
        assert {event.formats for event in matmuls(log)} == {("mxfp8", "mxfp8")}
        gathers = {event.formats for event in log.events if event.op == "all_gather"}
        assert (("mxfp8",) in gathers) == (layout in ("fused sp", "pipelined sp"))


@on_ranks(4)
def test_ddp():
    for converts_first, compiles in (True, False), (False, False), (True, True):
        model = nn.parallel.DistributedDataParallel(
            mx.convert_to_mx(blocks()) if converts_first else blocks()
        )
        mx.convert_to_mx(model)
        model = torch.compile(model, backend="aot_eager") if compiles else model
        assert_trains_alike(model, mx.convert_to_mx(blocks()), dist.get_rank(), 4)


@on_ranks(4)
def test_fsdp_with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    square = mx.Recipe(weight=mx.Cast(block=(32, 32)))
    for layout, gathers, compiles in (
        ("tp", False, False),
        ("sp", True, False),
        ("pipelined sp", True, True),
    ):
        model = blocks()
        LAYOUTS[layout](model, mesh["tp"])
        if compiles:
            for block in mx.convert_to_mx(model):
                block.compile(backend="aot_eager")
        shard(model, mesh["dp"])
        mx.convert_to_mx(model)
        if gathers:
            mx.distributed.quantize_weight_gathers(model)
        reference = mx.convert_to_mx(blocks(), square if gathers else "mxfp8")
        assert_trains_alike(model, reference, mesh["dp"].get_local_rank(), 2)


@on_ranks()
def test_other_recipes_stay_within_their_error_of_high_precision():
    mesh = init_device_mesh("cpu", (2,))
    limits = {"mxfp8_folded": 0.2, "float8_delayed": 0.25, "float8_blockwise": 0.2, "nvfp4": 0.5}
    for (recipe, limit), layout in itertools.product(limits.items(), ("sp", "pipelined sp")):
        model = mx.convert_to_mx(blocks(), recipe, lambda *_: True)
        LAYOUTS[layout](model, mesh)
        assert_trains_alike(model, blocks(), limit=limit)
        reason = mx.explain(model).layers[0].reason
        assert ("all_gather_matmul" in reason) == (layout != "sp" and "delayed" not in recipe)
        assert ("runs apart" in reason) == (layout != "sp" and "delayed" in recipe)


def layer_step(layer, x, grad):
    x = x.clone().requires_grad_()
    y = layer(x)
    return [whole(t) for t in (y, *torch.autograd.grad(y, [x, *layer.parameters()], grad))]


@on_ranks()
@pytest.mark.exhaustive
def test_a_row_parallel_layer_matches_one_rank_eager_and_under_inductor():
    mesh, layer = init_device_mesh("cpu", (2,)), mx.convert_to_mx(nn.Linear(256, 128))
    x, grad = torch.randn(48, 256), torch.randn(48, 128)
    want = layer_step(layer, x, grad)
    for style in RowwiseParallel, FusedRowwiseParallel:
        sharded = parallelize_module(copy.deepcopy(layer), mesh, style(input_layouts=Replicate()))
        for run in sharded, torch.compile(sharded, fullgraph=True):
            assert max(map(relative_error, layer_step(run, x, grad), want)) < 1e-6


@on_ranks(3)
def test_uneven_and_empty_shards_and_layers_that_are_not_converted():
    mesh = init_device_mesh("cpu", (3,))
    styles = [
        ColwiseParallel(output_layouts=Replicate()),
        RowwiseParallel(input_layouts=Replicate()),
        FusedRowwiseParallel(input_layouts=Replicate(), config=PIPELINE),
    ]
    gathering = FusedColwiseParallel(output_layouts=Replicate())
    cases = [*itertools.product(styles, [(70, 50), (2, 2)]), (gathering, (70, 51))]
    for (style, (k, n)), converts in itertools.product(cases, (True, False)):
        layer, x, grad = nn.Linear(k, n), exact(2, 5, k), exact(2, 5, n)
        layer.weight.data, layer.bias.data = exact(n, k), 3 * exact(n)
        want = layer_step(layer, x, grad)
        parallelize_module(layer, mesh, style)
        if converts:
            mx.convert_to_mx(layer, filter_fn=lambda *_: True)
        elif k == 2:
            continue
        for pair in zip(layer_step(layer, x, grad), want, strict=True):
            assert_same(*pair)


@on_ranks()
def test_misuse_of_styles_and_dtensors_is_named():
    mesh = init_device_mesh("cpu", (2,))

    def styled(style, features=64):
        return parallelize_module(mx.convert_to_mx(nn.Linear(64, features)), mesh, style)

    x = distribute_tensor(exact(5, 64), mesh, [Shard(0)])
    attempts = {
        "no gather to fuse": lambda: styled(FusedColwiseParallel()),
        "no sum to fuse": lambda: styled(FusedRowwiseParallel(output_layouts=Partial())),
        "not Embedding": lambda: parallelize_module(
            nn.Embedding(8, 8), mesh, FusedRowwiseParallel()
        ),
        "evenly over 2": lambda: styled(FusedColwiseParallel(input_layouts=Shard(0)))(x),
        r"\(5, 33\) evenly": lambda: styled(FusedColwiseParallel(output_layouts=Replicate()), 33)(
            x
        ),
        "all be DTensors": lambda: mx.convert_to_mx(nn.Linear(64, 64))(x),
        "not a DTensor": lambda: mx.ops.RMSNorm(64)(x),
    }
    for message, attempt in attempts.items():
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()


def llama():
    torch.manual_seed(1)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config)


@on_ranks()
def test_a_fused_llama_under_fsdp_and_tensor_parallelism():
    mesh, ids = init_device_mesh("cpu", (2,)), torch.randint(64, (2, 32))

    def gradients(model):
        model(ids, labels=ids, use_cache=False).loss.backward()
        return [whole(parameter.grad) for parameter in model.parameters()]

    want = gradients(mx.convert_to_mx(llama()))
    for fuses_first, sharded in itertools.product((True, False), repeat=2):
        model = mx.convert_to_mx(llama()) if fuses_first else llama()
        for layer in model.model.layers:
            if sharded:
                fully_shard(layer, mesh=mesh)
                continue
            plan = dict.fromkeys(["*.[qkv]_proj", "*.gate_proj", "*.up_proj"], ColwiseParallel())
            plan |= dict.fromkeys(["*.o_proj", "*.down_proj"], FusedRowwiseParallel())
            parallelize_module(layer, mesh, plan)
        if sharded:
            fully_shard(model, mesh=mesh)
        mx.convert_to_mx(model)
        with mx.trace() as log:
            assert max(map(relative_error, gradients(model), want)) < 5e-3
        runs_fused = any(event.op == "activation_backward" for event in log.events)
        assert mx.explain(model).layers[0].fused == runs_fused == sharded


@on_ranks()
def resume(world, folder, steps):
    model = mx.convert_to_mx(blocks())
    if world == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        LAYOUTS["fused sp"](model, mesh["tp"])
        mesh = mesh["dp"]
    else:
        mesh = init_device_mesh("cpu", (world,))
    shard(model, mesh)
    mx.distributed.quantize_weight_gathers(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, foreach=False)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if steps.start:
        dcp.load(saved := state(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    losses = train(model, mesh.get_local_rank(), mesh.size(), steps, optimizer)[1]
    dcp.save(state(), checkpoint_id=folder)
    reference = mx.convert_to_mx(blocks(), mx.Recipe(weight=mx.Cast(block=(32, 32))))
    optimizer = torch.optim.SGD(reference.parameters(), 0.2, momentum=0.9)
    want = train(reference, steps=range(steps.stop), optimizer=optimizer)[1]
    torch.testing.assert_close(losses, want[steps.start :], rtol=1e-3, atol=0)


def test_checkpoints_resume_at_another_world_size(tmp_path):
    for turn, world in enumerate((2, 4, 1)):
        resume(world=world, folder=tmp_path, steps=range(3 * turn, 3 * turn + 3))


@pytest.mark.parametrize("layout", ["tp", "fused tp", "pipelined sp"])
@on_ranks()
def test_sharded_weights_are_cast_once_until_they_change(layout):
    model, x = mx.convert_to_mx(blocks()), torch.randn(2, 64, 64)
    LAYOUTS[layout](model, init_device_mesh("cpu", (2,)))

    def step():
        with mx.trace() as log:
            y = model(x)
            y.sum().backward()
        return whole(y), sum(event.op == "cast" for event in log.events)

    with mx.reuse_weight_casts():
        (first, all_casts), (second, fewer) = step(), step()
        with torch.no_grad():
            model[0].up.weight.mul_(0.5)
        changed, _ = step()
    assert_same(second, first)
    assert all_casts - fewer == 8
    assert_same(changed, step()[0])


@on_ranks()
def test_fused_styles_take_a_vector():
    mesh, x = init_device_mesh("cpu", (2,)), exact(64)
    for style, given in (
        (FusedRowwiseParallel(), own(x, 0)),
        (FusedColwiseParallel(output_layouts=Replicate()), x),
    ):
        layer = mx.convert_to_mx(nn.Linear(64, 64))
        want = layer(x)
        assert relative_error(parallelize_module(layer, mesh, style)(given), want) < 1e-6

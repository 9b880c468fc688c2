"""Plans that replay CUDA graphs give the bits of those that launch one kernel at a time."""

import contextlib
import copy
import gc
import random
import threading
import types
from multiprocessing.pool import ThreadPool

import peft
import pytest
import torch
from tqdm import tqdm

import mxtensor as mx
from mxtensor import private_api
from mxtensor.quant_kernels.runtime.plans import cache, graphed, replay, zeros
from tests.huggingface.blocks import models
from tests.huggingface.blocks.test_host_cost import block_step, converted_model


@pytest.fixture
def soon(monkeypatch):
    """Make plans take to graphs at their third call, and count the calls that they hand over."""
    calls, run = [], replay.run
    monkeypatch.setattr(cache, "CALLS_BEFORE_GRAPHS", 2)
    monkeypatch.setattr(replay, "run", lambda *args: calls.append(1) or run(*args))
    cache.forget_plans()
    yield calls
    cache.forget_plans()


@pytest.fixture
def uncaptured(soon, monkeypatch):
    """The same without a GPU: the plans are rewritten, but their work runs as it is."""
    monkeypatch.setattr(replay, "capture_obstacle", lambda _: None)
    monkeypatch.setattr(replay, "run", lambda work, *tensors: soon.append(1) or work(*tensors))
    return soon


def random_program(seed, tensors):
    """Ops on earlier results, whose lives end in a random order."""
    choice = random.Random(seed).choice
    values = list(tensors)
    for _ in range(25):
        a, b = choice(values), choice(values)
        steps = [
            lambda a, b: torch.mm(a, b.t()).mul_(0.2),
            lambda a, b: torch.cat([a, b, a])[5:29],
            lambda a, b: torch.addmm(a.sum(0), a, b).addmm_(b, a).mul_(0.1),
            lambda a, b: a.to(torch.float64).add_(b.new_zeros(24)).to(torch.float32),
        ]
        values.append(choice(steps)(a, b))
    return values[-1], values[12][3:], values[0]


@pytest.mark.parametrize("seed", range(4))
def test_buffers_share_scratch_memory_only_after_their_last_use(seed, uncaptured):
    for _ in range(5):
        tensors = [torch.randn(24, 24), torch.randn(24, 24)]
        want = random_program(seed, tensors)
        got = cache.planned(seed, random_program, seed, tensors, has_graphs=True)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert len(uncaptured) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda _, t: (t[0].mul_(1) @ t[0]) @ t[0],
        lambda _, t: (t[0] @ t[0]) @ torch.rand_like(t[0]),
        lambda _, t: t[0] @ t[0],
    ],
    ids=["writes to an input", "draws random numbers", "one launch"],
)
def test_a_plan_that_graphs_do_not_suit_stays_as_it_is(function, uncaptured):
    for _ in range(5):
        cache.planned("key", function, None, [torch.eye(4)], has_graphs=True)
    assert not uncaptured


def test_a_plan_that_needs_much_scratch_memory_stays_as_it_is(uncaptured, monkeypatch):
    monkeypatch.setattr(graphed, "_MOST_SCRATCH_BYTES", 2048)
    for _ in range(5):
        cache.planned(0, random_program, 0, [torch.eye(24), torch.eye(24)], has_graphs=True)
    assert not uncaptured


@pytest.mark.parametrize(("family", "graphs"), [("llama", 6), ("qwen3", 8)])
def test_a_fused_block_hands_over_all_but_a_lone_rotation(family, graphs, stubbed_gpu, uncaptured):
    step = block_step(converted_model(family), tokens=32)
    step()
    before, allocations, _ = stubbed_gpu.count(step)
    for _ in range(5):
        stubbed_gpu.count(step)
    uncaptured.clear()
    after, fewer_allocations, _ = stubbed_gpu.count(step)
    assert (after, len(uncaptured)) == (before, graphs)
    assert fewer_allocations < 0.6 * allocations


@pytest.mark.parametrize(("fewest_launches", "graphs"), [(3, 14), (4, 11)])
def test_no_graph_is_given_a_piece_of_a_slab(
    fewest_launches, graphs, stubbed_gpu, uncaptured, monkeypatch
):
    """It would never be replayed. With four launches needed, k, v and up have no forward graph."""
    monkeypatch.setattr(graphed, "_FEWEST_LAUNCHES", fewest_launches)
    slab_bytes, given = 4 * zeros._SLAB_ELEMENTS, []
    monkeypatch.setattr(replay, "run", lambda _, *tensors: given.append(tensors))
    model = models.stock("Llama", layers=1, attn_implementation="eager").bfloat16().train()
    mx.convert_to_mx(model, fuse=False)
    for _ in range(8):
        given.clear()
        model(**models.arguments(model)).loss.backward()
    assert len(given) == graphs
    assert slab_bytes not in {t.untyped_storage().nbytes() for tensors in given for t in tensors}


@contextlib.contextmanager
def waiting_thread():
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        done.set()
        thread.join()


def test_a_thread_is_known_by_the_module_that_it_runs():
    with waiting_thread() as thread, tqdm(disable=False, leave=False):
        assert private_api.module_of_thread(thread) == __name__
        assert replay._is_harmless(tqdm.monitor)
        assert not replay._is_harmless(thread)


def test_a_thread_that_runs_a_users_code_is_never_harmless():
    with ThreadPool(1) as pool:
        assert not replay._is_harmless(pool.apply(threading.current_thread))
    for module, is_harmless in ("wandb_helpers", False), ("wandb.sdk", True):
        target = types.FunctionType(random_program.__code__, {"__name__": module})
        assert replay._is_harmless(threading.Thread(target=target)) == is_harmless


def test_a_plan_whose_buffers_do_not_fit_at_once_goes_back_for_good(uncaptured, monkeypatch):
    empty, refusals = private_api.EMPTY_STRIDED["cpu"], []

    def empty_unless_scratch(shape, strides, dtype):
        if dtype == torch.uint8:
            refusals.append(shape)
            raise torch.OutOfMemoryError
        return empty(shape, strides, dtype)

    monkeypatch.setitem(private_api.EMPTY_STRIDED, "cpu", empty_unless_scratch)
    for _ in range(6):
        tensors = [torch.randn(24, 24), torch.randn(24, 24)]
        want = random_program(0, tensors)
        got = cache.planned(0, random_program, 0, tensors, has_graphs=True)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert (len(refusals), len(uncaptured)) == (1, 0)


@pytest.fixture
def driver_calls(monkeypatch):
    """Replace CUDA's driver by one that lists its calls. A test's work can add to the list."""
    driver, calls = pytest.importorskip("cuda.bindings.driver"), []
    for name in "StreamBeginCapture", "StreamEndCapture", "GraphInstantiate", "GraphLaunch":
        monkeypatch.setattr(driver, f"cu{name}", lambda *_, n=name: calls.append(n) or (0, 0))
    for name in "cuGraphDestroy", "cuGraphExecDestroy":
        monkeypatch.setattr(driver, name, lambda _: (0,))
    for name in "stream", "use_mem_pool":
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    for name in "is_current_stream_capturing", "current_blas_handle":
        monkeypatch.setattr(torch.cuda, name, bool)
    side = replay._Side(types.SimpleNamespace(cuda_stream=1), None)
    monkeypatch.setattr(replay, "_side_of", lambda *_: side)
    monkeypatch.setattr(replay, "_graphs", replay._Graphs())
    monkeypatch.setattr(replay, "capture_obstacle", lambda _: replay._graphs.failure)
    monkeypatch.setattr(private_api, "current_raw_stream", lambda _: 0)
    return calls


def failing_in_a_capture(error, calls):
    def work(_):
        if calls[-1:] == ["StreamBeginCapture"]:
            raise error
        calls.append("work")

    return work


def test_a_capture_that_runs_out_of_memory_costs_no_step(driver_calls):
    work = failing_in_a_capture(torch.OutOfMemoryError("no memory\nadvice"), driver_calls)
    x = torch.zeros(1)
    for _ in range(5):
        replay.run(work, x)
    assert driver_calls == ["work", "StreamBeginCapture", "StreamEndCapture", *["work"] * 4]
    assert replay._graphs.failure == "a capture failed: no memory"


def test_an_interrupted_capture_is_ended(driver_calls):
    work, x = failing_in_a_capture(KeyboardInterrupt, driver_calls), torch.zeros(1)
    replay.run(work, x)
    with pytest.raises(KeyboardInterrupt):
        replay.run(work, x)
    assert driver_calls[-1] == "StreamEndCapture"
    assert gc.isenabled()
    assert not replay._graphs.by_key
    assert replay._graphs.failure is None


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("fp32_precision", "tf32"),
        ("allow_bf16_reduced_precision_reduction", False),
        ("allow_fp16_reduced_precision_reduction", False),
        ("allow_fp16_accumulation", True),
    ],
)
def test_a_graph_holds_only_for_its_cublas_settings(setting, value, driver_calls):
    def work(_):
        driver_calls.append("work" if gc.isenabled() else "work without finalizers")

    x = torch.zeros(1)
    for _ in range(3):
        replay.run(work, x)
    before = getattr(torch.backends.cuda.matmul, setting)
    setattr(torch.backends.cuda.matmul, setting, value)
    try:
        replay.run(work, x)
    finally:
        setattr(torch.backends.cuda.matmul, setting, before)
    capture = "StreamBeginCapture", "work without finalizers", "StreamEndCapture"
    assert driver_calls == ["work", *capture, "GraphInstantiate", *["GraphLaunch"] * 2, "work"]


def test_addresses_that_keep_changing_make_captures_rarer(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_GRAPHS", 8)
    graphs, captures = replay._Graphs(), 0
    for address in range(100):
        for _ in range(2):
            if graphs.is_worth_capturing((address,)):
                graphs.add((address,), None)
                captures += 1
    assert captures == 9


def with_lora(model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return mx.convert_to_mx(model.train())


SETUPS = {
    "Llama": ("Llama", lambda model: mx.convert_to_mx(model.bfloat16())),
    "Qwen3": ("Qwen3", lambda model: mx.convert_to_mx(model.bfloat16())),
    "ViT": ("ViT", lambda model: mx.convert_to_mx(model.bfloat16())),
    "unfused": ("Qwen3", lambda model: mx.convert_to_mx(model.bfloat16(), fuse=False)),
    "fp32, checkpointed": ("Llama", with_checkpointing),
    "QLoRA": ("Llama", lambda model: with_lora(mx.quantize_weights(model.bfloat16(), "mxfp4"))),
}


def trained(model, steps=12, after_step=lambda _: None):
    """The parameters after some steps, each with new gradients and two passes."""
    model = copy.deepcopy(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.05)
    arguments = models.arguments(model)
    for step in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            for _ in range(2):
                model(**arguments).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
    return [parameter.detach().cpu() for parameter in parameters]


@pytest.fixture
def alone(monkeypatch):
    """Overlook the threads of pytest's plugins."""
    known = set(threading.enumerate())
    enumerate_threads = threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: set(enumerate_threads()) - known)


@pytest.mark.gpu
@pytest.mark.parametrize("setup", SETUPS)
def test_training_ends_with_the_same_bits(setup, soon, alone, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    family, prepare = SETUPS[setup]
    model = prepare(models.stock(family, attn_implementation="eager").cuda())
    with waiting_thread():
        want = trained(model)
        assert "could disturb the thread" in str(mx.explain(model))
    assert not soon
    assert "one by one" not in str(mx.explain(model))

    def disturb(step):
        if step == 8:
            torch.cuda.empty_cache()

    torch.testing.assert_close(trained(model, after_step=disturb), want, rtol=0, atol=0)
    assert 0 < len(replay._graphs.by_key) < len(soon) / 3
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.testing.assert_close(trained(model), want, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_users_own_graph_holds_the_launches_themselves(soon, alone):
    layer = mx.convert_to_mx(torch.nn.Linear(128, 256, device="cuda", dtype=torch.bfloat16))
    x = torch.randn(64, 128, device="cuda", dtype=torch.bfloat16)

    def step():
        y = layer(x)
        return torch.autograd.grad(y, layer.weight, y.detach())[0]

    for _ in range(12):
        step()
    assert replay._graphs.by_key
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step()
    x.normal_()
    graph.replay()
    assert torch.equal(got, step())


@pytest.mark.gpu
def test_training_goes_on_after_a_capture_has_failed(soon, alone, monkeypatch):
    model = mx.convert_to_mx(models.stock(attn_implementation="eager").cuda().bfloat16())
    with waiting_thread():
        want = trained(model)
    nodes_of = replay._nodes_of

    def invalidated(work, stream):
        return nodes_of(lambda: (work(), torch.cuda.current_stream().synchronize()), stream)

    monkeypatch.setattr(replay, "_nodes_of", invalidated)
    torch.testing.assert_close(trained(model), want, rtol=0, atol=0)
    assert "one by one: a capture failed" in str(mx.explain(model))

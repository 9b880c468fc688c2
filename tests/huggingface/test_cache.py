"""`generate` with the MX cache, against transformers' own cache holding the same rounded values."""

import collections
import copy
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import repeat_kv

import mxtensor as mx
import mxtensor.hf
from mxtensor.huggingface import cache_layers
from mxtensor.huggingface.cache import hold, release
from mxtensor.serving.attention import window
from tests.support.graphs import GRAPHS, as_graph
from tests.support.helpers import assert_same, relative_error

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 64}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, bos_token_id=1, eos_token_id=2),
    "llama": lambda: transformers.LlamaConfig(**GROUPED),
    "sliding window": lambda: transformers.MistralConfig(**GROUPED, sliding_window=6),
    "soft cap": lambda: transformers.Gemma2Config(
        **GROUPED, sliding_window=6, attn_logit_softcapping=0.5, query_pre_attn_scalar=8
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **GROUPED, sliding_window=6, num_local_experts=2, num_experts_per_tok=2
    ),
    "convolution": lambda: transformers.Lfm2Config(
        **GROUPED, layer_types=["conv", "full_attention"]
    ),
    "delta rule": lambda: transformers.Qwen3NextConfig(
        **GROUPED,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
    ),
    "state space": lambda: transformers.JambaConfig(
        **GROUPED, attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False
    ),
    "both in a layer": lambda: transformers.FalconH1Config(
        **GROUPED, mamba_d_ssm=32, mamba_n_heads=2, mamba_d_state=8, mamba_chunk_size=8
    ),
}


class RoundingCache(transformers.DynamicCache):
    def __init__(self, format="mxfp8", config=None):
        super().__init__(config=config)
        self.format = format

    def update(self, key, value, *args, **kwargs):
        rounded = (mx.to_mx(t, self.format).dequantize() for t in (key, value))
        return super().update(*rounded, *args, **kwargs)


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    """So that a short generation crosses pages and outgrows its pool."""
    monkeypatch.setattr(cache_layers, "_PAGE_SIZE", 4)
    monkeypatch.setattr(cache_layers, "_GROWTH", 8)
    monkeypatch.setattr(window, "_SLACK", 2)


def make_model(name="llama", device="cpu", **options):
    config = CONFIGS[name]()
    config.initializer_range = 0.1
    return transformers.AutoModelForCausalLM.from_config(config, **options).to(device).eval()


def as_argument(model, cache):
    takes_cache = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if takes_cache else "past_key_values": cache}


def generate(model, cache, ids, **options):
    options |= as_argument(model, cache)
    options.setdefault("attention_mask", (ids != 0).long())
    result = model.generate(
        ids,
        max_new_tokens=6,
        min_new_tokens=6,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits)


def assert_generates_alike(got, want):
    assert_same(got[0], want[0])
    # A last bit's difference can round one cached element the other way.
    assert relative_error(got[1], want[1]) < 5e-3


def prompts(device="cpu", padded=True):
    ids = torch.randint(3, 64, (2, 21), device=device)
    ids[1, : 9 * padded] = 0
    return ids


@pytest.mark.parametrize(
    ("name", "format", "padded", "beams"),
    [
        ("gpt2", "mxfp8", True, 1),
        ("llama", "mxfp8", False, 1),
        ("llama", "mxfp4", True, 1),
        ("llama", "mxfp8", True, 3),
        ("sliding window", "mxfp8", True, 2),
    ],
)
def test_generate_reads_the_packed_cache(name, format, padded, beams, device):
    model, ids = make_model(name, device), prompts(device, padded)
    with mx.trace() as log:
        got = generate(model, mx.hf.MXCache(format), ids, num_beams=beams)
    assert_generates_alike(got, generate(model, RoundingCache(format), ids, num_beams=beams))
    steps = log.events[-5 * 2 * 2 :]
    assert [event.op for event in steps] == ["cast", "attention"] * 10
    assert {event.backend for event in steps} == (
        {"triton", "nvrtc"} if device == "cuda" else {"reference"}
    )


def test_speculative_decoding_takes_tokens_back(device):
    model, ids = make_model(device=device), torch.arange(3, 64, device=device).repeat(1, 2)
    with torch.inference_mode():
        got = generate(model, mx.hf.MXCache(), ids, prompt_lookup_num_tokens=3)
    assert_generates_alike(got, generate(model, RoundingCache(), ids))


def test_a_prefix_is_copied_repeated_and_continued(device):
    model, ids, results = make_model(device=device), prompts(device, padded=False)[:1], []
    for cache in (mx.hf.MXCache(), RoundingCache()):
        prefix, _ = generate(model, cache, ids)
        cache = copy.deepcopy(cache)
        cache.batch_repeat_interleave(3)
        cache.batch_select_indices(torch.tensor([0, 2]))
        endings = torch.tensor([[5, 6], [7, 8]], device=device)
        longer = torch.cat([prefix.expand(2, -1), endings], 1)
        results.append(generate(model, cache, longer, attention_mask=torch.ones_like(longer)))
    assert_generates_alike(*results)


def test_eager_attention_is_right_but_warns_that_it_dequantizes():
    model, ids = make_model(attn_implementation="eager"), prompts()
    with pytest.warns(UserWarning, match="dequantizes a whole layer"):
        got = generate(model, mx.hf.MXCache(), ids)
    assert_generates_alike(got, generate(model, RoundingCache(), ids))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_repeating_the_heads_copies_nothing(mode):
    q, (k, v) = torch.randn(2, 6, 1, 32), torch.randn(2, 2, 2, 5, 32)
    with mode(), mx.trace() as log:
        cached = mx.hf.MXCache().update(k, v, 0)
        got = F.scaled_dot_product_attention(q, *(repeat_kv(t, 3) for t in cached))
    assert [event.op for event in log.events] == ["cast", "attention"]
    plain = (repeat_kv(mx.to_mx(t).dequantize(), 3) for t in (k, v))
    assert relative_error(got, F.scaled_dot_product_attention(q, *plain)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*dequantizes a whole layer")
def test_cached_tokens_read_as_their_values_or_raise():
    cache, k = mx.hf.MXCache(), torch.randn(2, 2, 2, 32)
    keys, values = cache.update(k, 2 * k, 0)
    plain = mx.to_mx(k).dequantize()
    for read in [
        lambda t: t[:, :1],
        lambda t: t.transpose(1, 2),
        lambda t: t.expand(2, 2, 2, 2, 32),
        lambda t: t[:, None].expand(2, 2, 2, 2, 32).reshape(2, 4, 2, 32),
        lambda t: repeat_kv(t, 2)[:, 1:3],
        lambda t: F.scaled_dot_product_attention(k, t, t),
    ]:
        assert_same(read(keys) + 0, read(plain))
    with pytest.raises(RuntimeError, match="would write"):
        keys.zero_()
    cache.crop(-1)
    with pytest.raises(RuntimeError, match="has changed"):
        values.sum()
    assert_same(cache.layers[0].keys + 0, plain[:, :, :1])
    assert cache.nbytes > 0
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)


def test_importing_mxtensor_does_not_import_transformers():
    code = "import sys, mxtensor; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_an_encoder_decoder_model_is_told_to_take_two_caches():
    cache, k = mx.hf.MXCache(), torch.randn(1, 2, 3, 32)
    cache.update(k, k, 0), cache.update(k, k, 0)
    with pytest.raises(ValueError, match="EncoderDecoderCache"):
        cache.update(k, k, 1)


@pytest.mark.parametrize(
    ("padded", "options"),
    [(False, {}), (True, {"num_beams": 2}), (False, {"prompt_lookup_num_tokens": 5})],
)
def test_a_sliding_layer_keeps_only_its_window(padded, options, device):
    model, ids = make_model("sliding window", device), prompts(device, padded)
    is_speculative = "prompt_lookup_num_tokens" in options
    ids = ids[:1].repeat(1, 2) if is_speculative else ids
    cache, whole = mx.hf.MXCache(config=model.config), mx.hf.MXCache()
    got = generate(model, cache, ids, **options)
    assert_generates_alike(got, generate(model, whole, ids, **options))
    assert is_speculative or cache.nbytes < whole.nbytes / 3


@pytest.mark.parametrize("max_tokens", [None, 64])
def test_a_window_takes_any_number_of_tokens_and_gives_a_few_back(max_tokens, device):
    config = CONFIGS["sliding window"]()
    cache = mx.hf.MXCache(config=config, max_tokens=max_tokens)
    held = torch.zeros(2, 2, 0, 32, device=device)
    for count in 2, 1, 3, 1, 20, 1, -2, 3, 4, 1, 1, 1, -1, 9, 1:
        if count < 0:
            cache.crop(count)
            held, cache = held[:, :, :count], copy.deepcopy(cache)
            continue
        new = torch.randn(2, 2, count, 32, device=device)
        q, sizes = torch.randn_like(new), cache.get_mask_sizes(count, 0)
        held = torch.cat([held, mx.to_mx(new).dequantize()], 2)
        seen = held[:, :, -5 - count :]
        assert sizes == (seen.shape[2], held.shape[2] - seen.shape[2])
        got = F.scaled_dot_product_attention(q, *cache.update(new, -new, 0))
        assert relative_error(got, F.scaled_dot_product_attention(q, seen, -seen)) < 1e-4
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-4)
    assert cache.get_seq_length() == held.shape[2]


@pytest.mark.parametrize("name", ["soft cap", "sinks"])
@pytest.mark.parametrize("padded", [False, True])
def test_soft_caps_and_sinks_read_the_packed_cache(name, padded, device):
    model, ids = make_model(name, device, attn_implementation="eager"), prompts(device, padded)
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            parameter.data.normal_(2, 1)
    want = generate(model, RoundingCache(config=model.config), ids)
    unquantized = generate(model, None, ids)
    model.set_attn_implementation("mxtensor")
    with mx.trace() as log:
        got = generate(model, mx.hf.MXCache(config=model.config), ids)
    assert_generates_alike(got, want)
    assert "sdpa" not in {event.backend for event in log.events[-20:]}
    assert_generates_alike(generate(model, None, ids), unquantized)


@pytest.mark.parametrize("name", ["convolution", "delta rule", "state space", "both in a layer"])
def test_a_hybrid_model_keeps_its_other_states(name):
    model, ids = make_model(name), prompts()
    cache = mx.hf.MXCache(config=model.config)
    want = generate(model, RoundingCache(config=model.config), ids, num_beams=2)
    assert_generates_alike(generate(model, cache, ids, num_beams=2), want)
    assert cache.nbytes > cache.layers[1].nbytes > 0
    with pytest.raises(ValueError, match=r"MXCache\(config=model.config\)"):
        generate(model, mx.hf.MXCache(), ids)


@pytest.mark.parametrize("kind", GRAPHS[:2])
@pytest.mark.parametrize("name", ["llama", "soft cap"])
@torch.no_grad()
def test_a_models_step_is_one_graph(kind, name):
    device = "cuda" if "cuda" in kind else "cpu"
    attention = "sdpa" if name == "llama" else "mxtensor"
    model, ids = make_model(name, device, attn_implementation=attention), prompts(device, False)
    cache, twin = mx.hf.MXCache(config=model.config, max_tokens=14), RoundingCache()

    def step(tokens, cache=cache):
        return model(tokens, **as_argument(model, cache)).logits

    step(ids[:, :3]), step(ids[:, :4], twin)
    graph = as_graph(kind, step, ids[:, 3:4].clone())
    for token in ids[:, 4:14].split(1, 1):
        assert relative_error(graph(token.clone()), step(token, twin)) < 5e-3
    assert cache.get_seq_length() == 14
    with pytest.raises(RuntimeError, match="is full"):
        step(token)
    assert graph(token.clone()).isnan().all()
    with pytest.raises(RuntimeError, match="lost tokens"):
        cache.get_seq_length()
    cache.reset(), twin.crop(-14)
    step(ids[:, 9:]), step(ids[:, 9:], twin)
    assert relative_error(graph(token.clone()), step(token, twin)) < 5e-3


@torch.no_grad()
def test_a_growing_cache_still_works_in_compiled_code():
    def step(cache, new):
        return F.scaled_dot_product_attention(new, *cache.update(new, -new, 0))

    cache, twin, compiled = mx.hf.MXCache(), mx.hf.MXCache(), torch.compile(step, backend="eager")
    for new in torch.randn(3, 1, 2, 5, 32):
        assert_same(compiled(cache, new), step(twin, new))
    assert cache.get_seq_length() == 15


@pytest.mark.parametrize("name", ["llama", "sliding window"])
def test_a_held_cache_stays_in_place(name, device):
    cache, k = mx.hf.MXCache(config=CONFIGS[name]()), torch.randn(2, 2, 24, 32, device=device)
    q = torch.randn(2, 4, 1, 32, device=device)
    cache.update(k[:, :, :5], k[:, :, :5], 0)
    hold(cache, 19)
    tensors = cache.layers[0].storage.tensors
    for new in k[:, :, 5:].split(1, 2):
        got = F.scaled_dot_product_attention(q, *cache.update(new, new, 0), enable_gqa=True)
    assert cache.layers[0].storage.tensors is tensors
    seen = mx.to_mx(k).dequantize()[:, :, 0 if name == "llama" else 18 :]
    want = F.scaled_dot_product_attention(q, seen, seen, enable_gqa=True)
    assert relative_error(got, want) < 1e-4
    with pytest.raises(RuntimeError, match="is full"):
        cache.update(new, new, 0)
    release(cache)
    cache.update(new, new, 0)
    assert cache.get_seq_length() == 25


def test_a_steps_cost_on_the_host(stubbed_gpu):
    cache, q = mx.hf.MXCache(), torch.zeros(1, 32, 1, 128, dtype=torch.bfloat16)
    k = q[:, :8]

    def step():
        F.scaled_dot_product_attention(q, *cache.update(k, k, 0), enable_gqa=True)

    step()
    launches, allocations, frames = stubbed_gpu.count(step)
    assert (launches, allocations) == (["append_kernel", "attention_split"], 2)
    assert sum(frames.values()) <= 30, frames


def calls_in(work):
    """How often it calls each function, in Python or in C."""
    calls = collections.Counter()

    def note(frame, event, function):
        if event in ("call", "c_call"):
            calls[frame.f_code.co_name if event == "call" else function.__name__] += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def test_a_step_inspects_only_its_new_tensors_and_a_new_cache_fills_only_its_pools(stubbed_gpu):
    q = torch.zeros(1, 4, 1, 32, dtype=torch.bfloat16)

    def step(cache):
        return calls_in(lambda: F.scaled_dot_product_attention(q, *cache.update(q, q, 0)))

    step(mx.hf.MXCache())
    cache = mx.hf.MXCache()
    first, second = step(cache), step(cache)
    assert first["zeros"] + first["new_zeros"] + first["copy_"] == 2
    assert first.total() <= 250, first
    assert second["stride"] == 3  # Of the key, the value and the query.
    assert second.total() <= 140, second


@pytest.mark.parametrize("name", ["llama", "sliding window"])
def test_plans_follow_a_cache_through_each_change_of_its_tensors(name, stubbed_gpu):
    def launched_sizes(cache, batch):
        new = torch.zeros(batch, 2, 1, 32, dtype=torch.bfloat16)
        stubbed_gpu.count(lambda: F.scaled_dot_product_attention(new, *cache.update(new, new, 0)))
        numbers = [n for programs, _, args in stubbed_gpu.arguments for n in (programs, *args)]
        return [n for n in numbers if type(n) is int and n < 2**16]  # No addresses.

    def check(cache, batch):
        got = launched_sizes(cache, batch)
        with mx.trace():  # Which no plan runs under.
            assert got == launched_sizes(cache, batch)

    cache, prompt = mx.hf.MXCache(config=CONFIGS[name]()), torch.zeros(2, 2, 300, 32)
    check(cache, 2)
    cache.activate_past_recording()  # A ring then grows too.
    cache.update(prompt, prompt, 0)
    check(cache, 2)
    cache.batch_repeat_interleave(2)
    check(cache, 4)
    cache.batch_select_indices(torch.tensor([3, 0]))  # The pool stays as large.
    check(cache, 2)
    cache.crop(-2)
    check(pickle.loads(pickle.dumps(cache)), 2)


def test_autocast_and_a_flat_mask_still_read_the_bytes():
    q, k, mask = torch.randn(1, 2, 1, 32), torch.randn(1, 2, 5, 32), torch.randn(1, 5)
    with torch.autocast("cpu"), mx.trace() as log:
        got = F.scaled_dot_product_attention(q, *mx.hf.MXCache().update(k, k, 0), mask)
    assert (got.dtype, log.events[-1].backend) == (torch.bfloat16, "reference")
    plain = mx.to_mx(k).dequantize()
    assert relative_error(got, F.scaled_dot_product_attention(q, plain, plain, mask)) < 1e-2

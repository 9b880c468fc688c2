"""Every family that must fuse gives what it gives layer by layer, and lookalikes stay right."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from transformers.models.llama import modeling_llama as llama

import mxtensor as mx
from tests.huggingface.blocks.models import (
    UNQUANTIZED,
    arguments,
    fused_names,
    pair,
    step,
    stock,
    tokens,
)
from tests.training.fuser.steps import worst_error

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj", "down_proj"]
LIKE_LLAMA = "Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Olmo2", "Granite"
FUSED = dict.fromkeys(LIKE_LLAMA, ATTENTION + MLP) | {
    "Phi3": ["qkv_proj", "gate_up_proj", "down_proj"],
    "GPT2": ["c_attn", "c_fc", "c_proj"],
    "Bert": ["query", "key", "value", "dense", "dense"],
    "ViT": [*ATTENTION, "fc1", "fc2"],
    "Mixtral": ATTENTION,
    "Qwen3Moe": ATTENTION,
}
# One of each structure.
DISTINCT = ["Qwen3", "Gemma3", "Phi3", "Olmo2", "GPT2", "Bert", "ViT", "Qwen3Moe"]
OPTIONS = {
    "Llama": {"attention_bias": True, "mlp_bias": True},
    "OPT": {"enable_bias": False, "ffn_dim": 176},
    "Granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.1},
    "Phi3": {"partial_rotary_factor": 0.5, "resid_pdrop": 0.1},
}


def small(family, **options):
    return stock(family, layers=1, **OPTIONS.get(family, {}) | options)


@pytest.mark.parametrize("family", FUSED)
def test_without_quantization_it_is_the_stock_model(family, device):
    model = small(family).to(device)
    fused = mx.convert_to_mx(copy.deepcopy(model), UNQUANTIZED)
    assert worst_error(step(fused), step(model)) < 1e-4


@pytest.mark.parametrize("family", FUSED)
def test_fused_equals_unfused(family):
    fused, unfused = pair(small(family), "mxfp8")
    assert fused_names(fused) == FUSED[family]
    want = step(unfused)
    for _ in range(2):  # The second step runs the plans.
        assert worst_error(step(fused), want) < 2e-3

    def casts_of(model):
        with mx.trace() as log:
            model(**arguments(model))
        return sum(event.op == "cast" for event in log.events)

    assert casts_of(fused) < casts_of(unfused)


@pytest.mark.parametrize("family", DISTINCT)
def test_in_bf16_and_under_autocast(family):
    for dtype in torch.float32, torch.bfloat16:
        models = pair(small(family).to(dtype))
        got, want = (step(m, torch.autocast("cpu", torch.bfloat16)(m.forward)) for m in models)
        assert worst_error(got, want) < 0.06


@pytest.mark.parametrize("family", DISTINCT)
def test_recorded_outputs_and_generation(family):
    results = []
    models = pair(small(family, attn_implementation="eager").eval(), UNQUANTIZED)
    for model in models:
        output = model(**arguments(model), output_hidden_states=True, output_attentions=True)
        results.append([*output.hidden_states, *output.attentions])
        if model.can_generate():
            results[-1].append(model.generate(tokens(), max_new_tokens=3, do_sample=False))
    torch.testing.assert_close(*results)
    # transformers leaves the hooks that record them on the model.
    assert fused_names(models[0]) == FUSED[family]


def forward_gemms(log):
    return sum(event.role == "forward" for event in log.events)


@pytest.mark.parametrize("family", DISTINCT)
def test_checkpointed(family):
    model = mx.convert_to_mx(small(family))
    with mx.trace() as log:
        want = step(model)
    once = forward_gemms(log)
    for reentrant in False, True:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(step(model), want, rtol=0, atol=0)
        with mx.trace() as log:
            step(model)
        assert once < forward_gemms(log) <= 2 * once


@pytest.mark.parametrize("family", ["Phi3", "GPT2", "Bert"])
def test_compiled(family):
    model = mx.convert_to_mx(small(family).eval(), UNQUANTIZED)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert worst_error(step(model, compiled), step(model)) < 1e-4


def test_blocks_compile_once_for_all_layers_and_token_counts():
    model, counter = mx.convert_to_mx(stock(use_cache=False), UNQUANTIZED), CompileCounter()
    for block in model.model.layers:
        block.compile(backend=counter, fullgraph=True)
    for count in 9, 11, 17:
        model(tokens()[:, :count]).logits.sum().backward()
    assert counter.frame_count == 2  # For the first count, and then for any.


@pytest.mark.parametrize(("fuse", "strict"), [(None, False), (True, False), (True, True)])
def test_exported(fuse, strict):
    model = mx.convert_to_mx(small("Qwen3", use_cache=False).eval(), fuse=fuse)
    program = torch.export.export(model, (tokens(),), strict=strict)
    code = program.graph_module.print_readable(print_output=False)
    assert ("mxtensor.normalize" in code) == bool(fuse)
    torch.testing.assert_close(program.module()(tokens()).logits, model(tokens()).logits)


# Lookalikes: Llama's modules, each changed in one way.


def variant(base, forward):
    """A class with the stock one's name and attributes, and another `forward`."""
    return type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


NORMS = {
    "centered": lambda self, x: self.weight * rms(x - x.mean(-1, True), self.variance_epsilon) * 2,
    "eps outside the root": lambda self, x: (
        self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)
    ),
    "a far clamp": lambda self, x: self.weight * rms(x, self.variance_epsilon).clamp(-99, 99),
    "no gradient to the weight": lambda self, x: (
        (self.weight.detach() + 0 * self.weight) * rms(x, self.variance_epsilon)
    ),
    "by the number of tokens": lambda self, x: (
        self.weight * rms(x, self.variance_epsilon) * (2 if x.shape[1] > 16 else 1)
    ),
    "by the mode": lambda self, x: (
        self.weight * rms(x, self.variance_epsilon) * (1 if self.training else 2)
    ),
}
MLPS = {
    "added": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) + self.up_proj(x)),
    "swapped": lambda self, x: self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x))),
    "two inputs": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(-x)),
    "scaled": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 3),
    "in place": lambda self, x: self.down_proj(
        self.act_fn(self.gate_proj(x).mul_(2)) * self.up_proj(x)
    ),
    "activated twice": lambda self, x: self.down_proj(
        self.act_fn(self.gate_proj(x)) * self.act_fn(self.up_proj(x))
    ),
    "another branch on long inputs": lambda self, x: self.down_proj(
        self.act_fn(self.gate_proj(x)) * (self.up_proj(x) if x.shape[1] < 16 else self.gate_proj(x))
        + (0 if x.shape[1] < 16 else self.up_proj(x))
    ),
    "a statistic of long inputs": lambda self, x: (
        (torch.no_grad()(torch.amax)(x) if x.shape[1] > 16 else 1)
        * self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    ),
    "reads its input": lambda self, x: (
        self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) + x
    ),
}


def check_against_stock(model):
    fused = mx.convert_to_mx(copy.deepcopy(model), UNQUANTIZED)
    for training in True, False:
        assert worst_error(step(fused.train(training)), step(model.train(training))) < 1e-4
    return fused


@pytest.mark.parametrize("forward", NORMS.values(), ids=NORMS)
def test_a_norm_that_computes_something_else(forward):
    model = small("Llama")
    model.model.layers[0].input_layernorm.__class__ = variant(llama.LlamaRMSNorm, forward)
    check_against_stock(model)


@pytest.mark.parametrize("forward", MLPS.values(), ids=MLPS)
def test_an_mlp_that_computes_something_else(forward):
    model = small("Llama")
    model.model.layers[0].mlp.__class__ = variant(llama.LlamaMLP, forward)
    check_against_stock(model)


def apply_rotary_pos_emb(q, k, cos, sin):
    """Under the name by which `attention_with` finds it, as in a modeling file."""
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + llama.rotate_half(q) * sin, k * cos + llama.rotate_half(k) * sin


def attention_with(normalize):
    """Qwen3's attention, in which `normalize` leads from projected to unrotated q and k."""

    def forward(self, hidden_states, position_embeddings, **kwargs):
        shape = *hidden_states.shape[:2], -1, self.head_dim
        q, k, v = (p(hidden_states).view(shape) for p in (self.q_proj, self.k_proj, self.v_proj))
        q, k = normalize(self, q, k)
        cos, sin = position_embeddings
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        out = nn.functional.scaled_dot_product_attention(q, k, v.transpose(1, 2), enable_gqa=True)
        return self.o_proj(out.transpose(1, 2).flatten(2)), None

    return forward


def normalized(self, q, k):
    return self.q_norm(q).transpose(1, 2), self.k_norm(k.transpose(1, 2))


def overwriting_an_input(self, q, k):
    k = k * 1
    with torch.no_grad():
        heads = normalized(self, q, k)
        k.add_(1)
    return heads[0] + q.transpose(1, 2), heads[1]


def asking_for_types(self, q, k):
    q, k = normalized(self, q, k)
    return (q, k) if isinstance(k, torch.Tensor) else (q, -k)


def scaling_long_inputs(self, q, k):
    is_long = q.shape[1] > 16
    q, k = normalized(self, q, k)
    return q * 2 if is_long else q, k


@pytest.mark.parametrize(
    ("normalize", "deferred"),
    [
        (normalized, ["q_norm", "k_norm"]),
        (lambda self, q, k: normalized(self, q, k.detach()), ["q_norm", "k_norm"]),
        (scaling_long_inputs, ["q_norm", "k_norm"]),
        (asking_for_types, []),
        (overwriting_an_input, []),
        (torch.no_grad()(normalized), []),
    ],
)
def test_norms_of_heads_wait_for_the_rotation_only_if_nothing_can_tell(normalize, deferred):
    model = small("Qwen3")
    attention = model.model.layers[0].self_attn
    attention.__class__ = variant(type(attention), attention_with(normalize))
    fused = mx.convert_to_mx(copy.deepcopy(model), UNQUANTIZED)
    chains = fused.model.layers[0]._mx_fusion.layout.chains
    assert [chain.norm.name for chain in chains if chain.is_rotated] == deferred
    for got, want in zip(step(fused), step(model), strict=True):
        if want is None:  # A layer that is joined with others gets zeros instead.
            assert got is None or not got.any()
        else:
            assert worst_error([got], [want]) < 1e-4


def test_a_norm_of_heads_does_not_wait_while_its_input_is_overwritten():
    def normalize(self, q, k):
        k = k.clone()
        heads = normalized(self, q, k)
        k.add_(1)
        return heads

    model = small("Qwen3")
    attention = model.model.layers[0].self_attn
    attention.__class__ = variant(type(attention), attention_with(normalize))
    fused = mx.convert_to_mx(copy.deepcopy(model), UNQUANTIZED)
    with torch.no_grad():
        assert worst_error([fused(tokens()).logits], [model(tokens()).logits]) < 1e-4


def test_an_attention_that_may_skip_its_rotation_gives_its_cache_tensors():
    def forward(self, hidden_states, position_embeddings, **kwargs):
        shape = *hidden_states.shape[:2], -1, self.head_dim
        q, k, v = (p(hidden_states).view(shape) for p in (self.q_proj, self.k_proj, self.v_proj))
        q, k = normalized(self, q, k)
        if hidden_states.shape[1] < 16:
            q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        types.append(type(k))
        out = nn.functional.scaled_dot_product_attention(q, k, v.transpose(1, 2), enable_gqa=True)
        return self.o_proj(out.transpose(1, 2).flatten(2)), None

    model, types = small("Qwen3"), []
    attention = model.model.layers[0].self_attn
    attention.__class__ = variant(type(attention), forward)
    check_against_stock(model)
    assert set(types) == {torch.Tensor}


def test_a_hook_on_one_norm_of_heads_leaves_the_rotary_kernel():
    model = mx.convert_to_mx(small("Qwen3"))
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda *_: None)
    with mx.trace() as log:
        step(model)
    assert [event.op for event in log.events].count("rotate_pair") == 2


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu_10", "relu2", "relu6", "leaky_relu"])
def test_an_activation_that_no_kernel_has_is_left_unfused(activation):
    assert "down_proj" not in fused_names(
        check_against_stock(small("Llama", hidden_act=activation))
    )


@pytest.mark.parametrize(
    "family", ["Cohere", "Glm", "StableLm", "GPTNeoX", "Phi", "OPT", "Nemotron"]
)
def test_families_with_other_rotations_norms_and_orders(family):
    check_against_stock(small(family))


def test_a_block_that_cannot_be_probed_is_left_and_the_warning_says_why():
    def forward(self, x, **kwargs):
        return x if x.sum().item() == 0 else llama.LlamaDecoderLayer.forward(self, x, **kwargs)

    model = small("Llama")
    model.model.layers[0].__class__ = variant(llama.LlamaDecoderLayer, forward)
    assert not fused_names(check_against_stock(model))
    with pytest.warns(UserWarning, match="fused no layer: LlamaDecoderLayer .* on meta tensors"):
        mx.convert_to_mx(model, fuse=True)


@pytest.mark.filterwarnings("error")
def test_only_fuse_true_warns_when_nothing_fuses():
    hooked = small("Llama")
    for module in hooked.model.layers[0].children():
        module.register_forward_hook(print)
    for model, reason in (nn.Linear(64, 64), "in no block"), (hooked, "self_attn has hooks"):
        mx.convert_to_mx(model)
        with pytest.warns(UserWarning, match=f"fused no layer: .*{reason}"):
            mx.convert_to_mx(model, fuse=True)
    mx.convert_to_mx(small("Llama"), fuse=True)

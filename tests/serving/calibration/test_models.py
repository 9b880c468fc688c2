"""`quantize_weights(calibration=...)` on models of many kinds."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import mxtensor as mx
from benchmarks.families.tiny import tiny_model
from mxtensor.huggingface import own_text
from mxtensor.serving.calibration import block_run, weights
from mxtensor.serving.calibration.calibrator import Calibrator
from tests.serving.calibration.models import (
    correlated,
    error,
    language_model,
    mlp,
    on,
    packed,
    share_of_nearest,
    token_batches,
)
from tests.support.helpers import assert_same
from tests.support.language_models import (
    assert_same_model,
    dequantized,
    on_meta,
    packed_weights,
    small,
)


def blocks_of(model, batches):
    chosen = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return Calibrator(model, chosen, batches, None).blocks


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp6_e3m2", "mxfp8"])
def test_it_beats_nearest_rounding_on_other_inputs(format, device):
    batches = on(device, [correlated(256, 72) for _ in range(3)])
    assert share_of_nearest(mlp().to(device), batches, format) < 0.4


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:these saw fewer")
def test_language_models(family, device):
    model = small(family) if "moe" in family or "oss" in family else language_model(family)
    assert share_of_nearest(model.to(device), on(device, token_batches(3)), "nvfp4") < 0.75


# MXFP8 rounds the inputs so finely that there is next to nothing to gain.
@pytest.mark.parametrize(
    ("activations", "share"), [("mxfp8", 1.05), ("mxfp4", 0.95), ("nvfp4", 0.95)]
)
def test_quantized_inputs_are_calibrated_for(activations, share, device):
    model, batches = mlp().to(device), on(device, [correlated(512, 72) for _ in range(3)])
    result = packed(model, "nvfp4", activations=activations, calibration=batches[:2])
    unaware = packed(
        packed(model, "nvfp4", calibration=batches[:2]), "nvfp4", activations=activations
    )
    assert error(result, model, batches[2]) < share * error(unaware, model, batches[2])


@pytest.mark.filterwarnings("ignore:transformers' own reader ignores")
def test_nvfp4_inputs_get_a_fixed_scale_that_covers_them(tmp_path):
    model, (batch,) = language_model(), token_batches(1)
    mx.save(packed(model, "nvfp4", activations="nvfp4", calibration=batch), tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    q, k = (stored[f"model.layers.0.self_attn.{name}_proj.input_global_scale"] for name in "qk")
    x = model.model.layers[0].input_layernorm(model.model.embed_tokens(batch["input_ids"]))
    assert q == k
    assert 3.5 < 6 * 448 / q / x.abs().max() < 9


def test_only_the_packed_weights_change_and_the_checkpoint_is_ordinary(tmp_path, device):
    model = language_model(tie_word_embeddings=True, dtype=torch.bfloat16).to(device).train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        batches = [{"input_ids": torch.arange(64).view(2, 32)}]
        mx.quantize_weights(model, "nvfp4", calibration=batches)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training
    assert model.config.use_cache
    assert len(packed_weights(model)) == 14
    for name in before.keys() - packed_weights(model).keys():
        assert torch.equal(model.state_dict()[name], before[name])
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.tensor_scale == attention.v_proj.weight.tensor_scale
    assert not attention.q_proj.weight.is_inference()
    mx.save(model.eval(), tmp_path)
    assert_same_model(mx.load(on_meta(model), tmp_path, device=device), model)


def test_generated_text_gives_the_same_model_every_time(monkeypatch, device):
    monkeypatch.setattr("mxtensor.serving.calibration.samples._ENOUGH_TOKENS", 512)
    model = language_model(max_position_embeddings=16, num_hidden_layers=1).to(device)
    model.generation_config.top_k = 1
    first = packed(model, calibration="generated")
    torch.manual_seed(5)
    assert_same_model(packed(model, calibration="generated"), first)
    assert first.generation_config.top_k == 1
    (batch,) = on(device, [{"input_ids": torch.randint(64, (8, 16))}])
    assert error(first, model, batch) < 0.8 * error(packed(model), model, batch)


@pytest.mark.parametrize(("family", "length"), [("llama", 8), ("gpt2", 32), ("opt", 32)])
def test_generated_text_reaches_every_learned_position(family, length, monkeypatch):
    monkeypatch.setattr(own_text, "_LENGTH", 8)
    batches = own_text.sample(language_model(family, max_position_embeddings=32), 64)
    assert {batch["input_ids"].shape[1] for batch in batches} == {length}
    assert sum(batch["input_ids"].numel() for batch in batches) == 64


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "llama4_text"])
@pytest.mark.filterwarnings("ignore:these saw fewer")
def test_padding_does_not_count(family):
    model, ids = tiny_model(family), torch.randint(3, 64, (8, 32))
    mask = torch.arange(32) < torch.randint(12, 32, (8, 1))
    results = [
        packed(model, calibration={"input_ids": ids.where(mask, pad), "attention_mask": mask})
        for pad in (0, 7)
    ]
    assert_same(*map(dequantized, results))


def test_experts_that_are_given_sorted_tokens():
    assert share_of_nearest(tiny_model("jetmoe").eval(), token_batches(3)) < 0.6


@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_transformer_and_its_padding(batch_first):
    layer = nn.TransformerEncoderLayer(64, 2, 96, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()
    x, padding = correlated(24, 24, 64), torch.arange(24) >= torch.randint(12, 24, (24, 1))
    hidden = (padding if batch_first else padding.T)[..., None]
    first, second = (
        packed(
            model, calibration={"src": x.masked_fill(hidden, v), "src_key_padding_mask": padding}
        )
        for v in (0, 9)
    )
    assert_same(dequantized(first), dequantized(second))
    other = correlated(8, 8, 64)
    assert error(first, model, other) < 0.5 * error(packed(model), model, other)


def test_an_encoder_and_a_decoder_run_block_by_block():
    config = transformers.T5Config(
        vocab_size=64, d_model=64, d_kv=32, d_ff=96, num_layers=2, num_heads=2
    )
    model = transformers.T5Model(config).eval()
    batches = [b | {"decoder_input_ids": b["input_ids"][:, :20]} for b in token_batches(3)]
    assert len(blocks_of(model, batches)) == 4
    assert share_of_nearest(model, batches) < 0.6


class Tangled(nn.Module):
    """Its blocks can't be run one at a time, for the given reason."""

    def __init__(self, reason):
        super().__init__()
        self.reason = reason
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        if reason == "tied":
            self.blocks[2].weight = self.blocks[0].weight

    def forward(self, x):
        seen = []
        for block in [*self.blocks] * (2 if self.reason == "repeated" else 1):
            x = block(x + seen[0] if self.reason == "skip" and seen else x)
            seen.append(x)
        return x


@pytest.mark.parametrize("reason", [None, "skip", "repeated", "tied"])
def test_a_model_that_is_no_chain_is_taken_whole(reason):
    model, batches = Tangled(reason), [correlated(256, 64) for _ in range(3)]
    assert len(blocks_of(model, batches)) == (1 if reason else 4)
    assert share_of_nearest(model, batches) < 0.5
    if reason == "tied":
        with pytest.warns(UserWarning, match="all of them are on cpu together"):
            result = packed(model, calibration=batches, device="cpu")
        assert result.blocks[2].weight is result.blocks[0].weight


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image, self.unused = mlp(), mlp(), mlp()

    def forward(self, text=None, image=None):
        return self.text(text) if image is None else self.image(image)


def test_blocks_that_only_some_batches_reach():
    model = TwoTowers()
    batches = [{key: correlated(256, 72)} for key in ("text", "image", "text", "image")]
    with pytest.warns(UserWarning, match=r"nearest: unused\.0, unused\.2$"):
        result = packed(model, calibration=batches[:2])
    for batch in batches[2:]:
        assert error(result, model, batch) < 0.4 * error(packed(model), model, batch)


def test_the_layers_that_write_to_the_residual_stream_are_found(monkeypatch):
    found, run = [], block_run.BlockRun.run

    def noting(self, **options):
        run(self, **options)
        names = {module: name for name, module in self.block.module.named_modules()}
        found.append([names[site.module] for site in self.survey.writers])

    monkeypatch.setattr(block_run.BlockRun, "run", noting)
    packed(language_model(num_hidden_layers=1), calibration=token_batches(1))
    # Here a norm follows each of them.
    packed(language_model("olmo2", num_hidden_layers=1), calibration=token_batches(1))
    assert found == [["self_attn.o_proj", "mlp.down_proj"], []]


def test_adapters_stay_as_they_are_and_count_as_part_of_the_model():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model, batches = peft.get_peft_model(language_model(), config).eval(), token_batches(3)
    result = packed(model, calibration=batches[:2])
    for name, tensor in model.state_dict().items():
        assert "base_layer" in name or torch.equal(result.state_dict()[name], tensor)
    assert error(result, model, batches[2]) < 0.5 * error(packed(model), model, batches[2])


def test_a_converted_or_packed_model_is_calibrated_from_its_values():
    model, batches = language_model(), token_batches()
    converted = mx.convert_to_mx(copy.deepcopy(model))
    assert_same_model(packed(converted, calibration=batches), packed(model, calibration=batches))
    in_8_bits = packed(model, "mxfp8")
    want = packed(mx.convert_from_mx(copy.deepcopy(in_8_bits)), calibration=batches)
    assert_same_model(packed(in_8_bits, calibration=batches), want)
    with pytest.warns(UserWarning, match="nothing was calibrated"):
        mx.quantize_weights(want, "mxfp4", calibration=batches)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_is_calibrated_unless_it_is_also_the_embedding(tied, recwarn):
    model, options = language_model(tie_word_embeddings=tied), {"filter_fn": lambda *_: True}
    result = packed(model, calibration=token_batches(), **options)
    nearest = packed(model, **options).lm_head.weight
    assert torch.equal(result.lm_head.weight.dequantize(), nearest.dequantize()) == tied
    assert any("'lm_head' is rounded to nearest" in str(w.message) for w in recwarn) == tied
    assert (result.lm_head.weight is result.model.embed_tokens.weight) == tied


def test_what_saw_too_few_tokens_is_rounded_to_nearest_and_named():
    model = small("qwen3_moe")
    model.model.layers[0].spare = nn.Linear(64, 32)
    same_token = {"input_ids": torch.full((2, 32), 5)}
    with pytest.warns(UserWarning, match=r"experts\.down_proj\[\d.*spare"):
        result = packed(model, "nvfp4", calibration=same_token)
    got, nearest = dequantized(result), dequantized(packed(model, "nvfp4"))
    spare = "model.layers.0.spare.weight"
    assert torch.equal(got[spare], nearest[spare])
    name = "model.layers.0.mlp.experts.down_proj"
    calibrated = (got[name] != nearest[name]).flatten(1).any(1)
    assert calibrated.sum() == model.config.num_experts_per_tok


def test_limits_on_memory_do_not_change_the_result(monkeypatch):
    model, batches = small("qwen3_moe"), [torch.randint(64, (16, 32))]
    want = packed(model, "nvfp4", calibration=batches)
    monkeypatch.setattr(block_run, "_ENTRIES_AT_ONCE", 3 * 64**2)
    monkeypatch.setattr(weights, "_ELEMENTS_AT_ONCE", 2**13)
    got = packed(model, "nvfp4", calibration=batches)
    assert error(got, want, batches[0]) < 0.2 * error(want, model, batches[0])


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, 5])
def test_one_block_at_a_time_is_on_the_gpu(bits):
    model = language_model(hidden_size=256, intermediate_size=512, num_hidden_layers=48)
    batches, size = token_batches(2), sum(p.nbytes for p in model.parameters())
    packed(language_model(), calibration=batches, bits=bits, device="cuda")  # Allocates workspaces.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = packed(model, calibration=batches[:1], bits=bits, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 0.75 * size
    assert all(parameter.device.type == "cpu" for parameter in result.parameters())
    assert error(result, model, batches[1]) < error(packed(model), model, batches[1])

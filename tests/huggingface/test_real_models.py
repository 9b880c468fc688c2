"""Fine-tuning transformers models, and folding on a pretrained model's own tensors."""

import contextlib
import copy
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import mxtensor as mx
from tests.support.helpers import relative_error
from tests.training.linear.test_function import converted, step

DISTILGPT2 = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def pretrained():
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)(topics["types"][:6000])
    return model.eval(), torch.tensor(tokens.input_ids)


class MatmulsThroughFp32(TorchDispatchMode):
    """The same rounding as a bf16 matmul, which is 100 times slower on a CPU without AVX-512."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_matmul = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_matmul and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return op(*(arg.float() for arg in args), **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


def fine_tune(model, recipe, batches, learning_rate):
    model, curve = copy.deepcopy(model), []
    if recipe:
        left = [
            r.name for r in mx.explain(mx.convert_to_mx(model, recipe)).layers if not r.converted
        ]
        assert left == ["lm_head"]
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    for ids in batches:
        optimizer.zero_grad()
        with MatmulsThroughFp32() if ids.is_cpu else contextlib.nullcontext():
            with torch.autocast(ids.device.type, torch.bfloat16):
                loss = model(ids, labels=ids).loss
            loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.pretrained
@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["mxfp8_exact", "mxfp8_folded"])
def test_distilgpt2_fine_tunes_in_step_with_bf16(pretrained, recipe):
    model, tokens = pretrained
    batches = [*tokens[:256].view(2, 2, 64)] * 3
    want = fine_tune(model, None, batches, 5e-5)
    assert want[-2] < want[0] - 0.5
    torch.testing.assert_close(fine_tune(model, recipe, batches, 5e-5), want, rtol=0.03, atol=0)


def test_a_small_llama_trains_in_step_with_bf16(device):
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    batches = torch.tensor(list(topics["types"].encode()[:7680]), device=device).view(30, 4, 64)
    got, want = (fine_tune(model, recipe, batches, 1e-3) for recipe in ("mxfp8", None))
    assert want[-1] < want[0] - 2
    torch.testing.assert_close(got, want, rtol=0.01, atol=0)


@pytest.mark.pretrained
def test_folded_gemms_stay_within_2e_4_of_exact_mx(pretrained):
    model, ids, seen = copy.deepcopy(pretrained[0]), pretrained[1][:512].view(2, 256), []

    def watch(layer, inputs, output):
        output.register_hook(lambda grad: seen.append((layer.weight.t(), inputs[0], grad)))

    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.register_forward_hook(watch)
    model(ids, labels=ids).loss.backward()
    assert len(seen) == 24
    errors = []
    for weight, x, grad in seen:
        results = []
        for recipe in ("mxfp8_folded", "mxfp8_exact"):
            layer = converted(*weight.shape[::-1], recipe, bias=False)
            layer.weight.data = weight.detach()
            results.append(step(layer, x, grad))
        errors += map(relative_error, *results)
    print(f"largest error added by folding: {max(errors):.1e}")
    assert 0 < max(errors) < 2e-4

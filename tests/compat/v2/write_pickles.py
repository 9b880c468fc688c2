"""Wrote the `.pt.gz` files and the diffusers folder here, with release 0.2. Never run it again.

They hold the kinds of object that the first release did not have. As in `v1/write.py`, a group is
one file, and what each object gave on that release is in `pickle_results.pt.gz`.
"""

import os
import tempfile
from pathlib import Path

import torch
import transformers
from torch import nn

import mxtensor as mx
from tests.compat.v1 import write as v1
from tests.compat.v1.write import WIDTH, Group, language_model, linear, mlp, values

FOLDER = Path(__file__).resolve().parent
DENOISER = FOLDER / "diffusers_checkpoint"


# Recipes, and the other things that open under `weights_only=True`.


def make_recipes():
    return {
        "nvfp4_1x16": mx.Recipe.named("nvfp4_1x16"),
        "nvfp4_four_or_six": mx.Recipe.named("nvfp4_four_or_six"),
        "qat": mx.Recipe.qat("mxfp4"),
        "qat with activations": mx.Recipe.qat("nvfp4", "nvfp4", scale_mode="exact"),
    }


def make_states():
    return {
        "recipe dicts": {"recipes": [recipe.to_dict() for recipe in make_recipes().values()]},
        "four or six": mx.to_mx(values(4, 64), "nvfp4", scale_mode="four_or_six"),
        "float8": mx.quantize_weights(mlp(), "float8_rowwise").state_dict(),
    }


def use_state(state):
    if isinstance(state, torch.Tensor):
        return v1.use_tensor(state)
    if "recipes" in state:
        return v1.use_state(state)
    model = mx.quantize_weights(mlp(), "float8_rowwise")
    model.load_state_dict(state)
    return model(values(4, WIDTH)).detach()


# Modules that need only PyTorch.


def make_modules():
    batches = [values(64, WIDTH, seed=seed) for seed in range(2)]
    trained = mx.convert_to_mx(mlp(), mx.Recipe.qat("nvfp4", "nvfp4"))
    # Larger than the inputs of `use_module`, so that losing the range would change its results.
    trained(batches[0] * 1000)
    return {
        "four or six": mx.convert_to_mx(linear(), "nvfp4_four_or_six"),
        "qat": mx.convert_to_mx(mlp(), mx.Recipe.qat("mxfp4", "mxfp8")),
        "qat with a range of inputs": trained,
        "calibrated": mx.quantize_weights(mlp(), "nvfp4", "nvfp4", calibration=batches),
        "within a budget": mx.quantize_weights(mlp(), "mxfp4", calibration=batches, bits=6.5),
        "mixed": mx.quantize_weights(mlp(), {"0": "float8_tensorwise", "2": "nvfp4"}),
        "four-bit inputs": mx.quantize_weights(linear(), "mxfp4", "mxfp4"),
    }


def use_module(module):
    with torch.no_grad():
        output = module(values(4, WIDTH))
    return {"recipes": v1.recipes_of(module), "output": output, "file": saved_tensors(module)}


def saved_tensors(module):
    """The tensors that `mx.save` writes for the module, packed first if it was trained for that."""
    from safetensors.torch import load_file

    _, recipe, _ = v1.recipes_of(module)[0]
    if recipe.startswith("qat "):
        mx.quantize_weights(module, *recipe.removeprefix("qat ").split(" x "))
    with tempfile.TemporaryDirectory() as folder:
        mx.save(module, folder)
        tensors = load_file(f"{folder}/model.safetensors")
    return {name: tensor.float() for name, tensor in tensors.items()}


# A model together with its optimizer, and a report.


def make_optimizers():
    made = {}
    for step_in_backward in False, True:
        layer = v1.coarse(nn.Linear(64, 64))
        optimizer = mx.optim.AdamW(layer.parameters(), lr=0.1, step_in_backward=step_in_backward)
        use_optimizer((layer, optimizer), seed=1)
        made[f"step_in_backward={step_in_backward}"] = layer, optimizer
    return made


def use_optimizer(pair, seed=2):
    """The first rows of a step's change, and whether the backward pass made it."""
    layer, optimizer = pair
    before = layer.weight.detach().clone()
    (layer(values(8, 64, seed=seed)) * values(8, 64)).sum().backward()
    stepped_early = not torch.equal(layer.weight, before)
    optimizer.step()
    optimizer.zero_grad()
    return (layer.weight.detach() - before)[:4].clone(), stepped_early


def make_records():
    return {"explanation": mx.explain(mx.convert_to_mx(mlp()), tokens=64)}


def use_record(explanation):
    assert "64 tokens" in str(explanation)
    return v1.use_record(explanation), explanation.slower, explanation.decoding


# Models and caches of transformers.


def other_model(family, **options):
    """As `language_model`, for a family or an option that the first release's files lack."""
    sizes = {
        "vocab_size": WIDTH,
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_attention_heads=1, pad_token_id=0, bos_token_id=1, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for seed, (_, parameter) in enumerate(sorted(model.named_parameters())):
            if parameter.ndim > 1:
                parameter.copy_(values(*parameter.shape, seed=seed) / 4)
    return v1.coarse(model)


def falcon():
    return other_model("falcon", ffn_hidden_size=WIDTH)


def llama4():
    sizes = dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "head_dim"], WIDTH)
    return other_model("llama4_text", **sizes, num_key_value_heads=1, num_local_experts=2)


def make_language_models():
    tied = other_model("llama", intermediate_size=WIDTH, tie_word_embeddings=True)
    captured = mx.hf.capture_decoding(mx.quantize_weights(language_model(), "nvfp4"))
    language_model().save_pretrained("plain")
    float8 = mx.hf.MXConfig("float8_rowwise", "float8")
    return {
        "fused by default": mx.convert_to_mx(language_model("gpt2")),
        "fused loss": mx.convert_to_mx(language_model(), fuse_loss=True),
        "qat": mx.convert_to_mx(language_model(), mx.Recipe.qat("nvfp4")),
        "captured after generating": v1.after_a_step(captured, v1.train_and_generate),
        "packed head": mx.quantize_weights(tied, "mxfp8", filter_fn=v1.every_layer),
        "float8 on loading": v1.from_pretrained("plain", quantization_config=float8),
        "Falcon": mx.convert_to_mx(falcon()),
        "packed Llama 4": mx.quantize_weights(llama4(), "mxfp4"),
    }


def use_language_model(model):
    tokens = v1.tokens()
    output = model.train()(tokens, labels=tokens)
    results = {"loss": output.loss.detach(), "has logits": output.logits is not None}
    results["trained"] = v1.train(model, output.loss)
    model.eval().generate(tokens, max_new_tokens=2, do_sample=False)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        results["logits"] = model(tokens).logits
        model.save_pretrained(folder)
        results["logits once saved"] = v1.from_pretrained(folder)(tokens).logits
    return results | {
        "recipes": v1.recipes_of(model),
        "lines on decoding": len(mx.explain(model).decoding),
    }


def make_kv_caches():
    """The first release had these too, but they now pickle other attributes."""
    return v1.make_caches()


def make_transformers_caches():
    sliding = transformers.MistralConfig(num_hidden_layers=3, sliding_window=4)
    caches = {
        "growing": mx.hf.MXCache("mxfp4"),
        "fixed": mx.hf.MXCache(max_tokens=8),
        "window": mx.hf.MXCache(config=sliding),
    }
    return {name: v1.filled(cache) for name, cache in caches.items()}


def hybrid_model():
    sizes = {"mamba_d_ssm": WIDTH, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
    return other_model("falcon_h1", **sizes, intermediate_size=WIDTH, num_key_value_heads=1).eval()


def after_the_prompt(make_cache):
    model = hybrid_model()
    cache = make_cache(config=model.config)
    with torch.no_grad():
        model(v1.tokens(), past_key_values=cache)
    return cache


def use_hybrid_cache(cache):
    with torch.no_grad():
        return hybrid_model()(v1.tokens()[:, :1], past_key_values=cache).logits


# diffusers.


def denoiser():
    import diffusers

    model = diffusers.PixArtTransformer2DModel(
        num_attention_heads=1,
        attention_head_dim=WIDTH,
        cross_attention_dim=WIDTH,
        num_layers=1,
        sample_size=4,
    )
    return v1.coarse(model).eval()


def use_denoiser(model):
    with torch.no_grad():
        output = model(values(1, 4, 4, 4), values(1, 2, WIDTH), timestep=torch.tensor([3]))
    return v1.recipes_of(model), output.sample


def packed_denoiser():
    return mx.quantize_weights(denoiser(), {"*.attn1": "float8_rowwise", "*": "nvfp4"})


def use_packed_denoiser(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return use_denoiser(model), use_denoiser(type(model).from_pretrained(folder))


GROUPS = {
    "recipes": Group(make_recipes, v1.use_recipe),
    "states": Group(make_states, use_state),
    "modules": Group(make_modules, use_module),
    "optimizers": Group(make_optimizers, use_optimizer),
    "records": Group(make_records, use_record),
    "caches": Group(make_kv_caches, v1.use_cache),
    "public_names": Group(
        lambda: v1.make_public_names() | {"AdamW": ("mxtensor.optim", "AdamW", mx.optim.AdamW)},
        v1.use_public_name,
    ),
    "language_models": Group(make_language_models, use_language_model, "stock_transformers"),
    "transformers_caches": Group(
        make_transformers_caches, v1.use_transformers_cache, "stock_hybrid_cache"
    ),
    "hybrid_cache": Group(
        lambda: {"cache": after_the_prompt(mx.hf.MXCache)}, use_hybrid_cache, "stock_hybrid_cache"
    ),
    "denoiser": Group(lambda: {"packed": packed_denoiser()}, use_packed_denoiser, "stock_denoiser"),
}
STOCK_GROUPS = {
    "stock_transformers": Group(
        lambda: (
            {"gpt2": language_model("gpt2"), "llama": language_model()}
            | {"falcon": falcon(), "llama4": llama4()}
        ),
        use_language_model,
    ),
    "stock_hybrid_cache": Group(
        lambda: {"cache": after_the_prompt(transformers.DynamicCache)}, use_hybrid_cache
    ),
    "stock_denoiser": Group(lambda: {"plain": denoiser()}, use_packed_denoiser),
}


def main():
    if any(FOLDER.glob("*.pt.gz")) or DENOISER.exists():
        raise SystemExit("The pickles of release 0.2 exist already, and must not be written again.")
    files, results = {}, {}
    for name, group in (GROUPS | STOCK_GROUPS).items():
        torch.manual_seed(0)
        objects = group.make()
        files[name] = v1.compressed(objects)
        # The results come from the objects themselves, not from copies that were read back.
        if name in GROUPS:
            results[name] = {key: group.use(value) for key, value in objects.items()}
    model = packed_denoiser()
    model.save_pretrained(DENOISER)
    results[DENOISER.name] = use_denoiser(model)
    files["pickle_results"] = v1.compressed(results)
    for name, data in files.items():
        (FOLDER / f"{name}.pt.gz").write_bytes(data)
    (FOLDER / "operator_schemas.txt").write_text("\n".join(v1.operator_schemas()) + "\n")


if __name__ == "__main__":
    # A model remembers the folder that it came from, so those folders get relative names.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()

"""What tells transformers about our quantizer. That lasts, so it is watched in a fresh process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

import mxtensor as mx

SCRIPT = """
import importlib, os, pickle, pkgutil, sys, traceback
import mxtensor as mx
assert not {"transformers", "torchao"} & set(sys.modules)

for part in pkgutil.iter_modules(mx.huggingface.__path__):
    importlib.import_module(f"mxtensor.huggingface.{part.name}")
from transformers import modeling_utils
from transformers.quantizers import auto

def load(name):
    with open(os.path.join(sys.argv[1], name), "rb") as file:
        return pickle.load(file)

def registered():
    return [
        "mxtensor" in auto.AUTO_QUANTIZER_MAPPING,
        "mxtensor" in auto.AUTO_QUANTIZATION_CONFIG_MAPPING,
        modeling_utils.get_hf_quantizer is not auto.get_hf_quantizer,
    ]

plain = load("plain")
assert not any(registered())
triggers = {
    "import": lambda: importlib.import_module("mxtensor.hf"),
    "quantize_weights": lambda: mx.quantize_weights(plain, "mxfp8"),
    "load": lambda: mx.load(plain, sys.argv[1]),
    "unpickle a model": lambda: load("packed"),
    "unpickle a config": lambda: load("config"),
}
# Each in a fork, which starts unregistered without importing everything again.
for name, trigger in triggers.items():
    if os.fork() == 0:
        try:
            trigger()
            print(name, all(registered()), flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def test_only_the_public_module_and_packed_models_register_the_quantizer(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))
    (tmp_path / "plain").write_bytes(pickle.dumps(model))
    mx.save(mx.quantize_weights(model, "mxfp8"), tmp_path)
    (tmp_path / "packed").write_bytes(pickle.dumps(model))
    (tmp_path / "config").write_bytes(pickle.dumps(mx.hf.MXConfig()))
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # A fork can't use its parent's thread pool.
        capture_output=True,
        text=True,
        timeout=600,
    )
    triggers = ["import", "quantize_weights", "load", "unpickle a model", "unpickle a config"]
    assert done.stdout.splitlines() == [f"{name} True" for name in triggers], done.stderr

"""Load checkpoints with a serving engine's own code, on a CPU.

`python engine_loader.py ENGINE FOLDER...` writes `ENGINE.pt` into each folder: the parameters of
the engine's model, or the error with which it refused. It is a process of its own, since the
engines change transformers and torch as they are imported.

The engine parses the config, builds its own class for the model, and fills it with its own weight
loader. Only the choice of GPU kernels is replaced, and nothing is run.
"""

import importlib
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
ONE_RANK = {"world_size": 1, "rank": 0, "local_rank": 0, "backend": "gloo"}


def poisoned(model):
    """The model, with NaN for its global scales, so that one that is never loaded shows."""
    for name, parameter in model.named_parameters():
        if name.endswith("weight_global_scale"):
            parameter.data.fill_(torch.nan)
    return model


def vllm_loader(store):
    from vllm import distributed
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    # This prepares to run kernels on the CPU, which the wheel for GPUs can't.
    type(current_platform).check_and_update_config = mock.MagicMock()
    # It would start another process to import each model's class.
    registry._run_in_subprocess = lambda function: function()
    package = "vllm.model_executor.layers.quantization"
    experts = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
    for name in "w4a4_mxfp4", "w4a8_mxfp4", "w4a4_nvfp4", "w8a8_fp8", "w8a8_mxfp8":
        importlib.import_module(f"{package}.{experts}_{name}")
    for module in [m for name, m in sys.modules.items() if name.startswith(package)]:
        for name in list(vars(module)):
            if re.fullmatch(r"init_\w+_linear_kernel", name):
                setattr(module, name, mock.MagicMock())
            elif re.fullmatch(r"select_\w+_moe_backend", name):
                setattr(module, name, lambda *_, **__: (mock.MagicMock(), mock.MagicMock()))
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(distributed_init_method=store, **ONE_RANK)
        distributed.initialize_model_parallel()

    def load(folder):
        model_config = ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True)
        config = VllmConfig(model_config=model_config)
        loader = get_model_loader(config.load_config)
        with set_current_vllm_config(config):
            model = loader.create_model(config, model_config)
            loader.load_weights(poisoned(model), model_config)
        return model

    return load


def sglang_loader(store):
    from sglang.srt import distributed, runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.server_args import ServerArgs

    runtime_context.publish(
        ServerArgs(model_path="dummy", device="cpu"),
        role="scheduler",
        ranks=runtime_context.SpawnRanks(world_rank=0),
    )
    runtime_context.override_platform(is_blackwell=True).install()
    distributed.init_distributed_environment(distributed_init_method=store, **ONE_RANK)
    distributed.initialize_model_parallel()

    def load(folder):
        model_config, load_config = ModelConfig(folder, trust_remote_code=False), LoadConfig()
        with mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)):
            quantization = loader._get_quantization_config(model_config, load_config)
            model = loader._initialize_model(model_config, load_config, quantization)
            weights = loader.DefaultModelLoader(load_config)._get_all_weights(model_config, model)
            poisoned(model).load_weights(weights)
        return model

    return load


def main(engine, *folders):
    with tempfile.TemporaryDirectory() as scratch:
        load = {"vllm": vllm_loader, "sglang": sglang_loader}[engine](f"file://{scratch}/store")
        torch.set_default_dtype(torch.bfloat16)
        for folder in folders:
            try:
                result = {name: value.data for name, value in load(folder).named_parameters()}
            except Exception:
                result = traceback.format_exc()
            torch.save(result, Path(folder) / f"{engine}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])

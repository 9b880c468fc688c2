"""The time and memory that loading a packed checkpoint takes, beside safetensors alone.

    python -m benchmarks.loading

It runs on a CPU under Linux, with the files in the page cache. Every reader ends with all the bytes
in its own memory: what one leaves mapped from a file is copied. Time is the least CPU time of a few
runs on one thread, and memory is the peak growth of the process's anonymous pages.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import mxtensor as mx
from mxtensor.hf import MXConfig
from mxtensor.serving.packing import stored_bytes
from mxtensor.tensor.quantized import QuantizedTensor

SHARD_BYTES = 100 * 10**6
_SHARED = {"vocab_size": 8192, "hidden_size": 2048, "num_attention_heads": 16}
# The MLPs of Llama 3.2 1B and the experts of Qwen3-30B-A3B, with fewer of them.
MODELS = {
    "dense": ("llama", {"intermediate_size": 8192, "num_hidden_layers": 12}),
    "experts": (
        "qwen3_moe",
        {"moe_intermediate_size": 768, "num_experts": 32, "num_hidden_layers": 6},
    ),
}
CONFIGS = {
    "block FP8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "ModelOpt NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
Reader = Callable[[Path], list[Tensor]]


def random_parts(layout: str, rows: int, columns: int) -> dict[str, Tensor]:
    """The stored tensors of one weight, by suffix."""

    def codes(length: int) -> Tensor:
        return torch.randint(1, 120, (length,), dtype=torch.uint8).repeat(rows, 1)

    if layout == "block FP8":
        scales = torch.rand(rows // 128, columns // 128)
        return {"": codes(columns).view(torch.float8_e4m3fn), "_scale_inv": scales}
    scales = codes(columns // 16).view(torch.float8_e4m3fn)
    return {"": codes(columns // 2), "_scale": scales, "_scale_2": torch.rand(()) + 1}


def write(folder: Path, model_name: str, layout: str, depth: int = 1) -> None:
    """Write a checkpoint of random bytes, as the layout's own writer would name and shape them."""
    family, sizes = MODELS[model_name]
    config = AutoConfig.for_model(family, **_SHARED, **sizes, dtype="bfloat16")
    config.num_hidden_layers *= depth
    config.quantization_config = CONFIGS[layout]
    config.save_pretrained(folder)
    model = empty_model(folder)
    named = transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())
    shards: list[dict[str, Tensor]] = [{}]
    for key, like in named.items():
        if "_proj" in key:
            parts = random_parts(layout, *like.shape)
        else:
            parts = {"": torch.ones(like.shape, dtype=like.dtype)}
        if sum(tensor.nbytes for tensor in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        shards[-1] |= {key + suffix: part for suffix, part in parts.items()}
    weight_map = {}
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"{number}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(shard, f"{number}.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def empty_model(folder: Path) -> nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def in_own_memory(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors' plain parts, copied if they are mapped from a file."""
    parts = (t._packed.tensors() if isinstance(t, QuantizedTensor) else [t] for t in tensors)
    return [t if t.untyped_storage().resizable() else t.clone() for some in parts for t in some]


def with_safetensors(folder: Path) -> list[Tensor]:
    files = sorted(folder.glob("*.safetensors"))
    return [tensor for path in files for tensor in in_own_memory(load_file(path).values())]


def with_load(folder: Path) -> list[Tensor]:
    return in_own_memory(mx.load(empty_model(folder), folder).parameters())


def with_from_pretrained(folder: Path) -> list[Tensor]:
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=MXConfig())
    return in_own_memory(model.parameters())


def anonymous_bytes() -> int:
    found = re.findall(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024


def peak_bytes(read: Reader, folder: Path) -> tuple[int, int]:
    """How far a read raises the process's memory at most, and the bytes of its result."""
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    tensors = read(folder)
    done.set()
    watcher.join()
    return max(*samples, anonymous_bytes()) - samples[0], stored_bytes(tensors)


def seconds(read: Reader, folder: Path) -> float:
    start = time.process_time()
    tensors = read(folder)
    elapsed = time.process_time() - start
    del tensors
    return elapsed


def in_a_fork(function: Callable[..., object], *arguments: object) -> object:
    """Call a function in a process that has no freed memory to use again."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def save_again(source: Path, target: Path) -> None:
    mx.save(mx.load(empty_model(source), source), target, max_shard_bytes=SHARD_BYTES)


def report(name: str, folder: Path, runs: int) -> None:
    readers = with_safetensors, with_load, with_from_pretrained
    rounds = [[in_a_fork(seconds, read, folder) for read in readers] for _ in range(runs)]
    base, *times = (min(column) for column in zip(*rounds, strict=True))
    (load_peak, packed), (pretrained_peak, _) = (
        in_a_fork(peak_bytes, r, folder) for r in readers[1:]
    )
    shard = max(path.stat().st_size for path in folder.glob("*.safetensors"))
    cells = [name, f"{packed / 1e6:.0f} MB", f"{shard / packed:.2f}", f"{base:.2f} s"]
    cells += [f"{elapsed / base:.2f}" for elapsed in times]
    cells += [f"{peak / packed:.2f}" for peak in (load_peak, pretrained_peak)]
    print(f"| {' | '.join(cells)} |", flush=True)


def warm_up() -> None:
    """Load a tiny model both ways, so that no run pays for imports."""
    for family, sizes in MODELS.values():
        tiny = dict.fromkeys([*_SHARED, *sizes], 32) | {"num_hidden_layers": 1}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **tiny))
        with tempfile.TemporaryDirectory() as folder:
            mx.save(mx.quantize_weights(model, "mxfp8"), folder)
            with_load(Path(folder))
            with_from_pretrained(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--depth", type=int, default=1, help="multiplies the number of blocks")
    arguments = parser.parse_args()
    runs = arguments.runs
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    warm_up()
    print(
        "| checkpoint | packed | largest shard | safetensors | time: `load`, `from_pretrained` "
        "| memory: the same |"
    )
    for model_name in MODELS:
        for layout in CONFIGS:
            with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
                in_a_fork(write, Path(theirs), model_name, layout, arguments.depth)
                report(f"{model_name}, {layout}", Path(theirs), runs)
                if "NVFP4" in layout:
                    in_a_fork(save_again, Path(theirs), Path(ours))
                    report(f"{model_name}, NVFP4 by `mx.save`", Path(ours), runs)


if __name__ == "__main__":
    main()

"""Wrote `packed_shards.pt`: shards as a distributed checkpoint holds them. Never run it again."""

from pathlib import Path

import torch

import mxtensor as mx
from mxtensor.serving.weight_shard import PackedShard

PATH = Path(__file__).with_name("packed_shards.pt")

if __name__ == "__main__":
    torch.manual_seed(0)
    layer = mx.quantize_weights(torch.nn.Linear(32, 5), "nvfp4", filter_fn=lambda *_: True)
    shards = [shard.clone() for shard in PackedShard.of(layer.weight).chunk(2)]
    torch.save({"shards": shards, "values": layer.weight.dequantize()}, PATH)

"""The loading benchmark, on a tiny model."""

import pytest

from benchmarks import loading
from mxtensor.serving.packing import stored_bytes


@pytest.mark.parametrize("layout", loading.CONFIGS)
def test_every_reader_ends_with_the_files_bytes_in_its_own_memory(layout, tmp_path, monkeypatch):
    sizes = {"moe_intermediate_size": 128, "num_experts": 2, "num_hidden_layers": 1}
    monkeypatch.setitem(loading.MODELS, "experts", ("qwen3_moe", sizes))
    monkeypatch.setattr(
        loading, "_SHARED", {"vocab_size": 8, "hidden_size": 128, "num_attention_heads": 1}
    )
    loading.write(tmp_path, "experts", layout)
    in_files = stored_bytes(loading.with_safetensors(tmp_path))
    for read in loading.with_load, loading.with_from_pretrained:
        tensors = read(tmp_path)
        assert all(tensor.untyped_storage().resizable() for tensor in tensors)
        # Scales that a file holds once for many rows are repeated.
        assert in_files <= stored_bytes(tensors) < 1.1 * in_files

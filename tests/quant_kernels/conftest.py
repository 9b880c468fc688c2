import pytest


@pytest.fixture
def without_a_card(monkeypatch):
    """Let the launchers run on CPU tensors, and keep what they compile out of the real cache."""
    from mxtensor.quant_kernels.gpu import launch, tiles

    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(tiles, "_processors", lambda device: (2, 228 * 1024))

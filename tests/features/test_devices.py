"""The choice of a device, with simulated cards."""

import pytest

torch = pytest.importorskip("torch")

from leafkit.features import devices  # noqa: E402


@pytest.mark.parametrize(
    ("available", "working", "expected"),
    [
        ([], [], "cpu"),
        (["cuda"], ["cuda"], "cuda"),
        (["mps"], ["mps"], "mps"),
        (["cuda"], [], "cpu"),
        (["mps"], [], "cpu"),
    ],
)
def test_only_a_working_card_is_selected(monkeypatch, caplog, available, working, expected):
    def make_ones(*shape, device):
        if device not in working:
            raise RuntimeError("no kernel image is available for execution on the device")
        return torch.zeros(shape)

    monkeypatch.setattr("torch.cuda.is_available", lambda: "cuda" in available)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: "mps" in available)
    monkeypatch.setattr("torch.ones", make_ones)
    monkeypatch.setattr(devices, "_can_compute", devices._can_compute.__wrapped__)
    assert devices.select_device()[0] == expected
    assert ("no kernel image" in caplog.text) == (available != working)

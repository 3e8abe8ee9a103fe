"""The device and the number format in which a pretrained network runs."""

import logging
from functools import cache

import torch


def select_device() -> tuple[str, str]:
    """Return the names of the device and the dtype in which the network runs."""
    for device, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)):
        if backend.is_available() and _can_compute(device):
            return device, "float32"
    return "cpu", "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def has_onednn_kernels() -> bool:
    """Test whether the processor can run the layers of `cpu_layers` in floating point."""
    return bool(torch.cpu.get_capabilities().get("avx2")) and torch.backends.mkldnn.is_available()


def has_int8_kernels() -> bool:
    """Test whether the processor has VNNI. Without it, oneDNN's 8-bit sums can saturate."""
    capabilities = torch.cpu.get_capabilities()
    return any(map(capabilities.get, ("avx512_vnni", "avx_vnni"))) and has_onednn_kernels()


@cache
def _can_compute(device: str) -> bool:
    """Run two kernels: torch reports a card as available even if it has no code for it."""
    try:
        matrix = torch.ones(2, 2, device=device)
        (matrix @ matrix).cpu()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        logging.getLogger("leafkit").warning("using the CPU, since %s fails: %s", device, cause)
        return False
    return True

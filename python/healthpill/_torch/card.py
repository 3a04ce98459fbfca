"""Names the GPU that a model is on."""

from typing import Any

import torch


def card_of(model: Any) -> str:
    """Empty for the CPU. The UUID is what nvidia-smi lists, whatever CUDA_VISIBLE_DEVICES is."""
    index = next((each.device.index for each in model.parameters() if each.is_cuda), None)
    return "" if index is None else card_at(index)


def card_at(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)  # It came with PyTorch 2.5.
    return f"cuda:{index}, {properties.name}" + (f", GPU-{uuid}" if uuid else "")

"""timm's and torchvision's real networks, with random weights."""

from functools import cache

import torch


@cache
def import_torchvision():
    """PyPI's build cannot load its detection operators beside torch's CPU build, and then fails to
    import. No classifier uses them, so declaring them is enough."""
    if torch.__version__.endswith("+cpu"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    import torchvision

    return torchvision

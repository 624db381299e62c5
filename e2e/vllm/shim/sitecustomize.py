"""Lets torchvision's CUDA build be imported beside a CPU torch. Python loads this from PYTHONPATH.

Its compiled operators cannot load then, and it needs two of them to be declared. None is called.
"""

from importlib.metadata import version

import torch

if not version("torchvision").endswith("+cpu"):
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}",
            "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
        )

"""Runs in every process of these tests, and so in those that SGLang starts.

SGLang imports torchvision, whose usual build cannot load its library beside a CPU-only torch, and then fails to import
for want of two operators that nothing here calls.
"""

import torch

if torch.version.cuda is None:
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

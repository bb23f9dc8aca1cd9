"""What NSA finds in plain PyTorch, by the op at each pattern's heart."""

from trilith.passes.nsa.raise_window import raise_window

PATTERNS = dict.fromkeys(("torch.aten.bmm", "torch.aten.scaled_dot_product_attention"), raise_window)

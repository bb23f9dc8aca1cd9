"""What KDA finds in plain PyTorch, by the op at each pattern's heart."""

from trilith.passes.kda.raise_head_gate import raise_head_gate

PATTERNS = dict.fromkeys(("kda.chunk", "kda.recurrent"), raise_head_gate)

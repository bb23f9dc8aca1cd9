"""What KDA finds in plain PyTorch, by the op at each pattern's heart."""

from trilith.passes.kda.raise_head_gate import raise_head_gate
from trilith.passes.kda.raise_views import raise_views

PATTERNS = dict.fromkeys(("kda.chunk", "kda.saving_chunk", "kda.prefill", "kda.recurrent"), raise_head_gate) | {
    "torch_c.to_builtin_tensor": raise_views
}

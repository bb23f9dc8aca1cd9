"""What DSpark finds in plain PyTorch, by the op at each pattern's heart."""

from trilith.passes.dspark.raise_markov import raise_markov

PATTERNS = dict.fromkeys(("torch.aten.add.Tensor", "torch.aten.addmm", "torch.aten.linear"), raise_markov)

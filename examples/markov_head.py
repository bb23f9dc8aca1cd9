"""DSpark's Markov head as a module, run on the emulator with the kernels of an AMD MI350. No GPU is needed."""

import torch

import trilith
from trilith.dspark import markov_logits


class MarkovHead(torch.nn.Module):
    """The weights have the names and the layout that checkpoints give them."""

    def __init__(self, vocabulary, rank):
        super().__init__()
        self.markov_w1 = torch.nn.Embedding(vocabulary, rank)
        self.markov_w2 = torch.nn.Linear(rank, vocabulary, bias=False)

    def forward(self, base_logits, previous_token_ids):
        return markov_logits(base_logits, previous_token_ids, self.markov_w1.weight, self.markov_w2.weight.t())


torch.manual_seed(0)
head = MarkovHead(vocabulary=512, rank=64).bfloat16()
logits, previous = torch.randn(4, 512).bfloat16(), torch.randint(512, (4,))

with torch.no_grad(), trilith.emulate("gfx950") as run:
    corrected = head(logits, previous)

torch.testing.assert_close(corrected, head(logits, previous))
print("next tokens:", corrected.argmax(-1).tolist())
for mnemonic, count in run.instructions.most_common():
    print(f"{count:6} {mnemonic}")

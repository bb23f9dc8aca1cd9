"""Speculative decoding of a real language model, with a small draft that is fitted on the spot.

It needs `pip install "trilith[examples]"`, and downloads the model from the Hugging Face hub. On a GPU the ops run
their kernels, and on a CPU their reference. The draft is a toy: the point is that the text cannot change.
"""

import argparse
from statistics import mean

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from trilith.dspark import DSparkMarkovHead, DSparkScheduler, measure_step_curve, verify

LENGTH, WIDTH, RANK, BATCH = 4, 128, 64, 128
PROMPTS = [
    "The city council said on Monday that",
    "In the first half of the game,",
    "My favourite thing about it is",
    "Scientists have long believed that",
    "When she opened the door,",
    "The new version of the app",
    "One of the biggest problems with",
    "He was born in a small town and",
]


class Drafter(nn.Module):
    """Guesses a whole block at once, from the target's last hidden state and the anchor, over a pruned vocabulary."""

    def __init__(self, target, vocabulary, markov):
        super().__init__()
        self.embed = target.get_input_embeddings().forward
        tokens, hidden = target.get_input_embeddings().weight.shape
        self.backbone = nn.Sequential(
            nn.Dropout(0.3), nn.Linear(2 * hidden, LENGTH * WIDTH), nn.GELU(), nn.Dropout(0.2)
        )
        self.output = nn.Linear(WIDTH, len(vocabulary))
        self.head = DSparkMarkovHead(len(vocabulary), RANK, input_vocab_size=tokens)
        self.head.d2t.copy_(vocabulary.cpu() - torch.arange(len(vocabulary)))
        self.head.projection_t.requires_grad_(markov).detach().zero_()  # Left at zero, it corrects nothing.
        # The target's own embedding, narrowed, lets the head generalise to tokens that the small corpus lacks.
        embedding = target.get_input_embeddings().weight
        self.head.token_embedding.requires_grad_(False).copy_(torch.svd_lowrank(embedding - embedding.mean(0), RANK)[0])
        self.head.token_embedding.mul_(tokens**0.5)
        self.scheduler = DSparkScheduler(LENGTH, confidence_head=nn.Linear(WIDTH + RANK, 1))

    def forward(self, state, anchor):
        features = [nn.functional.layer_norm(each, each.shape[1:]) for each in (state, self.embed(anchor))]
        hidden = self.backbone(torch.cat(features, 1)).view(-1, LENGTH, WIDTH)
        return hidden, self.output(hidden)


@torch.no_grad()
def write_corpus(target, start, texts, tokens):
    """Texts that the target samples, with its hidden state and its greedy choice at each token."""
    ids, cache, steps = torch.full((texts, 1), start, device=target.device), None, []
    for _ in trange(tokens, desc="writing a corpus"):
        output = target(ids, past_key_values=cache, use_cache=True, output_hidden_states=True)
        top, cache = output.logits[:, -1].topk(20), output.past_key_values
        ids = top.indices.gather(1, (top.values / 0.8).softmax(1).multinomial(1))
        steps.append((ids[:, 0], output.hidden_states[-1][:, -1], top.indices[:, 0]))
    return [torch.stack(each, 1) for each in zip(*steps, strict=True)]


def fit(target, ids, states, choices, markov, steps):
    vocabulary, labels = choices.unique(return_inverse=True)
    drafter = Drafter(target, vocabulary, markov).to(target.device)
    head, optimiser = drafter.head, torch.optim.AdamW(drafter.parameters(), lr=3e-3, fused=True)
    for _ in (bar := trange(steps, desc=f"fitting {'with' if markov else 'without'} the Markov head")):
        text, start = torch.randint(len(ids), (BATCH, 1)), torch.randint(ids.shape[1] - LENGTH, (BATCH, 1))
        block = start + torch.arange(LENGTH)
        hidden, base = drafter(states[text, start][:, 0], ids[text, start][:, 0])
        # Training knows every previous token, so it takes all positions at once, in plain PyTorch.
        previous, wanted = head.token_embedding[ids[text, block]], labels[text, block + 1]
        logits = base + previous @ head.projection_t
        scores = drafter.scheduler.confidence_head(torch.cat([hidden, previous], 2).detach())[..., 0]
        loss = cross_entropy(logits.flatten(0, 1), wanted.flatten())
        optimiser.zero_grad()
        (loss + binary_cross_entropy_with_logits(scores, (logits.argmax(2) == wanted).float())).backward()
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    return drafter.eval()


@torch.no_grad()
def speculate(target, drafter, curve, prompt, count):
    """The next `count` tokens, and how many drafts each round had accepted."""
    output = target(prompt, use_cache=True, output_hidden_states=True)
    cache, state, anchor = output.past_key_values, output.hidden_states[-1][:, -1], output.logits[:, -1].argmax(1)
    tokens, accepted = anchor.tolist(), []
    while len(tokens) < count:
        hidden, base = drafter(state, anchor)
        drafts = drafter.head.draft(base, anchor).tokens
        length = drafter.scheduler(drafter.scheduler.confidence(hidden, anchor, drafts, drafter.head), curve).lengths
        drafts = drafts[:, : int(length)]
        output = target(torch.cat([anchor[:, None], drafts], 1), past_key_values=cache, output_hidden_states=True)
        result = verify(drafts, output.logits)
        kept, wasted = int(result.accepted_lengths), int(result.verification_waste)
        if wasted:
            cache.crop(-wasted)
        state, anchor = output.hidden_states[-1][:, kept], result.emitted_tokens[:, kept]
        tokens += result.emitted_tokens[0, : kept + 1].tolist()
        accepted.append(kept)
    return tokens[:count], accepted


@torch.no_grad()
def decode(target, prompt, count):
    ids, cache, tokens = prompt, None, []
    for _ in range(count):
        output = target(ids, past_key_values=cache, use_cache=True)
        ids, cache = output.logits[:, -1:].argmax(2), output.past_key_values
        tokens.append(int(ids))
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--texts", type=int, default=128, help="how many the target writes for the draft to learn from")
    parser.add_argument("--steps", type=int, default=200, help="of fitting each draft")
    parser.add_argument("--tokens", type=int, default=32, help="in each text")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    target = AutoModelForCausalLM.from_pretrained(options.model).to(device, torch.float32).eval().requires_grad_(False)
    corpus = write_corpus(target, tokenizer.eos_token_id, options.texts, options.tokens)
    prompts = [tokenizer(text, return_tensors="pt").input_ids.to(device) for text in PROMPTS]
    expected = [decode(target, prompt, options.tokens) for prompt in prompts]
    curve = measure_step_curve(lambda size: target(prompts[0][:, :size]), LENGTH + 1, device=device)
    flat = torch.ones_like(curve)  # With it the scheduler verifies every draft.

    drafters = {markov: fit(target, *corpus, markov, options.steps) for markov in (False, True)}
    print(f"\n{PROMPTS[0]}{tokenizer.decode(expected[0])!r}\n")
    for name, markov, steps in (
        ("without the Markov head", False, flat),
        ("with the Markov head", True, flat),
        ("with it, scheduled for this machine", True, curve),
    ):
        runs = [speculate(target, drafters[markov], steps, prompt, options.tokens) for prompt in prompts]
        if [tokens for tokens, _ in runs] != expected:
            raise SystemExit(f"{name}: the text differs from the target's own")
        accepted = mean(kept for _, rounds in runs for kept in rounds)
        print(f"{name:36} {accepted:.2f} of {LENGTH} drafts accepted a round; the target's own text, token for token")


if __name__ == "__main__":
    main()

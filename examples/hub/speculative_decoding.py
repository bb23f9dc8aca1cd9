"""Speculative decoding of a real language model, with a small draft that is fitted on the spot.

It needs `pip install "trilith[examples]"`, and downloads the model from the Hugging Face hub. On a GPU the ops run
their kernels, and on a CPU their reference. The draft is a toy, but it cannot change the text.

The backbone guesses all positions at once, so it does not know which token was drafted just before each. The Markov
head tells it. That matters most when tokens are sampled, so the example also reports that case, on held-out texts.
"""

import argparse
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_outputs import CausalLMOutputWithPast

from trilith.dspark import DSparkMarkovHead, DSparkScheduler, measure_step_curve, verify

LENGTH, WIDTH, RANK, VOCABULARY, BATCH = 4, 128, 64, 1024, 128
TEMPERATURE, CANDIDATES = 0.7, 50  # how the target samples
# The release of transformers that SGLang pins has the longer name.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"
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


class Corpus(NamedTuple):
    """Texts that the target has sampled. Each field is [texts, tokens, ...]."""

    ids: Tensor
    states: Tensor  # the target's last hidden state, from which it chose the token
    chances: Tensor  # that it gave the token
    candidates: Tensor  # its best tokens there, best first
    weights: Tensor  # and their chances

    def blocks(self, text, start):
        """At each anchor: the state, each position's previous token, and what the target did at those positions."""
        positions = start[:, None] + torch.arange(LENGTH)
        following = Corpus(*(field[text[:, None], positions + 1] for field in self))
        return self.states[text, start], self.ids[text[:, None], positions], following


class Drafter(nn.Module):
    """Guesses a whole block at once, from the target's last hidden state and the anchor, over a pruned vocabulary."""

    def __init__(self, target, vocabulary):
        super().__init__()
        self.embed = target.get_input_embeddings().forward
        (tokens, hidden), size = target.get_input_embeddings().weight.shape, len(vocabulary)
        self.backbone = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(2 * hidden, LENGTH * WIDTH), nn.GELU(), nn.Dropout(0.1)
        )
        self.output = nn.Linear(WIDTH, size)
        # Tokens outside the vocabulary share one more column, and one row of W1.
        self.register_buffer("column", torch.full((tokens,), size).index_put_((vocabulary,), torch.arange(size)))
        self.w1, self.w2 = nn.Embedding(size + 1, RANK), nn.Linear(RANK, size, bias=False)
        nn.init.zeros_(self.w2.weight)  # Left at zero, it corrects nothing.
        self.head = DSparkMarkovHead(size, RANK, input_vocab_size=tokens)
        self.head.d2t.copy_(vocabulary - torch.arange(size))
        self.scheduler = DSparkScheduler(LENGTH, confidence_head=nn.Linear(WIDTH + RANK, 1))

    def forward(self, state, anchor):
        features = [nn.functional.layer_norm(each, each.shape[1:]) for each in (state, self.embed(anchor))]
        hidden = self.backbone(torch.cat(features, 1)).view(-1, LENGTH, WIDTH)
        return hidden, self.output(hidden)

    def follow(self, state, previous):
        """Log-chances and confidences along a known text. Its positions need no loop, so this is plain PyTorch."""
        (hidden, base), rows = self(state, previous[:, 0]), self.w1(self.column[previous])
        scores = self.scheduler.confidence_head(torch.cat([hidden, rows], 2).detach())[..., 0]
        return ((base + self.w2(rows)) / TEMPERATURE).log_softmax(2), scores

    def at(self, values, tokens):
        """Each token's entry in the last axis of `values`, and zero outside the vocabulary."""
        return nn.functional.pad(values, (0, 1)).gather(2, self.column[tokens])


def feed(target, ids, cache=None):
    """The model's output for further tokens, and its cache."""
    output = target(ids, **{CACHE: cache}, use_cache=True, output_hidden_states=True)
    return output, output[CACHE]


@torch.no_grad()
def write_corpus(target, start, texts, tokens):
    ids, cache, steps = torch.full((texts, 1), start, device=target.device), None, []
    for _ in trange(tokens, desc="writing a corpus"):
        output, cache = feed(target, ids, cache)
        top = output.logits[:, -1].topk(CANDIDATES)
        weights = (top.values / TEMPERATURE).softmax(1)
        choice = weights.multinomial(1)
        ids, chances = top.indices.gather(1, choice), weights.gather(1, choice)
        steps.append((ids[:, 0], output.hidden_states[-1][:, -1], chances[:, 0], top.indices, weights))
    return Corpus(*(torch.stack(each, 1) for each in zip(*steps, strict=True)))


def fit(target, corpus, markov, steps):
    torch.manual_seed(0)  # Both drafts start alike, and see the same batches.
    (texts, tokens), (seen, counts) = corpus.ids.shape, corpus.ids.cpu().unique(return_counts=True)
    common = counts.topk(min(VOCABULARY, len(seen)))
    drafter = Drafter(target, seen[common.indices]).to(target.device)
    drafter.output.bias.detach().copy_(common.values.log() * TEMPERATURE)
    drafter.w2.requires_grad_(markov)
    optimiser = torch.optim.AdamW(drafter.parameters(), lr=3e-3, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for _ in (bar := trange(steps, desc=f"fitting {'with' if markov else 'without'} the Markov head")):
        state, previous, wanted = corpus.blocks(
            torch.randint(texts, (BATCH,)), torch.randint(tokens - LENGTH, (BATCH,))
        )
        log_chances, scores = drafter.follow(state, previous)
        loss = -(wanted.weights * drafter.at(log_chances, wanted.candidates)).sum(2).mean()
        right = log_chances.argmax(2) == drafter.column[wanted.candidates[..., 0]]
        optimiser.zero_grad()
        (loss + binary_cross_entropy_with_logits(scores, right.float())).backward()
        optimiser.step()
        decay.step()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    drafter.head.load_deepspec_(drafter.w1(drafter.column), drafter.w2.weight)
    return drafter.eval()


@torch.no_grad()
def expected_acceptance(drafter, corpus):
    """Of rejection sampling. A prefix is drafted and accepted with the product of min(p, q), and the texts follow p."""
    texts, tokens = corpus.ids.shape
    state, previous, wanted = corpus.blocks(*torch.cartesian_prod(torch.arange(texts), torch.arange(tokens - LENGTH)).T)
    q = drafter.at(drafter.follow(state, previous)[0].exp(), wanted.ids[..., None])[..., 0]
    return (q / wanted.chances).clamp(max=1).cumprod(1).sum(1).mean().item()


@torch.no_grad()
def speculate(target, drafter, curve, prompt, count):
    """The next `count` tokens, and how many drafts each round had accepted."""
    output, cache = feed(target, prompt)
    state, anchor = output.hidden_states[-1][:, -1], output.logits[:, -1].argmax(1)
    tokens, accepted = anchor.tolist(), []
    while len(tokens) < count:
        hidden, base = drafter(state, anchor)
        drafts = drafter.head.draft(base, anchor).tokens
        length = drafter.scheduler(drafter.scheduler.confidence(hidden, anchor, drafts, drafter.head), curve).lengths
        drafts = drafts[:, : int(length)]
        output, cache = feed(target, torch.cat([anchor[:, None], drafts], 1), cache)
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
        output, cache = feed(target, ids, cache)
        ids = output.logits[:, -1:].argmax(2)
        tokens.append(int(ids))
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--texts", type=int, default=448, help="how many the target writes; a seventh are held out")
    parser.add_argument("--steps", type=int, default=300, help="of fitting each draft")
    parser.add_argument("--tokens", type=int, default=24, help="in each text")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="how many to continue greedily")
    options = parser.parse_args()
    if options.texts < 7 or options.tokens <= LENGTH or min(options.steps, options.prompts) < 1:
        parser.error(f"needs at least 7 texts, {LENGTH + 1} tokens, one step and one prompt")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    target = AutoModelForCausalLM.from_pretrained(options.model).to(device, torch.float32).eval().requires_grad_(False)
    corpus = write_corpus(target, tokenizer.eos_token_id, options.texts, options.tokens)
    cut = options.texts // 7
    held_out, corpus = (Corpus(*(field[part] for field in corpus)) for part in (slice(cut), slice(cut, None)))
    prompts = [tokenizer(text, return_tensors="pt").input_ids.to(device) for text in PROMPTS[: options.prompts]]
    expected = [decode(target, prompt, options.tokens) for prompt in prompts]
    curve = measure_step_curve(lambda size: target(prompts[0][:, :size]), LENGTH + 1, device=device)
    flat = torch.ones_like(curve)  # With it the scheduler verifies every draft.

    drafters = {markov: fit(target, corpus, markov, options.steps) for markov in (False, True)}
    print(f"\n{PROMPTS[0]}{tokenizer.decode(expected[0])!r}\n")
    print(f"Drafts accepted a round, of {LENGTH}. Greedy:")
    for name, markov, steps in (
        ("without the Markov head", False, flat),
        ("with the Markov head", True, flat),
        ("with it, scheduled for this machine", True, curve),
    ):
        runs = [speculate(target, drafters[markov], steps, prompt, options.tokens) for prompt in prompts]
        if [tokens for tokens, _ in runs] != expected:
            raise SystemExit(f"{name}: the text differs from the target's own")
        accepted = mean(kept for _, rounds in runs for kept in rounds)
        print(f"  {name:38}{accepted:.2f}  the target's own text, token for token")
    print(f"Expected when sampling at temperature {TEMPERATURE}:")
    for name, markov in (("without the Markov head", False), ("with the Markov head", True)):
        print(f"  {name:38}{expected_acceptance(drafters[markov], held_out):.2f}")


if __name__ == "__main__":
    main()

"""Modules that hold DSpark's weights, with the interfaces of the DSpark CUDA package's."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from trilith._torch.checks import FLOATS, integer, mismatch, tensor
from trilith.dialect.dspark.constants import LONGEST_SCHEDULED
from trilith.dspark import _arguments as arguments
from trilith.dspark._arguments import Temperatures
from trilith.dspark._checkpoints import W1, W2, Checkpoint, Source
from trilith.dspark._drafting import DraftResult, draft, markov_logits
from trilith.dspark._scheduling import ScheduleResult, confidence, schedule

_LAYERS = {"gated": "gate", "rnn": "joint"}  # each head's linear layer, by its name in checkpoints and in `draft`
_CONFIDENCE = "confidence_head.proj"


class DraftBlockResult(NamedTuple):
    token_ids: Tensor
    corrected_logits: Tensor


def _check_fits(name: str, source: Tensor, target: Tensor) -> None:
    if target.is_floating_point() and tensor(name, source).dtype not in FLOATS:
        raise TypeError(mismatch(name, source.dtype, "16, 32 or 64-bit floats: dequantize it first"))
    if tensor(name, source).shape != target.shape:
        raise ValueError(mismatch(name, f"shape {list(source.shape)}", list(target.shape)))


class DSparkMarkovHead(nn.Module):
    """The Markov head's weights.

    `head` is "vanilla", "gated" or "rnn", and the last two need `hidden_size`. With `input_vocab_size` the vocabulary
    is a pruned one, and the buffer `d2t` holds its offsets.
    """

    d2t: Tensor | None

    def __init__(
        self,
        vocab_size: int,
        rank: int = 256,
        *,
        head: str = "vanilla",
        hidden_size: int | None = None,
        input_vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        if head not in ("vanilla", *_LAYERS):
            raise ValueError(mismatch("head", repr(head), "'vanilla', 'gated' or 'rnn'"))
        self.vocab_size, self.rank, self.head = integer("vocab_size", vocab_size, 1), integer("rank", rank, 1), head
        rows = vocab_size if input_vocab_size is None else integer("input_vocab_size", input_vocab_size, 1)
        self.token_embedding = nn.Parameter(torch.empty(rows, rank))
        self.projection_t = nn.Parameter(torch.empty(rank, vocab_size))
        self.register_buffer("d2t", None if input_vocab_size is None else torch.zeros(vocab_size, dtype=torch.int64))
        self.layer: nn.Linear | None = None
        if head != "vanilla":
            inputs, outputs = (rank, rank) if head == "gated" else (2 * rank, 3 * rank)
            self.layer = nn.Linear(inputs + integer("hidden_size", hidden_size, 1), outputs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.token_embedding, std=self.rank**-0.5)
        nn.init.xavier_uniform_(self.projection_t)

    @classmethod
    def from_checkpoint(cls, checkpoint: Source, *, prefix: str | None = None) -> Self:
        """The head of a DeepSpec checkpoint, in its dtype: from a state dict, a safetensors file or a folder."""
        found = Checkpoint(checkpoint, W1, prefix)
        embedding, vocab_size = found[W1], len(found[W2])
        (rows, rank), options = embedding.shape, dict[str, Any]()
        for head, name in _LAYERS.items():
            if (key := f"markov_head.{name}_proj.weight") in found:
                options = {"head": head, "hidden_size": found[key].shape[1] - rank * (1 if head == "gated" else 2)}
        module = cls(vocab_size, rank, input_vocab_size=rows if "d2t" in found else None, **options)
        return module.to(embedding.dtype)._load(found)

    def load_deepspec_(self, markov_w1_weight: Tensor, markov_w2_weight: Tensor) -> Self:
        """Takes the two weights as checkpoints store them: [input vocabulary, rank] and [vocabulary, rank]."""
        return self._copy(
            {
                "markov_w1_weight": (markov_w1_weight, self.token_embedding),
                "markov_w2_weight": (markov_w2_weight, self.projection_t.t()),
            }
        )

    def forward(self, base_logits: Tensor, previous_token_ids: Tensor) -> Tensor:
        if self.layer is not None:
            raise ValueError(f"a {self.head} head needs the hidden states: call draft or sample_block")
        return markov_logits(base_logits, previous_token_ids, self.token_embedding, self.projection_t)

    def draft(self, base_logits: Tensor, anchor_ids: Tensor, **options: Any) -> DraftResult:
        """`trilith.dspark.draft` with these weights. A vanilla head ignores `hidden_states`."""
        if self.layer is None:
            options.pop("hidden_states", None)
        else:
            options |= {f"{_LAYERS[self.head]}_{name}": value for name, value in self.layer.named_parameters()}
        gives_floats = options.get("return_logits") or options.get("return_embeddings")
        spares_autograd = torch.is_grad_enabled() and not gives_floats  # Tokens have no gradient.
        with torch.no_grad() if spares_autograd else nullcontext():
            return draft(base_logits, anchor_ids, self.token_embedding, self.projection_t, d2t=self.d2t, **options)

    def sample_block(
        self,
        base_logits: Tensor,
        first_previous_token_ids: Tensor,
        *,
        temperature: float | Tensor = 0.0,
        generator: torch.Generator | None = None,
        hidden_states: Tensor | None = None,
    ) -> DraftBlockResult:
        """The drafted tokens, and the corrected logits in float32. The method `draft` need not write those."""
        seed, temperature = None, temperature if isinstance(temperature, Tensor) else max(temperature, 0.0)
        if generator is not None and (isinstance(temperature, Tensor) or temperature > 0):
            seed = torch.randint(2**63 - 1, (1,), generator=generator, device=generator.device).to(base_logits.device)
        options = {"temperature": temperature, "seed": seed, "hidden_states": hidden_states}
        tokens, logits, _ = self.draft(base_logits, first_previous_token_ids, return_logits=True, **options)
        assert logits is not None
        return DraftBlockResult(tokens, logits)

    def _load(self, checkpoint: Checkpoint) -> Self:
        targets: dict[str, Tensor] = {W1: self.token_embedding, W2: self.projection_t.t()}
        if self.layer is not None:
            prefix = f"markov_head.{_LAYERS[self.head]}_proj"
            targets |= dict(self.layer.named_parameters(prefix))
        if self.d2t is not None:
            targets["d2t"] = self.d2t
        for key in ("d2t", *(f"markov_head.{name}_proj.weight" for name in _LAYERS.values())):
            if key in checkpoint and key not in targets:
                raise ValueError(
                    mismatch("checkpoint", key, "only what this head has a place for: use from_checkpoint")
                )
        return self._copy({checkpoint.stored_as(key): (checkpoint[key], target) for key, target in targets.items()})

    def _copy(self, pairs: dict[str, tuple[Tensor, Tensor]]) -> Self:
        """Changes nothing unless everything fits."""
        for name, (source, target) in pairs.items():
            _check_fits(name, source, target)
        for source, target in pairs.values():
            target.detach().copy_(source.detach())
        return self


def load_deepspec_checkpoint(
    head: DSparkMarkovHead, checkpoint: Source, *, prefix: str | None = None
) -> DSparkMarkovHead:
    """Fills a head that exists from a state dict, a safetensors file or a folder of them."""
    return head._load(Checkpoint(checkpoint, W1, prefix))


class DSparkScheduler(nn.Module):
    """The calibration temperatures, and optionally the confidence head: a linear layer with one output."""

    temperatures: Tensor

    def __init__(
        self, proposal_length: int = 7, temperatures: Temperatures = None, *, confidence_head: nn.Linear | None = None
    ) -> None:
        super().__init__()
        if integer("proposal_length", proposal_length, 1) > LONGEST_SCHEDULED:
            raise ValueError(mismatch("proposal_length", proposal_length, f"1 to {LONGEST_SCHEDULED}"))
        given = temperatures.tolist() if isinstance(temperatures, Tensor) else temperatures
        values = torch.tensor(
            arguments.calibration(1.0 if given is None else given, proposal_length), dtype=torch.float32
        )
        if len(values) != proposal_length:
            raise ValueError(
                mismatch("temperatures", f"{len(values)} numbers", f"one for each of {proposal_length} positions")
            )
        self.proposal_length, self.confidence_head = proposal_length, confidence_head
        self.register_buffer("temperatures", values)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Source,
        proposal_length: int = 7,
        temperatures: Temperatures = None,
        *,
        prefix: str | None = None,
    ) -> Self:
        """With the confidence head of a DeepSpec checkpoint, in its dtype."""
        found = Checkpoint(checkpoint, f"{_CONFIDENCE}.weight", prefix)
        weight = found[f"{_CONFIDENCE}.weight"]
        layer = nn.Linear(weight.shape[-1], 1, bias=f"{_CONFIDENCE}.bias" in found, dtype=weight.dtype)
        for key, parameter in layer.named_parameters(_CONFIDENCE):
            _check_fits(key, found[key], parameter)
            parameter.detach().copy_(found[key].detach())
        return cls(proposal_length, temperatures, confidence_head=layer)

    def confidence(
        self, hidden_states: Tensor, anchor_ids: Tensor, tokens: Tensor, markov_head: DSparkMarkovHead
    ) -> Tensor:
        """The logits that `forward` takes. A layer only as wide as the hidden states does not see the tokens."""
        if (layer := self.confidence_head) is None:
            raise ValueError("this scheduler has no confidence head: pass confidence_head=, or use from_checkpoint")
        if tensor("hidden_states", hidden_states).shape[-1:] == (layer.in_features,):
            return confidence(hidden_states, layer.weight, layer.bias)
        previous = {"anchor_ids": anchor_ids, "tokens": tokens, "token_embedding": markov_head.token_embedding}
        return confidence(hidden_states, layer.weight, layer.bias, **previous)

    def forward(self, confidence_logits: Tensor, step_curve: Tensor | Sequence[float]) -> ScheduleResult:
        if (shape := tensor("confidence_logits", confidence_logits).shape)[-1:] != (self.proposal_length,):
            expected = f"this scheduler's proposal_length, {self.proposal_length}, on the last axis"
            raise ValueError(mismatch("confidence_logits", f"shape {list(shape)}", expected))
        return schedule(confidence_logits, step_curve, self.temperatures)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The temperatures follow the module to another device, but not to another dtype."""
        exact = self.temperatures
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.temperatures.dtype != exact.dtype:
            self.temperatures = exact.to(self.temperatures.device)
        return self

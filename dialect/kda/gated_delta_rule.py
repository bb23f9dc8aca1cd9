"""The gated delta rule. To torch these are ops of their own; in the IR they are KDA's, with a gate of one channel."""

from collections.abc import Sequence
from typing import Any

from trilith.dialect.kda.backward import ChunkBackward
from trilith.dialect.kda.base import HEAD_BIASES, HEAD_GATES
from trilith.dialect.kda.chunked import Chunk
from trilith.dialect.kda.drafts import RecurrentDrafts
from trilith.dialect.kda.prefill import PooledPrefill, UnpooledPrefill
from trilith.dialect.kda.recurrent import Pooled, Recurrent
from trilith.dialect.kda.saving import SavedChunkBackward, SavingChunk


class GdnChunk(Chunk, torch="gdn_chunk", reference="forward:attention", backward="gdn_chunk_backward"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES

    def expand(self) -> Sequence[Any]:
        return list(Chunk.taking(self).results)[: 1 + self.output_final_state]


class GdnChunkBackward(ChunkBackward, torch="gdn_chunk_backward"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES

    def expand(self) -> Sequence[Any]:
        return list(ChunkBackward.taking(self).results)


class GdnSavingChunk(
    SavingChunk, torch="gdn_saving_chunk", reference="forward:saving_attention", backward="gdn_saved_chunk_backward"
):
    g, dt_bias = HEAD_GATES, HEAD_BIASES

    def expand(self) -> Sequence[Any]:
        op = SavingChunk.taking(self)
        return [getattr(op, name) for name, _, _ in self.outputs(of_call=True)]


class GdnSavedChunkBackward(SavedChunkBackward, torch="gdn_saved_chunk_backward"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES

    def expand(self) -> Sequence[Any]:
        return list(SavedChunkBackward.taking(self).results)


class GdnUnpooledPrefill(UnpooledPrefill, torch="gdn_prefill", reference="prefill:prefill"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES


class GdnPooledPrefill(PooledPrefill, torch="gdn_pooled_prefill", reference="prefill:prefill"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES


class GdnRecurrent(Recurrent, torch="gdn_recurrent", reference="forward:attention"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES

    def expand(self) -> Sequence[Any]:
        return list(Recurrent.taking(self).results)[: 1 + self.output_final_state]


class GdnPooled(Pooled, torch="gdn_pooled", reference="forward:pooled"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES


class GdnRecurrentDrafts(RecurrentDrafts, torch="gdn_recurrent_drafts", reference="drafts:recurrent"):
    g, dt_bias = HEAD_GATES, HEAD_BIASES

    def expand(self) -> Sequence[Any]:
        return list(RecurrentDrafts.taking(self).results)

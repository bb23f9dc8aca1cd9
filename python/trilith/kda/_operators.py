"""KDA's ops in `torch.ops.trilith`."""

from trilith._driver.operators import declare
from trilith._driver.updating import UpdatingCall
from trilith.dialect import kda

CHUNK = declare(kda.Chunk)
SAVING_CHUNK = declare(kda.SavingChunk)
PREFILLS = declare(kda.UnpooledPrefill, UpdatingCall), declare(kda.PooledPrefill, UpdatingCall)
GATE = declare(kda.Gate)
INTRA_BACKWARD = declare(kda.IntraBackward)
RECURRENT = declare(kda.Recurrent)
POOLED = declare(kda.Pooled, UpdatingCall)
RECURRENT_DRAFTS = declare(kda.RecurrentDrafts, UpdatingCall)
GDN_CHUNK = declare(kda.GdnChunk)
GDN_SAVING_CHUNK = declare(kda.GdnSavingChunk)
GDN_PREFILLS = declare(kda.GdnUnpooledPrefill, UpdatingCall), declare(kda.GdnPooledPrefill, UpdatingCall)
GDN_RECURRENT = declare(kda.GdnRecurrent)
GDN_POOLED = declare(kda.GdnPooled, UpdatingCall)
GDN_RECURRENT_DRAFTS = declare(kda.GdnRecurrentDrafts, UpdatingCall)

"""KDA's ops in `torch.ops.trilith`."""

from trilith._driver.operators import declare
from trilith.dialect import kda
from trilith.kda._strided import compile_in_place

CHUNK = declare(kda.Chunk)
GATE = declare(kda.Gate)
INTRA_BACKWARD = declare(kda.IntraBackward)
RECURRENT = declare(kda.Recurrent, compile_in_place)
POOLED = declare(kda.Pooled, compile_in_place)
GDN_CHUNK = declare(kda.GdnChunk)
GDN_RECURRENT = declare(kda.GdnRecurrent, compile_in_place)
GDN_POOLED = declare(kda.GdnPooled, compile_in_place)

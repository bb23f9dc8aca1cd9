"""DSpark's ops in `torch.ops.trilith`. They are called with their arguments in order, which takes the least time."""

from trilith._driver.operators import declare
from trilith.dialect import dspark

MARKOV_LOGITS, DRAFT = declare(dspark.MarkovLogits), declare(dspark.DraftCall)
EMBED, PROJECT = declare(dspark.Gather), declare(dspark.Project)
ADD, TRUNCATE, PICK = declare(dspark.AddAtPosition), declare(dspark.Truncate), declare(dspark.Pick)
STACK_IDS, STACK_ROWS = declare(dspark.StackIds), declare(dspark.Stack)
NOMINATE, HEAD = declare(dspark.Nominate), declare(dspark.Head)
CONFIDENCE, SCHEDULE, ALLOCATE = declare(dspark.Confidence), declare(dspark.Schedule), declare(dspark.Allocate)
ACCEPT, VERIFY, VERIFY_PACKED = declare(dspark.Accept), declare(dspark.Verify), declare(dspark.VerifyPacked)

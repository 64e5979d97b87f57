"""One long sequence spread over the ranks of ``torch.distributed``."""

from linattn._pickles import publish
from linattn.distributed._attention import linear_attention
from linattn.distributed._sequence_parallel import sequence_parallel

__all__ = ["linear_attention", "sequence_parallel"]

publish(__name__)

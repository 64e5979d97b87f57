"""One long sequence spread over the ranks of ``torch.distributed``."""

from linattn._pickles import publish
from linattn.distributed._attention import linear_attention

__all__ = ["linear_attention"]

publish(__name__)

"""One description of each operator. Listing it here gives it all the shared tests:
kernels/test_{shared*,serving,invariance}.py, torch/test_shared_machinery.py and
api/test_shared_refusals.py."""

from descriptions.attention import ATTENTION
from descriptions.conv import CONV
from descriptions.delta import DELTA
from descriptions.mlstm import MLSTM
from descriptions.rwkv6 import RWKV6
from descriptions.rwkv7 import RWKV7
from descriptions.scans import GATED_SCAN, RWKV4, SELECTIVE_SCAN
from descriptions.ssd import SSD
from descriptions.window import WINDOW

OPERATORS = [ATTENTION, DELTA, RWKV6, RWKV7, SSD, CONV, SELECTIVE_SCAN, GATED_SCAN, RWKV4, WINDOW]
OPERATORS += [MLSTM]

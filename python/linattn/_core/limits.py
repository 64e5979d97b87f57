"""The largest sizes that the kernels take."""

MAX_FEATURES = 1024  # K and V
MAX_CONV_SIZE = 8
MAX_SCAN_STATE = 128  # selective_scan's S

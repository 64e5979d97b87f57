"""The largest size that the kernels take."""

MAX_FEATURES = 1024  # K and V

"""The operators' cases. run.py finds each file's ``TABLES``; conv.py is a short example.

A file whose name starts with an underscore holds what several of them share.
"""

# A run with a time limit takes these first. Any other file follows them.
MOST_IMPORTANT = ("gates", "attention", "decode", "rwkv7", "conv", "scans", "window")

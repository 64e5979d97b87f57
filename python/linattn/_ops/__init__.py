"""The public calls of attention, the convolution and the window, and their states."""

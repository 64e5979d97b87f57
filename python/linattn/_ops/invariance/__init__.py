"""``batch_invariant()``. The operators read the mode in C++, and these modules bring it to the
torch functions around them."""

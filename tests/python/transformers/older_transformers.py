"""What differs under transformers 5.24. test_transformers_setups.py runs it there."""

import pickle

import pytest
from contract import assert_within
from tiny_models import MAMBA1S, make_pair, our_calls, packed

MARKS = ["seq_idx", "cu_seq_lens_q", "position_ids"]


@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text", *MAMBA1S])
def test_older_layers_keep_their_convolution_and_refuse_packed_documents(name):
    ours, theirs = make_pair(name)
    alone, expected = packed(theirs, [[7]], *MARKS)
    recurrence = "selective_scan_with_state" if name in MAMBA1S else "linear_attention_with_state"
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        assert our_calls(lambda model=model: model(**alone)) == {recurrence}
        assert_within(model(**alone).logits, expected, 1e-5)
        for mark in MARKS:
            with pytest.raises(ValueError, match=r"apart, since transformers is older than 5\.25"):
                model(**packed(theirs, [[4, 3]], mark)[0])

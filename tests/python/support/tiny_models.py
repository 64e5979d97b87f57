"""A tiny random model of each family of transformers that accelerate covers."""

import copy

import pytest
import torch
import transformers

from linattn.integrations.transformers import accelerate

VOCABULARY = 50
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
COMMON |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
ATTENTION = COMMON | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
MAMBA = ATTENTION | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
MAMBA |= {"mamba_chunk_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
DELTA = ATTENTION | HYBRID | {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN4 = DELTA | INDEXED | {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 8}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_head_dim": 16}
QWEN4 |= {"indexer_budget": 128, "indexer_compress_ratio": 2}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2}  # a dilated convolution
NGRAMS |= {"ngram_vocab_size_base": 50}
KDA = ATTENTION | HYBRID | {"num_key_value_heads": 2, "mlp_layer_types": ["dense", "dense"]}
KDA |= {"kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
KDA_HEADS = {"linear_head_dim": 8, "linear_num_heads": 4}

MAMBAS = {
    "mamba2": COMMON
    | {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "mamba_rms_norm": True},
    "granitemoehybrid": MAMBA | HYBRID | {"num_local_experts": 0, "shared_intermediate_size": 32},
    "nemotron_h": ATTENTION
    | {"layers_block_type": ["mamba", "attention"], "head_dim": 16, "chunk_size": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1},
    "zamba2": ATTENTION
    | {"layers_block_type": ["mamba", "hybrid"], "num_key_value_heads": 2, "chunk_size": 16}
    | {"n_mamba_heads": 4, "mamba_d_state": 8},
}
MAMBA1 = ATTENTION | {"mamba_d_state": 8, "mamba_dt_rank": 3}
MAMBA1S = {
    "mamba": COMMON | {"state_size": 8},
    "falcon_mamba": COMMON | {"state_size": 8},
    "jamba": MAMBA1 | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "zamba": MAMBA1 | {"layers_block_type": ["mamba", "hybrid"], "tie_word_embeddings": False},
}
# Their states are not in a DynamicCache.
OWN_STATES = {
    "rwkv": COMMON,
    "recurrent_gemma": ATTENTION
    | {"num_hidden_layers": 3, "block_types": ["recurrent", "attention"]}
    | {"attention_window_size": 4, "w_init_variance_scale": 1.0},
    "minimax": ATTENTION
    | {"num_hidden_layers": 3, "num_local_experts": 2, "block_size": 16}
    | {"layer_types": ["full_attention", "linear_attention", "linear_attention"]},
    # Untouched, its cache fits only keys and values whose channels are a multiple of 64. With
    # a tiny norm_eps, the norm cancels the input gate's bias, whose gradient is then all rounding.
    "xlstm": COMMON
    | {"num_heads": 4, "qk_dim_factor": 2.0, "v_dim_factor": 4.0}
    | {"chunk_size": 16, "norm_eps": 0.01},
}
DELTAS = {
    "qwen3_next": DELTA | EXPERTS,
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | EXPERTS,
    "qwen4_exp_text": QWEN4 | EXPERTS | NGRAMS,
    "olmo_hybrid": DELTA | {"linear_num_key_heads": 4},
    "lara_mini": DELTA
    | EXPERTS
    | {"num_hidden_layers": 3, "sliding_window": 4}
    | {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]},
    "kimi_linear": KDA | KDA_HEADS,
    "bailing_hybrid": KDA | {"head_dim": 8},
    "glm5_next_text": KDA
    | KDA_HEADS
    | INDEXED
    | {"q_lora_rank": 8, "qk_rope_head_dim": 0, "hc_mult": 2, "hc_sinkhorn_iters": 2}
    | {"index_topk": 128, "index_head_dim": 8, "index_n_heads": 8, "index_kpool": 2},
}
CONFIGS = MAMBAS | DELTAS | MAMBA1S | OWN_STATES
SCANS = dict.fromkeys(MAMBAS, "ssd") | dict.fromkeys(MAMBA1S, "selective_scan")
SCANS |= {"rwkv": "rwkv4", "recurrent_gemma": "gated_scan"}
READ_PADDING = ("rwkv", "recurrent_gemma", "xlstm")  # untouched, their recurrences have no mask
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
VISION |= {"out_hidden_size": 32, "projection_intermediate_size": 16}

every_family = pytest.mark.parametrize("name", CONFIGS)
RULES = ["mamba2", "qwen3_5_text", "kimi_linear"]
each_rule = pytest.mark.parametrize("name", RULES)
# One family for each way in which a layer is replaced or is told of its call.
CACHED = [*RULES, "mamba", "zamba"]
each_cached_kind = pytest.mark.parametrize("name", CACHED)
each_kind = pytest.mark.parametrize("name", [*CACHED, "jamba", *OWN_STATES])


def make_model(name, **changes):
    options = CONFIGS[name] | changes
    if name == "glm5_next_text":  # only its multimodal model has a head
        config = transformers.Glm5NextConfig(text_config=options, vision_config=VISION)
        return transformers.Glm5NextForConditionalGeneration(config).eval()
    config = transformers.AutoConfig.for_model(name, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if name in MAMBA1S | OWN_STATES:  # a constant bias, D or bonus would hide a mix-up of channels
        for x in model.parameters():
            if x.min() == x.max():
                x.data += 0.1 * torch.randn_like(x)
    if name == "xlstm":  # its input gates start nearly shut
        for block in model.backbone.blocks:
            block.mlstm_layer.igate_preact.bias.data.normal_()
    return model


def make_pair(name, **changes):
    """An accelerated model, and an untouched one with the same weights."""
    untouched = make_model(name, **changes)
    return accelerate(copy.deepcopy(untouched)), untouched


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def left_padded(length=70):
    ids = tokens(2, length)
    mask = torch.ones_like(ids)
    mask[0, : length // 3] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def comparable_batch(name, length=70):
    """A batch that the untouched model gets right: padded on the left, where it can be."""
    if name in READ_PADDING:  # RWKV's steps also mix up the rows of a batch
        return {"input_ids": tokens(1 if name == "rwkv" else 2, length)}
    return left_padded(length)


class Stream:
    """Feeds a model one piece after another, through the cache that its family has."""

    def __init__(self, model):
        self.family, self.seen = model.config.model_type, 0
        self.keyword = "state" if self.family == "rwkv" else "cache"
        makes_its_own = self.family in ("rwkv", "minimax", "xlstm")
        self.cache = None if makes_its_own else transformers.DynamicCache(config=model.config)

    def __call__(self, model, ids, **options):
        first, self.seen = self.seen, self.seen + ids.size(1)
        options.setdefault("position_ids", torch.arange(first, self.seen)[None])
        out = model(ids, use_cache=True, **{self.keyword: self.cache}, **options)
        self.cache = out.get(self.keyword, self.cache)
        return out.logits


def in_pieces(model, ids, lengths):
    stream = Stream(model)
    return torch.cat([stream(model, piece) for piece in ids.split(lengths, 1)], 1)


def packed(untouched, rows, *marks):
    """A batch whose rows hold documents of these lengths, and the logits of each run alone."""
    lengths = [length for row in rows for length in row]
    documents = [tokens(1, length) for length in lengths]

    def joined(parts):
        return torch.cat(parts, 1)[0].unflatten(0, (len(rows), -1))

    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    every_mark = {
        "position_ids": joined([torch.arange(length)[None] for length in lengths]),
        "seq_idx": joined([torch.full((1, n), i) for row in rows for i, n in enumerate(row)]).int(),
        "cu_seq_lens_q": offsets,
        "cu_seqlens": offsets,
    }
    batch = {"input_ids": joined(documents)} | {name: every_mark[name] for name in marks}
    return batch, joined([untouched(ids, use_cache=False).logits for ids in documents])


def generated(model, count, **options):
    """The logits of `count` greedy tokens."""
    options |= {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    out = model.generate(**options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(out.logits)


def operators(name):
    """Those that an accelerated family calls in a prefill, and those in a decode step."""
    norm = {"gated_rms_norm"} if name in (*MAMBAS, *DELTAS, "xlstm") else set()
    return tuple(calls | norm for calls in _operators_with_states(name))


def generating_operators(name):
    """Without gradients the plain RMS norms are ours too. RWKV has none, and since it has a state
    from the start, its prompt is a step as well."""
    return operators(name)[1] if name == "rwkv" else set.union(*operators(name), {"gated_rms_norm"})


def _operators_with_states(name):
    if name == "minimax":
        return {"gated_attention_with_state"}, {"gated_attention_step"}
    if name == "xlstm":
        kinds = ("mlstm_gates", "weighted_attention")
        return (
            {"mlstm_divisor", *(f"{x}_{call}" for x in kinds)} for call in ("with_state", "step")
        )
    conv = "causal_conv1d_with_state" if name == "rwkv" else "causal_conv1d"
    if scan := SCANS.get(name):
        return {conv, f"{scan}_with_state"}, {"causal_conv1d_step", f"{scan}_step"}
    return {conv, "gated_attention_with_state"}, {"causal_conv1d_step", "gated_attention_step"}


def our_calls(run):
    """The names of the public operators of linattn that `run` calls."""
    with torch.profiler.profile(acc_events=True) as profile:
        run()
    names = {x.name for x in profile.events() if x.name.startswith("linattn::")}
    return {name.removeprefix("linattn::") for name in names if "::_" not in name}

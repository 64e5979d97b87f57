#include "ops/check.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>

#define REQUIRE(condition, ...) TORCH_CHECK_VALUE(condition, "linattn: ", __VA_ARGS__)
#define REQUIRE_TYPE(condition, ...) TORCH_CHECK_TYPE(condition, "linattn: ", __VA_ARGS__)
// On a size that depends on data this becomes an assertion in the compiled graph.
#define HOLDS(condition) (condition).expect_true(__FILE__, __LINE__)

namespace linattn::ops {
namespace {

// "float32", as users write it, rather than "Float".
std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType expected) {
  REQUIRE_TYPE(tensor.scalar_type() == expected, name, " must be ", dtype_name(expected), ", got ",
               dtype_name(tensor.scalar_type()));
}

void check_shape(const char* name, const at::Tensor& tensor, const char* layout,
                 c10::SymIntArrayRef expected) {
  const auto sizes = tensor.sym_sizes();
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return HOLDS(a.sym_eq(b)); };
  REQUIRE(std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(), same), name,
          " must have shape ", layout, " = ", expected, ", got ", sizes);
}

DType parse_dtype(at::ScalarType dtype) {
  if (dtype == at::kFloat) return DType::kFloat32;
  if (dtype == at::kDouble) return DType::kFloat64;
  if (dtype == at::kBFloat16) return DType::kBFloat16;
  REQUIRE_TYPE(dtype == at::kHalf, "query must be float32, bfloat16, float16 or float64, got ",
               dtype_name(dtype));
  return DType::kFloat16;
}

FeatureMap parse_feature_map(const std::string& name) {
  if (name == "elu") return FeatureMap::kElu;
  if (name == "relu") return FeatureMap::kRelu;
  if (name == "identity") return FeatureMap::kIdentity;
  REQUIRE(name == "l2norm", "feature_map must be 'elu', 'relu', 'identity' or 'l2norm', got '",
          name, "'");
  return FeatureMap::kL2Norm;
}

void check_placement(const Call& call) {
  REQUIRE_TYPE(call.query.defined() && call.key.defined() && call.value.defined(),
               "query, key and value must be tensors, got None");
  for_each_tensor(call, [&](const char* name, const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    REQUIRE_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), name,
                 " must be a dense tensor, got a ", tensor.is_nested() ? "nested" : "sparse",
                 " one");
    REQUIRE(tensor.device() == call.query.device(), name, " must be on query's device, ",
            call.query.device(), ", got ", tensor.device());
  });
}

void check_options(const Options& options, FeatureMap feature_map) {
  REQUIRE(!options.normalize || feature_map != FeatureMap::kL2Norm,
          "normalize=True needs non-negative features, got feature_map='l2norm'; "
          "pass normalize=False");
  REQUIRE(std::isfinite(options.eps) && options.eps >= 0,
          "eps must be finite and not negative, got ", options.eps);
  REQUIRE(std::isfinite(options.scale.value_or(1)), "scale must be finite, got ",
          options.scale.value_or(1));
  REQUIRE(!options.beta.defined() || !options.normalize,
          "beta (the delta rule) needs normalize=False, got True");
}

void check_tokens(const Call& call) {
  const auto check_rank = [](const char* name, const at::Tensor& tensor, const char* layout) {
    REQUIRE(tensor.dim() == 4, name, " must have 4 dimensions, ", layout, ", got shape ",
            tensor.sym_sizes());
    REQUIRE(HOLDS(tensor.sym_size(1).sym_ge(1)), name, " must have at least one head, got shape ",
            tensor.sym_sizes());
    REQUIRE(HOLDS(tensor.sym_size(3).sym_ge(1)) && HOLDS(tensor.sym_size(3).sym_le(kMaxDim)), name,
            "'s last size must be from 1 to ", kMaxDim, ", got ", tensor.sym_size(3));
  };
  check_rank("query", call.query, "[B, Hq, Tq, K]");
  check_rank("key", call.key, "[B, Hk, T, K]");
  check_rank("value", call.value, "[B, H, T, V]");
  check_dtype("key", call.key, call.query.scalar_type());
  check_dtype("value", call.value, call.query.scalar_type());

  const auto query = call.query.sym_sizes();
  const auto key = call.key.sym_sizes();
  const auto value = call.value.sym_sizes();
  check_shape("key", call.key, "[B, Hk, T, K]", {query[0], key[1], key[2], query[3]});
  check_shape("value", call.value, "[B, H, T, V]", {query[0], value[1], key[2], value[3]});
  REQUIRE(value[1] % key[1] == 0, "key's heads must divide value's ", value[1], ", got ", key[1]);
  REQUIRE(value[1] % query[1] == 0 || query[1] % value[1] == 0,
          "query's heads must divide value's ", value[1], " or be a multiple of them, got ",
          query[1]);
  if (call.options.is_causal || call.options.cu_seqlens.defined()) {
    REQUIRE(HOLDS(query[2].sym_eq(key[2])), "query must have key's length, ", key[2], ", in a ",
            call.options.is_causal ? "causal" : "packed", " call, got ", query[2]);
  }
  if (call.op == Op::kDecodeStep) {
    REQUIRE(HOLDS(key[2].sym_eq(1)), "decode_step takes one token, got query of length ", key[2],
            "; linear_attention_with_state takes any number");
  }
  if (const at::Tensor& mask = call.options.key_padding_mask; mask.defined()) {
    check_dtype("key_padding_mask (True = ignore)", mask, at::kBool);
    check_shape("key_padding_mask", mask, "[B, T]", {key[0], key[2]});
  }
}

void check_gates(const Call& call, at::ScalarType state_dtype) {
  const auto check_use = [&](const char* name, const at::Tensor& gates) {
    REQUIRE(call.options.is_causal, name, " needs is_causal=True, got False");
    const at::ScalarType dtype = call.query.scalar_type();
    REQUIRE_TYPE(gates.scalar_type() == dtype || gates.scalar_type() == state_dtype, name,
                 " must be ", dtype_name(dtype), dtype == state_dtype ? "" : " or float32",
                 ", got ", dtype_name(gates.scalar_type()));
  };
  const auto value = call.value.sym_sizes();
  const std::array sizes{value[0], value[1], value[2], call.key.sym_size(3)};
  const c10::SymIntArrayRef per_channel = sizes;
  if (const at::Tensor& gates = call.options.log_decay; gates.defined()) {
    check_use("log_decay", gates);
    const std::int64_t rank = gates.dim();
    REQUIRE(rank == 1 || rank == 3 || rank == 4,
            "log_decay must have shape [H], [B, H, T] or [B, H, T, K], got ", gates.sym_sizes());
    check_shape("log_decay", gates,
                rank == 1   ? "[H]"
                : rank == 3 ? "[B, H, T]"
                            : "[B, H, T, K]",
                per_channel.slice(rank == 1 ? 1 : 0, rank));
  }
  if (const at::Tensor& gates = call.options.beta; gates.defined()) {
    check_use("beta", gates);
    check_shape("beta", gates, "[B, H, T]", per_channel.slice(0, 3));
  }
}

c10::SymInt count_sequences(const Call& call) {
  const at::Tensor& offsets = call.options.cu_seqlens;
  if (!offsets.defined()) return call.query.sym_size(0);
  REQUIRE_TYPE(offsets.scalar_type() == at::kInt || offsets.scalar_type() == at::kLong,
               "cu_seqlens must be int32 or int64, got ", dtype_name(offsets.scalar_type()));
  REQUIRE(offsets.dim() == 1 && HOLDS(offsets.sym_size(0).sym_ge(1)),
          "cu_seqlens must have shape [N + 1], got ", offsets.sym_sizes());
  REQUIRE(HOLDS(call.query.sym_size(0).sym_eq(1)), "cu_seqlens needs a batch of 1, got ",
          call.query.sym_size(0));
  return offsets.sym_size(0) - 1;
}

void check_state(const char* kv_name, const char* z_name, const State& state, bool normalize,
                 const Checked& checked) {
  if (state.kv.defined()) {
    check_dtype(kv_name, state.kv, checked.state_dtype);
    check_shape(kv_name, state.kv, "[N, H, K, V]", checked.kv);
  }
  if (state.z.defined()) {
    check_dtype(z_name, state.z, checked.state_dtype);
    check_shape(z_name, state.z, normalize ? "[N, H, K]" : "[N, H, 0] (normalize=False)",
                checked.z);
  }
}

void check_backward(const Call& call, const Checked& checked) {
  REQUIRE_TYPE(call.grad_out.defined() && call.centre.defined(),
               "grad_out and centre must be tensors, got None");
  check_dtype("grad_out", call.grad_out, call.query.scalar_type());
  check_shape("grad_out", call.grad_out, "[B, heads, Tq, V]", checked.out);
  check_dtype("centre", call.centre, checked.state_dtype);
  check_shape("centre", call.centre, "[N, heads, V]", checked.centre);
  check_state("grad_kv", "grad_z", call.grad_state, call.options.normalize, checked);
}

void check_offsets(const at::Tensor& tensor, std::int64_t length) {
  const Offsets offsets{tensor.const_data_ptr(), tensor.stride(0),
                        tensor.scalar_type() == at::kLong};
  const std::int64_t last = tensor.size(0) - 1;
  REQUIRE(offsets[0] == 0, "cu_seqlens must start at 0, got ", offsets[0]);
  for (std::int64_t n = 1; n <= last; ++n) {
    REQUIRE(offsets[n] >= offsets[n - 1], "cu_seqlens must not decrease, got ", offsets[n],
            " after ", offsets[n - 1]);
  }
  REQUIRE(offsets[last] <= length, "cu_seqlens must end at or before the length, ", length,
          ", got ", offsets[last]);
}

// Whether each dimension steps over all that the finer ones span.
bool has_distinct_elements(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return true;
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 4> dimensions;
  for (int d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dimensions.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::sort(dimensions.begin(), dimensions.end());
  std::int64_t span = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= span) return false;
    span += stride * (size - 1);
  }
  return true;
}

void check_writable(const char* name, const at::Tensor& written, const Call& call) {
  REQUIRE(has_distinct_elements(written), name,
          " is updated in place and must not overlap itself, ", "got strides ", written.strides(),
          " for shape ", written.sizes(), "; clone it first");
  REQUIRE(!written.is_inference() || c10::InferenceMode::is_enabled(), name,
          " was made in inference mode and cannot be updated outside it; clone it first");
  for_each_tensor(call, [&](const char* other_name, const at::Tensor& other) {
    if (!other.defined() || &other == &written) return;
    const at::MemOverlapStatus overlap = at::get_overlap_status(written, other);
    REQUIRE(overlap != at::MemOverlapStatus::Full && overlap != at::MemOverlapStatus::Partial, name,
            " is updated in place and must not share memory with ", other_name);
  });
}

}  // namespace

Checked check(const Call& call) {
  check_placement(call);
  const DType dtype = parse_dtype(call.query.scalar_type());
  const FeatureMap feature_map = parse_feature_map(call.options.feature_map);
  check_options(call.options, feature_map);
  check_tokens(call);

  const auto query = call.query.sym_sizes();
  const auto value = call.value.sym_sizes();
  const bool normalize = call.options.normalize;
  const c10::SymInt sequences = count_sequences(call);
  const c10::SymInt heads = query[1] < value[1] ? value[1] : query[1];
  Checked checked{.dtype = dtype,
                  .feature_map = feature_map,
                  .state_dtype = dtype == DType::kFloat64 ? at::kDouble : at::kFloat,
                  .sequences = sequences,
                  .heads = heads,
                  .out = {query[0], heads, query[2], value[3]},
                  .kv = {sequences, value[1], query[3], value[3]},
                  .z = {sequences, value[1], normalize ? query[3] : 0},
                  .centre = {sequences, heads, normalize ? value[3] : 0}};

  check_gates(call, checked.state_dtype);
  const bool needs_state = call.op == Op::kDecodeStep || call.state.z.defined();
  REQUIRE(call.state.kv.defined() == needs_state && call.state.z.defined() == needs_state,
          "state must have both kv and z, got None for ", call.state.kv.defined() ? "z" : "kv");
  check_state("state.kv", "state.z", call.state, normalize, checked);
  if (call.op == Op::kBackward) check_backward(call, checked);
  return checked;
}

void check_storage(const char* name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  const std::size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  REQUIRE(tensor.storage().nbytes() >= needed, name, " needs ", needed, " bytes of storage, got ",
          tensor.storage().nbytes(), "; has it been freed?");
}

void check_memory(const Call& call) {
  for_each_tensor(call, check_storage);
  const at::Tensor& offsets = call.options.cu_seqlens;
  if (offsets.defined() && offsets.is_cpu()) check_offsets(offsets, call.key.size(2));
  if (call.op == Op::kDecodeStep) {
    check_writable("state.kv", call.state.kv, call);
    check_writable("state.z", call.state.z, call);
  }
}

}  // namespace linattn::ops

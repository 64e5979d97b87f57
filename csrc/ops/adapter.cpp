#include "ops/adapter.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>

#include <cmath>

#include "attention/rules.h"
#include "ops/results.h"

namespace linattn::ops {
namespace {

class Adapter {
 public:
  Adapter(const Backend& backend, const Call& call, const Checked& checked)
      : backend_(backend), call_(call) {
    const Options& options = call.options;
    problem_.dtype = checked.dtype;
    problem_.feature_map = checked.feature_map;
    problem_.causal = options.is_causal;
    problem_.normalize = options.normalize;
    problem_.batch = call.query.size(0);
    problem_.sequences = checked.sequences.expect_int();
    problem_.query_length = call.query.size(2);
    problem_.key_length = call.key.size(2);
    problem_.heads = c10::checked_convert<int>(checked.heads.expect_int(), "a number of heads");
    problem_.key_dim = static_cast<int>(call.key.size(3));
    problem_.value_dim = static_cast<int>(call.value.size(3));
    problem_.eps = options.eps;
    problem_.scale =
        options.scale.value_or(options.normalize ? 1 : 1 / std::sqrt(problem_.key_dim));
    problem_.query = tokens(call.query);
    problem_.key = tokens(call.key);
    problem_.value = tokens(call.value);
    if (const at::Tensor& mask = options.key_padding_mask; mask.defined()) {
      problem_.mask = {mask.const_data_ptr<bool>(), mask.stride(0), mask.stride(1)};
    }
    if (const at::Tensor& offsets = options.cu_seqlens; offsets.defined()) {
      problem_.offsets = {offsets.const_data_ptr(), offsets.stride(0),
                          offsets.scalar_type() == at::kLong};
    }
    problem_.log_decay = gates(options.log_decay);
    problem_.beta = gates(options.beta);
  }

  void forward(const Results& results) {
    problem_.initial = {input(call_.state.kv), input(call_.state.z)};
    problem_.out = result(results[kOut]);
    if (call_.returns_state) problem_.final = {result(results[kKv]), result(results[kZ])};
    if (call_.op == Op::kForward) problem_.centre = result(results[kCentre]);
    attend();
  }

  void backward(const Results& results) {
    problem_.backward = true;
    problem_.initial = {input(call_.state.kv), input(call_.state.z)};
    problem_.centre = input(call_.centre);
    attention::Gradients& grad = problem_.grad;
    grad.out = tokens(call_.grad_out);
    grad.final = {input(call_.grad_state.kv), input(call_.grad_state.z)};
    grad.query = gradient(results[kQueryGrad]);
    grad.key = gradient(results[kKeyGrad]);
    grad.value = gradient(results[kValueGrad]);
    grad.initial = {gradient(results[kKvGrad]), gradient(results[kZGrad])};
    if (call_.wants_decay_grad && problem_.log_decay)
      grad.log_decay = gate_gradient(results[kDecayGrad]);
    if (call_.options.beta.defined()) grad.beta = gate_gradient(results[kBetaGrad]);
    attention::for_each_scratch(
        problem_, [&](Rows& rows, int width) { rows = result(keep(exact_rows(width))); });
    attend();
    for (auto& [total, parts] : shared_gradients_) {
      const at::Tensor groups = parts.unflatten(1, {total.size(total.dim() == 1 ? 0 : 1), -1});
      if (total.dim() == 1) {
        total.copy_(groups.sum({0, 2, 3, 4}));
      } else if (total.dtype() != parts.dtype()) {
        total.copy_(groups.sum(2));
      } else {
        at::sum_out(total, groups, 2);
      }
    }
  }

  void step(const Results& results) {
    const auto in_place = [](const at::Tensor& x) { return adjacent(x) ? x : x.contiguous(); };
    const State& state = call_.state;
    const State updated{in_place(state.kv), in_place(state.z)};
    problem_.out = result(results[kOut]);
    problem_.final = {written(updated.kv), written(updated.z)};
    backend_.step(problem_);
    for (const auto& [to, from] : {std::tie(state.kv, updated.kv), std::tie(state.z, updated.z)}) {
      if (!to.is_same(from)) to.copy_(from);
      to.unsafeGetTensorImpl()->bump_version();
    }
  }

 private:
  void attend() {
    std::byte* workspace = nullptr;
    if (backend_.workspace_bytes != nullptr) {
      const at::Tensor& bytes = keep(
          at::empty({backend_.workspace_bytes(problem_)}, call_.query.options().dtype(at::kByte)));
      workspace = static_cast<std::byte*>(bytes.mutable_data_ptr());
    }
    backend_.attend(problem_, workspace);
  }

  static bool adjacent(const at::Tensor& x) { return x.stride(-1) == 1 || x.size(-1) <= 1; }

  static bool aligned(const at::Tensor& x, std::int64_t alignment) {
    if (x.size(-1) * x.element_size() % alignment != 0) return true;  // no copy would mend it
    std::int64_t bits = reinterpret_cast<std::intptr_t>(x.const_data_ptr());
    for (int d = 0; d < 3; ++d) bits |= x.size(d) > 1 ? x.stride(d) * x.element_size() : 0;
    return bits % alignment == 0;
  }

  // A copy with adjacent columns, in which expanded dimensions stay expanded. The gradient of
  // out.sum() becomes a single row.
  static at::Tensor compact_copy(const at::Tensor& x) {
    at::Tensor distinct = x;
    for (int d = 0; d < x.dim() - 1; ++d) {
      if (x.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
    }
    return distinct.clone(at::MemoryFormat::Contiguous).expand_as(x);
  }

  const at::Tensor& keep(at::Tensor x) { return temporaries_.emplace_back(std::move(x)); }

  // x is [batch, heads, rows, columns] or [batch, heads, columns].
  Rows describe(const at::Tensor& x, void* data) const {
    const std::int64_t size = x.element_size();
    return {static_cast<std::byte*>(data), x.stride(0) * size, x.stride(1) * size,
            x.dim() == 4 ? x.stride(2) * size : 0, static_cast<int>(problem_.heads / x.size(1))};
  }

  Rows input(const at::Tensor& x, int alignment = 1) {
    if (!x.defined()) return {};
    if (x.numel() == 0) return describe(x, nullptr);
    const bool usable = adjacent(x) && (alignment == 1 || aligned(x, alignment));
    const at::Tensor& source = usable ? x : keep(compact_copy(x));
    return describe(source, const_cast<void*>(source.const_data_ptr()));
  }

  Rows tokens(const at::Tensor& x) { return input(x, backend_.row_alignment); }

  // Any form of a gate as [batch, heads, rows, columns].
  static at::Tensor gate_rows(const at::Tensor& x) {
    if (x.dim() == 1) return x.as_strided({1, x.size(0), 1, 1}, {0, x.stride(0), 0, 1});
    return x.dim() == 3 ? x.unsqueeze(3) : x;
  }

  Gates gates(const at::Tensor& x) {
    if (!x.defined()) return {};
    const at::Tensor rows = gate_rows(x);
    return {input(rows), x.dtype() == call_.query.dtype() ? problem_.dtype : DType::kFloat32,
            static_cast<int>(rows.size(3))};
  }

  // A row for each query and output head, in the state dtype.
  at::Tensor exact_rows(std::int64_t width) const {
    return at::empty({problem_.batch, problem_.heads, problem_.query_length, width},
                     call_.centre.options());
  }

  Rows written(const at::Tensor& x) const {
    return x.numel() == 0 ? Rows{} : describe(x, x.mutable_data_ptr());
  }

  Rows result(const at::Tensor& x) const {
    if (backend_.will_fill != nullptr) backend_.will_fill(x);
    return written(x);
  }

  // The kernels write a gradient per output head, so that no two tasks add to the same memory.
  Rows gradient(const at::Tensor& total) {
    if (total.numel() == 0 || total.size(1) == problem_.heads) return result(total);
    std::vector<std::int64_t> sizes = total.sizes().vec();
    sizes[1] = problem_.heads;
    return result(shared_gradients_.emplace_back(total, at::empty(sizes, total.options())).second);
  }

  Rows gate_gradient(const at::Tensor& total) {
    const at::Tensor rows = gate_rows(total);
    if (total.dim() != 1 && total.dtype() == call_.centre.dtype()) return gradient(rows);
    return result(
        shared_gradients_.emplace_back(total.dim() == 1 ? total : rows, exact_rows(rows.size(3)))
            .second);
  }

  const Backend& backend_;
  const Call& call_;
  Problem problem_;
  std::vector<at::Tensor> temporaries_;
  std::vector<std::pair<at::Tensor, at::Tensor>> shared_gradients_;
};

}  // namespace

Results run_on(const Backend& backend, const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView plain_tensor_operations;
  const Checked checked = check(call);
  check_memory(call);
  Results results = allocate_results(call, checked);
  Adapter adapter(backend, call, checked);
  if (call.op == Op::kBackward) {
    adapter.backward(results);
  } else if (call.op == Op::kDecodeStep) {
    adapter.step(results);
  } else {
    adapter.forward(results);
  }
  return results;
}

}  // namespace linattn::ops

#include "ops/views.h"

#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/sum.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "cpu/transpose/backend.h"
#include "ops/check.h"
#include "ops/devices.h"

namespace linattn::ops {
namespace {

bool has_adjacent_columns(const at::Tensor& x) { return x.stride(-1) == 1 || x.size(-1) <= 1; }

bool has_aligned_rows(const at::Tensor& x, std::int64_t alignment) {
  if (x.size(-1) * x.element_size() % alignment != 0) return true;  // no copy would mend it
  std::int64_t bits = reinterpret_cast<std::intptr_t>(x.const_data_ptr());
  for (int d = 0; d < x.dim() - 1; ++d) bits |= x.size(d) > 1 ? x.stride(d) * x.element_size() : 0;
  return bits % alignment == 0;
}

// Whether x is on the CPU with its rows adjacent, as a transposed [B, C, T] is, and large enough
// for the tiles of cpu/transpose.
bool fits_transposition(const at::Tensor& x) {
  return x.is_cpu() && (x.dim() == 3 || x.dim() == 4) && x.element_size() > 1 &&
         x.stride(-2) == 1 && std::min(x.size(-2), x.size(-1)) >= cpu::transpose::kSmallestSide;
}

// A contiguous copy of such a tensor, for which torch takes many times as long.
at::Tensor transposed_copy(const at::Tensor& x) {
  at::Tensor copy = at::empty(x.sizes(), x.options());
  ask_for_huge_pages(copy);
  const std::int64_t size = x.element_size();
  cpu::transpose::copy({.element_bytes = static_cast<int>(size),
                        .batch = x.size(0),
                        .heads = x.dim() == 4 ? x.size(1) : 1,
                        .rows = x.size(-2),
                        .columns = x.size(-1),
                        .from = static_cast<const std::byte*>(x.const_data_ptr()),
                        .batch_stride = x.stride(0) * size,
                        .head_stride = x.stride(1) * size,
                        .column_stride = x.stride(-1) * size,
                        .to = static_cast<std::byte*>(copy.mutable_data_ptr())},
                       torch_threads());
  return copy;
}

// A copy with adjacent columns, in which expanded dimensions stay expanded. The gradient of
// out.sum() becomes a single row.
at::Tensor compact_copy(const at::Tensor& x) {
  at::Tensor distinct = x;
  for (int d = 0; d < x.dim() - 1; ++d) {
    if (x.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
  }
  if (fits_transposition(distinct)) return transposed_copy(distinct).expand_as(x);
  return distinct.clone(at::MemoryFormat::Contiguous).expand_as(x);
}

// Any form of a gate as [batch, heads, rows, columns].
at::Tensor gate_rows(const at::Tensor& x) {
  if (x.dim() == 1) return x.as_strided({1, x.size(0), 1, 1}, {0, x.stride(0), 0, 1});
  return x.dim() == 3 ? x.unsqueeze(3) : x;
}

Planes planes_at(const at::Tensor& x, const void* data) {
  const std::int64_t size = x.element_size();
  const bool has_rows = x.dim() == 3;
  return {static_cast<std::byte*>(const_cast<void*>(data)), has_rows ? x.stride(0) * size : 0,
          x.stride(has_rows ? 1 : 0) * size, x.stride(-1) * size, kernel_dtype("a weight", x)};
}

// An empty tensor may have more heads than the kernels run on.
int sharing_of(int kernel_heads, std::int64_t heads) {
  return static_cast<int>(std::max<std::int64_t>(1, kernel_heads / heads));
}

bool has_elements(const at::Tensor& x) { return x.defined() && x.numel() != 0; }

}  // namespace

at::Tensor empty_in_dtype_of(const at::Tensor& model, c10::SymIntArrayRef sizes) {
  return at::empty_symint(sizes, model.options());
}

at::Tensor empty_in_state_dtype(const at::Tensor& model, c10::SymIntArrayRef sizes) {
  return at::empty_symint(sizes, model.options().dtype(state_dtype_for(model)));
}

at::Tensor empty_like_given(const at::Tensor& given) {
  return given.defined() ? empty_in_dtype_of(given, given.sym_sizes()) : at::Tensor();
}

at::Tensor empty_in_order_of(const at::Tensor& model, c10::SymIntArrayRef sizes) {
  const auto model_sizes = model.sym_sizes();
  const auto strides = model.sym_strides();
  const auto ordered = [&](int d) {
    return !TORCH_GUARD_OR_FALSE(model_sizes[d].sym_le(1)) &&
           !TORCH_GUARD_OR_FALSE(strides[d].sym_eq(0));
  };
  const auto last = static_cast<int>(sizes.size()) - 1;
  c10::SmallVector<int, 4> order(last);  // outermost first
  std::iota(order.begin(), order.end(), 0);
  for (int a = 0; a < last; ++a) {
    for (int b = a + 1; b < last; ++b) {
      if (ordered(a) && ordered(b) &&
          TORCH_GUARD_OR_FALSE(strides[order[a]].sym_lt(strides[order[b]]))) {
        std::swap(order[a], order[b]);
      }
    }
  }
  c10::SymDimVector dense(sizes.size(), 1);
  c10::SymInt span = sizes[last];
  for (int i = last - 1; i >= 0; --i) {
    dense[order[i]] = span;
    span *= sizes[order[i]].max(1);
  }
  return at::empty_strided_symint(sizes, dense, model.options());
}

at::Tensor with_adjacent_columns(const at::Tensor& x) {
  return has_adjacent_columns(x) ? x : compact_copy(x);
}

void ask_for_huge_pages([[maybe_unused]] const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  std::size_t bytes = tensor.nbytes();
  if (bytes < 2 * kHugePage || !tensor.is_cpu() || !tensor.is_non_overlapping_and_dense()) return;
  void* start = tensor.mutable_data_ptr();
  std::align(kHugePage, kHugePage, start, bytes);
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // only advice: it may be refused
#endif
}

Planes input_planes(const at::Tensor& x) {
  return has_elements(x) ? planes_at(x, x.const_data_ptr()) : Planes{};
}

Planes written_planes(const at::Tensor& x) {
  return has_elements(x) ? planes_at(x, x.mutable_data_ptr()) : Planes{};
}

Mask view_mask(const at::Tensor& key_padding_mask) {
  if (!key_padding_mask.defined()) return {};
  return {key_padding_mask.const_data_ptr<bool>(), key_padding_mask.stride(0),
          key_padding_mask.stride(1)};
}

Integers view_integers(const at::Tensor& x) {
  if (!x.defined()) return {};
  return {x.const_data_ptr(), x.stride(0), x.scalar_type() == at::kLong};
}

Rows Views::rows_of(const at::Tensor& x, const void* data) const {
  const std::int64_t size = x.element_size();
  const auto strides = x.strides();
  return {static_cast<std::byte*>(const_cast<void*>(data)), strides[0] * size, strides[1] * size,
          strides.size() == 4 ? strides[2] * size : 0, sharing_of(heads_, x.size(1))};
}

Rows Views::input(const at::Tensor& x, int alignment) {
  if (!x.defined()) return {};
  if (x.numel() == 0) return rows_of(x, nullptr);
  const bool usable = has_adjacent_columns(x) && (alignment == 1 || has_aligned_rows(x, alignment));
  const at::Tensor& source = usable ? x : temporaries_.emplace_back(compact_copy(x));
  return rows_of(source, source.const_data_ptr());
}

Gates Views::gates(const at::Tensor& x) {
  if (!x.defined()) return {};
  const DType dtype = kernel_dtype("a gate", x);
  if (x.dim() == 4) return {input(x), dtype, static_cast<int>(x.size(3))};
  const auto stride = [&](int d) { return x.stride(d) * x.element_size(); };
  auto* data = static_cast<std::byte*>(const_cast<void*>(x.numel() ? x.const_data_ptr() : nullptr));
  if (x.dim() == 1) return {{data, 0, stride(0), 0, sharing_of(heads_, x.size(0))}, dtype, 1};
  return {{data, stride(0), stride(1), stride(2), sharing_of(heads_, x.size(1))}, dtype, 1};
}

Rows Views::written(const at::Tensor& x) const {
  return x.numel() == 0 ? Rows{} : rows_of(x, x.mutable_data_ptr());
}

Rows Views::result(const at::Tensor& x) const {
  if (!x.defined()) return {};
  ask_for_huge_pages(x);
  return written(x);
}

Gates Views::gate_result(const at::Tensor& x) const {
  if (!x.defined()) return {};
  const at::Tensor rows = gate_rows(x);
  return {result(rows), kernel_dtype("a gate", x), static_cast<int>(rows.size(3))};
}

Rows Views::in_place(const at::Tensor& x) {
  if (has_adjacent_columns(x)) return written(x);
  return written(states_and_copies_.emplace_back(x, x.contiguous()).second);
}

Rows Views::gradient(const at::Tensor& total, int summed) {
  if (!has_elements(total) || total.size(1) == heads_ / summed) return result(total);
  std::vector<std::int64_t> sizes = total.sizes().vec();
  sizes[1] = heads_ / summed;
  return result(totals_and_parts_.emplace_back(total, at::empty(sizes, total.options())).second);
}

Rows Views::gate_gradient(const at::Tensor& total, std::int64_t batch, std::int64_t length) {
  if (!total.defined()) return {};
  const at::Tensor rows = gate_rows(total);
  const bool is_constant = total.dim() == 1;
  if (!is_constant && total.scalar_type() == state_dtype_for(first_)) return gradient(rows);
  const at::Tensor parts = empty_rows(batch, length, rows.size(3));
  totals_and_parts_.emplace_back(is_constant ? total : rows, parts);
  return result(parts);
}

at::Tensor Views::empty_rows(std::int64_t batch, std::int64_t length, std::int64_t width) const {
  return empty_in_state_dtype(first_, {batch, heads_, length, width});
}

Rows Views::scratch(std::int64_t batch, std::int64_t length, std::int64_t width) {
  return result(temporaries_.emplace_back(empty_rows(batch, length, width)));
}

std::byte* Views::workspace(std::int64_t bytes) {
  temporaries_.push_back(at::empty({bytes}, first_.options().dtype(at::kByte)));
  return static_cast<std::byte*>(temporaries_.back().mutable_data_ptr());
}

void Views::finish() {
  for (auto& [total, parts] : totals_and_parts_) {
    const at::Tensor groups = parts.unflatten(1, {total.size(total.dim() == 1 ? 0 : 1), -1});
    if (total.dim() == 1) {
      total.copy_(groups.sum({0, 2, 3, 4}));
    } else if (total.dtype() != parts.dtype()) {
      total.copy_(groups.size(2) == 1 ? parts : groups.sum(2));
    } else if (groups.size(2) == 2) {  // the same bits as a sum, several times as fast
      at::add_out(total, groups.select(2, 0), groups.select(2, 1));
    } else {
      at::sum_out(total, groups, 2);
    }
  }
  for (const auto& [state, copy] : states_and_copies_) state.copy_(copy);
}

}  // namespace linattn::ops

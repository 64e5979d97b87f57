// Allocates results, and turns tensors into the views that kernels take.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "base/gates.h"
#include "base/planes.h"
#include "base/pool.h"

namespace linattn::ops {

// A contiguous tensor on `model`'s device, in its dtype or in the state dtype for it.
at::Tensor empty_in_dtype_of(const at::Tensor& model, c10::SymIntArrayRef sizes);
at::Tensor empty_in_state_dtype(const at::Tensor& model, c10::SymIntArrayRef sizes);

// The same with its sizes too, or an undefined tensor for an undefined one.
at::Tensor empty_like_given(const at::Tensor& given);

// A dense tensor like `model` with adjacent columns, whose other dimensions are in `model`'s memory
// order. Those whose stride says nothing, of size 1 or expanded, stay where they are.
at::Tensor empty_in_order_of(const at::Tensor& model, c10::SymIntArrayRef sizes);

// x, or a copy if its columns are not adjacent. Expanded dimensions stay expanded.
at::Tensor with_adjacent_columns(const at::Tensor& x);

// For a fresh result: faulting in a large one 4 KB at a time costs a third of a forward call.
void ask_for_huge_pages(const at::Tensor& tensor);

// x is [N, C, planes], [C, planes] or [C]. An undefined or empty one gives an absent view.
Planes input_planes(const at::Tensor& x);
Planes written_planes(const at::Tensor& x);

Mask view_mask(const at::Tensor& key_padding_mask);

// x is cu_seqlens or slots, whose contents indices.h checks. An undefined one gives an absent view.
Integers view_integers(const at::Tensor& x);

// Makes the Rows of one call, and owns the copies and scratch that they point to. A tensor is
// [batch, heads, rows, columns] or [batch, heads, columns]; an undefined one gives an absent view.
class Views {
 public:
  // `heads` are the output's. `first` gives scratch its device, and its dtype's state dtype.
  Views(const at::Tensor& first, int heads, int row_alignment)
      : first_(first), heads_(heads), row_alignment_(row_alignment) {}

  // Copies x if its columns are not adjacent.
  Rows input(const at::Tensor& x) { return input(x, 1); }
  // Also copies x if its rows could start on a multiple of `row_alignment` bytes, and do not.
  Rows tokens(const at::Tensor& x) { return input(x, row_alignment_); }
  // x is [H], [B, H, T] or [B, H, T, width].
  Gates gates(const at::Tensor& x);

  // A fresh tensor that the kernel fills.
  Rows result(const at::Tensor& x) const;
  // The same in one of the shapes of gates().
  Gates gate_result(const at::Tensor& x) const;
  // A state that the kernel updates. It too is copied if its columns are not adjacent.
  Rows in_place(const at::Tensor& x);

  // Kernels write a gradient for each output head, so that no two tasks add to the same memory, or
  // for each `summed` neighbouring heads if one task takes them all.
  Rows gradient(const at::Tensor& total, int summed = 1);
  // They write a gate's for each of the batch's tokens too, and in the state dtype.
  Rows gate_gradient(const at::Tensor& total, std::int64_t batch, std::int64_t length);

  // A dense [batch, heads, length, width] in the state dtype.
  Rows scratch(std::int64_t batch, std::int64_t length, std::int64_t width);
  std::byte* workspace(std::int64_t bytes);

  // After the kernel: sums the gradients' parts, and copies back the states that were copied.
  void finish();

 private:
  Rows input(const at::Tensor& x, int alignment);
  Rows rows_of(const at::Tensor& x, const void* data) const;
  Rows written(const at::Tensor& x) const;
  at::Tensor empty_rows(std::int64_t batch, std::int64_t length, std::int64_t width) const;

  const at::Tensor& first_;
  int heads_;
  int row_alignment_;
  std::vector<at::Tensor> temporaries_;
  std::vector<std::pair<at::Tensor, at::Tensor>> totals_and_parts_;
  std::vector<std::pair<at::Tensor, at::Tensor>> states_and_copies_;
};

}  // namespace linattn::ops

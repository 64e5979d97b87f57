// The histories of one call (window/history.h), as tensors.
#pragma once

#include "ops/views.h"
#include "ops/window/adapter.h"
#include "ops/window/call.h"

namespace linattn::ops::window {

using linattn::window::HistoryRows;
using linattn::window::Layout;

// The keys or the values of all histories, or their gradients. `state` may be undefined.
struct HistoryTensors {
  at::Tensor tokens;
  at::Tensor state;

  HistoryRows read(Views& views) const;
  HistoryRows written(Views& views) const;
  void clear() const;  // fresh gradients, for the passes to add to
};

// Rows that are gathered from a history. Without `rows`, nothing is.
struct Gathered {
  HistoryTensors history;
  at::Tensor rows;
};

class Histories {
 public:
  Histories(const Backend& backend, const WindowCall& call);

  const Layout& layout() const { return layout_; }
  // The same histories, for states that have a row for each sequence of a step.
  Histories by_sequence() const;

  // Fills the rows. `notes` gets Gather::evicts_none for kEvicted, and Gather::lengths for kFinal.
  void gather(Gather::What what, const Gathered& key, const Gathered& value,
              const at::Tensor& notes = {}) const;
  // Adds the rows, which are gradients, to the histories'.
  void scatter(Gather::What what, const Gathered& key, const Gathered& value) const;

 private:
  void run(Gather gather, const Gathered& key, const Gathered& value) const;

  const Backend& backend_;
  const WindowCall& call_;
  Layout layout_;
  at::Tensor counts_, positions_;
};

}  // namespace linattn::ops::window

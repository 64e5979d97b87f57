// One case of the window's softmax part: its inputs, and what a back end or the definition gives.
#pragma once

#include <vector>

#include "array.h"
#include "backend.h"

namespace linattn::test {

// Two query heads share one head of keys and values.
struct WindowCase {
  static constexpr int kHeads = 2;

  DType dtype = DType::kFloat32;
  int length = 80;
  int key_dim = 8;
  int value_dim = 8;
  int window = 20;
  int sinks = 2;
  std::vector<std::int64_t> held = {30};  // by each sequence's state; without offsets, a batch
  bool masked = false;                    // an ignored token's key and value hold NaN
  std::vector<std::int32_t> offsets = {};
  bool is_step = false;
  bool ring = false;
  int turns = 0;  // of each state's ring

  int sequences() const { return static_cast<int>(held.size()); }
  int batch() const { return offsets.empty() ? sequences() : 1; }
  // Where a row of a state that is in order lies after so many turns.
  int turned(int row, int by) const {
    return row < sinks ? row : sinks + (row - sinks + by) % window;
  }
  std::int64_t length_of(std::int64_t filled, int by) const {
    return filled - std::int64_t{by} * (sinks + window + 1);
  }
  bool ignores(int batch, int token) const { return masked && (token + batch) % 5 < 2; }
};

// For the keys or the values.
struct HistoryArrays {
  Array tokens;
  Array state;
};

struct WindowInputs {
  Array query, far, denominators, grad_out;
  HistoryArrays key, value;

  explicit WindowInputs(const WindowCase& of);
};

// All start as zeros. A step leaves only `out`, and the final state.
struct WindowResults {
  Array out, blends, grad_query;
  HistoryArrays grad_key, grad_value;
  HistoryArrays moved_key, moved_value;  // the evicted rows, and the final state
  std::vector<std::int64_t> lengths;

  explicit WindowResults(const WindowCase& of);
};

WindowResults run(const Backend& backend, const WindowCase& of, WindowInputs inputs);

// In double precision, token by token.
WindowResults by_definition(const WindowCase& of, const WindowInputs& inputs);

}  // namespace linattn::test

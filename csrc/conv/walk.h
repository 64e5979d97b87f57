// The walk along one segment of a sequence, which is the same on every back end.
#pragma once

#include "base/walks.h"
#include "conv/problem.h"

namespace linattn::conv {

// A segment finds the window that it starts with by going over a few earlier tokens again. So
// segments are independent, and each result is stored by exactly one of them.
//
// `Window` holds some channels, and has these members:
//   start(row)           takes that row of the initial state, or zeros for Pool::kSkipped
//   advance(run, stores) takes up to kLongestRun neighbouring tokens, none of them ignored
//   restart_sums()       forgets what the earlier tokens have added to the weight's gradient
//   clear(tokens)        stores zeros as these tokens' results
//   finish(row)          ends the sequence
class Walk {
 public:
  LINATTN_INLINE Walk(const Problem& problem, const Split& split, std::int64_t index)
      : problem_(problem),
        split_(split),
        index_(index),
        segment_(segment_of(problem.sequences, split, index)) {}

  LINATTN_INLINE std::int64_t batch() const { return segment_.batch; }

  // `lead` is how many earlier tokens the window needs.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `window` runs where its caller does
#endif
  template <class Window>
  LINATTN_INLINE void run(Window& window, int lead) const {
    const Range tokens = segment_.tokens;
    if (problem_.sequences.offsets) {
      const Margins margins(problem_.sequences, split_, index_);
      window.clear(margins.before);
      window.clear(margins.after);
    }
    const bool is_last = segment_.index + 1 == segment_.count;
    const std::int64_t row = problem_.pool.row_of(segment_.sequence);
    if (row == Pool::kSkipped || (!is_last && next_kept(tokens) == tokens.end))
      return window.clear(tokens);

    const std::int64_t sequence_begin = tokens.begin - segment_.index * split_.length;
    std::int64_t token = tokens.begin;
    for (; lead > 0; --lead) {
      const std::int64_t earlier = last_kept({sequence_begin, token});
      if (earlier < sequence_begin) break;
      token = earlier;
    }
    window.start(lead > 0 ? row : Pool::kSkipped);
    while (token < tokens.end) {
      const bool stores = token >= tokens.begin;
      const std::int64_t end = stores ? tokens.end : tokens.begin;
      const std::int64_t first = next_kept({token, end});
      if (stores) window.clear({token, first});
      token = next_ignored({first, lesser(first + Window::kLongestRun, end)});
      if (token > first) window.advance({first, token}, stores);
      if (!stores && token == end) window.restart_sums();
    }
    if (is_last) window.finish(row);
  }

 private:
  static constexpr int kStride = 16;  // padding is crossed this many tokens at a time

  LINATTN_INLINE bool ignores(std::int64_t token) const {
    return problem_.mask.ignores(segment_.batch, token);
  }

  // Without a branch, so that a GPU waits for the loads together.
  LINATTN_INLINE bool ignores_stride(std::int64_t first) const {
    int count = 0;
    for (int i = 0; i < kStride; ++i) count += ignores(first + i) ? 1 : 0;
    return count == kStride;
  }

  // These give the place just outside `range` if it has no such token.
  LINATTN_INLINE std::int64_t next_kept(Range range) const {
    while (range.size() > 0 && ignores(range.begin))
      range.begin += range.size() >= kStride && ignores_stride(range.begin) ? kStride : 1;
    return range.begin;
  }

  LINATTN_INLINE std::int64_t last_kept(Range range) const {
    while (range.size() > 0 && ignores(range.end - 1))
      range.end -= range.size() >= kStride && ignores_stride(range.end - kStride) ? kStride : 1;
    return range.end - 1;
  }

  LINATTN_INLINE std::int64_t next_ignored(Range range) const {
    if (problem_.mask.data == nullptr) return range.end;
    while (range.size() > 0 && !ignores(range.begin)) ++range.begin;
    return range.begin;
  }

  const Problem& problem_;
  const Split& split_;
  std::int64_t index_;
  Segment segment_;  // empty if this walk has none
};

// Where an input of the window came from, and so where its gradient goes: a token from 0 on, or tap
// j of the initial state as j - (W - 1). Anything lower has no gradient.
using Place = std::int64_t;

}  // namespace linattn::conv

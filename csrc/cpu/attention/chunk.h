// Moves one chunk of one head between the caller's tensors and the scratch matrices.
#pragma once

#include "attention/normalizer.h"
#include "cpu/attention/features.h"
#include "cpu/tiles/lookahead.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A chunk of phi(query) or phi(key).
template <class T>
struct Features : TokenRows<T> {
  using TokenRows<T>::TokenRows;

  T factors[kChunk] = {};  // that "l2norm" has applied, which its derivative needs
};

// Whether the key padding mask applies to a tensor. Under masks_queries() it applies to both.
enum class Side : std::uint8_t { kQuery, kKey };

// Rows past the end of the sequence, and ignored ones, are loaded as zeros without being read.
template <class T>
class Chunk {
 public:
  Chunk(const Problem& problem, const Task& task, Range tokens)
      : problem_(problem),
        task_(task),
        dtype_(problem.dtype),
        first_(tokens.begin),
        size_(static_cast<int>(tokens.size())) {}

  int size() const { return size_; }
  std::int64_t first_token() const { return first_; }
  const Task& task() const { return task_; }
  bool has_key(int i) const { return i < size_ && !ignored(Side::kKey, i); }

  // The same tokens, in tensors of another dtype.
  Chunk as(DType dtype) const {
    Chunk other = *this;
    other.dtype_ = dtype;
    return other;
  }
  Chunk in_state_dtype() const { return as(state_dtype(dtype_)); }

  template <class Element>
  Element* row_of(const Rows& rows, int i) const {
    return rows.at<Element>(task_.batch, task_.head, first_ + i);
  }

  void load_features(const Rows& from, Side side, Features<T>& to) const {
    const FeatureMap map = problem_.feature_map;
    const int width = problem_.key_dim;
    const View<T> rows = to;
    if (map == FeatureMap::kElu) {  // a loop of its own, which sets up the constants once
      load_rows(from, side, to, [=](const auto* row, int i) LINATTN_LAMBDA {
        read_features(FeatureMap::kElu, row, width, rows[i]);
      });
      return;
    }
    const FeatureMap first = map == FeatureMap::kRelu ? map : FeatureMap::kIdentity;
    load_rows(from, side, to, [=](const auto* row, int i) LINATTN_LAMBDA {
      read_features(first, row, width, rows[i]);
    });
    if (map != FeatureMap::kL2Norm) return;
    // All rows at once, since each square root and division would wait for the one before.
    dot_rows<T>(rows, rows, width, to.factors);
    for (T& factor : to.factors) factor = l2norm_factor(factor);
    for (int i = 0; i < kChunk; ++i) scale_row(rows[i], width, to.factors[i]);
  }

  // to[i] = weights[i] * (from[i] - centre); either may be null.
  void load_values(const Rows& from, Side side, TokenRows<T>& to, const T* centre = nullptr,
                   const T* weights = nullptr) const {
    const int width = to.width;
    load_rows(from, side, to, [&](const auto* row, int i) LINATTN_LAMBDA {
      const T weight = weights == nullptr ? 1 : weights[i];
      read_row(row, width, to[i], [=](Vec<T> x, int c) LINATTN_LAMBDA {
        return (centre == nullptr ? x : x - load(centre + c)) * weight;
      });
    });
  }

  // One number per token.
  void load_gates(const Gates& gates, T (&to)[kChunk]) const {
    const GateReader<T> gate(gates, problem_.mask, task_.batch, task_.head);
    for (int i = 0; i < kChunk; ++i) to[i] = i < size_ ? gate(first_ + i) : 0;
  }

  void store_values(const TokenRows<T>& from, Side side, const Rows& to) const {
    const int width = from.width;
    store_rows(to, side, width, [&](auto* row, int i) LINATTN_LAMBDA {
      const T* source = from[i];
      write_row<T>(row, width, [=](int c) LINATTN_LAMBDA { return load(source + c); });
    });
  }

  // Takes the gradient of the features back through phi.
  void store_feature_grads(const Features<T>& features, const TokenRows<T>& grad, Side side,
                           const Rows& to) const {
    const FeatureMap map = problem_.feature_map;
    const int width = problem_.key_dim;
    store_rows(to, side, width, [&](auto* row, int i) LINATTN_LAMBDA {
      write_input_grad(map, features[i], features.factors[i], grad[i], width, row);
    });
  }

  // Turns each token's phi(q) . z into the weight of its output.
  void weigh_outputs(T (&dots)[kChunk]) const {
    for (int i = 0; problem_.denominators && i < size_; ++i)
      save_denominator(problem_, task_.batch, task_.head, first_ + i, dots[i]);
    for (int i = 0; i < kChunk; i += kLanes<T>)
      store(dots + i, output_weight<T>(problem_, load(dots + i)));
  }

  Blend<T> blend(int i) const {
    return i < size_ ? blend_of<T>(problem_, task_.batch, task_.head, first_ + i) : Blend<T>{};
  }

  void prefetch(const Rows& rows, int width, Lookahead& ahead) const {
    if (size_ == 0) return;
    ahead.add(row_of<std::byte>(rows, 0), rows.row_stride, width * size_of(dtype_));
  }

  // One number per token. Adjacent ones need no help.
  void prefetch(const Gates& gates, Lookahead& ahead) const {
    if (gates.rows.row_stride > size_of(gates.dtype))
      as(gates.dtype).prefetch(gates.rows, 1, ahead);
  }

 private:
  bool ignored(Side side, int i) const {
    return (side == Side::kKey || problem_.masks_queries()) &&
           problem_.mask.ignores(task_.batch, first_ + i);
  }

  template <class Read>
  LINATTN_INLINE void load_rows(const Rows& from, Side side, TokenRows<T>& to, Read read) const {
    const std::byte* first = row_of<std::byte>(from, 0);
    with_storage<T>(dtype_, [&]<class Stored>() LINATTN_LAMBDA {
      for (int i = 0; i < kChunk; ++i) {
        if (i >= size_ || ignored(side, i)) {
          to.clear_row(i);
        } else {
          read(reinterpret_cast<const Stored*>(first + i * from.row_stride), i);
        }
      }
    });
    // A matrix that also takes results may have NaN in its padding, from another sequence.
    for (int c = round_up(to.width, kLanes<T>); c < to.columns; c += kLanes<T>) {
      for (int i = 0; i < kChunk; ++i) store(to[i] + c, Vec<T>{});
    }
  }

  template <class Write>
  LINATTN_INLINE void store_rows(const Rows& to, Side side, int width, Write write_one) const {
    std::byte* first = row_of<std::byte>(to, 0);
    with_storage<T>(dtype_, [&]<class Stored>() LINATTN_LAMBDA {
      for (int i = 0; i < size_; ++i) {
        std::byte* row = first + i * to.row_stride;
        if (ignored(side, i)) {
          std::memset(row, 0, width * sizeof(Stored));
        } else {
          write_one(reinterpret_cast<Stored*>(row), i);
        }
      }
    });
  }

  const Problem& problem_;
  const Task& task_;
  DType dtype_;
  std::int64_t first_;
  int size_;
};

// Calls visit(chunk, next) for the chunks of `tokens`, a part of `all`, in the sweep's order.
// `next` is what follows in `all`, for prefetching.
template <class T, class Visit>
void for_each_chunk(const Problem& problem, const Task& task, Range tokens, Range all, Sweep sweep,
                    Visit visit) {
  const bool forward = sweep == Sweep::kForward;
  const std::int64_t count = ceil_div<std::int64_t>(tokens.size(), kChunk);
  for (std::int64_t n = 0; n < count; ++n) {
    const Range now = tokens.slice(forward ? n : count - 1 - n, kChunk);
    const Range next = forward ? Range{now.end, lesser(now.end + kChunk, all.end)}
                               : Range{greater(now.begin - kChunk, all.begin), now.begin};
    visit(Chunk<T>(problem, task, now), Chunk<T>(problem, task, next));
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA

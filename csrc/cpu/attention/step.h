// The decode step: one pass over the caller's state, which writes it and reads it.
#pragma once

#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cpu/attention/features.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class Step {
 public:
  explicit Step(const Problem& problem) : problem_(problem) {}

  // `index` counts value heads. Of the output heads that share one, the first updates the state.
  void run(std::int64_t index) {
    const int sharing = problem_.value.sharing;
    const std::int64_t batch = index * sharing / problem_.heads;
    const int first = static_cast<int>(index * sharing % problem_.heads);
    for (int head = first; head < first + sharing; ++head) {
      const bool writes = head == first && !problem_.mask.ignores(batch, 0);
      load_token(batch, head, writes);
      const bool decays = writes && problem_.log_decay;
      if (decays) load_decay(batch, head);
      with_rule(problem_, [&]<class Rule>(Rule) {
        if constexpr (Rule::kErases) {
          if (writes) erase(batch, head, Rule::template write<T>(problem_, batch, head));
        }
      });
      const T weight = problem_.normalize ? weigh(batch, head, writes) : T(problem_.scale);
      if (decays) {
        sweep<true, true>(batch, head, query_);
      } else if (writes) {
        sweep<true>(batch, head, query_);
      } else {
        sweep<false>(batch, head, query_);
      }
      with_storage<T>(problem_.dtype, [&]<class Stored>() {
        write_row<T>(problem_.out.at<Stored>(batch, head), problem_.value_dim,
                     [&](int c) { return load(out_ + c) * weight; });
      });
    }
  }

 private:
  void load_token(std::int64_t batch, int head, bool writes) {
    with_storage<T>(problem_.dtype, [&]<class Stored>() {
      const FeatureMap map = problem_.feature_map;
      read_features(map, problem_.query.at<Stored>(batch, head), problem_.key_dim, query_);
      if (!writes) return;
      read_features(map, problem_.key.at<Stored>(batch, head), problem_.key_dim, key_);
      read_row(problem_.value.at<Stored>(batch, head), problem_.value_dim, value_,
               [](Vec<T> x, int) { return x; });
    });
  }

  void load_decay(std::int64_t batch, int head) {
    const Gates& gates = problem_.log_decay;
    const Vec<T> first = splat(problem_.log_decay_of<T>(batch, head)(0));
    with_storage<T>(gates.dtype, [&]<class Stored>() {
      read_row(gates.rows.at<Stored>(batch, head), gates.width, low_,
               [](Vec<T> x, int) { return x; });
    });
    for (int c = 0; c < problem_.key_dim; c += kLanes<T>) {
      const auto factor = decay_factor<T>(gates.width == 1 ? first : load(low_ + c));
      store(high_ + c, factor.high);
      store(low_ + c, factor.low);
    }
  }

  // Turns v into write(v, S^T phi(k)), which takes a pass over the state of its own.
  template <class Write>
  void erase(std::int64_t batch, int head, Write write) {
    alignas(kVectorBytes) T reader[kMaxDim];
    read_row(key_, problem_.key_dim, reader, [&](Vec<T> x, int c) {
      return problem_.log_decay ? x * (load(high_ + c) + load(low_ + c)) : x;
    });
    sweep<false>(batch, head, reader);
    read_row(value_, problem_.value_dim, value_,
             [&](Vec<T> x, int c) { return write(x, load(out_ + c)); });
  }

  // Updates z, and returns the output's weight.
  T weigh(std::int64_t batch, int head, bool writes) {
    T* z = problem_.final.z.at<T>(batch, head);
    T* updated = out_;
    read_row(z, problem_.key_dim, updated, [&](Vec<T> x, int c) {
      if (!writes) return x;
      if (!problem_.log_decay) return x + load(key_ + c);
      return DecayFactor<Vec<T>>{load(high_ + c), load(low_ + c)}(x, load(key_ + c));
    });
    if (writes) std::memcpy(z, updated, problem_.key_dim * sizeof(T));
    return output_weight<T>(problem_, dot(query_, updated, problem_.key_dim));
  }

  // out = reader^T S, after S += phi(k) v^T if kWrites. It goes through memory in order.
  template <bool kWrites, bool kDecays = false>
  void sweep(std::int64_t batch, int head, const T* reader) {
    constexpr int kRows = 4;
    std::memset(out_, 0, round_up(problem_.value_dim, kLanes<T>) * sizeof(T));
    std::byte* state = problem_.final.kv.at(batch, head);
    int k = 0;
    for (; k + kRows <= problem_.key_dim; k += kRows)
      sweep_rows<kWrites, kDecays, kRows>(state, reader, k);
    for (; k < problem_.key_dim; ++k) sweep_rows<kWrites, kDecays, 1>(state, reader, k);
  }

  template <bool kWrites, bool kDecays, int kRows>
  LINATTN_INLINE void sweep_rows(std::byte* state, const T* reader, int first) {
    T* rows[kRows];
    T readers[kRows];
    T keys[kRows];
    DecayFactor<T> decays[kRows] = {};
    LINATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      rows[r] = reinterpret_cast<T*>(state + (first + r) * problem_.final.kv.row_stride);
      readers[r] = reader[first + r];
      if (kDecays) decays[r] = {high_[first + r], low_[first + r]};
      keys[r] = kWrites ? key_[first + r] : 0;
    }
    const auto columns = [&](int c, auto get, [[maybe_unused]] auto put) LINATTN_LAMBDA {
      Vec<T> sum = load(out_ + c);
      const Vec<T> value = kWrites ? load(value_ + c) : Vec<T>{};
      LINATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Vec<T> s = get(rows[r] + c);
        if constexpr (kWrites) {
          s = kDecays ? decays[r](s, value * keys[r]) : s + value * keys[r];
          put(rows[r] + c, s);
        }
        sum += s * readers[r];
      }
      store(out_ + c, sum);
    };
    const int width = problem_.value_dim;
    int c = 0;
    for (; c + kLanes<T> <= width; c += kLanes<T>) {
      columns(c, [](const T* at) { return load(at); }, [](T* at, Vec<T> s) { store(at, s); });
    }
    if (c == width) return;
    columns(
        c, [&](const T* at) { return load_some<T>(at, width - c); },
        [&](T* at, Vec<T> s) { store_some<T>(at, s, width - c); });
  }

  const Problem& problem_;
  // On the stack, since a step allocates nothing.
  alignas(kVectorBytes) T query_[kMaxDim];
  alignas(kVectorBytes) T key_[kMaxDim];
  alignas(kVectorBytes) T value_[kMaxDim];
  alignas(kVectorBytes) T out_[kMaxDim];
  alignas(kVectorBytes) T high_[kMaxDim];  // each key channel's DecayFactor
  alignas(kVectorBytes) T low_[kMaxDim];
};

}  // namespace linattn::cpu::attention::LINATTN_ISA

// One token of one state, in a step. Its queries read the state as it was before the token:
//
//   S' = decay S + sum of key value^T          q^T S' = (decay q)^T S + sum of (q . key) value
//
// So a rule that erases reads for its key and for the query in one pass, and then only writes.
// Any other rule reads and writes in a single pass.
#pragma once

#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cpu/attention/raw_gates.h"
#include "cpu/attention/rules/state_space.h"
#include "cpu/attention/token_sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Where a token lies. `head` is an output head.
struct TokenPlace {
  std::int64_t batch = 0;
  int head = 0;
  std::int64_t time = 0;
};

template <class T>
class Token {
 public:
  explicit Token(const Problem& problem)
      : problem_(problem),
        erases_(erases(problem)),
        decays_(problem.log_decay || problem.state_space),
        sweep_(problem, x_) {}

  // Gives the outputs of all heads that share the state, from `first` on, and updates it and z.
  LINATTN_INLINE void attend(TokenPlace first, const StateAddresses& state, T* z) {
    at_ = first;
    const bool writes = !problem_.mask.ignores(at_.batch, at_.time);
    if (writes) load_writes();
    if (problem_.normalize) update_normalizer(z, writes);
    for (const int last = first.head + problem_.value.sharing - 1; at_.head <= last; ++at_.head) {
      const T* query = features(problem_.query, copies_.query);
      if (writes) {
        read_and_write(query, state, at_.head == first.head, at_.head == last);
      } else {
        x_.readers[0] = query;
        sweep_.template run<SweepKind{.readers = 1}>(state);
      }
      store_output(query, writes);
    }
  }

 private:
  using Row = typename SweepOperands<T>::Row;

  LINATTN_INLINE std::byte* row_in(Rows rows) const {
    const int head = rows.sharing == 1 ? at_.head : at_.head / rows.sharing;
    rows.sharing = 1;  // saves most tensors a division
    return rows.at(at_.batch, head, at_.time);
  }

  // The row as whole vectors of T: itself if it is that already, and otherwise a copy.
  LINATTN_INLINE static const T* as_vectors(const std::byte* row, DType dtype, int width, T* copy) {
    if (size_of(dtype) == sizeof(T) && width % kLanes<T> == 0)
      return reinterpret_cast<const T*>(row);
    copy_row(row, dtype, width, copy);
    return copy;
  }

  __attribute__((noinline)) static void copy_row(const std::byte* row, DType dtype, int width,
                                                 T* to) {
    with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
      read_row(reinterpret_cast<const Stored*>(row), width, to, [](Vec<T> x, int) { return x; });
    });
  }

  LINATTN_INLINE const T* tokens(const Rows& rows, int width, T* copy) const {
    return as_vectors(row_in(rows), problem_.dtype, width, copy);
  }

  // Numbers that all tokens of the head share.
  LINATTN_INLINE const T* weights(const Gates& gates) {
    return as_vectors(gates.rows.at(0, at_.head), gates.dtype, gates.width, copies_.weights);
  }

  LINATTN_INLINE const T* features(const Rows& rows, T* copy) const {
    const T* given = tokens(rows, problem_.key_dim, copy);
    if (problem_.feature_map == FeatureMap::kIdentity) return given;
    map_features(given, copy);
    return copy;
  }

  __attribute__((noinline)) void map_features(const T* given, T* to) const {
    read_features(problem_.feature_map, given, problem_.key_dim, to);
  }

  // Calls visit(column) for each vector of a row.
  template <class Visit>
  LINATTN_INLINE static void along(int width, Visit visit) {
    for (int c = 0; c < width; c += kLanes<T>) visit(c);
  }

  // Loads the decay, the keys and the value, and the reader of a rule that erases.
  LINATTN_INLINE void load_writes() {
    const int width = problem_.key_dim;
    const T* key = x_.keys[0] = features(problem_.key, copies_.keys[0]);
    x_.values[0] = given_value_ = tokens(problem_.value, problem_.value_dim, copies_.value);
    if (problem_.state_space) {
      const auto gate = StateSpaceRule::Decays<T>(problem_, at_.batch, at_.head).gate(at_.time);
      T* weighed = copies_.keys[0];
      along(width, [&](int c) { store(weighed + c, load(key + c) * gate.step.size); });
      x_.keys[0] = weighed;
      set_decay(gate.log);
    } else if (problem_.log_decay.width == 1) {
      set_decay(problem_.log_decay_of<T>(at_.batch, at_.head)(at_.time));
    } else if (problem_.log_decay) {
      load_channel_decays();
    }
    if (problem_.low_rank) {
      x_.readers[1] = tokens(problem_.low_rank.a, width, copies_.readers[1]);
      x_.keys[1] = tokens(problem_.low_rank.b, width, copies_.keys[1]);
      x_.values[1] = x_.reads[1];
    } else if (erases_) {
      x_.readers[1] = through_decay(key, copies_.readers[1]);
    }
  }

  LINATTN_INLINE void load_channel_decays() {
    const Gates& gates = problem_.log_decay;
    const T* logs = as_vectors(row_in(gates.rows), gates.dtype, gates.width, x_.rate);
    if (problem_.raw_gates.has_decay()) logs = logs_of_raw(logs);
    along(gates.width, [&](int c) LINATTN_LAMBDA { store_decay(c, load(logs + c)); });
  }

  __attribute__((noinline)) const T* logs_of_raw(const T* projections) {
    const HeadDecay<T> decay(problem_, at_.head);
    read_row(projections, problem_.key_dim, x_.rate,
             [&](Vec<T> a, int c) LINATTN_LAMBDA { return decay.log_decay(a, c); });
    return x_.rate;
  }

  LINATTN_INLINE void store_decay(int c, Vec<T> log) {
    const auto [high, low] = decay_factor<T>(log);
    store(x_.kept + c, high == 1 ? high : Vec<T>{});
    store(x_.rate + c, high == 1 ? low : high);
  }

  // One log decay for all channels.
  LINATTN_INLINE void set_decay(T log) {
    store_decay(0, splat(log));
    const Vec<T> kept = load(x_.kept);
    const Vec<T> rate = load(x_.rate);
    along(problem_.key_dim, [&](int c) {
      store(x_.kept + c, kept);
      store(x_.rate + c, rate);
    });
  }

  // The reader that finds in the state before the decay what `x` finds after it.
  LINATTN_INLINE const T* through_decay(const T* x, T* reader) const {
    if (!decays_) return x;
    along(problem_.key_dim,
          [&](int c) { store(reader + c, load(x + c) * (load(x_.kept + c) + load(x_.rate + c))); });
    return reader;
  }

  void update_normalizer(T* z, bool writes) {
    read_row(z, problem_.key_dim, z_, [&](Vec<T> old, int c) LINATTN_LAMBDA {
      if (!writes) return old;
      const Vec<T> key = load(x_.keys[0] + c);
      return decays_ ? decayed(old, load(x_.kept + c), load(x_.rate + c), key) : old + key;
    });
    if (writes) write_row<T>(z, problem_.key_dim, [&](int c) { return load(z_ + c); });
  }

  // Reads the state for the query, and scores the token's own writes. Of the heads that share the
  // state, the first forms the values of a rule that erases, and the last writes.
  LINATTN_INLINE void read_and_write(const T* query, const StateAddresses& state, bool is_first,
                                     bool is_last) {
    const int width = problem_.key_dim;
    if (problem_.bonus) {
      const T* bonus = weights(problem_.bonus);
      Vec<T> sum{};
      along(width, [&](int c) { sum += load(query + c) * load(bonus + c) * load(x_.keys[0] + c); });
      x_.readers[0] = query;
      scores_[0] = sum_lanes<T>(sum);
    } else {
      x_.readers[0] = through_decay(query, copies_.readers[0]);
      scores_[0] = dot(query, x_.keys[0], width);
      if (problem_.low_rank) scores_[1] = dot(query, x_.keys[1], width);
    }
    if (erases_ ? !is_first : !is_last) {
      sweep_.template run<SweepKind{.readers = 1}>(state);
    } else if (erases_) {
      erase(state);
    } else if (decays_) {
      sweep_.template run<SweepKind{.readers = 1, .writes = 1, .decays = true}>(state);
    } else {
      sweep_.template run<SweepKind{.readers = 1, .writes = 1}>(state);
    }
    if (erases_ && is_last) write(state);
  }

  // Reads for the query, and for the value that the rule forms from the state.
  LINATTN_INLINE void erase(const StateAddresses& state) {
    sweep_.template run<SweepKind{.readers = 2}>(state);
    with_rule(problem_, [&]<class Rule>(Rule) LINATTN_LAMBDA {
      if constexpr (Rule::kErases && Rule::kWrites == 1) {
        const auto written = Rule::template write<T>(problem_, at_.batch, at_.head, at_.time);
        T* value = x_.reads[1];
        along(problem_.value_dim,
              [&](int c) { store(value + c, written(load(given_value_ + c), load(value + c))); });
        x_.values[0] = value;
      }
    });
  }

  LINATTN_INLINE void write(const StateAddresses& state) {
    if (problem_.low_rank) {
      sweep_.template run<SweepKind{.writes = 2, .decays = true}>(state);
    } else if (decays_) {
      sweep_.template run<SweepKind{.writes = 1, .decays = true}>(state);
    } else {
      sweep_.template run<SweepKind{.writes = 1}>(state);
    }
  }

  LINATTN_INLINE void store_output(const T* query, bool writes) {
    const StateSpace& space = problem_.state_space;
    const int width = problem_.value_dim;
    T* y = x_.reads[0];
    const auto add = [&](const T* value, T weight) LINATTN_LAMBDA {
      along(width, [&](int c) { store(y + c, load(y + c) + load(value + c) * weight); });
    };
    if (writes) add(x_.values[0], scores_[0]);
    if (problem_.low_rank) add(x_.values[1], scores_[1]);
    if (space.skip.width == 1) {
      add(given_value_, space.skip.of_head<T>(at_.head));
    } else if (space.skip) {
      const T* skip = weights(space.skip);
      along(width,
            [&](int c) { store(y + c, load(y + c) + load(given_value_ + c) * load(skip + c)); });
    }
    if (space.gate) {
      const T* z = tokens(space.gate, width, copies_.weights);
      along(width, [&](int c) {
        store(y + c, load(y + c) * (load(z + c) * sigmoids_of<T>(load(z + c))));
      });
    }
    const T weight = problem_.normalize ? normalized_weight(query) : T(problem_.scale);
    with_storage<T>(problem_.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      write_row<T>(reinterpret_cast<Stored*>(row_in(problem_.out)), width,
                   [&](int c) LINATTN_LAMBDA { return load(y + c) * weight; });
    });
  }

  T normalized_weight(const T* query) const {
    const T query_dot_z = dot(query, z_, problem_.key_dim);
    save_denominator(problem_, at_.batch, at_.head, at_.time, query_dot_z);
    return output_weight<T>(problem_, query_dot_z);
  }

  const Problem& problem_;
  const bool erases_;
  const bool decays_;
  TokenPlace at_;
  const T* given_value_ = nullptr;
  T scores_[2] = {};  // the weights of the token's own values in its output

  // These are on the stack, since a step allocates nothing.
  SweepOperands<T> x_;
  struct {
    Row query, value, weights;
    Row readers[2], keys[2];
  } copies_;  // room for the operands that cannot be used where they lie
  Row z_;     // after this token
  TokenSweep<T> sweep_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA

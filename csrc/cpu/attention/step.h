// Token by token, in place on the caller's state: the decode step, and calls of a few tokens.
#pragma once

#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cpu/attention/rules/state_space.h"
#include "cpu/attention/token_sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class Step {
 public:
  // A decode step goes on from `problem.final`; any other call starts that from `problem.initial`.
  Step(const Problem& problem, bool starts_state)
      : problem_(problem), starts_state_(starts_state) {}

  // `index` counts the value heads of all sequences.
  void run(std::int64_t index) {
    const int sharing = problem_.value.sharing;
    const std::int64_t sequence = index * sharing / problem_.heads;
    const int first = static_cast<int>(index * sharing % problem_.heads);
    const Range tokens = problem_.offsets ? problem_.key_sequences().packed_tokens(sequence)
                                          : Range{0, problem_.key_length};
    batch_ = problem_.offsets ? 0 : sequence;
    row_ = problem_.pool.row_of(sequence);
    const bool moves = starts_state_ && first_write_moves_kv(tokens);
    if (starts_state_) start_state(first, moves);
    // Of the output heads that share a state, one updates it: before the others read, or after.
    const int writer = problem_.bonus ? first + sharing - 1 : first;
    for (time_ = tokens.begin; time_ < tokens.end; ++time_) {
      for (head_ = first; head_ < first + sharing; ++head_) {
        if (row_ == Pool::kSkipped || problem_.has_zero_output(batch_, time_)) {
          std::memset(problem_.out.at(batch_, head_, time_), 0,
                      std::size_t(problem_.value_dim) * size_of(problem_.dtype));
        } else {
          const bool is_first = moves && head_ <= writer && time_ == tokens.begin;
          attend(is_first ? problem_.initial.kv : problem_.final.kv,
                 head_ == writer && !problem_.mask.ignores(batch_, time_));
        }
      }
    }
  }

 private:
  // Whether the first token can read the initial kv and write the final one, which saves a copy.
  bool first_write_moves_kv(Range tokens) const {
    return problem_.initial.kv && problem_.initial.kv.row_stride == problem_.final.kv.row_stride &&
           tokens.size() > 0 && !problem_.mask.ignores(batch_, tokens.begin);
  }

  // The final state starts as the initial one.
  void start_state(int head, bool skips_kv) const {
    const auto start = [&](const Rows& from, const Rows& to, int rows, int width) {
      const std::int64_t bytes = width * sizeof(T);
      const bool dense = to.row_stride == bytes && (!from || from.row_stride == bytes);
      for (int k = 0; to && k < (dense ? 1 : rows); ++k) {
        const std::size_t count = dense ? rows * bytes : bytes;
        from ? std::memcpy(to.at(row_, head, k), from.at(row_, head, k), count)
             : std::memset(to.at(row_, head, k), 0, count);
      }
    };
    if (!skips_kv)
      start(problem_.initial.kv, problem_.final.kv, problem_.key_dim, problem_.value_dim);
    start(problem_.initial.z, problem_.final.z, 1, problem_.key_dim);
    for (int h = head; problem_.centre && h < head + problem_.value.sharing; ++h)
      std::memset(problem_.centre.at(row_, h), 0, problem_.value_dim * sizeof(T));
  }

  void attend(const Rows& kv, bool writes) {
    load_token(writes || problem_.bonus);
    const bool decays = writes && (problem_.log_decay || problem_.state_space);
    if (decays) problem_.state_space ? take_step() : load_decay();
    const TokenSweep<T> sweep(problem_, kv.at(row_, head_), problem_.final.kv.at(row_, head_),
                              token_);
    with_rule(problem_, [&]<class Rule>(Rule) {
      if constexpr (Rule::kErases && Rule::kWrites == 1) {
        if (writes) erase(sweep, Rule::template write<T>(problem_, batch_, head_, time_));
      }
    });
    const T weight = problem_.normalize ? weigh(writes) : T(problem_.scale);
    if (problem_.low_rank && writes) {
      load_second_write(sweep);
      sweep.template run<2, true>(token_.query);
    } else if (problem_.bonus && writes) {
      sweep.template run<1, true, true>(token_.query);
    } else if (decays) {
      sweep.template run<1, true>(token_.query);
    } else if (writes) {
      sweep.template run<1>(token_.query);
    } else {
      sweep.template run<0>(token_.query);
    }
    if (problem_.state_space) skip_and_gate();
    if (problem_.bonus) add_bonus();
    with_storage<T>(problem_.dtype, [&]<class Stored>() {
      write_row<T>(row_in<Stored>(problem_.out), problem_.value_dim,
                   [&](int c) { return load(token_.out + c) * weight; });
    });
  }

  template <class Stored>
  Stored* row_in(const Rows& rows) const {
    return rows.at<Stored>(batch_, head_, time_);
  }

  void load_token(bool with_key_and_value) {
    with_storage<T>(problem_.dtype, [&]<class Stored>() {
      const FeatureMap map = problem_.feature_map;
      read_features(map, row_in<Stored>(problem_.query), problem_.key_dim, token_.query);
      if (!with_key_and_value) return;
      read_features(map, row_in<Stored>(problem_.key), problem_.key_dim, token_.key);
      read_row(row_in<Stored>(problem_.value), problem_.value_dim, token_.value,
               [](Vec<T> x, int) { return x; });
    });
  }

  void load_decay() {
    const Gates& gates = problem_.log_decay;
    with_storage<T>(gates.dtype, [&]<class Stored>() {
      read_row(row_in<Stored>(gates.rows), gates.width, token_.low,
               [](Vec<T> x, int) { return x; });
    });
    if (problem_.raw_gates.has_decay())
      HeadDecay<T>(problem_, head_).to_logs(token_.low, gates.width);
    set_decay(gates.width);
  }

  // Turns the `width` log decays in token_.low into a factor for each key channel.
  void set_decay(int width) {
    const auto shared = decay_factor<T>(splat(token_.low[0]));
    for (int c = 0; c < problem_.key_dim; c += kLanes<T>) {
      const auto factor = width == 1 ? shared : decay_factor<T>(load(token_.low + c));
      store(token_.high + c, factor.high);
      store(token_.low + c, factor.low);
    }
  }

  // Mamba-2's step size makes the decay, and weighs the key.
  void take_step() {
    const auto gate = StateSpaceRule::Decays<T>(problem_, batch_, head_).gate(time_);
    read_row(token_.key, problem_.key_dim, token_.key,
             [&](Vec<T> x, int) { return x * gate.step.size; });
    token_.low[0] = gate.log;
    set_decay(1);
  }

  void skip_and_gate() {
    const StateSpace& space = problem_.state_space;
    if (space.skip) {
      alignas(kVectorBytes) T skip[kMaxDim];
      load_skip(problem_, head_, skip);
      read_row(token_.value, problem_.value_dim, token_.out,
               [&](Vec<T> x, int c) { return load(token_.out + c) + x * load(skip + c); });
    }
    if (!space.gate) return;
    with_storage<T>(problem_.dtype, [&]<class Stored>() {
      read_row(row_in<Stored>(space.gate), problem_.value_dim, token_.out,
               [&](Vec<T> x, int c) { return load(token_.out + c) * (x * sigmoids_of<T>(x)); });
    });
  }

  // out += (q . u k) v
  void add_bonus() {
    const Gates& bonus = problem_.bonus;
    with_storage<T>(bonus.dtype, [&]<class Stored>() {
      read_row(bonus.rows.at<Stored>(0, head_), bonus.width, token_.key,
               [&](Vec<T> u, int c) { return u * load(token_.key + c); });
    });
    const T score = dot(token_.query, token_.key, problem_.key_dim);
    read_row(token_.value, problem_.value_dim, token_.out,
             [&](Vec<T> x, int c) { return load(token_.out + c) + x * score; });
  }

  // Turns v into write(v, S^T phi(k)), which takes a pass over the state of its own.
  template <class Write>
  void erase(const TokenSweep<T>& sweep, Write write) {
    alignas(kVectorBytes) T reader[kMaxDim];
    read_row(token_.key, problem_.key_dim, reader, [&](Vec<T> x, int c) {
      return problem_.log_decay ? x * (load(token_.high + c) + load(token_.low + c)) : x;
    });
    sweep.template run<0>(reader);
    read_row(token_.value, problem_.value_dim, token_.value,
             [&](Vec<T> x, int c) { return write(x, load(token_.out + c)); });
  }

  // (b, S^T a), which takes such a pass too.
  void load_second_write(const TokenSweep<T>& sweep) {
    alignas(kVectorBytes) T reader[kMaxDim];
    with_storage<T>(problem_.dtype, [&]<class Stored>() {
      const auto same = [](Vec<T> x, int) { return x; };
      read_row(row_in<Stored>(problem_.low_rank.a), problem_.key_dim, reader, same);
      read_row(row_in<Stored>(problem_.low_rank.b), problem_.key_dim, token_.second_key, same);
    });
    sweep.template run<0>(reader);
    std::memcpy(token_.second_value, token_.out,
                round_up(problem_.value_dim, kLanes<T>) * sizeof(T));
  }

  // Updates z, and returns the output's weight.
  T weigh(bool writes) {
    T* z = problem_.final.z.at<T>(row_, head_);
    T* updated = token_.out;
    read_row(z, problem_.key_dim, updated, [&](Vec<T> x, int c) {
      if (!writes) return x;
      if (!problem_.log_decay) return x + load(token_.key + c);
      return token_.decays_from(c)(x, load(token_.key + c));
    });
    if (writes) std::memcpy(z, updated, problem_.key_dim * sizeof(T));
    const T query_dot_z = dot(token_.query, updated, problem_.key_dim);
    save_denominator(problem_, batch_, head_, time_, query_dot_z);
    return output_weight<T>(problem_, query_dot_z);
  }

  const Problem& problem_;
  const bool starts_state_;
  std::int64_t batch_ = 0;  // the row of the tokens
  std::int64_t row_ = 0;    // of the states
  std::int64_t time_ = 0;
  int head_ = 0;
  TokenOperands<T> token_;  // on the stack, since a step allocates nothing
};

}  // namespace linattn::cpu::attention::LINATTN_ISA

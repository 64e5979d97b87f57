// RWKV-6 on kernels whose tokens read the state after they write it, for any back end.
//
// RWKV-6's token t + 1 reads the state as token t leaves it. So those kernels run on copies of the
// queries and of d(out) that are one token early, and their outputs and dq are moved back. What
// they leave out is added then:
//
//   out += scale (q . u k) v       for every token
//   out += scale q^T S             for a sequence's first token, with the initial state S
//
// A first token's output is stored before the kernels run, since in a step they overwrite S.
#pragma once

#include "attention/stepping.h"

namespace linattn::attention {

enum class ShiftPass : std::uint8_t { kBefore, kAfter };  // the kernels

// The scratch of a call with a bonus.
struct Shift {
  // Row t is for token t + 1. These are [B, heads, T, width], in the tokens' dtype.
  Rows query;
  Rows out;         // d(out) in a backward call
  Rows query_grad;  // only in a backward call

  Rows bonus_grads;  // each segment's share, [segments, heads, K] in the state dtype; starts at 0

  static constexpr std::int64_t kSegment = 32;  // tokens

  LINATTN_INLINE static Split split(const Problem& problem) {
    return {kSegment, static_cast<int>(ceil_div(problem.key_length, kSegment))};
  }

  LINATTN_INLINE static std::int64_t segments(const Problem& problem) {
    return problem.key_length == 0 ? 0 : split(problem).slots(problem.key_sequences());
  }

  // The call that the kernels run between the two passes. An ignored token's row holds the next
  // token's query, so it reads the state.
  Problem shifted(Problem problem) const {
    problem.bonus = {};
    problem.ignores_queries = false;
    problem.query = query;
    (problem.backward ? problem.grad.out : problem.out) = out;
    problem.grad.query = query_grad;
    return problem;
  }
};

// One segment's part of both passes. A Team works on a row together: the lanes of a vector on the
// CPU, and a warp on a GPU.
//
//   Team::for_each(width, visit)    calls visit(columns) for each piece of a row
//   columns.load(dtype, row)        gives those columns as Team::Lanes; columns.store() writes them
//   Team::sum(lanes)                adds up all lanes
//   Team::store_one(dtype, row, c, x)
template <class T, class Team>
class ShiftSegment {
 public:
  LINATTN_INLINE ShiftSegment(const Problem& problem, const Shift& shift, std::int64_t slot)
      : problem_(problem),
        shift_(shift),
        slot_(slot),
        segment_(chunked_part(problem, Shift::split(problem).locate(problem.key_sequences(), slot),
                              Shift::kSegment)),
        sequence_(positions_of(problem, segment_.sequence)) {}

  // Takes the heads from `first_head` up to `end_head`.
  LINATTN_INLINE void run(ShiftPass pass, int first_head, int end_head) {
    for (token_ = segment_.tokens.begin; token_ < segment_.tokens.end; ++token_) {
      for (head_ = first_head; head_ < end_head; ++head_) {
        if (pass == ShiftPass::kBefore) take_next_token();
        if (pass != (is_first() && !problem_.backward ? ShiftPass::kBefore : ShiftPass::kAfter))
          continue;
        if (problem_.mask.ignores(segment_.batch, token_)) {
          problem_.backward ? copy(nullptr, row(problem_.grad.query), problem_.key_dim)
                            : copy(nullptr, row(problem_.out), problem_.value_dim);
        } else {
          problem_.backward ? finish_gradients() : finish_output();
        }
      }
    }
  }

 private:
  using Lanes = typename Team::Lanes;
  using Columns = typename Team::Columns;

  // Rows::at() without its division, since a tensor here has every head or a single one.
  LINATTN_INLINE std::byte* at(const Rows& rows, std::int64_t batch, std::int64_t index) const {
    return rows.at(batch, 0, index) + (rows.sharing == 1 ? head_ : 0) * rows.head_stride;
  }
  LINATTN_INLINE std::byte* row(const Rows& rows, int later = 0) const {
    return at(rows, segment_.batch, token_ + later);
  }
  LINATTN_INLINE std::byte* state_row(const Rows& kv, int k) const {
    return at(kv, segment_.sequence, k);
  }
  LINATTN_INLINE DType state_type() const { return state_dtype(problem_.dtype); }

  // A null row is zeros.
  LINATTN_INLINE Lanes load(Columns columns, const std::byte* from) const {
    return from == nullptr ? Lanes{} : columns.load(problem_.dtype, from);
  }
  LINATTN_INLINE Lanes load_bonus(Columns columns) const {
    return columns.load(problem_.bonus.dtype, at(problem_.bonus.rows, 0, 0));
  }
  LINATTN_INLINE Lanes load_initial(Columns columns, std::int64_t state, int index) const {
    return columns.load(problem_.has_half_pool() ? problem_.pool_dtype : state_type(),
                        at(problem_.initial.kv, state, index));
  }
  LINATTN_INLINE T channel(const Rows& tokens, int c) const {
    return Gates{{}, problem_.dtype}.read<T>(row(tokens), c);
  }

  LINATTN_INLINE void copy(const std::byte* from, std::byte* to, int width) const {
    Team::for_each(width,
                   [&](Columns c) LINATTN_LAMBDA { c.store(problem_.dtype, to, load(c, from)); });
  }

  // scale * the sum of term(columns) over a row
  template <class Term>
  LINATTN_INLINE T scaled_sum(int width, Term term) const {
    Lanes sum{};
    Team::for_each(width, [&](Columns c) LINATTN_LAMBDA { sum += term(c); });
    return T(problem_.scale) * Team::sum(sum);
  }

  // scale (q . u k)
  LINATTN_INLINE T own_score() const {
    const std::byte* query = row(problem_.query);
    const std::byte* key = row(problem_.key);
    return scaled_sum(problem_.key_dim, [&](Columns c) LINATTN_LAMBDA {
      return load(c, query) * load_bonus(c) * load(c, key);
    });
  }

  LINATTN_INLINE bool is_first() const { return token_ == sequence_.begin; }

  LINATTN_INLINE void take_next_token() const {
    const bool reads =
        token_ + 1 < sequence_.end && !problem_.mask.ignores(segment_.batch, token_ + 1);
    copy(reads ? row(problem_.query, 1) : nullptr, row(shift_.query), problem_.key_dim);
    if (!problem_.backward) return;
    copy(reads ? row(problem_.grad.out, 1) : nullptr, row(shift_.out), problem_.value_dim);
  }

  LINATTN_INLINE void finish_output() const {
    const T score = own_score();
    const std::byte* value = row(problem_.value);
    const std::byte* shifted = is_first() ? nullptr : row(shift_.out, -1);
    const std::int64_t state =
        is_first() && problem_.initial.kv ? initial_row(problem_, segment_.sequence) : kNoRow;
    if (state != kNoRow && problem_.values_first) return read_values_first(state, score);
    const int state_rows = state == kNoRow ? 0 : problem_.key_dim;
    std::byte* out = row(problem_.out);
    Team::for_each(problem_.value_dim, [&](Columns c) LINATTN_LAMBDA {
      Lanes read{};
      for (int k = 0; k < state_rows; ++k)
        read += load_initial(c, state, k) * channel(problem_.query, k);
      c.store(problem_.dtype, out,
              read * T(problem_.scale) + load(c, shifted) + load(c, value) * score);
    });
  }

  // Stores a first token's output, from a pool that has V before K.
  LINATTN_INLINE void read_values_first(std::int64_t state, T score) const {
    const std::byte* query = row(problem_.query);
    for (int v = 0; v < problem_.value_dim; ++v) {
      const T read = scaled_sum(problem_.key_dim, [&](Columns c) LINATTN_LAMBDA {
        return load(c, query) * load_initial(c, state, v);
      });
      Team::store_one(problem_.dtype, row(problem_.out), v,
                      read + channel(problem_.value, v) * score);
    }
  }

  LINATTN_INLINE void finish_gradients() const {
    const Gradients& grad = problem_.grad;
    const std::byte* query = row(problem_.query);
    const std::byte* key = row(problem_.key);
    const std::byte* value = row(problem_.value);
    const std::byte* out_grad = row(grad.out);
    const T score = own_score();
    const T score_grad = scaled_sum(problem_.value_dim, [&](Columns c) LINATTN_LAMBDA {
      return load(c, out_grad) * load(c, value);
    });

    std::byte* value_grad = row(grad.value);
    Team::for_each(problem_.value_dim, [&](Columns c) LINATTN_LAMBDA {
      add(c, problem_.dtype, value_grad, load(c, out_grad) * score);
    });

    const std::byte* through_state = is_first() ? read_initial_state() : row(shift_.query_grad, -1);
    std::byte* query_grad = row(grad.query);
    std::byte* key_grad = row(grad.key);
    std::byte* bonus_grad = at(shift_.bonus_grads, slot_, 0);
    Team::for_each(problem_.key_dim, [&](Columns c) LINATTN_LAMBDA {
      const Lanes q = load(c, query) * score_grad;
      const Lanes k = load(c, key);
      const Lanes u = load_bonus(c);
      c.store(problem_.dtype, query_grad, load(c, through_state) + u * k * score_grad);
      add(c, problem_.dtype, key_grad, q * u);
      add(c, state_type(), bonus_grad, q * k);
    });
  }

  // The gradients of scale q^T S: adds S's, and stores q's in the row that it returns. That is null
  // without an initial state.
  LINATTN_INLINE const std::byte* read_initial_state() const {
    if (!problem_.initial.kv) return nullptr;
    const std::byte* out_grad = row(problem_.grad.out);
    std::byte* query_grad = row(problem_.grad.query);
    for (int k = 0; k < problem_.key_dim; ++k) {
      const T query = T(problem_.scale) * channel(problem_.query, k);
      const std::byte* state = state_row(problem_.initial.kv, k);
      std::byte* state_grad = state_row(problem_.grad.initial.kv, k);
      const T sum = scaled_sum(problem_.value_dim, [&](Columns c) LINATTN_LAMBDA {
        const Lanes grads = load(c, out_grad);
        add(c, state_type(), state_grad, grads * query);
        return grads * c.load(state_type(), state);
      });
      Team::store_one(problem_.dtype, query_grad, k, sum);
    }
    return query_grad;
  }

  LINATTN_INLINE static void add(Columns columns, DType dtype, std::byte* to, Lanes x) {
    columns.store(dtype, to, columns.load(dtype, to) + x);
  }

  const Problem& problem_;
  const Shift& shift_;
  const std::int64_t slot_;
  const Segment segment_;
  const Range sequence_;  // its tokens
  std::int64_t token_ = 0;
  int head_ = 0;
};

}  // namespace linattn::attention

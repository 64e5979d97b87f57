// RWKV-4: a weighted mean of the values. Its numerator and denominator are two planes of the scan,
//
//   N <- exp(w) N + exp(k) v       D <- exp(w) D + exp(k)
//   y = (N + exp(k + u) v) / (D + exp(k + u)), from the state before the token.
//
// The state is n = N exp(-m), d = D exp(-m) and m <- max(m + w, k), so no exp sees a large number.
// Rounding m + w would cost 3e-5 a token when m is near 1000, so within a call m is the sum of two
// numbers. While an earlier key sets m, n and d are then not multiplied at all.
#pragma once

#include "scan/column.h"

namespace linattn::scan {

template <class Column>
struct Rwkv4 : Algebra<Column> {
  using Base = Algebra<Column>;
  using typename Base::Chunk, typename Base::Decay, typename Base::Lanes, typename Base::T;

  // The caller's state has the planes up to kM, and a carried one kRemainder too.
  //
  // A gradient holds those of n and d for a fixed m, and that m. The final m is a result too. What
  // its gradient has beyond scaling n and d goes to the key that set it, and to w for each token
  // since. kPasses is 0 once such a key has been met, and kSpare has room for a caller's state.
  enum Plane : std::uint8_t { kN, kD, kM, kRemainder, kGradM, kPasses, kSpare };

  static constexpr bool kConvertsStates = true;
  static constexpr bool kGradientNeedsStates = true;
  static constexpr int kCellPlanes = 4;
  static constexpr int kGradientCellPlanes = 6;

  LINATTN_COLUMN static T empty_state(int plane) { return plane == kM ? -kInfinity<T> : 0; }
  LINATTN_COLUMN static T empty_gradient(int plane) {
    return plane == kM ? kInfinity<T> : static_cast<T>(plane == kPasses);
  }

  // The elapsed time is the number of tokens.
  LINATTN_COLUMN static Lanes rate(const Column& column, int /*cell*/) { return column.rate(0); }

  template <bool kStores>
  LINATTN_COLUMN static Lanes forward(const Column& column, Tile<T> tile) {
    Chunk k, v, y;
    column.load({kGate, kX}, k, v);
    bound_keys(column, k);
    const Lanes w = column.rate(0);
    const Lanes u = column.bias();
    const State start = get_state(column, tile);
    State state = start;
    State own{Lanes{}, Lanes{}, state.m};
    Lanes log_decay{};
    T elapsed = 0;
    column.each([&](int i) LINATTN_LAMBDA {
      const Past past(state, k[i]);
      if constexpr (kStores) y[i] = Mean(past, v[i], u).y;
      const Merge token(past.lead + w);
      own = advance(column.kept(i), token, own, w, k[i], v[i]);
      state = advance(column.kept(i), token, state, w, k[i], v[i]);
      log_decay += column.kept(i) ? token.log_decay : Lanes{};
      elapsed += column.kept(i) ? 1 : 0;
    });
    const Decay decay = Column::decay(log_decay);
    set_state(column, tile, {decay(start.n, own.n), decay(start.d, own.d), state.m});
    if constexpr (kStores) column.store(kOut, y);
    return Base::all(elapsed);
  }

  template <bool kStores>
  LINATTN_COLUMN static void backward(const Column& column, Tile<T> checkpoint, Tile<T> gradient,
                                      Tile<T> weight_grads) {
    Chunk k, v, dy, dk, dv;
    column.load({kGate, kX, kGradOut}, k, v, dy);
    bound_keys(column, k);
    const Lanes w = column.rate(0);
    const Lanes u = column.bias();
    Past before[Column::kChunk];
    State state = get_state(column, checkpoint);
    column.each([&](int i) LINATTN_LAMBDA {
      before[i] = Past(state, k[i]);
      state = advance(column.kept(i), Merge(before[i].lead + w), state, w, k[i], v[i]);
    });

    // The final state, or the one that starts the next segment, has an m of its own.
    const State later = get_state(column, gradient);
    Lanes log_decay = Base::at_most(state.m.above(later.m), kLargestRescale);
    const Lanes rescale = Column::exp(log_decay);
    Lanes dn = rescale * later.n;
    Lanes dd = rescale * later.d;
    Lanes own_dn{};
    Lanes own_dd{};
    const Lanes dm = column.get(gradient, kGradM);
    Lanes passes = Base::all(1);
    Lanes dw{};
    Lanes du{};
    column.each_reversed([&](int i) LINATTN_LAMBDA {
      const Past& past = before[i];
      const Mean mean(past, v[i], u);
      const Merge token(past.lead + w);
      const Lanes d_bonus = dy[i] * mean.own * mean.past * (v[i] * past.d - past.n);
      const Lanes still_passes = token.lead > 0 ? passes : Lanes{};
      dv[i] = dy[i] * mean.own + token.weight * dn;
      dk[i] = d_bonus + token.weight * (dn * v[i] + dd) + dm * (passes - still_passes);
      if (!column.kept(i)) return;
      du += d_bonus;
      dw += token.decay * (dn * past.n + dd * past.d) + dm * still_passes;
      const Lanes read = dy[i] * mean.past;
      dn = token.decay * dn + read;
      dd = token.decay * dd - read * mean.y;
      own_dn = token.decay * own_dn + read;
      own_dd = token.decay * own_dd - read * mean.y;
      passes = still_passes;
      log_decay += token.log_decay;
    });
    const Decay decay = Column::decay(log_decay);
    set_state(column, gradient,
              {decay(later.n, own_dn), decay(later.d, own_dd), get_state(column, checkpoint).m});
    column.set(gradient, kGradM, dm * passes);
    column.set(gradient, kPasses, column.get(gradient, kPasses) * passes);
    if constexpr (kStores) {
      column.store(kGradX, dv);
      column.store(kGradGate, dk);
      Base::add(column, weight_grads, kRatePlanes, dw);
      Base::add(column, weight_grads, kBiasPlane, du);
    }
  }

  // Takes a state across a segment.
  LINATTN_COLUMN static void join(Lanes (&state)[kCellPlanes], const Lanes (&summary)[kCellPlanes],
                                  Lanes elapsed, Lanes w) {
    const Exponent fallen = exponent_of(state).after(elapsed, w);
    const Merge merge(fallen.above(exponent_of(summary)));
    const Exponent m = merge.larger(fallen, exponent_of(summary));
    const Decay decay = Column::decay(merge.log_decay);
    state[kN] = elapsed > 0 ? decay(state[kN], merge.weight * summary[kN]) : state[kN];
    state[kD] = elapsed > 0 ? decay(state[kD], merge.weight * summary[kD]) : state[kD];
    state[kM] = elapsed > 0 ? m.rounded : state[kM];
    state[kRemainder] = elapsed > 0 ? m.remainder : state[kRemainder];
  }

  // Takes a gradient back across a segment.
  LINATTN_COLUMN static void join(Lanes (&later)[kGradientCellPlanes],
                                  const Lanes (&summary)[kGradientCellPlanes], Lanes elapsed,
                                  Lanes w) {
    const Lanes log_decay = exponent_of(summary).after(elapsed, w).above(exponent_of(later));
    const Decay decay = Column::decay(Base::at_most(log_decay, kLargestRescale));
    later[kN] = elapsed > 0 ? decay(later[kN], summary[kN]) : later[kN];
    later[kD] = elapsed > 0 ? decay(later[kD], summary[kD]) : later[kD];
    later[kM] = elapsed > 0 ? summary[kM] : later[kM];
    later[kRemainder] = elapsed > 0 ? summary[kRemainder] : later[kRemainder];
    later[kGradM] *= summary[kPasses];
  }

  // Makes a carried state the caller's, in `to`, to be stored as `dtype`.
  LINATTN_COLUMN static void export_state(const Column& column, Tile<T> from, Tile<T> to,
                                          DType dtype) {
    State state = settled(get_state(column, from));
    if constexpr (sizeof(T) == 4) {
      if (size_of(dtype) == 2) state = for_half_precision(state, dtype);
    }
    column.set(to, kN, state.n);
    column.set(to, kD, state.d);
    column.set(to, kM, state.m.rounded);
  }

  // Makes a carried state the one that another call would continue from.
  LINATTN_COLUMN static void settle(const Column& column, Tile<T> tile) {
    set_state(column, tile, settled(get_state(column, tile)));
  }

  // From the caller's gradient of (n, d, m), with that state in kSpare.
  LINATTN_COLUMN static void import_gradient(const Column& column, Tile<T> gradient) {
    column.set(gradient, kGradM, column.get(gradient, kM) - through_scale(column, gradient));
    column.set(gradient, kM, column.get(gradient, kSpare + kM));
  }

  // And back.
  LINATTN_COLUMN static void export_gradient(const Column& column, Tile<T> gradient) {
    column.set(gradient, kM, column.get(gradient, kGradM) + through_scale(column, gradient));
  }

 private:
  static constexpr T kLargestRescale = 30;  // the log of a factor between two forms of one state

  // m = rounded + remainder
  struct Exponent {
    Lanes rounded, remainder;

    // m - other. The large parts are subtracted first, which is exact if they are close.
    LINATTN_COLUMN Lanes above(const Exponent& other) const {
      return (rounded - other.rounded) + (remainder - other.remainder);
    }

    LINATTN_COLUMN Exponent plus(Lanes fall) const {
      const Lanes sum = rounded + (fall + remainder);
      return {sum, ((rounded - sum) + fall) + remainder};
    }

    // m + tokens w. The product of the upper halves is exact, and the rest is too small to matter.
    LINATTN_COLUMN Exponent after(Lanes tokens, Lanes w) const {
      const Lanes most = upper_half(tokens);
      const Lanes rest = most * (w - upper_half(w)) + (tokens - most) * w;
      const Exponent sum = plus(most * upper_half(w)).plus(rest);
      const auto is_finite = sum.remainder * 0 == 0;
      return {is_finite ? sum.rounded : rounded + tokens * w, is_finite ? sum.remainder : Lanes{}};
    }

    // x rounded to half of its digits. The products are exact, so fusing them changes nothing.
    LINATTN_COLUMN static Lanes upper_half(Lanes x) {
      constexpr T kShift = sizeof(T) == 4 ? 1 << 13 : 1 << 28;
      return (x * kShift + x) - x * kShift;
    }
  };

  struct State {
    Lanes n, d;
    Exponent m;
  };

  // The state before a token. `lead` is how far its m is above the token's key.
  struct Past {
    Lanes n, d, lead;

    Past() = default;
    LINATTN_COLUMN Past(const State& state, Lanes k)
        : n(state.n), d(state.d), lead(state.m.above({k, Lanes{}})) {}
  };

  // The factors that bring two sums to the larger of their exponents: `decay` for the earlier sum,
  // whose exponent is `lead` above the other's, and `weight` for the later.
  struct Merge {
    Lanes lead, log_decay, decay, weight;

    LINATTN_COLUMN explicit Merge(Lanes earlier_lead)
        : lead(earlier_lead), log_decay(lead > 0 ? Lanes{} : lead) {
      const Lanes smaller = Column::exp(-Base::absolute(lead));
      decay = lead > 0 ? Base::all(1) : smaller;
      weight = lead > 0 ? smaller : Base::all(1);
    }

    LINATTN_COLUMN Exponent larger(const Exponent& earlier, const Exponent& later) const {
      return {lead > 0 ? earlier.rounded : later.rounded,
              lead > 0 ? earlier.remainder : later.remainder};
    }
  };

  // y = past n + own v
  struct Mean {
    Lanes past, own, y;

    LINATTN_COLUMN Mean(const Past& state, Lanes v, Lanes u) {
      const Merge merge(state.lead - u);
      const Lanes scale = Column::reciprocal(merge.decay * state.d + merge.weight);
      past = merge.decay * scale;
      own = merge.weight * scale;
      y = past * state.n + own * v;
    }
  };

  // The state after a token, or the same state if the token is not kept.
  LINATTN_COLUMN static State advance(bool kept, const Merge& token, const State& state, Lanes w,
                                      Lanes k, Lanes v) {
    const Exponent m = token.larger(state.m.plus(w), {k, Lanes{}});
    return {kept ? token.decay * state.n + token.weight * v : state.n,
            kept ? token.decay * state.d + token.weight : state.d,
            {kept ? m.rounded : state.m.rounded, kept ? m.remainder : state.m.remainder}};
  }

  // The state without a remainder: n and d are multiplied by exp of it.
  //
  // Over many steps those factors could take d out of range, so m moves to bring a far d back. In
  // float32, an m beyond 2^28 may be too coarse for that. d then stays in range by dropping the
  // remainder, which is less than half a unit in m's last place.
  LINATTN_COLUMN static State settled(const State& state) {
    constexpr T kMove = 9;
    const auto is_small = state.d < T(1e-4);
    const auto is_large = state.d > T(1e8);
    const Lanes move = is_small ? Base::all(-kMove) : (is_large ? Base::all(kMove) : Lanes{});
    const Lanes m = state.m.rounded + (state.m.remainder + move);
    const Lanes exact = state.m.above({m, Lanes{}});
    const Lanes log = Base::at_most(Base::at_least(exact, -kLargestRescale), kLargestRescale);
    const Decay factor = Column::decay(log * move > 0 ? Lanes{} : log);
    const auto is_done = state.m.remainder == 0;  // as after no token at all
    return {is_done ? state.n : factor(state.n, Lanes{}),
            is_done ? state.d : factor(state.d, Lanes{}),
            {is_done ? state.m.rounded : m, Lanes{}}};
  }

  // The same state with an m that `dtype` holds exactly: n and d take up its rounding. A d that is
  // far from 1 first moves m, so that n and d stay in float16's range. An m so large that its
  // rounding would take them out of range leaves them alone.
  LINATTN_COLUMN static State for_half_precision(const State& state, DType dtype) {
    const Lanes move = Column::binary_exponent(state.d) * T(0.693147);
    const auto is_far = (state.d > 0 && state.d < T(0x1p-4)) || state.d > T(0x1p10);
    const Lanes m = Column::rounded(dtype, state.m.rounded + (is_far ? move : Lanes{}));
    const Lanes log = state.m.rounded - m;
    const T limit = dtype == DType::kFloat16 ? 20 : 2 * kLargestRescale;
    const Lanes factor = Column::exp(Base::absolute(log) < limit ? log : Lanes{});
    return {state.n * factor, state.d * factor, {m, Lanes{}}};
  }

  LINATTN_COLUMN static void bound_keys(const Column& column, Chunk& k) {
    column.each([&](int i) LINATTN_LAMBDA { k[i] = Base::at_least(k[i], kVeryLow<T>); });
  }

  LINATTN_COLUMN static Exponent exponent_of(const Lanes* planes) {
    return {planes[kM], planes[kRemainder]};
  }

  LINATTN_COLUMN static State get_state(const Column& column, Tile<T> tile) {
    return {column.get(tile, kN),
            column.get(tile, kD),
            {column.get(tile, kM), column.get(tile, kRemainder)}};
  }

  LINATTN_COLUMN static void set_state(const Column& column, Tile<T> tile, const State& state) {
    column.set(tile, kN, state.n);
    column.set(tile, kD, state.d);
    column.set(tile, kM, state.m.rounded);
    column.set(tile, kRemainder, state.m.remainder);
  }

  LINATTN_COLUMN static Lanes through_scale(const Column& column, Tile<T> gradient) {
    return column.get(gradient, kN) * column.get(gradient, kSpare + kN) +
           column.get(gradient, kD) * column.get(gradient, kSpare + kD);
  }
};

}  // namespace linattn::scan

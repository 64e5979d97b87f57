// RWKV-4: a weighted mean of the values. Its numerator and denominator are two planes of the scan,
//
//   N <- exp(w) N + exp(k) v       D <- exp(w) D + exp(k)
//   y = (N + exp(k + u) v) / (D + exp(k + u)), from the state before the token.
//
// The state is n = N exp(-m), d = D exp(-m) and m <- max(m + w, k), so no exp sees a large number.
// Exponents are subtracted before w or u is added. So n and d make up for the rounding of m, which
// near 1000 would otherwise cost 3e-5 a token.
#pragma once

#include "scan/column.h"

namespace linattn::scan {

template <class Column>
struct Rwkv4 : Algebra<Column> {
  using Base = Algebra<Column>;
  using typename Base::Chunk, typename Base::Decay, typename Base::Lanes, typename Base::T;

  // A gradient holds those of n and d for a fixed m, and that m. The final m is a result too. What
  // its gradient has beyond scaling n and d goes to the key that set it, and to w for each token
  // since. kPasses is 0 once such a key has been met, and kSpare has room for a state.
  enum Plane : std::uint8_t { kN, kD, kM, kGradM, kPasses, kSpare };

  static constexpr bool kGradientNeedsStates = true;
  static constexpr int kCellPlanes = 3;
  static constexpr int kGradientCellPlanes = 5;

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
    State state = get_state(column, tile);
    Lanes carried[] = {state.n, state.d, state.m};
    State own{{}, {}, state.m};
    T elapsed = 0;
    column.each([&](int i) LINATTN_LAMBDA {
      if constexpr (kStores) y[i] = Mean(state, k[i], v[i], u).y;
      const Token token(state.m, w, k[i]);
      state = token.advance(column.kept(i), state, v[i]);
      own = token.advance(column.kept(i), own, v[i]);
      elapsed += column.kept(i) ? 1 : 0;
    });
    join(carried, {own.n, own.d, own.m}, Base::all(elapsed), w);
    Column::template repeat<kCellPlanes>([&](int p)
                                             LINATTN_LAMBDA { column.set(tile, p, carried[p]); });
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
    State before[Column::kChunk];
    State state = get_state(column, checkpoint);
    column.each([&](int i) LINATTN_LAMBDA {
      before[i] = state;
      state = Token(state.m, w, k[i]).advance(column.kept(i), state, v[i]);
    });

    // The two ways to reach m may have rounded it differently.
    const Lanes rescale = Column::exp(state.m - column.get(gradient, kM));
    Lanes dn = rescale * column.get(gradient, kN);
    Lanes dd = rescale * column.get(gradient, kD);
    Lanes own_dn{};
    Lanes own_dd{};
    T elapsed = 0;
    const Lanes dm = column.get(gradient, kGradM);
    Lanes passes = Base::all(1);
    Lanes dw{};
    Lanes du{};
    column.each_reversed([&](int i) LINATTN_LAMBDA {
      const State& past = before[i];
      const Mean mean(past, k[i], v[i], u);
      const Token token(past.m, w, k[i]);
      const Lanes d_bonus = dy[i] * mean.own * mean.past * (v[i] * past.d - past.n);
      const Lanes still_passes = token.m > k[i] ? passes : Lanes{};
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
      elapsed += 1;
    });
    const Lanes m = column.get(checkpoint, kM);
    const Decay decay = Column::decay((m - column.get(gradient, kM)) + elapsed * w);
    column.set(gradient, kN, decay(column.get(gradient, kN), own_dn));
    column.set(gradient, kD, decay(column.get(gradient, kD), own_dd));
    column.set(gradient, kM, m);
    column.set(gradient, kGradM, dm * passes);
    column.set(gradient, kPasses, column.get(gradient, kPasses) * passes);
    if constexpr (kStores) {
      column.store(kGradX, dv);
      column.store(kGradGate, dk);
      Base::add(column, weight_grads, kRatePlanes, dw);
      Base::add(column, weight_grads, kBiasPlane, du);
    }
  }

  // Takes a state across a chunk or a segment.
  LINATTN_COLUMN static void join(Lanes (&state)[kCellPlanes], const Lanes (&summary)[kCellPlanes],
                                  Lanes elapsed, Lanes w) {
    const Merge merge(state[kM], elapsed * w, summary[kM]);
    const Decay decay = Column::decay(merge.log_decay);
    state[kN] = elapsed > 0 ? decay(state[kN], merge.weight * summary[kN]) : state[kN];
    state[kD] = elapsed > 0 ? decay(state[kD], merge.weight * summary[kD]) : state[kD];
    state[kM] = elapsed > 0 ? merge.m : state[kM];
  }

  // Takes a gradient back across a segment.
  LINATTN_COLUMN static void join(Lanes (&later)[kGradientCellPlanes],
                                  const Lanes (&summary)[kGradientCellPlanes], Lanes elapsed,
                                  Lanes w) {
    const Decay decay = Column::decay((summary[kM] - later[kM]) + elapsed * w);
    later[kN] = elapsed > 0 ? decay(later[kN], summary[kN]) : later[kN];
    later[kD] = elapsed > 0 ? decay(later[kD], summary[kD]) : later[kD];
    later[kM] = elapsed > 0 ? summary[kM] : later[kM];
    later[kGradM] *= summary[kPasses];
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
  struct State {
    Lanes n, d, m;
  };

  // The factors of two sums whose exponents are earlier + fall and later, and their new one.
  struct Merge {
    Lanes m, log_decay, weight;

    LINATTN_COLUMN Merge(Lanes earlier, Lanes fall, Lanes later)
        : m(earlier + fall > later ? earlier + fall : later),
          log_decay((earlier - m) + fall),
          weight(Column::exp(later - m)) {}
  };

  struct Token : Merge {
    Lanes decay;

    LINATTN_COLUMN Token(Lanes earlier, Lanes w, Lanes k)
        : Merge(earlier, w, k), decay(Column::exp(this->log_decay)) {}

    LINATTN_COLUMN State advance(bool kept, const State& state, Lanes v) const {
      return {kept ? decay * state.n + this->weight * v : state.n,
              kept ? decay * state.d + this->weight : state.d, kept ? this->m : state.m};
    }
  };

  // y = past n + own v
  struct Mean {
    Lanes past, own, y;

    LINATTN_COLUMN Mean(const State& state, Lanes k, Lanes v, Lanes u) {
      const Lanes lead = (k - state.m) + u;
      const Lanes lesser_weight = Column::exp(-Base::absolute(lead));
      const Lanes past_weight = lead > 0 ? lesser_weight : Base::all(1);
      const Lanes own_weight = lead > 0 ? Base::all(1) : lesser_weight;
      const Lanes scale = Column::reciprocal(past_weight * state.d + own_weight);
      past = past_weight * scale;
      own = own_weight * scale;
      y = past * state.n + own * v;
    }
  };

  LINATTN_COLUMN static void bound_keys(const Column& column, Chunk& k) {
    column.each([&](int i) LINATTN_LAMBDA { k[i] = Base::at_least(k[i], kVeryLow<T>); });
  }

  LINATTN_COLUMN static State get_state(const Column& column, Tile<T> tile) {
    return {column.get(tile, kN), column.get(tile, kD), column.get(tile, kM)};
  }

  LINATTN_COLUMN static Lanes through_scale(const Column& column, Tile<T> gradient) {
    const State state = get_state(column, gradient.from(kSpare));
    return column.get(gradient, kN) * state.n + column.get(gradient, kD) * state.d;
  }
};

}  // namespace linattn::scan

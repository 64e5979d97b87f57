// Mamba-1. For plane s of a channel, with the step size delta = clamp(softplus(dt + dt_bias)),
//
//   h_s <- exp(delta A_s) h_s + delta x B_s        y = (sum_s C_s h_s + D x) silu(z)
//
// A chunk takes one plane at a time, so it holds no more for a large S than for a small one.
#pragma once

#include "base/silu.h"
#include "scan/column.h"

namespace linattn::scan {

template <class Column>
struct Selective : Linear<Column> {
  using Base = Linear<Column>;
  using typename Base::Chunk, typename Base::Lanes, typename Base::T;

  // The elapsed time is the sum of delta.
  LINATTN_COLUMN static Lanes rate(const Column& column, int plane) {
    return Base::at_least(column.rate(plane), kVeryLow<T>);
  }

  template <bool kStores>
  LINATTN_COLUMN static Lanes forward(const Column& column, Tile<T> state) {
    Chunk x, delta, input, y;
    column.load({kX, kGate}, x, delta);
    const Lanes elapsed = to_step_sizes(column, delta);
    const Lanes skip = column.skip();
    column.each([&](int i) LINATTN_LAMBDA {
      input[i] = delta[i] * x[i];
      y[i] = skip * x[i];
    });
    if (column.has_one_token()) {
      each_plane(column, state, [&](int s, Lanes a, Lanes start) LINATTN_LAMBDA {
        const Lanes h = Column::decay(elapsed * a)(start, input[0] * column.basis(kB, s)[0]);
        if constexpr (kStores) y[0] += h * column.basis(kC, s)[0];
        column.set(state, s, h);
      });
    } else {
      each_plane(column, state, [&](int s, Lanes a, Lanes start) LINATTN_LAMBDA {
        const Lanes own = advance<kStores>(column, s, a, start, delta, input, y);
        column.set(state, s, Column::decay(elapsed * a)(start, own));
      });
    }
    if constexpr (kStores) {
      apply_gate(column, y);
      column.store(kOut, y);
    }
    return elapsed;
  }

  template <bool kStores>
  LINATTN_COLUMN static void backward(const Column& column, Tile<T> checkpoint, Tile<T> gradient,
                                      Tile<T> weight_grads) {
    Terms terms;
    column.load({kGate, kGradOut}, terms.delta, terms.dy);
    const Lanes elapsed = to_step_sizes(column, terms.delta);
    apply_gate(column, terms.dy);
    if constexpr (kStores) {
      Chunk x;
      column.load({kX}, x);
      column.each([&](int i) LINATTN_LAMBDA {
        terms.input[i] = terms.delta[i] * x[i];
        terms.y[i] = terms.d_input[i] = terms.d_delta[i] = Lanes{};
      });
    }
    const auto retreat = [&](int s, Lanes a, Lanes h) LINATTN_LAMBDA {
      const Lanes later = column.get(gradient, s);
      const Lanes own = kStores ? differentiate(column, s, a, h, later, terms, weight_grads)
                                : own_gradient(column, s, a, terms);
      column.set(gradient, s, Column::decay(elapsed * a)(later, own));
    };
    each_plane(column, kStores ? checkpoint : gradient, retreat);
    if constexpr (kStores) store_gradients(column, terms, weight_grads);
  }

 private:
  struct Terms {
    Chunk delta, input, dy;     // the input is delta x, and y is before the gate
    Chunk y, d_input, d_delta;  // sums over the planes; d_delta is through the decay alone
  };

  // step(s, A_s, the tile's plane s). A GPU loads those two while the plane before is at work.
  template <class Step>
  LINATTN_COLUMN static void each_plane(const Column& column, Tile<T> tile, Step step) {
    const int last = column.problem().planes - 1;
    Lanes next_rate = column.rate(0);
    Lanes next = column.get(tile, 0);
    for (int s = 0; s <= last; ++s) {
      const Lanes a = Base::at_least(next_rate, kVeryLow<T>);
      const Lanes value = next;
      next_rate = column.rate(lesser(s + 1, last));
      next = column.get(tile, lesser(s + 1, last));
      step(s, a, value);
    }
  }

  // From dt, in place. Gives their sum.
  LINATTN_COLUMN static Lanes to_step_sizes(const Column& column, Chunk& delta) {
    const Lanes bias = column.bias();
    column.each([&](int i) LINATTN_LAMBDA { delta[i] += bias; });
    if (column.problem().step_size.softplus) {
      Chunk tails;
      Base::tails_of(column, delta, tails);
      column.each([&](int i) LINATTN_LAMBDA { delta[i] = Base::softplus(delta[i], tails[i]); });
    }
    const StepSize step_size = column.problem().step_size;
    Lanes sum{};
    column.each([&](int i) LINATTN_LAMBDA {
      delta[i] = column.kept(i) ? step_size.limited<T>(delta[i]) : Lanes{};
      sum += delta[i];
    });
    return sum;
  }

  LINATTN_COLUMN static void apply_gate(const Column& column, Chunk& y) {
    if (!column.problem().tokens[kZ]) return;
    Chunk z, tails;
    column.load({kZ}, z);
    Base::tails_of(column, z, tails);
    column.each([&](int i) LINATTN_LAMBDA { y[i] *= z[i] * Base::sigmoid(z[i], tails[i]); });
  }

  // Takes plane s along the chunk from h, and adds it to y. Gives the part of the last h that comes
  // from the chunk's own tokens.
  template <bool kStores>
  LINATTN_COLUMN static Lanes advance(const Column& column, int s, Lanes a, Lanes h,
                                      const Chunk& delta, const Chunk& input, Chunk& y) {
    const auto b = column.basis(kB, s);
    const auto c = column.basis(kC, s);
    Chunk decay;
    column.exp(delta, a, decay);
    Lanes own{};
    column.each([&](int i) LINATTN_LAMBDA {
      const Lanes added = input[i] * b[i];
      own = decay[i] * own + added;
      h = decay[i] * h + added;
      if constexpr (kStores) y[i] += h * c[i];
    });
    return own;
  }

  // The part of plane s's gradient at the chunk's start that comes from the chunk's own tokens.
  LINATTN_COLUMN static Lanes own_gradient(const Column& column, int s, Lanes a,
                                           const Terms& terms) {
    const auto c = column.basis(kC, s);
    Chunk decay;
    column.exp(terms.delta, a, decay);
    Lanes own{};
    column.each_reversed([&](int i)
                             LINATTN_LAMBDA { own = decay[i] * (own + terms.dy[i] * c[i]); });
    return own;
  }

  // Gives the same, while it rebuilds the plane from h and goes back over it from dh.
  LINATTN_COLUMN static Lanes differentiate(const Column& column, int s, Lanes a, Lanes h, Lanes dh,
                                            Terms& terms, Tile<T> weight_grads) {
    const Lanes earlier_da = column.get(weight_grads, kRatePlanes + s);
    const auto b = column.basis(kB, s);
    const auto c = column.basis(kC, s);
    Chunk before, decay;
    column.exp(terms.delta, a, decay);
    column.each([&](int i) LINATTN_LAMBDA {
      before[i] = h;
      h = decay[i] * h + terms.input[i] * b[i];
      terms.y[i] += h * c[i];
      column.add_basis_grad(kC, s, i, terms.dy[i] * h);
    });
    Lanes da{};
    Lanes own{};
    column.each_reversed([&](int i) LINATTN_LAMBDA {
      own = decay[i] * (own + terms.dy[i] * c[i]);
      dh += terms.dy[i] * c[i];
      column.add_basis_grad(kB, s, i, dh * terms.input[i]);
      terms.d_input[i] += dh * b[i];
      dh *= decay[i];
      const Lanes d_log = dh * before[i];
      terms.d_delta[i] += d_log * a;
      da += d_log * terms.delta[i];
    });
    column.end_basis_grads(s);
    column.set(weight_grads, kRatePlanes + s, earlier_da + da);
    return own;
  }

  LINATTN_COLUMN static void store_gradients(const Column& column, const Terms& terms,
                                             Tile<T> weight_grads) {
    Chunk x, dx, d_delta;
    column.load({kX}, x);
    const Lanes skip = column.skip();
    Lanes d_skip{};
    column.each([&](int i) LINATTN_LAMBDA {
      dx[i] = terms.d_input[i] * terms.delta[i] + terms.dy[i] * skip;
      d_delta[i] = terms.d_delta[i] + terms.d_input[i] * x[i];
      d_skip += terms.dy[i] * x[i];
    });
    column.store(kGradX, dx);
    Base::add(column, weight_grads, kSkipPlane, d_skip);
    Base::add(column, weight_grads, kBiasPlane, store_dt_gradient(column, d_delta));
    if (!column.problem().tokens[kZ]) return;
    Chunk z, tails, d_out, dz;
    column.load({kZ, kGradOut}, z, d_out);
    Base::tails_of(column, z, tails);
    column.each([&](int i) LINATTN_LAMBDA {
      dz[i] =
          d_out[i] * (terms.y[i] + skip * x[i]) * silu_slope(z[i], Base::sigmoid(z[i], tails[i]));
    });
    column.store(kGradZ, dz);
  }

  // Gives its sum, which is the bias's.
  LINATTN_COLUMN static Lanes store_dt_gradient(const Column& column, const Chunk& d_delta) {
    const StepSize& step_size = column.problem().step_size;
    const auto passed = [&](int i, Lanes unclamped) LINATTN_LAMBDA {
      return column.kept(i) ? step_size.through_limits<T>(unclamped, d_delta[i]) : Lanes{};
    };
    Chunk dt, d_dt;
    column.load({kGate}, dt);
    const Lanes bias = column.bias();
    column.each([&](int i) LINATTN_LAMBDA { dt[i] += bias; });
    if (step_size.softplus) {
      Chunk tails;
      Base::tails_of(column, dt, tails);
      column.each([&](int i) LINATTN_LAMBDA {
        d_dt[i] = passed(i, Base::softplus(dt[i], tails[i])) * Base::sigmoid(dt[i], tails[i]);
      });
    } else {
      column.each([&](int i) LINATTN_LAMBDA { d_dt[i] = passed(i, dt[i]); });
    }
    column.store(kGradGate, d_dt);
    Lanes sum{};
    column.each([&](int i) LINATTN_LAMBDA { sum += d_dt[i]; });
    return sum;
  }
};

}  // namespace linattn::scan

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
  using typename Base::Chunk, typename Base::Decay, typename Base::Lanes, typename Base::T;

  // The elapsed time is the sum of delta.
  LINATTN_COLUMN static Lanes rate(const Column& column, int plane) {
    return Base::at_least(column.rate(plane), kVeryLow<T>);
  }

  template <bool kStores>
  LINATTN_COLUMN static Lanes forward(const Column& column, Tile<T> state) {
    Chunk x, delta, input, y;
    column.load(kX, x);
    load_step_sizes(column, delta);
    const Lanes skip = column.skip();
    Lanes elapsed{};
    column.each([&](int i) LINATTN_LAMBDA {
      input[i] = delta[i] * x[i];
      y[i] = skip * x[i];
      elapsed += delta[i];
    });
    for (int s = 0; s < column.problem().planes; ++s) {
      const Lanes a = rate(column, s);
      Lanes h = column.get(state, s);
      column.each([&](int i) LINATTN_LAMBDA {
        h = Column::decay(delta[i] * a)(h, input[i] * column.basis(kB, s, i));
        if constexpr (kStores) y[i] += h * column.basis(kC, s, i);
      });
      column.set(state, s, h);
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
    load_step_sizes(column, terms.delta);
    column.load(kGradOut, terms.dy);
    apply_gate(column, terms.dy);
    if constexpr (kStores) {
      Chunk x;
      column.load(kX, x);
      column.each([&](int i) LINATTN_LAMBDA {
        terms.input[i] = terms.delta[i] * x[i];
        terms.y[i] = terms.d_input[i] = terms.d_delta[i] = Lanes{};
      });
    }
    for (int s = 0; s < column.problem().planes; ++s) {
      const Lanes a = rate(column, s);
      Lanes dh = column.get(gradient, s);
      if constexpr (kStores) {
        const Lanes da = column.get(weight_grads, kRatePlanes + s);
        const Lanes h = column.get(checkpoint, s);
        column.set(weight_grads, kRatePlanes + s, da + differentiate(column, s, a, h, dh, terms));
      } else {
        column.each_reversed([&](int i) LINATTN_LAMBDA {
          dh = Base::pull_back(Column::decay(terms.delta[i] * a), dh,
                               terms.dy[i] * column.basis(kC, s, i));
        });
      }
      column.set(gradient, s, dh);
    }
    if constexpr (kStores) store_gradients(column, terms, weight_grads);
  }

 private:
  struct Terms {
    Chunk delta, input, dy;     // the input is delta x, and y is before the gate
    Chunk y, d_input, d_delta;  // sums over the planes; d_delta is through the decay alone
  };

  // Before the clamp.
  LINATTN_COLUMN static void load_free_step_sizes(const Column& column, Chunk& delta) {
    column.load(kGate, delta);
    const Lanes bias = column.bias();
    column.each([&](int i) LINATTN_LAMBDA { delta[i] += bias; });
    if (column.problem().step_size.softplus)
      column.each([&](int i) LINATTN_LAMBDA { delta[i] = Base::softplus(delta[i]); });
  }

  LINATTN_COLUMN static void load_step_sizes(const Column& column, Chunk& delta) {
    load_free_step_sizes(column, delta);
    const auto low = static_cast<T>(column.problem().step_size.low);
    const auto high = static_cast<T>(column.problem().step_size.high);
    column.each([&](int i) LINATTN_LAMBDA {
      delta[i] = column.kept(i) ? Base::at_most(Base::at_least(delta[i], low), high) : Lanes{};
    });
  }

  LINATTN_COLUMN static void apply_gate(const Column& column, Chunk& y) {
    if (!column.problem().tokens[kZ]) return;
    Chunk z;
    column.load(kZ, z);
    column.each([&](int i) LINATTN_LAMBDA { y[i] *= z[i] * Base::sigmoid(z[i]); });
  }

  // Rebuilds plane s from h, takes dh back to the chunk's start, and gives the gradient of A_s.
  LINATTN_COLUMN static Lanes differentiate(const Column& column, int s, Lanes a, Lanes h,
                                            Lanes& dh, Terms& terms) {
    Chunk before;
    Decay decay[Column::kChunk];
    column.each([&](int i) LINATTN_LAMBDA {
      decay[i] = Column::decay(terms.delta[i] * a);
      before[i] = h;
      h = decay[i](h, terms.input[i] * column.basis(kB, s, i));
      terms.y[i] += h * column.basis(kC, s, i);
      column.add_basis_grad(kC, s, i, terms.dy[i] * h);
    });
    Lanes da{};
    column.each_reversed([&](int i) LINATTN_LAMBDA {
      const Lanes own = terms.dy[i] * column.basis(kC, s, i);
      column.add_basis_grad(kB, s, i, (dh + own) * terms.input[i]);
      terms.d_input[i] += (dh + own) * column.basis(kB, s, i);
      dh = Base::pull_back(decay[i], dh, own);
      const Lanes d_log = dh * before[i];
      terms.d_delta[i] += d_log * a;
      da += d_log * terms.delta[i];
    });
    column.end_basis_grads(s);
    return da;
  }

  LINATTN_COLUMN static void store_gradients(const Column& column, const Terms& terms,
                                             Tile<T> weight_grads) {
    Chunk x, dx, d_delta;
    column.load(kX, x);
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
    Chunk z, d_out, dz;
    column.load(kZ, z);
    column.load(kGradOut, d_out);
    column.each([&](int i) LINATTN_LAMBDA {
      dz[i] = d_out[i] * (terms.y[i] + skip * x[i]) * silu_slope(z[i], Base::sigmoid(z[i]));
    });
    column.store(kGradZ, dz);
  }

  // Gives its sum, which is the bias's.
  LINATTN_COLUMN static Lanes store_dt_gradient(const Column& column, const Chunk& d_delta) {
    Chunk free, dt, d_dt;
    load_free_step_sizes(column, free);
    const auto low = static_cast<T>(column.problem().step_size.low);
    const auto high = static_cast<T>(column.problem().step_size.high);
    column.each([&](int i) LINATTN_LAMBDA {
      const Lanes passed = free[i] < low || free[i] > high ? Lanes{} : d_delta[i];
      d_dt[i] = column.kept(i) ? passed : Lanes{};
    });
    if (column.problem().step_size.softplus) {
      column.load(kGate, dt);
      const Lanes bias = column.bias();
      column.each([&](int i) LINATTN_LAMBDA { d_dt[i] *= Base::sigmoid(dt[i] + bias); });
    }
    column.store(kGradGate, d_dt);
    Lanes sum{};
    column.each([&](int i) LINATTN_LAMBDA { sum += d_dt[i]; });
    return sum;
  }
};

}  // namespace linattn::scan

// HGRN and RG-LRU: h <- exp(g) h + x, and the output is h.
#pragma once

#include "scan/column.h"

namespace linattn::scan {

template <class Column>
struct Gated : Linear<Column> {
  using Base = Linear<Column>;
  using typename Base::Chunk, typename Base::Lanes, typename Base::T;

  // The elapsed time is the sum of g.
  LINATTN_COLUMN static Lanes rate(const Column& /*column*/, int /*cell*/) { return Base::all(1); }

  template <bool kStores>
  LINATTN_COLUMN static Lanes forward(const Column& column, Tile<T> state) {
    Chunk x, g, decay, y;
    column.load({kX, kGate}, x, g);
    column.exp(g, Base::all(1), decay);
    const Lanes start = column.get(state, 0);
    Lanes h = start;
    Lanes own{};
    Lanes elapsed{};
    column.each([&](int i) LINATTN_LAMBDA {
      y[i] = h = decay[i] * h + x[i];
      own = decay[i] * own + x[i];
      elapsed += g[i];
    });
    column.set(state, 0, Column::decay(elapsed)(start, own));
    if constexpr (kStores) column.store(kOut, y);
    return elapsed;
  }

  template <bool kStores>
  LINATTN_COLUMN static void backward(const Column& column, Tile<T> checkpoint, Tile<T> gradient,
                                      Tile<T> /*weight_grads*/) {
    Chunk x, g, dy, decay, before, dx, dg;
    kStores ? column.load({kGate, kGradOut, kX}, g, dy, x) : column.load({kGate, kGradOut}, g, dy);
    column.exp(g, Base::all(1), decay);
    Lanes h = kStores ? column.get(checkpoint, 0) : Lanes{};
    Lanes elapsed{};
    column.each([&](int i) LINATTN_LAMBDA {
      before[i] = h;
      if constexpr (kStores) h = decay[i] * h + x[i];
      elapsed += g[i];
    });
    const Lanes later = column.get(gradient, 0);
    Lanes dh = later;
    Lanes own{};
    column.each_reversed([&](int i) LINATTN_LAMBDA {
      dx[i] = dh + dy[i];
      dh = decay[i] * dx[i];
      own = decay[i] * (own + dy[i]);
      dg[i] = dh * before[i];
    });
    column.set(gradient, 0, Column::decay(elapsed)(later, own));
    if constexpr (kStores) {
      column.store(kGradX, dx);
      column.store(kGradGate, dg);
    }
  }
};

}  // namespace linattn::scan

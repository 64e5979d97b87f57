// HGRN and RG-LRU: h <- exp(g) h + x, and the output is h.
#pragma once

#include "scan/column.h"

namespace linattn::scan {

template <class Column>
struct Gated : Linear<Column> {
  using Base = Linear<Column>;
  using typename Base::Chunk, typename Base::Decay, typename Base::Lanes, typename Base::T;

  // The elapsed time is the sum of g.
  LINATTN_COLUMN static Lanes rate(const Column& /*column*/, int /*cell*/) { return Base::all(1); }

  template <bool kStores>
  LINATTN_COLUMN static Lanes forward(const Column& column, Tile<T> state) {
    Chunk x, g, rounded, y;
    column.load({kX, kGate}, x, g);
    column.exp(g, Base::all(1), rounded);
    Lanes h = column.get(state, 0);
    Lanes elapsed{};
    column.each([&](int i) LINATTN_LAMBDA {
      y[i] = h = Decay::template of<T>(g[i], rounded[i])(h, x[i]);
      elapsed += g[i];
    });
    column.set(state, 0, h);
    if constexpr (kStores) column.store(kOut, y);
    return elapsed;
  }

  template <bool kStores>
  LINATTN_COLUMN static void backward(const Column& column, Tile<T> checkpoint, Tile<T> gradient,
                                      Tile<T> /*weight_grads*/) {
    Chunk x, g, dy, rounded, before, dx, dg;
    Decay decay[Column::kChunk];
    kStores ? column.load({kGate, kGradOut, kX}, g, dy, x) : column.load({kGate, kGradOut}, g, dy);
    column.exp(g, Base::all(1), rounded);
    Lanes h = kStores ? column.get(checkpoint, 0) : Lanes{};
    column.each([&](int i) LINATTN_LAMBDA {
      decay[i] = Decay::template of<T>(g[i], rounded[i]);
      before[i] = h;
      if constexpr (kStores) h = decay[i](h, x[i]);
    });
    Lanes dh = column.get(gradient, 0);
    column.each_reversed([&](int i) LINATTN_LAMBDA {
      dx[i] = dh + dy[i];
      // exp(g) dx, in an order that does not round a weak decay away
      dh = dh * decay[i].high + (dx[i] * decay[i].low + dy[i] * decay[i].high);
      dg[i] = dh * before[i];
    });
    column.set(gradient, 0, dh);
    if constexpr (kStores) {
      column.store(kGradX, dx);
      column.store(kGradGate, dg);
    }
  }
};

}  // namespace linattn::scan

// The pairs within a tile whose decay is too strong to divide by.
//
// A lane finds those within its quad by itself. Each other pair lies on both sides of one cut:
// between two quads, or between the tile's halves. Its decay is the writer's until that cut times
// the reader's since, so the pairs across the cuts of one level are a product of decayed operands.
#pragma once

#include "cuda/attention/gated/computed/gradients/tile_decay.cuh"
#include "cuda/attention/gated/computed/gradients/tile_features.cuh"

namespace linattn::cuda::attention::gated::gradients {

template <class R>
class Levels {
  using ByRole = Floats[R::kRoles];
  using Operand = Split<R::kValueTerms>;

 public:
  // Adds to the features' gradients, and to the terms of the gates'.
  LINATTN_DEVICE static void add(int tile, const TileFeatures<R>& undecayed, ByRole& grads,
                                 Floats& terms) {
    ByRole features;
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) features[role] = undecayed.of(role);
    const TileDecay decay(Memory<R>::get().gates.load(tile));
    add_quads(tile, decay.of_each_token(), features, grads, terms);
#pragma unroll 1
    for (int quads = 1; quads <= 2; ++quads)
      add_level(tile, quads, decay.to_cut(quads), features, grads, terms);
  }

 private:
  LINATTN_DEVICE static void add_quads(int tile, const Floats& decays, const ByRole& features,
                                       ByRole& grads, Floats& terms) {
#pragma unroll
    for (int n = 0; n < R::kReaders * R::kWriters * 3; ++n) {
      const int reader = n / 3 / R::kWriters;
      const int writer = n / 3 % R::kWriters + R::kReaders;
      const int later = n % 3 + 1;
      const ColumnValues pairs =
          Memory<R>::get().quad_pairs[reader][writer - R::kReaders][4 * tile + lane() % 4][n % 3];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = element(half, later);
        float decay = decays[i];
#pragma unroll
        for (int earlier = later - 1; earlier >= 0; --earlier) {
          const int j = element(half, earlier);
          const float pair = pairs.x[earlier] * decay;
          const float read = pair * features[writer][j];
          grads[reader].x[i] += read;
          grads[writer].x[j] += pair * features[reader][i];
          terms.x[i] += read * features[reader][i];
          terms.x[j] -= read * features[reader][i];
          decay *= decays[j];
        }
      }
    }
  }

  // Here each lane either reads or writes. So operand n holds both reader n and writer n.
  LINATTN_DEVICE static void add_level(int tile, int quads, const Floats& factors,
                                       const ByRole& features, ByRole& grads, Floats& terms) {
    const bool reads = (lane() & quads) != 0;
    Floats decayed[R::kReaders];
    Operand operands[R::kReaders];
#pragma unroll
    for (int n = 0; n < R::kReaders; ++n) {
      const Floats& writer = features[n < R::kWriters ? R::kReaders + n : n];
      decayed[n] =
          Floats::of([&](int e) { return (reads ? features[n][e] : writer[e]) * factors[e]; });
      operands[n] = split_by_product<R::kValueTerms, Side::kLeft>(decayed[n]);
    }
#pragma unroll
    for (int n = 0; n < R::kReaders; ++n) {
      Floats sum = {};
#pragma unroll
      for (int other = 0; other < R::kReaders; ++other) {
        if (lesser(n, other) < R::kWriters)
          add_product(sum, operands[other], pairs_of_level(tile, quads, n, other));
      }
      const Floats rounded = as_rounded<R::kValueTerms>(decayed[n]);
      if (reads) {
        grads[n] = plus(grads[n], times(sum, factors));
        terms = plus(terms, times(sum, rounded));
      } else if (n < R::kWriters) {
        grads[R::kReaders + n] = plus(grads[R::kReaders + n], times(sum, factors));
        terms = minus(terms, times(sum, rounded));
      }
    }
  }

  // The pairs of operand `own`, in the rows, with operand `other`, whichever of them reads.
  LINATTN_DEVICE static auto pairs_of_level(int tile, int quads, int own, int other) {
    const auto& pairs = Memory<R>::get().pairs;
    const int index = pair_index(tile, tile);
    Split<R::kMatrixTerms> lower = {};
    Split<R::kMatrixTerms> upper = {};
    if (other < R::kWriters) lower = pairs[own][other][index].load(Side::kRight);
    if (own < R::kWriters) upper = pairs[other][own][index].load_transposed(Side::kRight);
    const std::uint32_t mask = ((lane() % 4 ^ lane() / 8) & -quads) == quads ? ~0U : 0;
#pragma unroll
    for (int n = 0; n < 4 * R::kMatrixTerms; ++n) {
      std::uint32_t& both = lower.terms[n / 4].pairs[n % 4];
      both = (both | upper.terms[n / 4].pairs[n % 4]) & mask;
    }
    return lower;
  }
};

}  // namespace linattn::cuda::attention::gated::gradients

// The gradients that a piece gives without the keys: the delta rule's dv, and that of Mamba-2's D.
// Only the last slab has them, since dv may overwrite du.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"

namespace linattn::cuda::attention::gated::raw {

// For one head, whose gates must be ready, in the warps of half 1.
template <class V>
class ValueGrads {
  using Memory = GradientMemory<V>;
  using Half = typename V::Half;
  using Term = Halves<DType::kBFloat16>;

 public:
  LINATTN_DEVICE ValueGrads(const GradientWork& work, bool is_last_slab)
      : problem_(work.problem), counts_(V::kErases && is_last_slab) {}

  // Takes a piece as it has come from memory, and leaves it in bfloat16 terms.
  LINATTN_DEVICE void add(const Feed<V>& feed) {
    PieceRows* rows = feed.piece().streams.rows;
    const Step& step = feed.step();
    const OwnVectors own;
    if (counts_ && feed.is_last_round() && step.own_column(own) < problem_.value_dim)
      store(rows[kWriteGrads], step, own);
    if constexpr (V::kInputTerms == 2) {
#pragma unroll
      for (int n = 0; n < (V::kErases ? 2 : 4); ++n) {
        const Stream stream = n < 2 ? kOutGrads : kResiduals;
        rows[stream].own_vector(own, n % 2) =
            term_of(rows[stream].own_vector<V::kDType>(own, n % 2), stream, step);
      }
    }
  }

 private:
  // The step's term of a float16 vector of d(out) or V.
  LINATTN_DEVICE static Term term_of(const Half& exact, Stream stream, const Step& step) {
    const auto split = Split<2>::from(times(exact));
    return step.term_of(stream) == 0 ? split.terms[0] : split.terms[1];
  }

  // dv = beta n du, in the last round, which has the first term of du.
  LINATTN_DEVICE void store(PieceRows& from, const Step& step, const OwnVectors& own) const {
    const Term write_grads[2] = {from.own_vector(own, 0), from.own_vector(own, 1)};
    Memory& memory = Memory::get();
    const int head = memory.first_head + step.head;
    const Rows& results = problem_.grad.value;
    std::byte* const first =
        own_row(results, memory.span.batch, head, memory.span.tokens.begin + own.row(0)) +
        2U * step.own_column(own);
    const int tokens = memory.tokens;
    const auto factor = [&](int row) {
      return memory.gates(step.head).betas[row] * memory.factors[1][row];
    };
    const float factors[2] = {factor(own.row(0)), factor(own.row(1))};
    Term rests[2] = {};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      if (V::kSavedValueTerms == 1 || !memory.presences[own.row(n)].writes) continue;
      const StreamRows rows = memory.streams(step.head)[2 * kWriteGrads + 1];
      rests[n] = *reinterpret_cast<const Term*>(Feed<V>::own_vector(rows, step, own, n));
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      Floats grads = times(write_grads[n]);
      if (V::kSavedValueTerms == 2) grads = plus(grads, times(rests[n]));
      const Half rounded = Half::from(times(grads, RowValues::all(factors[n])));
      std::byte* to = first + n * OwnVectors::kRowStep * results.row_stride;
      if (own.row(n) < tokens) *reinterpret_cast<Half*>(to) = rounded;
    }
  }

  const Problem& problem_;
  const bool counts_;
};

// The diagonal of d(out)^T V. Two of the calling warps take a tile of the piece each.
template <class V>
LINATTN_DEVICE void store_skip_grads(const Problem& problem, const Feed<V>& feed) {
  if (!problem.grad.state_space.skip) return;
  const int v = reread::warp() - kFirstSkipWarp;
  if (v < 0 || v >= kPieceTiles) return;
  const auto& memory = GradientMemory<V>::get();
  const Step& step = feed.step();
  const PieceRows* rows = feed.piece().streams.rows;
  float* share = own_row<float>(problem.grad.state_space.skip, memory.span.batch,
                                memory.first_head + step.head, memory.span.slot(kSpan));
  Floats products = {};
#pragma unroll
  for (int i = 0; i < kSpanTiles; ++i) {
    add_product(products, rows[kOutGrads].transposed_tile(i, v, Side::kLeft),
                rows[kResiduals].transposed_tile(i, v, Side::kRight));
  }
  const RowValues grads = RowValues::diagonal_of(products);
  const int half = lane() % 4;
  const int column = step.piece * kPieceColumns + v * kTile + half * 8 + row_of(0);
  if (half >= 2 || column >= problem.value_dim) return;
  const float grad = half == 0 ? grads.x[0] : grads.x[1];
  share[column] = step.round == 0 ? grad : share[column] + grad;
}

}  // namespace linattn::cuda::attention::gated::raw

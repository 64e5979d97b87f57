// The gradients that a piece gives without the keys: dv, du . r, and that of Mamba-2's D.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"
#include "cuda/attention/gated/raw/gradients/products.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class ValueGrads {
  using Memory = GradientMemory<V>;
  using Half = typename V::Half;
  using Term = Halves<DType::kBFloat16>;

 public:
  // Only the last slab has these gradients, since dv may overwrite du. The head's gates must be
  // ready.
  LINATTN_DEVICE ValueGrads(const GradientWork& work, int index, bool is_last_slab)
      : problem_(work.problem),
        counts_(is_last_slab && (V::kErases || work.has_write_grads())),
        head_(Memory::get().first_head + index) {
    Memory& memory = Memory::get();
    const int row = own_.row();
    factor_ = memory.gates(index).betas[row] * memory.factors[1][row];
    skip_ = memory.gates(index).skip;
    columns_ = counts_ && row < memory.tokens ? problem_.value_dim : 0;
    results_ =
        own_row(problem_.grad.value, memory.span.batch, head_, memory.span.tokens.begin + row);
  }

  // Takes a piece as it has come from memory, and leaves it in bfloat16 terms.
  LINATTN_DEVICE void add(const Feed<V>& feed) {
    PieceRows* rows = feed.piece().streams.rows;
    const Step& step = feed.step();
    const bool stores = feed.is_last_round() && step.own_column(own_) < columns_;
    if (V::kErases || counts_) {
      const Floats write_grads = times(Term{rows[kWriteGrads].own_vector(own_)});
      const Half grads = value_grads(write_grads, rows[kOutGrads], step, stores);
      if (stores) *reinterpret_cast<Half*>(results_ + 2U * step.own_column(own_)) = grads;
      if (!V::kErases) beta_grad_ += dot(write_grads, own_term(rows, kResiduals, step));
    }
    if constexpr (V::kInputTerms == 2) {
      rows[kOutGrads].own_vector(own_) = own_term(rows, kOutGrads, step);
      if (!V::kErases) rows[kResiduals].own_vector(own_) = own_term(rows, kResiduals, step);
      __syncthreads();
    }
    if (!V::kErases && counts_ && problem_.grad.state_space.skip) store_skip_grads(step, rows);
  }

  // Under the delta rule, du . r is the diagonal of du r^T.
  LINATTN_DEVICE void publish(const ValueProducts<V>& products) const {
    float* to = Memory::get().shares.betas;
    if constexpr (V::kErases) {
      const WarpPart<V>& part = products.part;
#pragma unroll
      for (int a = 0; a < 2; ++a) {
        if (part.token_tile(a) == part.quarter)
          RowValues::diagonal_of(products.pairs[1][a]).store(to + part.quarter * kTile);
      }
    } else {
      const float total = sum_lanes<4>(beta_grad_);
      if (own_.vector() == 0) to[own_.row()] = total;
    }
  }

 private:
  // The step's term of this thread's vector of d(out) or V.
  LINATTN_DEVICE Term own_term(PieceRows* rows, Stream stream, const Step& step) const {
    const Half exact = rows[stream].own_vector<V::kDType>(own_);
    if constexpr (V::kInputTerms == 1) {
      return exact;
    } else {
      const auto split = Split<2>::from(times(exact));
      return step.term_of(stream) == 0 ? split.terms[0] : split.terms[1];
    }
  }

  // dv = beta n du + D d(out), in the last round, which has the first term of du.
  LINATTN_DEVICE Half value_grads(Floats write_grads, PieceRows& out_grads, const Step& step,
                                  bool is_wanted) const {
    if (V::kSavedValueTerms == 2 && is_wanted && Memory::get().presences[own_.row()].writes) {
      const StreamRows rest = Memory::get().streams(step.head)[2 * kWriteGrads + 1];
      const Term second = *reinterpret_cast<const Term*>(Feed<V>::own_vector(rest, step, own_));
      write_grads = plus(write_grads, times(second));
    }
    const Floats grads = times(write_grads, RowValues::all(factor_));
    if (V::kErases) return Half::from(grads);
    const Half own_out_grads = out_grads.own_vector<V::kDType>(own_);
    const Gates& skip = problem_.state_space.skip;
    if (skip.width <= 1)
      return Half::from(plus(grads, times(own_out_grads, RowValues::all(skip_))));
    const std::byte* row = own_row(skip.rows, 0, head_, 0);
    const int column = is_wanted ? step.own_column(own_) : 0;
    const Floats skips = Floats::of([&](int e) { return skip.read<float>(row, column + e); });
    return Half::from(plus(grads, times(own_out_grads, skips)));
  }

  // The diagonal of d(out)^T V, by two warps that have few pairs.
  LINATTN_DEVICE void store_skip_grads(const Step& step, const PieceRows* rows) const {
    const int v = own_.thread / kWarp - kFirstSkipWarp;
    if (v < 0 || v >= kPieceTiles) return;
    const Span& span = Memory::get().span;
    float* share =
        own_row<float>(problem_.grad.state_space.skip, span.batch, head_, span.slot(kSpan));
    Floats products = {};
#pragma unroll
    for (int i = 0; i < kSpanTiles; ++i) {
      add_product(products, rows[kOutGrads].transposed_tile(i, v, Side::kLeft),
                  rows[kResiduals].transposed_tile(i, v, Side::kRight));
    }
    const RowValues grads = RowValues::diagonal_of(products);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = step.piece * kPieceColumns + v * kTile + row_of(2 * half);
      if (lane() % 4 == 0 && column < problem_.value_dim)
        share[column] = step.round == 0 ? grads.x[half] : share[column] + grads.x[half];
    }
  }

  const Problem& problem_;
  const OwnToken own_;
  const bool counts_;
  const int head_;
  float factor_;        // beta n
  float skip_;          // D, unless each channel has its own
  std::byte* results_;  // this thread's row of dv
  int columns_;         // that it has
  float beta_grad_ = 0;
};

}  // namespace linattn::cuda::attention::gated::raw

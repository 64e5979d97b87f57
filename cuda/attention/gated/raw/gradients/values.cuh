// The gradients that a piece gives without the keys: dv, du . r, and that of Mamba-2's D.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"
#include "cuda/attention/gated/raw/gradients/products.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class ValueGrads {
  using Memory = GradientMemory<V>;
  using Term = Halves<DType::kBFloat16>;

 public:
  // Takes a piece as it has come from memory, and leaves it in bfloat16 terms. Only the last slab
  // has these gradients, since dv may overwrite du.
  LINATTN_DEVICE void add(const GradientWork& work, const OwnToken& token, const Feed<V>& feed,
                          bool is_last_slab) {
    PieceRows* rows = feed.piece().streams.rows;
    const bool counts = is_last_slab && (V::kErases || work.has_write_grads());
    if (counts && feed.is_last_round()) store_value_grads(work.problem, token, feed.step(), rows);
    if constexpr (V::kInputTerms == 2) {
      take_term(rows[kOutGrads], feed.step().term_of(kOutGrads));
      if (!V::kErases) take_term(rows[kResiduals], feed.step().term_of(kResiduals));
      __syncthreads();
    }
    if (V::kErases || !counts) return;
    beta_grad_ += dot(Term{rows[kWriteGrads].own_vector()}, Term{rows[kResiduals].own_vector()});
    if (work.problem.grad.state_space.skip) store_skip_grads(work.problem, feed.step(), rows);
  }

  // Under the delta rule, du . r is the diagonal of du r^T.
  LINATTN_DEVICE void publish(const ValueProducts<V>& products) const {
    float* to = Memory::get().shares.betas;
    if constexpr (V::kErases) {
#pragma unroll
      for (int a = 0; a < 2; ++a) {
        if (V::token_tile(a) == V::quarter())
          RowValues::diagonal_of(products.pairs[1][a]).store(to + V::quarter() * kTile);
      }
    } else {
      const float total = sum_lanes<4>(beta_grad_);
      if (OwnToken::vector() == 0) to[OwnToken::row()] = total;
    }
  }

 private:
  LINATTN_DEVICE static void take_term(PieceRows& rows, int term) {
    const typename V::Half exact = rows.own_vector<V::kDType>();
    const auto split = Split<2>::from(times(exact));
    rows.own_vector() = term == 0 ? split.terms[0] : split.terms[1];
  }

  // dv = beta n du + D d(out). The last round has the first term of du.
  LINATTN_DEVICE static void store_value_grads(const Problem& problem, const OwnToken& token,
                                               const Step& step, PieceRows* rows) {
    if (!token.exists || step.own_column() >= problem.value_dim) return;
    Memory& memory = Memory::get();
    const auto own = [&](int stream) {
      return Feed<V>::own_vector(memory.streams(step.own_head<V>())[stream], step);
    };
    const HeadGates& gates = memory.gates(step.own_head<V>());
    Floats grads = times(Term{rows[kWriteGrads].own_vector()});
    if (V::kSavedValueTerms == 2 && token.writes)
      grads = plus(grads, times(Term{*reinterpret_cast<const Term*>(own(2 * kWriteGrads + 1))}));
    grads = times(
        grads, RowValues::all(gates.betas[OwnToken::row()] * memory.factors[1][OwnToken::row()]));
    if (const StateSpace& space = problem.state_space; !V::kErases && space.skip) {
      Floats skips = times(RowValues::all(gates.skip));
      if (space.skip.width != 1) {
        const std::byte* row = space.skip.rows.at(0, memory.first_head + step.head);
        skips =
            Floats::of([&](int e) { return space.skip.read<float>(row, step.own_column() + e); });
      }
      const typename V::Half out_grads = rows[kOutGrads].own_vector<V::kDType>();
      grads = plus(grads, times(skips, out_grads));
    }
    *reinterpret_cast<typename V::Half*>(own(2 * kValueGrads)) = V::Half::from(grads);
  }

  // The diagonal of d(out)^T V, by the two warps that have the fewest pairs.
  LINATTN_DEVICE static void store_skip_grads(const Problem& problem, const Step& step,
                                              const PieceRows* rows) {
    if (V::half() == 0 || V::quarter() < kQuarters - kPieceTiles) return;
    const int v = V::quarter() % kPieceTiles;
    Floats products = {};
#pragma unroll
    for (int i = 0; i < kSpanTiles; ++i) {
      add_product(products, rows[kOutGrads].transposed_tile(i, v, Side::kLeft),
                  rows[kResiduals].transposed_tile(i, v, Side::kRight));
    }
    const RowValues grads = RowValues::diagonal_of(products);
    const Memory& memory = Memory::get();
    float* share = own_row<float>(problem.grad.state_space.skip, memory.span.batch,
                                  memory.first_head + step.head, memory.span.slot(kSpan));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = step.piece * kPieceColumns + v * kTile + row_of(2 * half);
      if (lane() % 4 == 0 && column < problem.value_dim)
        share[column] = step.round == 0 ? grads.x[half] : share[column] + grads.x[half];
    }
  }

  float beta_grad_ = 0;
};

}  // namespace linattn::cuda::attention::gated::raw

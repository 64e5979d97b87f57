// The gradients' kernel for raw operands. A block takes one span of the heads that share a row of
// dq and dk. With format.h's names, w for a query's factor times the scale, gamma and delta for the
// decays since the span's start and until its end, and Gamma for that between two tokens:
//
//   dP = tril(w Gamma (d(out) r^T) beta)         dA = tril(-beta n^2 Gamma (du r^T) beta, -1)
//   dq = w gamma (d(out) S^T) + dP K
//   dk = -beta n^2 gamma (du S^T) + beta delta (r dS^T) + dP^T Q + dA K + dA^T K
//   dbeta = du . r                               dv = beta n du
//
// The additive rule has no du here, so neither dA nor du S^T, and its r is n V. The reverse sweep
// gives its dv, and gradients/gates.cuh its dbeta, beside each rule's dg.
#pragma once

#include "cuda/attention/gated/raw/gradients/feature_grads.cuh"
#include "cuda/attention/gated/raw/gradients/features.cuh"
#include "cuda/attention/gated/raw/gradients/gates.cuh"
#include "cuda/attention/gated/raw/gradients/pair_grads.cuh"
#include "cuda/attention/gated/raw/gradients/prefetch.cuh"
#include "cuda/attention/gated/raw/gradients/values.cuh"

namespace linattn::cuda::attention::gated {
namespace raw {

// All gradients for one slab of key channels.
template <class V>
class SlabGradients {
  using Memory = GradientMemory<V>;

 public:
  // Starts to copy the first piece, and then q and k.
  LINATTN_DEVICE SlabGradients(const GradientWork& work, int slab)
      : work_(work), slab_(slab), feed_(work, slab) {
    features().fetch();
    ptx::commit_copies();
  }

  LINATTN_DEVICE bool is_last_slab() const {
    return V::kSlabTiles < 8 || (slab_ + 1) * V::kSlab >= work_.problem.key_dim;
  }

  // The first head's gates must have been published.
  LINATTN_DEVICE void run() {
    feed_.next(WarpPart<V>().half);
#pragma unroll 1
    for (;;) {
      look_ahead();
      ValueProducts<V> products;
      WarpPart<V>().half == 0 ? add_pieces<0>(products) : add_pieces<1>(products);
      const int head = V::kSums ? feed_.step().head : 0;
      const bool is_last = head + 1 == work_.heads_in_group<V>();
      if (head == 0) features().clear_void_rows();

      // dP and dA pass through a piece that no warp reads any more.
      const bool applies_pairs = V::kErases || is_last;
      if (applies_pairs && !is_last) __syncthreads();
      Piece<V>& triangles = is_last ? feed_.spare() : feed_.piece();
      add_head(head, products, applies_pairs, triangles);
      if (is_last) Prefetch<V>::start(work_);
      if (!is_last && reread::warp() == kGateWarp) prepare_gates(head + 1);
      applies_pairs ? __syncthreads() : feed_.next(WarpPart<V>().half);

      if (reread::warp() == kGateWarp) store_gate_grads<V>(work_, head, slab_, is_last_slab());
      if (applies_pairs) apply_pairs(head, triangles);
      if (is_last) break;
      if (applies_pairs) feed_.next(WarpPart<V>().half);
    }
    features().store_grads(sums_.grads, feed_.piece(), is_last_slab());
  }

 private:
  LINATTN_DEVICE FeatureRows<V> features() const { return {work_.problem, slab_}; }

  LINATTN_DEVICE void look_ahead() const {
    const int head = feed_.step().head;
    if (!V::kSums || reread::warp() != kLookingAheadWarp || head + 1 == work_.heads_in_group<V>())
      return;
    const Memory& memory = Memory::get();
    fetch_gates<V>(work_, Span{memory.span}, memory.first_head + head + 1);
    Feed<V>::locate_next(work_, head + 2);
  }

  LINATTN_DEVICE void prepare_gates(int head) const {
    const Memory& memory = Memory::get();
    publish_gates<V>(work_.problem, head,
                     load_remainder_flag<V>(work_, memory.span, memory.first_head + head));
  }

  // Sums over one head's value channels. The two warps of a scheduler take turns at its tensor
  // core: one first fetches the next piece, and the other last finds dv. Only in float16 does dv
  // come first, together with the conversion to bfloat16 terms.
  template <int kHalf>
  LINATTN_DEVICE void add_pieces(ValueProducts<V>& products) {
    constexpr bool kConverts = V::kInputTerms == 2;
    const WarpPart<V> part{.half = kHalf};
    ValueGrads<V> values(work_, is_last_slab());
#pragma unroll 1
    for (;; feed_.next(kHalf)) {
      if (kHalf == 1 && kConverts) values.add(feed_);
      if (kConverts) meet();
      products.add(part, feed_.piece());
      if (kHalf == 1 && !kConverts) values.add(feed_);
      if (kHalf == 0 && !V::kErases && is_last_slab()) store_skip_grads(work_.problem, feed_);
      if (feed_.ends_head()) break;
    }
  }

  // Applies a head's gates to its products, and publishes its GateShares.
  LINATTN_DEVICE void add_head(int head, const ValueProducts<V>& products, bool stores_pairs,
                               Piece<V>& triangles) {
    const WarpPart<V> part;
    const HeadGates& gates = Memory::get().gates(head);
    const bool has_terms = work_.gate_grads[0] || (!V::kErases && work_.gate_grads[1]);
    GateTerms terms;
    const auto add_states = [&] {
      sums_.add_states(part, 0, products, gates, work_.scale, terms);
      sums_.add_states(part, 1, products, gates, work_.scale, terms);
    };
    if constexpr (V::kErases) publish_beta_grads(part, products.pairs[1]);
    if (V::kErases) add_states();  // each rule takes the order that frees registers soonest
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      if (V::kErases || head == 0) pairs_.start(part, a, has_terms);
      if (!part.has_pairs(a)) continue;
      pairs_.add(part, a, products.pairs, gates, work_, terms);
      if (stores_pairs) pairs_.store(part, a, gates.has_remainders, triangles);
    }
    if (!V::kErases) add_states();
    if (has_terms) terms.publish(part, products.states);
  }

  LINATTN_DEVICE void apply_pairs(int head, const Piece<V>& from) {
    const int terms = V::kRemainders && Memory::get().gates(head).has_remainders ? 2 : 1;
#pragma unroll 1
    for (int term = 0; term < terms; ++term) sums_.add_pairs(from.triangles[term]);
  }

  const GradientWork& work_;
  const int slab_;
  Feed<V> feed_;
  PairGrads<V> pairs_;
  FeatureGrads<V> sums_;
};

// By the block's last two warps, with a thread for each token.
template <class V>
LINATTN_DEVICE void publish_span(const Problem& problem, const Span& span, int first_head) {
  auto& memory = GradientMemory<V>::get();
  const int row = reread::thread_index() - (kGradientThreads - kSpan);
  if (row < 0) return;
  const std::int64_t token = span.tokens.begin + row;
  const bool exists = token < span.tokens.end;
  memory.presences[row] = {exists && !problem.has_zero_output(span.batch, token),
                           exists && !problem.mask.ignores(span.batch, token)};
  if (row != 0) return;
  memory.span = span;
  memory.first_head = first_head;
  memory.tokens = static_cast<int>(span.tokens.size());
}

template <class V>
__global__ void __launch_bounds__(kGradientThreads, V::kBlocksPerMultiprocessor)
    gradients_kernel(const __grid_constant__ GradientWork work) {
  const Problem& problem = work.problem;
#pragma unroll 1
  for (int slab = 0;; ++slab) {
    const auto [span, first_head] = work.share_of<V>(reread::block_index());
    if (span.tokens.size() <= 0) return;

    const int own = reread::warp();
    std::uint8_t remainder_flag = 0;
    if (own == kGateWarp) {
      fetch_gates<V>(work, span, first_head);
      remainder_flag = load_remainder_flag<V>(work, span, first_head);
    } else if (own < 2) {
      if (own < work.heads_in_group<V>())
        Feed<V>::locate(work, span, first_head + own, GradientMemory<V>::get().streams(own));
    } else if (own == 2) {
      FeatureRows<V>::locate(work, span, first_head, GradientMemory<V>::get().feature_rows);
    } else {
      publish_span<V>(problem, span, first_head);
    }
    __syncthreads();

    SlabGradients<V> gradients(work, slab);
    if (own == kGateWarp) {
      ptx::wait_for_copies<2>();  // all but the first piece, q and k
      publish_factors<V>(problem);
      publish_gates<V>(problem, 0, remainder_flag);
    }
    if (reread::warp() == kSuccessorWarp) Prefetch<V>::find_successor(work);
    gradients.run();
    if (gradients.is_last_slab()) return;
    __syncthreads();
  }
}

template <class V>
void launch_gradients(GradientWork work, cudaStream_t stream) {
  static_assert(sizeof(GradientMemory<V>) <= kMostSharedBytes);
  const std::int64_t blocks = work.problem.batch * work.slots * work.groups;
  work.blocks = static_cast<unsigned>(blocks);
  work.resident_blocks = current_device().multiprocessors * V::kBlocksPerMultiprocessor;
  launch(gradients_kernel<V>, {blocks, kGradientThreads, sizeof(GradientMemory<V>)}, stream, work);
}

}  // namespace raw

template <DType kDType, Kind kKind>
void launch_raw_gradients(const Work& work, cudaStream_t stream) {
  using raw::GradientVariant;
  const auto launch = key_tiles(work.problem.key_dim) > 4
                          ? raw::launch_gradients<GradientVariant<kDType, kKind, 8, true>>
                      : work.problem.grad.key.sharing > 1
                          ? raw::launch_gradients<GradientVariant<kDType, kKind, 4, true>>
                          : raw::launch_gradients<GradientVariant<kDType, kKind, 4, false>>;
  launch(raw::GradientWork(work), stream);
}

}  // namespace linattn::cuda::attention::gated

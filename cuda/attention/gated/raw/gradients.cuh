// The gradients' kernel for raw operands. A block takes one span of the heads that share a row of
// dq and dk. With format.h's names, w for a query's factor times the scale, gamma and delta for the
// decays since the span's start and until its end, and Gamma for that between two tokens:
//
//   dP = tril(w Gamma (d(out) r^T) beta)         dA = tril(-beta n^2 Gamma (du r^T) beta, -1)
//   dq = w gamma (d(out) S^T) + dP K
//   dk = -beta n^2 gamma (du S^T) + beta delta (r dS^T) + dP^T Q + dA K + dA^T K
//   dbeta = du . r                               dv = beta n du
//
// The additive rule has neither dA nor du S^T, and its r is n V. gradients/gates.cuh has dg.
#pragma once

#include "cuda/attention/gated/raw/gradients/feature_grads.cuh"
#include "cuda/attention/gated/raw/gradients/features.cuh"
#include "cuda/attention/gated/raw/gradients/gates.cuh"
#include "cuda/attention/gated/raw/gradients/values.cuh"

namespace linattn::cuda::attention::gated {
namespace raw {

// Sums over a slab's heads, and stores the results. The first head's gates must be ready.
template <class V>
class SlabGradients {
  using Memory = GradientMemory<V>;

 public:
  // Starts the first copies.
  LINATTN_DEVICE SlabGradients(const GradientWork& work, int slab)
      : work_(work), slab_(slab), feed_(work, slab) {
    FeatureRows<V>(work.problem, slab).fetch();
    ptx::commit_copies();
  }

  LINATTN_DEVICE void run() {
    feed_.next();
#pragma unroll 1
    for (int head = 0;; ++head) {
      const bool is_last = head + 1 == work_.heads_in_group<V>();
      if (const Memory& memory = Memory::get(); !is_last && reread::warp() == kGateWarp)
        fetch_gates<V>(work_, Span{memory.span}, memory.first_head + head + 1);
      add_head(head);
      if (!is_last) look_ahead(head);
      Piece<V>& pairs = is_last ? feed_.spare() : feed_.piece();
      const bool applies_pairs = V::kErases || is_last;
      if (applies_pairs) {
        if (!is_last) __syncthreads();
        sums_.store_pairs(pairs);
        __syncthreads();
      } else {
        feed_.next();
      }
      if (reread::warp() == kGateWarp) store_gate_grads<V>(work_, head, slab_, is_last_slab());
      if (applies_pairs) sums_.apply_pairs(pairs);
      if (is_last) break;
      if (applies_pairs) feed_.next();
    }
    FeatureRows<V>(work_.problem, slab_).store_grads(sums_.grads, feed_.piece(), is_last_slab());
  }

 private:
  LINATTN_DEVICE bool is_last_slab() const {
    return V::kSlabTiles < 8 || (slab_ + 1) * V::kSlab >= work_.problem.key_dim;
  }

  LINATTN_DEVICE void look_ahead(int head) const {
    const Memory& memory = Memory::get();
    const int own = reread::warp();
    if (own == kGateWarp) {
      const Span span = memory.span;
      const int next = memory.first_head + head + 1;
      publish_gates<V>(head + 1, HeadOptions::load<V>(work_, span, next));
    }
    if (own == kLocatingWarp) Feed<V>::locate(work_, memory.span, memory.first_head, head + 2);
  }

  LINATTN_DEVICE void add_head(int head) {
    ValueGrads<V> values(work_, head, is_last_slab());
    ValueProducts<V> products;
#pragma unroll 1
    for (;; feed_.next()) {
      values.add(feed_);
      products.add(feed_.piece());
      if (feed_.ends_head()) break;
    }
    values.publish(products);
    if (head == 0) FeatureRows<V>(work_.problem, slab_).clear_void_rows();
    sums_.add_head(products, Memory::get().gates(head), work_.scale, bool(work_.gate_grads[0]),
                   head == 0);
  }

  const GradientWork& work_;
  const int slab_;
  Feed<V> feed_;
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
__global__ void __launch_bounds__(kGradientThreads, V::kSums || V::kSlabTiles == 8 ? 1 : 2)
    gradients_kernel(const __grid_constant__ GradientWork work) {
  const Problem& problem = work.problem;
  auto& memory = GradientMemory<V>::get();
#pragma unroll 1
  for (int slab = 0;; ++slab) {
    const unsigned block = reread::block_index();
    const unsigned slot = block / work.groups;
    const int first_head = static_cast<int>(block % work.groups) * work.heads_in_group<V>();
    const Span span = Span::in_slot(problem, kSpan, slot / work.slots, slot % work.slots);
    if (span.tokens.size() <= 0) return;

    const int own = reread::warp();
    HeadOptions options;
    if (own == kGateWarp) {
      fetch_gates<V>(work, span, first_head);
      options = HeadOptions::load<V>(work, span, first_head);
    } else if (own < 2) {
      Feed<V>::locate(work, span, first_head, own);
    } else if (own == 2) {
      FeatureRows<V>::locate(work, span, first_head);
    } else {
      publish_span<V>(problem, span, first_head);
    }
    __syncthreads();

    SlabGradients<V> gradients(work, slab);
    if (own == kGateWarp) {
      ptx::wait_for_copies<2>();
      publish_factors<V>(problem);
      publish_gates<V>(0, options);
    }
    gradients.run();
    if (V::kSlabTiles < 8 || (slab + 1) * V::kSlab >= problem.key_dim) return;
    __syncthreads();
  }
}

template <class V>
void launch_gradients(const GradientWork& work, cudaStream_t stream) {
  static_assert(sizeof(GradientMemory<V>) <= kMostSharedBytes);
  const std::int64_t blocks = work.problem.batch * work.slots * work.groups;
  launch(gradients_kernel<V>, {blocks, kGradientThreads, sizeof(GradientMemory<V>)}, stream, work);
}

template <DType kDType, Kind kKind, int kSlabTiles>
void launch_gradients(const GradientWork& work, cudaStream_t stream) {
  work.problem.grad.key.sharing > 1
      ? launch_gradients<GradientVariant<kDType, kKind, kSlabTiles, true>>(work, stream)
      : launch_gradients<GradientVariant<kDType, kKind, kSlabTiles, false>>(work, stream);
}

}  // namespace raw

template <DType kDType, Kind kKind>
void launch_raw_gradients(const Work& work, cudaStream_t stream) {
  key_tiles(work.problem.key_dim) == 4
      ? raw::launch_gradients<kDType, kKind, 4>(raw::GradientWork(work), stream)
      : raw::launch_gradients<kDType, kKind, 8>(raw::GradientWork(work), stream);
}

}  // namespace linattn::cuda::attention::gated

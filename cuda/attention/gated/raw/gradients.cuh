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

// It has no pairs, and the last warp has as few as any other.
inline constexpr int kGateWarp = kQuarters;

// Sums over a slab's heads, and stores the results. The first head's gates must be ready.
template <class V>
class SlabGradients {
  using Memory = GradientMemory<V>;

 public:
  // Starts the first copies.
  LINATTN_DEVICE SlabGradients(const GradientWork& work, const OwnToken& token, int slab)
      : work_(work), token_(token), slab_(slab), feed_(work, token, slab) {
    FeatureRows<V>(work.problem, slab).fetch();
    ptx::commit_copies();
  }

  LINATTN_DEVICE void run() {
    locate_heads(0);
    feed_.next();
#pragma unroll 1
    for (int head = 0;; ++head) {
      const bool is_last = head + 1 == work_.heads_in_group<V>();
      add_head(head);
      Piece<V>& pairs = is_last ? feed_.spare() : feed_.piece();
      const bool applies_pairs = V::kErases || is_last;
      if (applies_pairs) {
        if (!is_last) __syncthreads();
        sums_.store_pairs(pairs);
        __syncthreads();
      } else {
        start_head(head + 1);
      }
      if (warp() == kGateWarp) store_gate_grads<V>(work_.problem, head, slab_, is_last_slab());
      if (applies_pairs) sums_.apply_pairs(pairs);
      if (is_last) break;
      if (applies_pairs) start_head(head + 1);
    }
    FeatureRows<V>(work_.problem, slab_).store_grads(sums_.grads, feed_.piece(), is_last_slab());
  }

 private:
  LINATTN_DEVICE bool is_last_slab() const {
    return V::kSlabTiles < 8 || (slab_ + 1) * V::kSlab >= work_.problem.key_dim;
  }

  // Locates the streams of some heads after this one.
  LINATTN_DEVICE void locate_heads(int head) const {
    const Memory& memory = Memory::get();
    const int own = head + 1 + reread::warp();
    if (reread::warp() < kHeadsAtOnce && own < work_.heads_in_group<V>())
      Feed<V>::locate(work_, memory.span, memory.first_head, own);
  }

  // Waits for the first piece of a head other than the first.
  LINATTN_DEVICE void start_head(int head) {
    if (head % kHeadsAtOnce == 0) {
      const Memory& memory = Memory::get();
      locate_heads(head);
      if (const int own = head + reread::warp() - kGateWarp;
          own >= head && own < work_.heads_in_group<V>()) {
        publish_gates<V>(work_.problem, own,
                         load_gates<V>(work_, memory.span, memory.first_head + own));
      }
    }
    feed_.next();
  }

  LINATTN_DEVICE void add_head(int head) {
    ValueGrads<V> values;
    ValueProducts<V> products;
#pragma unroll 1
    for (;; feed_.next()) {
      values.add(work_, token_, feed_, is_last_slab());
      products.add(feed_.piece());
      if (feed_.ends_head()) break;
    }
    values.publish(products);
    if (head == 0) FeatureRows<V>::clear_void_rows();
    sums_.add_head(products, Memory::get().gates(head), work_.scale,
                   wants_decay_grads(work_.problem), head == 0);
  }

  const GradientWork& work_;
  const OwnToken& token_;
  const int slab_;
  Feed<V> feed_;
  FeatureGrads<V> sums_;
};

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

    const OwnToken token = OwnToken::of(problem, span);
    const PendingFactor<V> factor(work, span, first_head);
    const int gates_head = warp() - kGateWarp;
    const bool has_gates = gates_head >= 0 && gates_head < work.heads_in_group<V>();
    PendingGates gates = {};
    if (has_gates) gates = load_gates<V>(work, span, first_head + gates_head);
    if (warp() == kGradientWarps - 1) Feed<V>::locate(work, span, first_head, 0);
    if (thread_index() == 0) {
      memory.span = span;
      memory.first_head = first_head;
    }
    __syncthreads();

    SlabGradients<V> gradients(work, token, slab);
    factor.publish();
    if (has_gates) publish_gates<V>(problem, gates_head, gates);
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

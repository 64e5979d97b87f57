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

// Prepares the gates of some heads from `first` on, and locates the streams of one head further.
template <class V>
LINATTN_DEVICE void prepare_heads(const GradientWork& work, int first) {
  const auto& memory = GradientMemory<V>::get();
  const int head = first + reread::warp() % kHeadsAtOnce;
  if (reread::warp() >= kHeadsAtOnce) {
    if (head < work.heads_in_group()) prepare_gates<V>(work, head);
  } else if (head + 1 < work.heads_in_group()) {
    Feed<V>::locate(work, memory.span, memory.first_head, head + 1);
  }
}

template <class V>
LINATTN_DEVICE void find_slab(const GradientWork& work, const OwnToken& token, int slab) {
  const Problem& problem = work.problem;
  const bool is_last_slab = (slab + 1) * V::kSlab >= problem.key_dim;
  const FeatureRows<V> features(problem, token, slab);
  features.fetch();
  Feed<V> feed(work, token, slab);
  if (slab == 0) features.find_norms();

  FeatureGrads<V> sums;
#pragma unroll 1
  for (int head = 0;; ++head) {
    if (head % kHeadsAtOnce == 0) prepare_heads<V>(work, head);
    Piece<V>* piece = &feed.next();
    if (head > 0 && warp() == kHeadsAtOnce + 2)
      store_gate_grads<V>(problem, head - 1, slab, is_last_slab);
    if (head == work.heads_in_group()) break;

    ValueGrads<V> values;
    ValueProducts<V> products;
#pragma unroll 1
    for (;; piece = &feed.next()) {
      values.add(work, token, feed, *piece, is_last_slab);
      products.add(*piece);
      if (feed.ends_head()) break;
    }
    values.publish();
    sums.add_head(products, GradientMemory<V>::get().gates(head), work.scale,
                  wants_decay_grads(problem), head == 0);
    if (V::kErases || head + 1 == work.heads_in_group()) sums.apply_pairs(*piece);
  }
  features.store_grads(sums.grads, is_last_slab);
}

template <class V>
__global__ void __launch_bounds__(kGradientThreads, 1)
    gradients_kernel(const __grid_constant__ GradientWork work) {
  const Problem& problem = work.problem;
  auto& memory = GradientMemory<V>::get();
  const unsigned slot = blockIdx.x / work.groups;
  const Span span = Span::in_slot(problem, kSpan, slot / work.slots, slot % work.slots);
  if (span.tokens.size() <= 0) return;
  if (thread_index() == 0) {
    memory.span = span;
    memory.first_head = static_cast<int>(blockIdx.x % work.groups) * work.heads_in_group();
  }
  const OwnToken token = OwnToken::of(problem, span);
#pragma unroll 1
  for (int slab = 0; slab * V::kSlab < problem.key_dim; ++slab) {
    __syncwarp();
    if (warp() == 0) Feed<V>::locate(work, memory.span, memory.first_head, 0);
    __syncthreads();
    find_slab<V>(work, token, slab);
  }
}

template <class V>
void launch_gradients(const GradientWork& work, cudaStream_t stream) {
  static_assert(sizeof(GradientMemory<V>) <= kMostSharedBytes);
  const std::int64_t blocks = work.problem.batch * work.slots * work.groups;
  launch(gradients_kernel<V>, {blocks, kGradientThreads, sizeof(GradientMemory<V>)}, stream, work);
}

}  // namespace raw

template <DType kDType, Kind kKind>
void launch_raw_gradients(const Work& work, cudaStream_t stream) {
  if (key_tiles(work.problem.key_dim) == 4) {
    raw::launch_gradients<raw::GradientVariant<kDType, kKind, 4>>(raw::GradientWork(work), stream);
  } else {
    raw::launch_gradients<raw::GradientVariant<kDType, kKind, 8>>(raw::GradientWork(work), stream);
  }
}

}  // namespace linattn::cuda::attention::gated

// The gradients' kernel for computed operands. A block takes one span of one head, in rounds of 64
// key channels, of which each warp has 16. gradients/roles.cuh and channels.cuh have the equations.
#pragma once

#include "cuda/attention/gated/computed/gradients/channels.cuh"
#include "cuda/attention/gated/computed/gradients/feed.cuh"
#include "cuda/attention/gated/computed/gradients/inputs.cuh"
#include "cuda/attention/gated/computed/gradients/l2norm.cuh"
#include "cuda/attention/gated/computed/gradients/pairs.cuh"
#include "cuda/attention/gated/computed/token_weights.cuh"

namespace linattn::cuda::attention::gated {
namespace gradients {

template <class R>
class SpanGradients {
 public:
  LINATTN_DEVICE SpanGradients(const Problem& problem, const Tensors& tensors, const Span& span,
                               int head)
      : problem_(problem), tensors_(tensors), memory_(Memory<R>::get()) {
    if (warp() == 0) find_origins(span, head);
    if (warp() == 1) find_live_tokens(span, head);
    if (warp() >= 2 && has_raw_channels<R>(problem_))
      memory_.raw_decays.fill(problem_.raw_gates, head, thread_index() - 2 * kWarp, 2 * kWarp);
    __syncthreads();
  }

  LINATTN_DEVICE void run() {
    Feed<R> feed(problem_, tensors_);
    find_scalars();
    if (R::kRemainders && is_l2norm() && !memory_.has_similar_keys()) feed.round_values();
#pragma unroll 1
    for (int round = 0; round < feed.rounds(); ++round) run_round(round, feed);
    if constexpr (!R::kDplr) {
      if (!is_l2norm()) return;
      __syncthreads();
      with_l2norm([](auto&& norm) { norm.project(); });
    }
  }

 private:
  LINATTN_DEVICE bool is_l2norm() const {
    return !R::kDplr && problem_.feature_map == FeatureMap::kL2Norm;
  }

  // Unit rows are not positive, so normalising them is rare, and gets only the shorter code.
  template <class Visit>
  LINATTN_DEVICE void with_l2norm(Visit visit) const {
    with_constant<!R::kQuotient>(tensors_.inputs_aligned, [&]<bool kAligned> {
      visit(L2Norm<R, kAligned>(tensors_, problem_.key_dim));
    });
  }

  LINATTN_DEVICE void run_round(int round, Feed<R>& feed) {
    const RoundInputs<R> inputs(problem_, tensors_, round);
    inputs.fetch();
    ChannelGrads<R> grads(problem_.feature_map);
    if constexpr (R::kQuotient) grads.start_with_z(z_of(0, round), z_of(1, round));
    Pairs<R> pairs;
    feed.for_each_piece([&]<bool kRounded>(const Piece<R>& piece) {
      grads.template read_states<kRounded>(piece);
      if (round == 0) pairs.template add<kRounded>(piece);
    });
    if (round == 0) pairs.publish(problem_);
    inputs.widen_gates();
    __syncthreads();
    grads.finish();
    __syncthreads();
    inputs.store_grads();
  }

  LINATTN_DEVICE void find_origins(const Span& span, int head) const {
    const int n = lane();
    if (n >= Tensors::kCount) return;
    const int which = n < Tensors::state(1, 0) ? 0 : 1;
    const std::int64_t checkpoint =
        span.checkpoint(problem_, R::kSpan, which == 0 ? Sweep::kForward : Sweep::kReverse);
    if (n == Tensors::state(which, 0)) memory_.has_checkpoint[which] = checkpoint >= 0;
    const std::int64_t row = n < Tensors::kStates ? span.tokens.begin : checkpoint;
    const Rows& rows = tensors_.rows[n];
    memory_.origins[n] = span.batch * rows.batch_stride + head / rows.sharing * rows.head_stride +
                         row * rows.row_stride;
  }

  LINATTN_DEVICE void find_live_tokens(const Span& span, int head) const {
    const auto tokens = static_cast<int>(span.tokens.size());
    std::uint64_t keys = 0;
#pragma unroll
    for (int first = 0; first < R::kSpan; first += kWarp) {
      const int token = first + lane();
      const bool is_live =
          token < tokens && !problem_.mask.ignores(span.batch, span.tokens.begin + token);
      keys |= std::uint64_t{__ballot_sync(~0U, is_live ? 1 : 0)} << first;
    }
    if (lane() != 0) return;
    const std::uint64_t queries =
        problem_.ignores_queries ? keys : ~std::uint64_t{0} >> (64 - tokens);
    memory_.live[0] = problem_.query ? queries : 0;
    memory_.live[1] = problem_.key ? keys : 0;
    memory_.batch = span.batch;
    memory_.first_token = span.tokens.begin;
    memory_.head = head;
    memory_.tokens = tokens;
  }

  // Fills in the scalars of roles.cuh. A thread takes a token.
  LINATTN_DEVICE void find_scalars() const {
    const int token = thread_index() % R::kSpan;
    const bool has_query = memory_.is_live(kQuery, token);
    const bool has_key = memory_.is_live(kKey, token);
    const TokenGateReader<R> reader(problem_, memory_.batch, memory_.head);
    const auto pending = reader.load(memory_.first_token + token, has_key);
    float weight = has_query ? static_cast<float>(problem_.scale) : 0;
    if constexpr (R::kQuotient) {
      const auto weights = has_query
                               ? QuotientWeights::of(problem_, tensors_.dots, memory_.batch,
                                                     memory_.head, memory_.first_token + token)
                               : QuotientWeights{};
      weight = weights.weight;
      if (thread_index() < R::kSpan) memory_.biases[token] = weights.bias;
    }
    if constexpr (!R::kDplr) {
      if (is_l2norm()) with_l2norm([](auto&& norm) { norm.find_factors(); });
      __syncthreads();
    }
    if (thread_index() >= R::kSpan) return;
    const TokenGates gates = reader.read(pending, has_key);
    const float query_norm = is_l2norm() ? memory_.norms[kQuery][token] : 1;
    const float key_norm = is_l2norm() ? memory_.norms[kKey][token] : 1;
    // The delta rule's r holds its key's factor already; see format.h.
    const float write = R::kDelta ? gates.weight : gates.weight * key_norm;
    const bool is_last = (memory_.live[0] | memory_.live[1]) >> token <= 1;
    memory_.token_gates[token] = gates.log_decay;
    memory_.scalars[0][token] = weight * query_norm;
    if (R::kDelta) memory_.scalars[1][token] = -gates.weight * key_norm * key_norm;
    if (R::kDplr) memory_.scalars[1][token] = token + 1 < R::kSpan ? 1 : 0;
#pragma unroll
    for (int n = 0; n < R::kWriters; ++n) {
      memory_.scalars[R::kReaders + n][token] = write;
      memory_.pair_scalars[n][token] = is_last ? 0 : write;
    }
  }

  // This warp's channels of z (0) or dz (1).
  LINATTN_DEVICE RowValues z_of(int which, int round) const {
    if (!memory_.has_checkpoint[which]) return {};
    const RowPlace z = memory_.place(tensors_, Tensors::state(which, 3), 0, 0, true);
    return RowValues::load(z.at<float>(0) + round * kRoundChannels + warp() * kTile);
  }

  const Problem& problem_;
  const Tensors& tensors_;
  Memory<R>& memory_;
};

// Heads are neighbours, as they often are in memory.
template <class R>
__global__ void __launch_bounds__(kThreads, R::kBlocks)
    computed_gradients_kernel(const __grid_constant__ Problem problem,
                              const __grid_constant__ Tensors tensors, unsigned slots) {
  const auto heads = static_cast<unsigned>(problem.heads);
  const Span span =
      Span::in_slot(problem, R::kSpan, blockIdx.x / heads / slots, blockIdx.x / heads % slots);
  if (span.tokens.size() > 0)
    SpanGradients<R>(problem, tensors, span, static_cast<int>(blockIdx.x % heads)).run();
}

}  // namespace gradients

template <DType kDType, Kind kKind>
void launch_computed_gradients(const Work& work, cudaStream_t stream) {
  using namespace gradients;
  using R = Roles<kDType, kKind>;
  const Problem& problem = work.problem;
  const std::int64_t slots = Span::slots_in_row(problem, R::kSpan);
  launch(computed_gradients_kernel<R>,
         {problem.batch * slots * problem.heads, kThreads, Feed<R>::kBytes}, stream, problem,
         Tensors::of<R>(work), static_cast<unsigned>(slots));
}

}  // namespace linattn::cuda::attention::gated

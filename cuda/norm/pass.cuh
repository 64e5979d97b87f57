// One thread's part of the forward or the backward pass.
#pragma once

#include "cuda/norm/teams.cuh"
#include "norm/algebra.h"

namespace linattn::cuda::norm {

LINATTN_DEVICE float fast_sigmoid(float p) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * p)); }
LINATTN_DEVICE double fast_sigmoid(double p) { return sigmoid(p); }
LINATTN_DEVICE float inverse_sqrt(float x) { return ptx::reciprocal_sqrt(x); }
LINATTN_DEVICE double inverse_sqrt(double x) { return 1 / std::sqrt(x); }

template <class Piece, bool kBackward>
class Pass {
  using T = typename Piece::Number;
  static constexpr int kWidth = Piece::kWidth;
  static constexpr int kSums = kBackward ? 2 : 1;
  static constexpr DType kShareDType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  using Numbers = T[kWidth];

 public:
  static std::size_t shared_bytes(const Teams& teams) {
    const int of_threads = kBackward && teams.per_block > 1 ? teams.threads() * kWidth : 0;
    return greater(TeamSums<T, kSums>::kSharedNumbers, of_threads) * sizeof(T);
  }

  LINATTN_DEVICE Pass(const Problem& problem, const Teams& teams)
      : problem_(problem),
        teams_(teams),
        team_(thread_index() / teams.size),
        piece_(thread_index() % teams.size),
        turn_(blockIdx.x / problem.groups),
        first_channel_(static_cast<int>(blockIdx.x % problem.groups) * problem.group_size) {}

  // For a thread with at most one piece. The piece stays in registers between the sums and the
  // results, and is fetched a row ahead. The block stores one share.
  LINATTN_DEVICE void hold() {
    const std::int64_t rows = problem_.rows();
    const bool has_piece = piece_ < teams_.pieces;
    std::int64_t number = first_row();
    Row row = problem_.row(number);
    Tokens next = has_piece && number < rows ? fetch(row, piece_) : Tokens{};
    Numbers weights = {};
    Numbers share = {};
    if (has_piece) load_weights(piece_, weights);
    for (; number - team_ < rows; number += teams_.rows_per_turn()) {
      const Channels channels = widen(next);
      problem_.advance(row, teams_.step);
      if (has_piece && number + teams_.rows_per_turn() < rows) next = fetch(row, piece_);
      T sums[kSums] = {};
      add_terms(channels, weights, sums);
      const Scales<T> scales = scales_of(sums);
      if (has_piece && number < rows)
        store_results(channels, weights, scales, number, piece_, share);
    }
    if (!has_shares()) return;
    if (teams_.per_block > 1) sum_over_teams(share);
    if (has_piece && team_ == 0) Piece::store(kShareDType, share_at(turn_, piece_), share);
  }

  // For any number of pieces, each of which is read twice. Every team adds up a share in memory.
  LINATTN_DEVICE void stream() {
    const std::int64_t rows = problem_.rows();
    Row row = problem_.row(first_row());
    for (std::int64_t number = first_row(); number - team_ < rows;
         number += teams_.rows_per_turn()) {
      const auto for_each_piece = [&](auto visit) {
#pragma unroll 1
        for (int piece = piece_; piece < teams_.pieces && number < rows; piece += teams_.size) {
          const Tokens tokens = fetch(row, piece);
          Numbers weights;
          load_weights(piece, weights);
          visit(piece, widen(tokens), weights);
        }
      };
      T sums[kSums] = {};
      for_each_piece([&](int /*piece*/, const Channels& channels, const Numbers& weights) {
        add_terms(channels, weights, sums);
      });
      const Scales<T> scales = scales_of(sums);
      for_each_piece([&](int piece, const Channels& channels, const Numbers& weights) {
        Numbers share = {};
        if (has_shares() && number > first_row())
          load(kShareDType, share_at(first_row(), piece), share);
        store_results(channels, weights, scales, number, piece, share);
        if (has_shares()) Piece::store(kShareDType, share_at(first_row(), piece), share);
      });
      problem_.advance(row, teams_.step);
    }
  }

 private:
  struct Tokens {
    Piece x, gate, grad_out;
  };

  struct Channels {
    Numbers x, factors, slopes, grad_out;
  };

  LINATTN_DEVICE int channel_of(int piece) const { return first_channel_ + piece * kWidth; }
  LINATTN_DEVICE bool has_shares() const { return kBackward && problem_.grad.shares; }
  LINATTN_DEVICE std::int64_t first_row() const {
    return std::int64_t{turn_} * teams_.per_block + team_;
  }
  LINATTN_DEVICE std::byte* share_at(std::int64_t share, int piece) const {
    return problem_.grad.shares.at(share * problem_.channels() + channel_of(piece));
  }

  LINATTN_DEVICE Tokens fetch(const Row& row, int piece) const {
    Tokens tokens;
    const int channel = channel_of(piece);
    tokens.x.fetch(problem_.x.dtype, problem_.x.at(row, channel));
    if (problem_.gate) tokens.gate.fetch(problem_.gate.dtype, problem_.gate.at(row, channel));
    if (kBackward) tokens.grad_out.fetch(problem_.x.dtype, problem_.grad.out.at(row, channel));
    return tokens;
  }

  LINATTN_DEVICE static void load(DType dtype, const std::byte* from, Numbers& to) {
    Piece piece;
    piece.fetch(dtype, from);
    piece.widen(dtype, to);
  }

  LINATTN_DEVICE void load_weights(int piece, Numbers& to) const {
    if (problem_.weight)
      return load(problem_.weight.dtype, problem_.weight.at({}, channel_of(piece)), to);
#pragma unroll
    for (T& weight : to) weight = 1;
  }

  LINATTN_DEVICE Channels widen(const Tokens& tokens) const {
    Channels channels;
    Numbers gates;
    tokens.x.widen(problem_.x.dtype, channels.x);
    tokens.grad_out.widen(problem_.x.dtype, channels.grad_out);
    tokens.gate.widen(problem_.gate.dtype, gates);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const Gate<T> gate{gates[e], fast_sigmoid(gates[e])};
      channels.factors[e] = problem_.gate ? gate.factor(problem_.silu) : 1;
      channels.slopes[e] = gate.slope(problem_.silu);
    }
    return channels;
  }

  // The terms of mean(n^2), and of mean(dout w u).
  LINATTN_DEVICE void add_terms(const Channels& channels, const Numbers& weights,
                                T (&sums)[kSums]) const {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      const T u = channels.x[e] * channels.factors[e];
      const T n = problem_.gate_first ? u : channels.x[e];
      sums[0] += n * n;
      if constexpr (kBackward) sums[1] += channels.grad_out[e] * weights[e] * u;
    }
  }

  // From the thread's terms. The whole block must call it.
  LINATTN_DEVICE Scales<T> scales_of(T (&sums)[kSums]) {
    sum_over_team_(teams_.size, sums);
    const T r = inverse_sqrt(sums[0] * share_of_one_ + static_cast<T>(problem_.eps));
    return Scales<T>::of(r, sums[kSums - 1] * share_of_one_);  // m is for the backward pass
  }

  // The output, or the gradients, of which the weight's is added to `share`.
  LINATTN_DEVICE void store_results(const Channels& channels, const Numbers& weights,
                                    Scales<T> scales, std::int64_t row, int piece,
                                    Numbers& share) const {
    const std::int64_t element = row * problem_.channels() + channel_of(piece);
    const auto store = [&](const Output& to, const Numbers& numbers) {
      Piece::store(to.dtype, to.at(element), numbers);
    };
    Numbers results;
    if constexpr (kBackward) {
      Numbers grad_gates;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        const auto gradients = channel_gradients(channels.x[e], channels.factors[e], weights[e],
                                                 channels.grad_out[e], scales, problem_.gate_first);
        results[e] = gradients.x;
        grad_gates[e] = gradients.factor * channels.slopes[e];
        share[e] += gradients.weight;
      }
      if (problem_.gate) store(problem_.grad.gate, grad_gates);
    } else {
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        results[e] = channels.x[e] * channels.factors[e] * scales.r * weights[e];
    }
    store(kBackward ? problem_.grad.x : problem_.out, results);
  }

  // Adds the other teams' shares to the first team's, in their order.
  LINATTN_DEVICE void sum_over_teams(Numbers& share) const {
    T* of_threads = reinterpret_cast<T*>(ptx::shared_memory());
#pragma unroll
    for (int e = 0; e < kWidth; ++e) of_threads[e * thread_count() + thread_index()] = share[e];
    __syncthreads();
    if (team_ > 0) return;
    for (int thread = piece_ + teams_.size; thread < thread_count(); thread += teams_.size) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) share[e] += of_threads[e * thread_count() + thread];
    }
  }

  const Problem& problem_;
  const Teams& teams_;
  const int team_;
  const int piece_;      // the thread's first
  const unsigned turn_;  // the block's place among those of its group
  const int first_channel_;
  const T share_of_one_ = T(1) / static_cast<T>(problem_.group_size);  // of a mean
  TeamSums<T, kSums> sum_over_team_;
};

}  // namespace linattn::cuda::norm

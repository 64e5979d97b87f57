// A round of a sequence's tokens in shared memory: loading them, and storing their outputs.
#pragma once

#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cuda/attention/features.cuh"
#include "cuda/attention/step/shape.h"

namespace linattn::cuda::attention::stepping {

// For one output head, and the band that starts at column `left`. Tokens are numbered from the
// round's first, which is at position `first` of the batch's row.
template <class T, class Rule>
class Round {
  static constexpr int kSize = Pack<T>::kSize;

 public:
  LINATTN_DEVICE Round(const Problem& problem, const Shape& shape, std::int64_t batch, int head,
                       int left)
      : problem_(problem), shape_(shape), batch_(batch), head_(head), left_(left) {}

  LINATTN_DEVICE Token<T>& token(int t) const {
    return *reinterpret_cast<Token<T>*>(ptx::shared_memory() + t * shape_.token_bytes);
  }

  LINATTN_DEVICE Vector<T> operand(int t, Operand which) const {
    return {reinterpret_cast<T*>(&token(t) + 1) + which * shape_.rows};
  }

  LINATTN_DEVICE Vector<T> z() const { return {reinterpret_cast<T*>(&token(shape_.round))}; }

  // Calls visit(p) for this lane's packs of an operand, or of z.
  template <class Visit>
  LINATTN_DEVICE void for_each_pack(Visit visit) const {
#pragma unroll 1
    for (int p = lane(); p * kSize < shape_.rows; p += kWarp) visit(p);
  }

  LINATTN_DEVICE bool has_state_space() const { return !Rule::kErases && problem_.state_space; }
  LINATTN_DEVICE bool has_bonus() const { return !Rule::kErases && problem_.bonus; }

  // Each input of each token is one warp's job, so that the waits for memory overlap. A decay per
  // channel costs more, and has a job for every 32 channels.
  LINATTN_DEVICE void load(std::int64_t first, int count) const {
    constexpr int kFeatures = Rule::kWrites == 2 ? 4 : 2;
    const int jobs =
        kFeatures + 1 + (problem_.log_decay.width > 1 ? ceil_div(shape_.rows, kWarp) : 1);
    int job = uniform_warp();
#pragma unroll 1
    for (int t = 0; t < count; ++t, job -= jobs) {
#pragma unroll 1
      for (; job < jobs; job += warp_count()) {
        if (job < kFeatures) {
          load_features(t, first + t, static_cast<Operand>(kQuery + job));
        } else if (job == kFeatures) {
          load_values(t, first + t);
        } else {
          load_decays(t, first + t, (job - kFeatures - 1) * kWarp + lane());
        }
      }
    }
  }

  // One warp finds q . u k.
  LINATTN_DEVICE void score_own_write(int t) const {
    const GlobalRow<T> bonus(row_at(problem_.bonus.rows, 0, head_), problem_.key_dim,
                             problem_.bonus.dtype);
    T sum = 0;
    for_each_pack([&](int p) {
      sum += (operand(t, kQuery).pack(p) * bonus.load(p) * operand(t, kKey).pack(p)).sum();
    });
    sum = sum_lanes(sum);
    if (lane() == 0) token(t).own_score = sum;
  }

  // The total of the warps' shares, for the band's p-th pack of columns.
  LINATTN_DEVICE Pack<T> total(const Pack<T>* shares, int p) const {
    Pack<T> sum = shares[p];
#pragma unroll 1
    for (int d = 1; d < shape_.depth; ++d)
      sum += shares[d * shape_.width.value() * kColumnLanes + p];
    return sum;
  }

  LINATTN_DEVICE void store_outputs(std::int64_t first, int count) const {
#pragma unroll 1
    for (int t = uniform_warp(); t < count; t += warp_count()) {
      if (lane() * kSize >= shape_.band) continue;
      const bool is_zero = problem_.masks_queries() && token(t).is_ignored;
      band_of(problem_.out, first + t).store(lane(), is_zero ? Pack<T>{} : output(t, first + t));
    }
  }

 private:
  // A row of V numbers, from the band on. It has at most one pack of the band for each lane.
  LINATTN_DEVICE GlobalRow<T> band_of(const Rows& rows, std::int64_t position) const {
    return {row_at(rows, batch_, head_, position) + left_ * size_of(problem_.dtype),
            lesser(problem_.value_dim - left_, shape_.band), problem_.dtype};
  }

  // The query, the key, or an operand of the second write, whose rule has no feature map.
  LINATTN_DEVICE void load_features(int t, std::int64_t position, Operand which) const {
    const Rows* rows = which == kQuery ? &problem_.query : &problem_.key;
    if (Rule::kWrites == 2 && which > kKey)
      rows = which == kSecondReader ? &problem_.low_rank.a : &problem_.low_rank.b;
    const GlobalRow<T> from(row_at(*rows, batch_, head_, position), problem_.key_dim,
                            problem_.dtype);
    const Vector<T> to = operand(t, which);
    T squares = 0;
    for_each_pack([&](int p) {
      Pack<T> x = from.load(p);
      if (problem_.feature_map == FeatureMap::kElu || problem_.feature_map == FeatureMap::kRelu) {
        x = Pack<T>::of([&](int e) {
          return p * kSize + e < problem_.key_dim ? feature(problem_.feature_map, x[e], T(1)) : 0;
        });
      }
      to.pack(p) = x;
      squares += (x * x).sum();
    });
    if (problem_.feature_map != FeatureMap::kL2Norm) return;
    const T factor = l2_factor(sum_lanes(squares));
    for_each_pack([&](int p) { to.pack(p) = to.pack(p) * factor; });
  }

  // Also whether the token is ignored, and its beta.
  LINATTN_DEVICE void load_values(int t, std::int64_t position) const {
    const bool is_ignored = problem_.mask.ignores(batch_, position);
    T gain = 1;
    if constexpr (std::is_same_v<Rule, DeltaRule>)
      gain = Rule::template beta_of<T>(problem_, batch_, head_)(position);
    token(t).values[lane()] = band_of(problem_.value, position).load(lane());
    if (lane() != 0) return;
    token(t).is_ignored = is_ignored;
    if (!has_state_space()) token(t).gain = gain;
  }

  // Channel k of a decay per channel, or else all channels. Also Mamba-2's step size.
  LINATTN_DEVICE void load_decays(int t, std::int64_t position, int k) const {
    const bool is_per_channel = problem_.log_decay.width > 1;
    T log = 0;
    if (has_state_space()) {
      const auto gate = StateSpaceRule::Decays<T>(problem_, batch_, head_).gate(position);
      if (lane() == 0) token(t).gain = gate.step.size;
      log = gate.log;
    } else {
      log = decay_reader()(position, is_per_channel ? lesser(k, problem_.key_dim - 1) : 0);
    }
    const DecayFactor<T> factor = decay_factor(log);
    if (is_per_channel) {
      if (k >= shape_.rows) return;
      operand(t, kDecayHigh)[k] = factor.high;
      operand(t, kDecayLow)[k] = factor.low;
      return;
    }
    for_each_pack([&](int p) {
      operand(t, kDecayHigh).pack(p) = Pack<T>::of([&](int) { return factor.high; });
      operand(t, kDecayLow).pack(p) = Pack<T>::of([&](int) { return factor.low; });
    });
  }

  // Only the delta rule has raw gates.
  LINATTN_DEVICE auto decay_reader() const {
    if constexpr (std::is_same_v<Rule, DeltaRule>) {
      return problem_.log_decay_of<T>(batch_, head_);
    } else {
      return GateReader<T>(problem_.log_decay, problem_.mask, batch_, head_);
    }
  }

  // This lane's pack of the band.
  LINATTN_DEVICE Pack<T> output(int t, std::int64_t position) const {
    const Token<T>& own = token(t);
    Pack<T> out = total(own.outputs, lane());
    if (has_bonus()) out += own.values[lane()] * own.own_score;
    if (has_state_space()) out = skip_and_gate(out, own.values[lane()], position);
    if (!problem_.normalize) return out * T(problem_.scale);
    if (left_ + lane() == 0) save_denominator(problem_, batch_, head_, position, own.query_dot_z);
    return out * output_weight<T>(problem_, own.query_dot_z);
  }

  LINATTN_DEVICE Pack<T> skip_and_gate(Pack<T> y, Pack<T> values, std::int64_t position) const {
    const StateSpace& space = problem_.state_space;
    if (space.skip) {
      y += values * Pack<T>::of([&](int e) {
             return space.skip_of<T>(head_,
                                     lesser(left_ + lane() * kSize + e, problem_.value_dim - 1));
           });
    }
    if (space.divisor) return y * space.inverse_divisor<T>(batch_, head_, position);
    if (!space.gate) return y;
    const Pack<T> gate = band_of(space.gate, position).load(lane());
    return y * Pack<T>::of([&](int e) { return gate[e] * sigmoid(gate[e]); });
  }

  const Problem& problem_;
  const Shape& shape_;
  const std::int64_t batch_;
  const int head_;
  const int left_;
};

}  // namespace linattn::cuda::attention::stepping

// The products of roles.cuh on a chunk that is in the scratch. Every rule is made of them.
#pragma once

#include "cuda/attention/general/decay.cuh"
#include "cuda/tiles/block_product.cuh"

namespace linattn::cuda::attention {

// Each public member starts after a barrier and ends with one. A chunk may write more than once;
// the state is `fresh` until it has, and is read and decayed only then.
template <class T>
class GeneralChunk {
  using Decay = GeneralDecay<T>;

 public:
  LINATTN_DEVICE GeneralChunk(const GeneralJob<T>& job, const Decay& decay)
      : job_(job), scratch_(job.scratch), decay_(decay) {}

  // Fills the scores, and the result with what the readers read from a fresh state.
  LINATTN_DEVICE void read(bool fresh) const {
    if (decay_.on_selectors()) {
      score_through_gates();
      __syncthreads();
    } else if (job_.writes) {
      multiply_rows(scratch_.readers(), scratch_.selectors(), job_.inner,
                    [&](int i, int j, T dot) { set_score(i, j, dot); });
    }
    if (fresh) read_state();
    __syncthreads();
  }

  // The chunk is summed from zero and then added, which keeps long sequences accurate.
  LINATTN_DEVICE void write(bool fresh) const {
    const Panel<T> features =
        transposes_state(job_.role) ? scratch_.contents() : scratch_.selectors();
    if (decay_.per_channel()) {
      decay_.carry(features);
      __syncthreads();
    }
    const bool decays = fresh && decay_;
    if (!decays) {
      write_state([](int /*row*/, int /*p*/, Pack<T> before, Pack<T> sum) { return before + sum; });
    } else if (decay_.on_contents()) {
      write_state([&](int /*row*/, int p, Pack<T> before, Pack<T> sum) {
        return decay_.totals(p)(before, sum);
      });
    } else {
      write_state([&](int row, int /*p*/, Pack<T> before, Pack<T> sum) {
        return decay_.total(row)(before, sum);
      });
    }
    if (job_.normalizes && job_.role != Role::kValueGrad) write_z(features, decays);
    __syncthreads();
  }

 private:
  LINATTN_DEVICE void set_score(int i, int j, T dot) const {
    const T score = dot * scratch_.weights()[j] + scratch_.offsets()[j];
    scratch_.scores()(i, j) = j < (i & -job_.token_rows) ? score * decay_.between(i, j) : 0;
    if (j == i) scratch_.diagonal()[i] = score;
  }

  // Takes each reader back through the gates, past every writer, to where it meets the state.
  LINATTN_DEVICE void score_through_gates() const {
    const RowTeam team = RowTeam::mine();
    T dots[kGeneralChunk] = {};
    team.update(scratch_.readers(), job_.inner, [&](Pack<T> reader, int p) {
#pragma unroll
      for (int j = kGeneralChunk - 1; j >= 0; --j) {
        const Pack<T> selector = scratch_.selectors().pack(j, p);
        const Pack<T> gate = scratch_.gates().pack(j, p);
        dots[j] += (reader * selector).sum();
        if (j <= team.row) reader = reader * gate;
      }
      return reader;
    });
    team.sum_each(dots, [&](int j, T dot) { set_score(team.row, j, dot); });
  }

  LINATTN_DEVICE void read_state() const {
    const bool reads_z = job_.normalizes && job_.role == Role::kKeyGrad;
    multiply(scratch_.readers(), job_.state, job_.inner, job_.outer,
             [&](int i, int p, Pack<T> sum) {
               if (reads_z) sum += scratch_.z().pack(p);
               scratch_.result().pack(i, p) = sum * decay_.between(i, Decay::kState);
             });
  }

  template <class Join>
  LINATTN_DEVICE void write_state(Join join) const {
    const auto weights = [&](int n) {
      return scratch_.weights().pack(n) * scratch_.decays().pack(Decay::kEnd, n);
    };
    add_outer_products(scratch_.selectors(), scratch_.contents(), weights, job_.inner, job_.outer,
                       job_.state, join);
  }

  // z gains the keys, and dz the queries times the gradients of their denominators.
  LINATTN_DEVICE void write_z(Panel<T> features, bool decays) const {
    constexpr int kSize = Pack<T>::kSize;
#pragma unroll 1
    for (int k = reread::thread_index(); k < job_.problem.key_dim; k += kPanelThreads) {
      T sum = 0;
#pragma unroll
      for (int n = 0; n < kGeneralChunk / kSize; ++n) {
        Pack<T> factors = scratch_.decays().pack(Decay::kEnd, n);
        if (job_.role == Role::kKeyGrad) factors = factors * scratch_.offsets().pack(n);
#pragma unroll
        for (int e = 0; e < kSize; ++e) sum += features(n * kSize + e, k) * factors[e];
      }
      T& z = scratch_.z()[k];
      z = decays ? decay_.total(k)(z, sum) : z + sum;
    }
  }

  const GeneralJob<T>& job_;
  const Scratch<T>& scratch_;
  const Decay& decay_;
};

}  // namespace linattn::cuda::attention

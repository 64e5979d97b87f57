// The delta rule's steps in the general kernel. With the residual r = v - S^T k, a token writes
// u = beta r. In reverse, du = dS^T k and dv = beta du, and the token then writes (k, -dv) into dS.
#pragma once

#include "cuda/general_chunk.cuh"

namespace linattn::cuda {

// Each step starts after a barrier and ends with one.
template <class T>
class GeneralDelta : public GeneralChunk<T> {
  using Base = GeneralChunk<T>;

 public:
  using Base::Base;

 protected:
  using Base::kChunk, Base::problem_, Base::outer_, Base::tokens_;
  using Base::load_rows, Base::load_tokens, Base::read, Base::row_of, Base::write;
  using Base::scores_, Base::readers_, Base::keys_, Base::values_, Base::result_;
  using typename Base::Tokens;

  // For kOutput, with the keys as readers: turns v into u.
  LINATTN_DEVICE void correct_values(const Tokens& chunk) {
    read(true);
    substitute(chunk);
    for (int row = warp(); problem_.backward && row < chunk.size(); row += warp_count()) {
      T* residuals = row_of(problem_.grad.residuals, chunk, row);
      for (int c = lane(); c < outer_; c += kWarp) residuals[c] = result_(row, c);
    }
    if (!problem_.backward) load_rows(chunk, Input::kQuery, readers_);
    __syncthreads();
  }

  // For kValueGrad, after the queries have written: turns du into dv and dbeta, and writes again.
  LINATTN_DEVICE void correct_grads(const Tokens& chunk) {
    load_tokens(chunk, false);
    load_rows(chunk, Input::kKey, readers_);
    load_rows(chunk, Input::kKey, keys_);
    __syncthreads();
    read(false);
    substitute(chunk);
    const Gradients& grad = problem_.grad;
    for (int row = warp(); row < chunk.size(); row += warp_count()) {
      const T beta_grad = Base::dot(result_[row], row_of(grad.residuals, chunk, row), outer_);
      if (lane() == 0) *row_of(grad.beta, chunk, row) = beta_grad;
      T* exact = row_of(grad.exact_value, chunk, row);
      auto* rounded = this->template row_of<std::byte>(grad.value, chunk, row);
      for (int c = lane(); c < outer_; c += kWarp) {
        store_element(problem_.dtype, rounded, c, exact[c] = -values_(row, c));
      }
    }
    write(false);
  }

  // For kKeyGrad, before the queries write: reads the state and the writes of (k, -dv).
  LINATTN_DEVICE void read_erasures(const Tokens& chunk) {
    load_tokens(chunk, false);
    load_rows(chunk, Input::kValue, readers_);
    load_rows(chunk, Input::kErased, keys_);
    load_rows(chunk, Input::kKey, values_);
    __syncthreads();
    read(true);
    for (int row = warp(); row < kChunk; row += warp_count()) {
      for (int c = lane(); c < outer_; c += kWarp)
        result_[row][c] = this->gather(row, c, result_(row, c));
    }
    __syncthreads();
    write(true);
  }

 private:
  // What a token writes depends on the writes before it, which is a triangular system. result_
  // becomes r or du, and values_ becomes u or -dv.
  LINATTN_DEVICE void substitute(const Tokens& chunk) {
    const bool forward = this->route_.sweep == Sweep::kForward;
    T* betas = this->factors_;  // which neither role needs
    if (thread_index() < kChunk) betas[thread_index()] = this->beta(chunk, thread_index());
    __syncthreads();
    for (int c = thread_index(); c < outer_; c += thread_count()) {
      for (int row = 0; row < kChunk; ++row) {
        const T seen = row < chunk.size() ? this->gather(row, c, result_(row, c)) : 0;
        result_[row][c] = forward ? values_(row, c) - seen : seen;
        values_[row][c] = result_(row, c) * (forward ? betas[row] : -betas[row]);
      }
    }
    __syncthreads();
  }
};

}  // namespace linattn::cuda

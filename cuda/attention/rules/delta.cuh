// The delta rule in the general kernel; attention/rules/delta.h has its equations. In the table of
// roles.cuh, u takes the place of v, and in reverse a chunk writes (k, -dv) as well as its queries.
#pragma once

#include "cuda/attention/general/kernel.cuh"

namespace linattn::cuda::attention {

// Each step starts after a barrier and ends with one.
template <class T>
class DeltaChunk {
 public:
  LINATTN_DEVICE DeltaChunk(GeneralChunk<T>& chunk, const GeneralTokens& tokens)
      : chunk_(chunk), problem_(chunk.problem), role_(chunk.role), tokens_(tokens) {}

  LINATTN_DEVICE void advance() {
    chunk_.load_decay(tokens_);
    if (role_ == Role::kKeyGrad) read_erasures();
    load_operands();
    if (role_ == Role::kOutput) correct_values();
    const bool state_is_fresh = role_ != Role::kKeyGrad;  // neither read nor decayed yet
    if (chunk_.work.pass != Pass::kResiduals) {
      chunk_.read(state_is_fresh);
      for (int row = warp(); row < tokens_.size(); row += warp_count()) finish_row(row);
      __syncthreads();
    }
    chunk_.write(state_is_fresh);
    if (role_ == Role::kValueGrad) correct_value_grads();
  }

 private:
  static constexpr int kChunk = kGeneralChunk;

  LINATTN_DEVICE T beta(int row) const {
    const auto gates = DeltaRule::beta_of<T>(problem_, chunk_.task.batch, chunk_.task.head);
    return row < tokens_.size() ? gates(tokens_.token(row)) : 0;
  }

  // The gradient roles read u = beta r and -dv from what earlier passes have stored.
  LINATTN_DEVICE void load(Input input, Matrix<T> to) const {
    const bool written = input == Input::kValue && role_ != Role::kOutput;
    const bool erased = input == Input::kErased;
    const Rows& stored = written ? problem_.grad.residuals : problem_.grad.unrounded_value;
    const Source source = written || erased ? Source{stored, state_dtype(problem_.dtype)}
                                            : Source{rows_of(problem_, input), problem_.dtype};
    const T sign = erased ? -1 : 1;
    chunk_.load_rows(
        tokens_, input, source, [&](int row) { return written ? beta(row) : sign; }, to);
  }

  LINATTN_DEVICE void load_operands() {
    chunk_.load_tokens(tokens_);
    load(chunk_.operands.selector, chunk_.selectors);
    load(chunk_.operands.content, chunk_.contents);
    load(role_ == Role::kOutput ? Input::kKey : chunk_.operands.reader, chunk_.readers);
    chunk_.load_targets(tokens_);
    __syncthreads();
  }

  // dv is not final yet, and dk comes in two parts: kKeyGrad's, and then kErasureGrad's.
  LINATTN_DEVICE void finish_row(int row) const {
    const ResultRow<T> result(chunk_, tokens_, row);
    if (role_ == Role::kKeyGrad) {
      for (int c = lane(); c < chunk_.outer; c += kWarp)
        result.values[c] += chunk_.gather(row, c, 0);
    } else {
      result.gather();
    }
    result.finish(role_ != Role::kErasureGrad);
    if (role_ == Role::kKeyGrad) {
      T* partial = result.in(problem_.grad.partial_key);
      for (int c = lane(); c < chunk_.outer; c += kWarp) partial[c] = result.values[c];
    } else if (role_ == Role::kErasureGrad) {
      const T* partial = result.in(problem_.grad.partial_key);
      for (int c = lane(); c < chunk_.outer; c += kWarp) result.values[c] += partial[c];
    }
    if (chunk_.route.sweep == Sweep::kForward) result.store();
  }

  // For kOutput, with the keys as readers: turns v into u. Then the queries become the readers.
  LINATTN_DEVICE void correct_values() {
    chunk_.read(true);
    substitute();
    for (int row = warp(); problem_.backward && row < tokens_.size(); row += warp_count()) {
      T* residuals = chunk_.row_of(problem_.grad.residuals, tokens_, row);
      for (int c = lane(); c < chunk_.outer; c += kWarp) residuals[c] = chunk_.result(row, c);
    }
    if (!problem_.backward) chunk_.load_rows(tokens_, Input::kQuery, chunk_.readers);
    __syncthreads();
  }

  // For kValueGrad, after the queries have written: turns du into dv and dbeta, and writes again.
  LINATTN_DEVICE void correct_value_grads() {
    chunk_.load_tokens(tokens_, false);
    chunk_.load_rows(tokens_, Input::kKey, chunk_.readers);
    chunk_.load_rows(tokens_, Input::kKey, chunk_.selectors);
    __syncthreads();
    chunk_.read(false);
    substitute();
    const Gradients& grad = problem_.grad;
    for (int row = warp(); row < tokens_.size(); row += warp_count()) {
      const ResultRow<T> du(chunk_, tokens_, row);
      const T beta_grad = warp_dot(du.values, du.in(grad.residuals), chunk_.outer);
      if (lane() == 0) *du.in(grad.beta) = beta_grad;
      T* unrounded = du.in(grad.unrounded_value);
      auto* rounded = du.template in<std::byte>(grad.value);
      for (int c = lane(); c < chunk_.outer; c += kWarp) {
        store_element(problem_.dtype, rounded, c, unrounded[c] = -chunk_.contents(row, c));
      }
    }
    chunk_.write(false);
  }

  // For kKeyGrad, before the queries write: reads the state and the writes of (k, -dv).
  LINATTN_DEVICE void read_erasures() {
    chunk_.load_tokens(tokens_, false);
    load(Input::kValue, chunk_.readers);
    load(Input::kErased, chunk_.selectors);
    chunk_.load_rows(tokens_, Input::kKey, chunk_.contents);
    __syncthreads();
    chunk_.read(true);
    for (int row = warp(); row < kChunk; row += warp_count()) {
      for (int c = lane(); c < chunk_.outer; c += kWarp)
        chunk_.result[row][c] = chunk_.gather(row, c, chunk_.result(row, c));
    }
    __syncthreads();
    chunk_.write(true);
  }

  // What a token writes depends on the writes before it, which is a triangular system. The result
  // becomes r or du, and the contents become u or -dv.
  LINATTN_DEVICE void substitute() {
    const bool forward = chunk_.route.sweep == Sweep::kForward;
    const Matrix<T> result = chunk_.result;
    T* betas = chunk_.rule_gates;
    if (thread_index() < kChunk) betas[thread_index()] = beta(thread_index());
    __syncthreads();
    for (int c = thread_index(); c < chunk_.outer; c += thread_count()) {
      for (int row = 0; row < kChunk; ++row) {
        const T recalled = row < tokens_.size() ? chunk_.gather(row, c, result(row, c)) : 0;
        result[row][c] = forward ? chunk_.contents(row, c) - recalled : recalled;
        chunk_.contents[row][c] = result(row, c) * (forward ? betas[row] : -betas[row]);
      }
    }
    __syncthreads();
  }

  GeneralChunk<T>& chunk_;
  const Problem& problem_;
  const Role role_;
  const GeneralTokens& tokens_;
};

template <>
struct GeneralSteps<DeltaRule> {
  // The rule is causal and never split, so every chunk both reads and writes.
  template <class T>
  LINATTN_DEVICE static void advance(GeneralChunk<T>& chunk, const GeneralTokens& tokens) {
    DeltaChunk<T>(chunk, tokens).advance();
  }
};

}  // namespace linattn::cuda::attention

// The delta rule in the general kernel; attention/rules/delta.h has its equations. In the table of
// roles.cuh, u takes the place of v, and in reverse a chunk writes (k, -dv) as well as its queries.
#pragma once

#include "cuda/attention/general/kernel.cuh"

namespace linattn::cuda::attention {

// A chunk takes one or two of these steps. Each loads, reads, treats the result and writes, so one
// loop with one copy of that code runs them all.
enum class DeltaStep : std::uint8_t {
  kProduct,     // that of the role in roles.cuh
  kResiduals,   // kOutput's first: the keys read, and v becomes u
  kValueGrads,  // kValueGrad's second: du becomes dv and dbeta, and (k, -dv) is written
  kErasures,    // kKeyGrad's first: u reads the state and the writes of (k, -dv)
};

// The rule is causal and never split, so every chunk both reads and writes.
template <class T>
class GeneralSweep<T, DeltaRule> {
  using enum DeltaStep;

 public:
  // The gradient roles read r and dv from what earlier passes have stored.
  LINATTN_DEVICE GeneralSweep(const GeneralJob<T>& job, const GeneralLoader<T>& loader,
                              const GeneralDecay<T>& decay)
      : job_(job),
        grad_(job.problem.grad),
        scratch_(job.scratch),
        loader_(loader),
        decay_(decay),
        betas_(DeltaRule::beta_of<T>(job.problem, job.task.batch, job.task.head)) {
    if (job.role == Role::kOutput) return;
    loader.set_source(Input::kValue, grad_.residuals, kStateDType<T>);
    loader.set_source(Input::kErased, grad_.unrounded_value, kStateDType<T>);
  }

  LINATTN_DEVICE void operator()(GeneralTokens tokens) const {
    const GeneralChunk<T> chunk(job_, decay_);
    DeltaStep step = first_step();
    auto fetched = loader_.fetch(tokens, loads_of(step));
    T log_decay = decay_.fetch(tokens);
    T beta = fetch_beta(tokens);
    while (tokens.size() > 0) {
      const bool first = step == first_step();
      const bool last = step == last_step();
      const DeltaStep next_step = last ? first_step() : last_step();
      const GeneralTokens next_tokens = tokens.next(last ? 1 : 0);
      const bool ignored = fetched.ignored;
      loader_.load(tokens, loads_of(step), fetched);
      apply_beta(loads_of(step), beta);
      if (first) decay_.load(tokens, log_decay, ignored);
      fetched = loader_.fetch(next_tokens, loads_of(next_step));
      if (last) {
        log_decay = decay_.fetch(next_tokens);
        beta = fetch_beta(next_tokens);
      }
      __syncthreads();

      const bool fresh = first || job_.role == Role::kOutput;  // which writes once, at the end
      chunk.read(fresh);
      finish(step, tokens, fresh, ignored);
      __syncthreads();
      if (last || job_.role != Role::kOutput) chunk.write(fresh);
      step = next_step;
      tokens = next_tokens;
    }
  }

 private:
  LINATTN_DEVICE DeltaStep first_step() const {
    if (job_.role == Role::kOutput) return kResiduals;
    return job_.role == Role::kKeyGrad ? kErasures : kProduct;
  }

  LINATTN_DEVICE DeltaStep last_step() const {
    if (job_.work.pass == Pass::kResiduals) return kResiduals;
    return job_.role == Role::kValueGrad ? kValueGrads : kProduct;
  }

  LINATTN_DEVICE Loads loads_of(DeltaStep step) const {
    using enum Input;
    Loads loads{.inputs = {kKey, kKey, kValue, kValue}, .weighted = step == kProduct};
    if (step == kProduct) loads.inputs = job_.operands;
    if (step == kErasures) loads.inputs = {kValue, kErased, kKey, kKey};
    // A second step keeps what it shares with the first.
    const bool keeps_writers = step == kProduct && job_.role == Role::kOutput;
    loads.readers = step != kProduct || job_.role != Role::kKeyGrad;
    loads.selectors = !keeps_writers;
    loads.contents = !keeps_writers && step != kValueGrads;
    loads.targets = step == kValueGrads || (step == kProduct && has_features(loads.inputs.target));
    return loads;
  }

  LINATTN_DEVICE T fetch_beta(const GeneralTokens& tokens) const {
    const int row = RowTeam::mine().row;
    return row < tokens.size() ? betas_(tokens.token(row)) : 0;
  }

  // Turns the readers and selectors that were loaded as r into u = beta r, and dv into -dv.
  LINATTN_DEVICE void apply_beta(const Loads& loads, T beta) const {
    const RowTeam team = RowTeam::mine();
    const auto apply = [&](Input input, Panel<T> panel) {
      if (input != Input::kValue && input != Input::kErased) return;
      const T factor = input == Input::kValue ? beta : -1;
      team.update(panel, job_.inner, [&](Pack<T> x, int /*p*/) { return x * factor; });
    };
    if (loads.readers) apply(loads.inputs.reader, scratch_.readers());
    if (loads.selectors) apply(loads.inputs.selector, scratch_.selectors());
    if (team.lane == 0) scratch_.rule_gates()[team.row] = beta;
  }

  LINATTN_DEVICE void finish(DeltaStep step, const GeneralTokens& tokens, bool fresh,
                             bool ignored) const {
    const ResultRow<T> result(job_, decay_, tokens);
    if (step == kResiduals || step == kValueGrads) {
      substitute();
      if (job_.problem.backward) store_solution(step, result);
      return;
    }
    result.gather(fresh);
    if (step == kErasures) return;
    result.finish(job_.role != Role::kErasureGrad);
    // du is not final yet, and dk comes in two parts: kKeyGrad's, and then kErasureGrad's.
    if (job_.role == Role::kKeyGrad) result.store_in(grad_.partial_key, kStateDType<T>);
    if (job_.role == Role::kErasureGrad) result.add_from(grad_.partial_key);
    if (job_.sweep == Sweep::kForward) result.store(ignored);
  }

  // What a token writes depends on the writes before it, which is a triangular system. A thread
  // solves a column of it: the result becomes r or du, and the contents become u or -dv.
  LINATTN_DEVICE void substitute() const {
    constexpr int kSize = Pack<T>::kSize;
    const bool forward = job_.sweep == Sweep::kForward;
#pragma unroll 1
    for (int c = reread::thread_index(); c < job_.outer * kSize; c += kPanelThreads) {
      T solution[kGeneralChunk];
      T written[kGeneralChunk];
#pragma unroll
      for (int i = 0; i < kGeneralChunk; ++i) {
        T in_chunk = 0;
#pragma unroll
        for (int j = 0; j < i; ++j)
          in_chunk += scratch_.scores().pack(i, j / kSize)[j % kSize] * written[j];
        const T recalled = scratch_.result()(i, c) + in_chunk;
        const T beta = scratch_.rule_gates().pack(i / kSize)[i % kSize];
        solution[i] = forward ? scratch_.contents()(i, c) - recalled : recalled;
        written[i] = solution[i] * (forward ? beta : -beta);
      }
#pragma unroll
      for (int i = 0; i < kGeneralChunk; ++i) {
        scratch_.result()(i, c) = solution[i];
        scratch_.contents()(i, c) = written[i];
      }
    }
  }

  // Stores r, or dbeta = du . r and dv = beta du. It starts with a barrier.
  LINATTN_DEVICE void store_solution(DeltaStep step, const ResultRow<T>& result) const {
    __syncthreads();
    if (step == kResiduals) return result.store_in(grad_.residuals, kStateDType<T>);
    const T beta_grad = result.dot_targets(scratch_.result());
    result.with_element(grad_.beta, [&](T& to) { to = beta_grad; });
    const T beta = scratch_.rule_gates()[RowTeam::mine().row];
    result.update([&](Pack<T> du, int /*p*/) { return du * beta; });
    result.store_in(grad_.unrounded_value, kStateDType<T>);
    if (job_.problem.dtype != kStateDType<T>) result.store_in(grad_.value, job_.problem.dtype);
  }

  const GeneralJob<T>& job_;
  const Gradients& grad_;
  const Scratch<T>& scratch_;
  const GeneralLoader<T>& loader_;
  const GeneralDecay<T>& decay_;
  const BetaReader<T> betas_;
};

}  // namespace linattn::cuda::attention

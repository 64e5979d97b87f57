// The additive rule in the general kernel: the product of roles.cuh as it stands.
#pragma once

#include "cuda/attention/general/kernel.cuh"

namespace linattn::cuda::attention {

template <class T>
class GeneralSweep<T, AdditiveRule> {
 public:
  LINATTN_DEVICE GeneralSweep(const GeneralJob<T>& job, const GeneralLoader<T>& loader,
                              const GeneralDecay<T>& decay)
      : job_(job), loader_(loader), decay_(decay) {}

  LINATTN_DEVICE void operator()(GeneralTokens tokens) const {
    const GeneralChunk<T> chunk(job_, decay_);
    const Loads loads{.inputs = job_.operands,
                      .readers = job_.reads,
                      .selectors = job_.writes,
                      .contents = job_.writes,
                      .targets = job_.reads && has_features(job_.operands.target)};
    auto fetched = loader_.fetch(tokens, loads);
    T log_decay = decay_.fetch(tokens);
    for (; tokens.size() > 0; tokens = tokens.next()) {
      const bool ignored = fetched.ignored;
      loader_.load(tokens, loads, fetched);
      decay_.load(tokens, log_decay, ignored);
      fetched = loader_.fetch(tokens.next(), loads);
      log_decay = decay_.fetch(tokens.next());
      __syncthreads();

      if (job_.reads) {
        chunk.read(true);
        const ResultRow<T> result(job_, decay_, tokens);
        result.gather(true);
        result.finish(job_.writes);
        result.store(ignored);
        __syncthreads();
      }
      if (job_.writes) chunk.write(true);
    }
  }

 private:
  const GeneralJob<T>& job_;
  const GeneralLoader<T>& loader_;
  const GeneralDecay<T>& decay_;
};

}  // namespace linattn::cuda::attention

// The additive rule in the general kernel: the product of roles.cuh as it stands.
#pragma once

#include "cuda/attention/general/kernel.cuh"

namespace linattn::cuda::attention {

template <>
struct GeneralSteps<AdditiveRule> {
  template <class T>
  LINATTN_DEVICE static void advance(GeneralChunk<T>& chunk, const GeneralTokens& tokens) {
    if (chunk.decays) chunk.load_decay(tokens);
    chunk.load_tokens(tokens);
    if (chunk.writes) {
      chunk.load_rows(tokens, chunk.operands.selector, chunk.selectors);
      chunk.load_rows(tokens, chunk.operands.content, chunk.contents);
    }
    if (chunk.reads) {
      chunk.load_rows(tokens, chunk.operands.reader, chunk.readers);
      chunk.load_targets(tokens);
    }
    __syncthreads();

    if (chunk.reads) {
      chunk.read(true);
      for (int row = warp(); row < tokens.size(); row += warp_count()) {
        const ResultRow<T> result(chunk, tokens, row);
        result.gather();
        result.finish(chunk.writes);
        result.store();
      }
      __syncthreads();
    }
    if (chunk.writes) chunk.write(chunk.decays);
  }
};

}  // namespace linattn::cuda::attention

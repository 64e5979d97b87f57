// A decay per token, for a chunk of one token per lane. roles.cuh numbers the gates.
#pragma once

#include "cuda/attention/roles.cuh"
#include "cuda/tiles/fragments.cuh"

namespace linattn::cuda::attention {

struct ChunkDecay {
  float pairs[kWarp][kWarp + 1];  // [reader, writer]; 0 for a writer after the reader
  float readers[kWarp];           // from the state to a reader
  float writers[kWarp];           // from a writer to the chunk's end
  DecayFactor<float> total;

  // By one warp, each lane with its token's log decay.
  template <Sweep kSweep>
  LINATTN_DEVICE void set(float log) {
    const float lane_gate = decay_of(log);
    const auto gate = [&](int n) {
      const int token = n - first_gate(kSweep);
      return token < 0 || token == kWarp ? 1 : __shfl_sync(~0U, lane_gate, token);
    };
    float from_state = 1;
    float from_lane = 0;
#pragma unroll 4
    for (int n = 0; n < kWarp; ++n) {
      const float factor = gate(n);
      from_state *= factor;
      from_lane = n == lane() ? 1 : from_lane * factor;
      pairs[n][lane()] = from_lane;
      if (n == lane()) readers[n] = from_state;
    }
    writers[lane()] = from_lane * gate(kWarp);
    const float sum = sum_lanes(log);
    if (lane() == 0) total = decay_factor(sum);
  }

  // Element e of the tile of readers i and writers j.
  LINATTN_DEVICE float pair(int i, int j, int e) const {
    return pairs[i * kTile + row_of(e)][j * kTile + column_of(e)];
  }
};

}  // namespace linattn::cuda::attention

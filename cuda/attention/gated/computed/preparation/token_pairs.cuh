// How a preparing warp holds a chunk of 16 tokens.
//
// A lane's two rows of a tile are a pair of neighbouring tokens, so it relates those two without
// any other lane. The channels come in groups of 32, of which a lane loads eight neighbours. They
// make two tiles: the first has channels 0, 1, 4 and 5 of the eight, and the second the others.
#pragma once

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

inline constexpr int kGroup = 2 * kTile;

// The first token of this lane's pair, and its first channel in a group.
LINATTN_DEVICE int pair_token(int of_lane = lane()) { return of_lane / 4 * 2; }
LINATTN_DEVICE int group_channel(int of_lane = lane()) { return of_lane % 4 * 8; }

// The numbers of this lane's pair of tokens, if each lane has that of token lane % 16.
LINATTN_DEVICE RowValues by_pair(float own, int of_lane) {
  const int first = pair_token(of_lane);
  return {{__shfl_sync(~0U, own, first), __shfl_sync(~0U, own, first + 1)}};
}

// One tile of channels. What is absent or ignored is zero.
struct ChannelTile {
  Floats queries;  // phi, without "l2norm"'s factor
  Floats keys;
  Floats a;  // only for RWKV-7
  Floats b;
  Floats log2_decays;
};

}  // namespace linattn::cuda::attention::gated

// Fused multiply-adds on registers alone: the most float32 arithmetic that this processor can do.
// fma_limit.py compiles it for the machine at hand.
#include <cstdint>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12;  // enough to hide the latency

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));

}  // namespace

// Spends `flops` on this thread. The result only keeps the loop alive.
extern "C" float spend(std::int64_t flops, float factor) {
  Vec sums[kChains];
  for (int c = 0; c < kChains; ++c) sums[c] = Vec{} + static_cast<float>(c);
  for (std::int64_t left = flops; left > 0; left -= std::int64_t{2} * kChains * kLanes) {
#pragma GCC unroll 12
    for (Vec& sum : sums) sum = sum * factor + factor;
  }
  Vec total{};
  for (const Vec& sum : sums) total += sum;
  float result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result += total[lane];
  return result;
}

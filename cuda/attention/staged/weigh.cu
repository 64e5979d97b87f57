// The normaliser: each token's weight, from the sums that a forward sweep has left in the records.
#include "attention/normalizer.h"
#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {
namespace {

template <int kChunk>
__global__ void __launch_bounds__(kChunk) weigh_kernel(const __grid_constant__ Work work) {
  const Chunk chunk = Chunk::of_block(work, kChunk);
  if (chunk.record == nullptr) return;
  const Layout& layout = work.layout;
  const int row = thread_index();
  const auto* dots = part_at<float[kChunk]>(chunk.record, layout.dots);
  auto& scalars = *part_at<Scalars<kChunk>>(chunk.record, layout.matrices);
  const float query_dot_z = dots[layout.value_tiles][row];
  const float weight = output_weight<float>(work.problem, query_dot_z);
  const std::int64_t token = chunk.queries.first + row;
  Blend<float> blend;
  if (row < chunk.queries.count) {
    save_denominator(work.problem, chunk.batch, chunk.head, token, query_dot_z);
    blend = blend_of<float>(work.problem, chunk.batch, chunk.head, token);
  }
  const float blended = weight * blend.share;
  scalars.weight[row] = blended;
  if (!work.problem.backward) return;
  float grad_dot_numerator = 0;
  for (int tile = 0; tile < layout.value_tiles; ++tile) grad_dot_numerator += dots[tile][row];
  scalars.bias[row] = blended == 0 ? 0 : -weight * grad_dot_numerator - blend.offset;
}

}  // namespace

void launch_weigh(const Work& work, int chunk, cudaStream_t stream) {
  launch(chunk == 32 ? weigh_kernel<32> : weigh_kernel<64>, {work.chunks(), chunk}, stream, work);
}

}  // namespace linattn::cuda::attention::staged

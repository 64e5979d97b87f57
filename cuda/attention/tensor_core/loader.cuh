// Brings chunks from global memory into a Stage, and turns their rows into operands. Each thread
// keeps to its own vectors, so the copy and the feature map need no barrier between them.
#pragma once

#include "cuda/attention/tensor_core/features.cuh"
#include "cuda/attention/tensor_core/layout.cuh"

namespace linattn::cuda::attention {

// A sweep kReads, kWrites or, if it is causal, does both.
template <class V>
class Loader {
  using S = typename V::Shape;
  using Tokens = typename V::Tokens;
  using Half = typename V::Half;

 public:
  // One token's numbers. They wait in registers for a chunk, which hides their latency.
  struct Scalars {
    Token<float> token;
    float log_decay = 0;
  };

  LINATTN_DEVICE Loader(const Problem& problem, const Task& task)
      : problem_(problem),
        task_(task),
        readers_(global(V::kReader)),
        selectors_(global(V::kSelector)),
        contents_(global(V::kContent)) {}

  // Each chunk is one group of copies, even if it is empty.
  template <bool kReads, bool kWrites>
  LINATTN_DEVICE void fetch(const Tokens& chunk, Stage<V>& stage) const {
    if (kReads) readers_.fetch(chunk, stage.readers);
    if (kWrites) selectors_.fetch(chunk, stage.selectors);
    if (kWrites) contents_.fetch(chunk, stage.contents);
    ptx::commit_copies();
  }

  template <bool kReads, bool kWrites>
  LINATTN_DEVICE Scalars load_scalars(const Tokens& chunk) const {
    const int row = thread_index();
    Scalars scalars{load_token<float>(problem_, task_, V::kRole, chunk, row, kReads, kWrites)};
    if (V::kDecays && row < chunk.size()) {
      scalars.log_decay = problem_.log_decay_of<float>(task_.batch, task_.head)(chunk.token(row));
    }
    return scalars;
  }

  LINATTN_DEVICE static void publish(const Scalars& scalars, Stage<V>& stage) {
    if (thread_index() >= S::kChunk) return;
    stage.tokens[thread_index()] = scalars.token;
    if constexpr (V::kDecays) stage.decay.template set<V::kSweep>(scalars.log_decay);
  }

  // Waits for the older of the two chunks in flight, and makes operands of it.
  template <bool kReads, bool kWrites>
  LINATTN_DEVICE void prepare(const Tokens& chunk, Stage<V>& stage) const {
    ptx::wait_for_copies<1>();
    if (kWrites) prepare_operand<V::kSelector>(chunk, stage, stage.selectors);
    if (kWrites) prepare_operand<V::kContent>(chunk, stage, stage.contents);
    if (kReads) prepare_operand<V::kReader>(chunk, stage, stage.readers);
  }

 private:
  LINATTN_DEVICE typename V::Global global(Input input) const {
    return V::global(rows_of(problem_, input), problem_, task_, input);
  }

  // In place: phi or the centre (if any), and then the masks.
  template <Input kInput>
  LINATTN_DEVICE void prepare_operand(const Tokens& chunk, const Stage<V>& stage,
                                      typename Stage<V>::Operand& operand) const {
    if (kInput == Input::kGradOut) return;
    const bool changes =
        has_features(kInput) ? problem_.feature_map != FeatureMap::kIdentity : is_centred(problem_);
    const bool masks = is_masked(kInput) && problem_.mask.data != nullptr;
    if (!changes && !masks) return;
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      Half vector = operand.vector(tile);
      if (has_features(kInput)) {
        vector = Half::from(VectorFeatures<S>::of(problem_.feature_map, vector).y);
      } else if (changes) {
        const Floats centre = S::vector_of(SharedMemory<V>::get().centre);
        vector = Half::from(Floats::of([&](int e) { return vector[e] - centre[e]; }));
      }
      const int row = S::vector_row(tile);
      const bool ignored = is_masked(kInput) && stage.tokens[row].ignored;
      const bool live =
          row < chunk.size() && S::vector_column() < width_of(problem_, kInput) && !ignored;
      operand.vector(tile) = live ? vector : Half{};  // phi(0) need not be 0
    }
  }

  const Problem& problem_;
  const Task& task_;
  const typename V::Global readers_, selectors_, contents_;
};

}  // namespace linattn::cuda::attention

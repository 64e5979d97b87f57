// Brings chunks from global memory into a Stage, and turns their rows into operands. Each thread
// keeps to its own vectors, so the copy and the feature map need no barrier between them.
#pragma once

#include "cuda/attention/fused/features.cuh"
#include "cuda/attention/fused/layout.cuh"

namespace linattn::cuda::attention {

// A sweep kReads, kWrites or, if it is causal, does both. A chunk's `size` is its count of tokens.
template <class V, bool kReads, bool kWrites>
class Loader {
  using S = typename V::Shape;
  using Half = typename V::Half;
  using Global = typename V::Global;
  using Operand = typename Stage<V>::Operand;

 public:
  LINATTN_DEVICE Loader(const Problem& problem, const Task& task, const typename V::Tokens& first)
      : problem_(problem),
        readers_(V::inputs(problem, task, V::kReader, first)),
        selectors_(V::inputs(problem, task, V::kSelector, first)),
        contents_(V::inputs(problem, task, V::kContent, first)) {}

  // Starts to copy the next chunk. Each is one group of copies, even if it is empty.
  LINATTN_DEVICE void fetch(int size, Stage<V>& stage) {
    for_each_operand(stage,
                     [&](Input, Operand& operand, Global& from) { from.fetch(size, operand); });
    ptx::commit_copies();
  }

  // Waits for the older of the two chunks in flight, and makes operands of it in place.
  LINATTN_DEVICE void prepare(int size, Stage<V>& stage) {
    ptx::wait_for_copies<1>();
    bool has_logs = false;
    with_feature_map(problem_.feature_map, [&]<FeatureMap kMap>() {
      for_each_operand(stage, [&](Input input, Operand& operand, Global&) {
        if (kMap == FeatureMap::kIdentity || !has_features(input)) return;
        if constexpr (V::kMayHoldLogs && kMap == FeatureMap::kElu) {
          has_logs |= store_features_or_logs(operand);
        } else {
          transform(operand, [](const Half& x) { return VectorFeatures<S, kMap>::of(x).y; });
        }
      });
    });
    for_each_operand(stage, [&](Input input, Operand& operand, Global&) {
      if (input == Input::kValue && is_centred(problem_)) subtract_centre(operand);
    });
    if (size < S::kChunk || problem_.key_dim < S::kWidth || problem_.mask.data != nullptr)
      clear_absent(size, stage);
    if (V::kMayHoldLogs) stage.note_logs(has_logs && keeps_logs(stage));
  }

 private:
  template <class Visit>
  LINATTN_DEVICE void for_each_operand(Stage<V>& stage, Visit visit) {
    if (kReads) visit(V::kReader, stage.readers, readers_);
    if (kWrites) visit(V::kSelector, stage.selectors, selectors_);
    if (kWrites) visit(V::kContent, stage.contents, contents_);
  }

  template <class Change>
  LINATTN_DEVICE static void transform(Operand& operand, Change change) {
    Half vectors[S::kTokenTiles];
    S::for_each_tile([&](int tile) { vectors[tile] = operand.vector(tile); });
    S::for_each_tile([&](int tile) { operand.vector(tile) = Half::from(change(vectors[tile])); });
  }

  // The centre is 0 beyond the head's width.
  LINATTN_DEVICE static void subtract_centre(Operand& values) {
    const Floats centre = S::vector_of(SharedMemory<V>::get().centre);
    transform(values,
              [&](const Half& v) { return Floats::of([&](int e) { return v[e] - centre[e]; }); });
  }

  // Ignored tokens become zero. So does the padding, which phi or the centre may have changed.
  LINATTN_DEVICE void clear_absent(int size, Stage<V>& stage) {
    for_each_operand(stage, [&](Input input, Operand& operand, Global& from) {
      if (!is_masked(problem_, input) && input == Input::kGradOut) return;
      S::for_each_tile([&](int tile) {
        if (!from.has(size, tile) || stage.ignores(problem_, input, tile))
          operand.vector(tile) = Half{};
      });
    });
  }

  // Applies "elu", but leaves the inputs that are too low for it. Returns whether there are any.
  LINATTN_DEVICE static bool store_features_or_logs(Operand& operand) {
    Half inputs[S::kTokenTiles];
    float least = 0;
    S::for_each_tile([&](int tile) { inputs[tile] = operand.vector(tile); });
    S::for_each_tile([&](int tile) {
      operand.vector(tile) = Half::from(VectorFeatures<S, FeatureMap::kElu>::of(inputs[tile]).y);
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) least = std::fmin(least, inputs[tile][e]);
    });
    if (least >= kLeastInput) return false;
    S::for_each_tile([&](int tile) {
      const Half x = inputs[tile];
      const Half y = operand.vector(tile);
      operand.vector(tile) =
          Half::from(Floats::of([&](int e) { return x[e] < kLeastInput ? x[e] : y[e]; }));
    });
    return true;
  }

  // Whether this thread's vectors still hold a log, which is a negative number. Those of ignored
  // tokens have been cleared, and must not choose how the chunk is rounded.
  LINATTN_DEVICE bool keeps_logs(Stage<V>& stage) {
    std::uint32_t bits = 0;
#pragma unroll 1
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      for_each_operand(stage, [&](Input input, Operand& operand, Global&) {
        if (!has_features(input)) return;
        const Half held = operand.vector(tile);
        bits |= held.pairs[0] | held.pairs[1] | held.pairs[2] | held.pairs[3];
      });
    }
    return (bits & 0x80008000) != 0;
  }

  const Problem& problem_;
  Global readers_, selectors_, contents_;
};

}  // namespace linattn::cuda::attention

// What the threads of a block do together. scan/task.h has the interface.
#pragma once

#include "cuda/scan/column.cuh"
#include "scan/task.h"

namespace linattn::cuda::scan {

template <class T, int kTokens>
class Band : Column<T, kTokens> {
  using Base = scan::Column<T, kTokens>;
  using Base::problem_, Base::plan_, Base::place_, Base::batch_, Base::kChunk, Base::kWidth;

 public:
  using Column = Base;

  LINATTN_DEVICE Band(const Problem& problem, const Plan& plan, int band, std::int64_t walk,
                      const Segment& segment, Pass pass)
      : Base(problem, plan, band, segment.batch, pass),
        first_checkpoint_(first_checkpoint(problem, plan, walk, segment.tokens.begin, kChunk)) {}

  LINATTN_DEVICE int index() const { return place_.index; }

  template <class Step>
  LINATTN_DEVICE void each_column(Step step) const {
    step(static_cast<const Base&>(*this));
  }

  LINATTN_DEVICE Tile<T> running() const {
    return {this->shared() + this->layout_.running, kWidth + 1};
  }

  LINATTN_DEVICE Tile<T> checkpoint(std::int64_t chunk) const {
    return plan_.template tile<T>(problem_.workspace + plan_.summary_bytes,
                                  first_checkpoint_ + chunk, problem_.carried_planes(), index());
  }

  LINATTN_DEVICE void read(const Planes& from, std::int64_t row, int count, Tile<T> to) const {
    constexpr int kAhead = 8;  // loads that are waited for together
    Share share(from, row, place_, count, to);
    __syncthreads();
    for (int first = 0; first < count; first += kAhead) {
      T values[kAhead];
      const auto load_as = [&](DType dtype) {
        Base::template repeat<kAhead>([&](int i) {
          values[i] = first + i < share.present ? load_element<T>(dtype, share.in_tensor, 0) : 0;
          share.in_tensor += share.tensor_step;
        });
      };
      Base::with_dtype(from.dtype, load_as);
      Base::template repeat<kAhead>([&](int i) {
        if (first + i < count) share.in_tile[(first + i) * share.tile_step] = values[i];
      });
    }
    __syncthreads();
  }

  LINATTN_DEVICE void write(Tile<T> from, int count, const Planes& to, std::int64_t row) const {
    const Share share(to, row, place_, count, from);
    __syncthreads();
    Base::with_dtype(to.dtype, [&](DType dtype) {
      for (int i = 0; i < share.present; ++i)
        store_element(dtype, share.in_tensor + i * share.tensor_step, 0,
                      share.in_tile[i * share.tile_step]);
    });
    __syncthreads();  // the tokens after a snapshot change the tile
  }

  LINATTN_DEVICE bool begin_chunk(Range tokens, Needs needs) {
    const auto count = static_cast<int>(tokens.size());
    unsigned kept = (1U << count) - 1;
    if (problem_.mask.data != nullptr) {
      this->each([&](int i) {
        if (i < count && problem_.mask.ignores(batch_, tokens.begin + i)) kept ^= 1U << i;
      });
    }
    this->first_token_ = tokens.begin;
    this->stored_ = this->has_channel() ? count : 0;
    this->kept_ = this->has_channel() ? kept : 0;
    if (kept == 0 || !problem_.has_bases()) return kept != 0;
    load_bases(kept, needs);
    if (needs == Needs::kGradients) {
      const int row = thread_index() / Base::kParts;
      const bool stores = thread_index() % Base::kParts == 0 && row % kChunk < count;
      T* share = this->basis_share()[row / kChunk * problem_.planes] + tokens.begin + row % kChunk;
      this->own_share_ = stores ? share : nullptr;
    }
    return true;
  }

  LINATTN_DEVICE void end_chunk() const {}

  LINATTN_DEVICE void clear(Range tokens) const {
#pragma unroll 1
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
#pragma unroll 1
      for (int f = kOut; f < kFields; ++f) {
        const Tokens& to = problem_.tokens[f];
        if (to && this->has_channel())
          store_element(to.dtype, this->element_of(to, token), 0, T{0});
      }
      if (!problem_.backward || !problem_.has_bases()) continue;
#pragma unroll 1
      for (int r = thread_index(); r < kBases * problem_.planes; r += kWidth)
        this->basis_share()[r][token] = 0;
    }
  }

 private:
  // The `count` elements of a tile that a thread moves, of which the first few are in the tensor.
  // They are its own channel's planes, unless those are adjacent in memory: then it takes one plane
  // of several channels, so that neighbouring threads take neighbouring memory.
  struct Share {
    std::byte* in_tensor;
    T* in_tile;
    std::int64_t tensor_step;
    int tile_step;
    int present;

    LINATTN_DEVICE Share(const Planes& tensor, std::int64_t row, const BandPlace& band, int count,
                         Tile<T> tile) {
      const bool is_power_of_two = (count & (count - 1)) == 0;
      const bool across =
          tensor.plane_stride == size_of(tensor.dtype) && is_power_of_two && count <= kWidth;
      const int channel = across ? thread_index() / count : thread_index();
      const int plane = across ? thread_index() & (count - 1) : 0;
      tile_step = across ? kWidth / count : static_cast<int>(tile.stride);
      in_tile = tile[plane] + channel;
      in_tensor = tensor.at(row, band.first + channel, plane);
      tensor_step = across ? tile_step * tensor.channel_stride : tensor.plane_stride;
      const int channels_left = greater(0, band.count - channel);
      present = across ? ceil_div(channels_left, tile_step) : lesser(channels_left, 1) * count;
    }
  };

  LINATTN_DEVICE void load_bases(unsigned kept, Needs needs) const {
    const int token = thread_index() % kChunk;
    const auto load = [&](Basis which, int plane) {
      const Tokens& from = problem_.bases[which];
      if ((kept >> token & 1) == 0 || (which == kC && needs == Needs::kStates)) return T{0};
      return load_element<T>(from.dtype, from.at(batch_, this->first_token_ + token, place_.group),
                             plane);
    };
    __syncthreads();
#pragma unroll 1
    for (int s = thread_index() / kChunk; s < problem_.planes; s += kWidth / kChunk) {
      const T b = load(kB, s);
      const T c = load(kC, s);
      this->bases()[s].at[token] = b;
      this->bases()[problem_.planes + s].at[token] = c;
    }
    __syncthreads();
  }

  const std::int64_t first_checkpoint_;
};

}  // namespace linattn::cuda::scan

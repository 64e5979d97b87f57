// Moves a slab of q and k into shared memory and their gradients out of it, through "l2norm".
//
// That takes out of dx its part along x, which needs all channels. If there are two slabs, the
// first is stored less its part along its own channels of x. That is no larger than the true
// gradient, and is corrected once the second slab is known.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::raw {

// The whole block calls each member. `which` is 0 for q and 1 for k.
template <class V>
class FeatureRows {
  using Memory = GradientMemory<V>;
  using Half = typename V::Half;

  // A thread has the same vector of every kRowsAtOnce-th row.
  static constexpr int kVectors = V::kSlab / kPerLane;
  static constexpr int kRowsAtOnce = kGradientThreads / kVectors;
  static constexpr int kOwnRows = kSpan / kRowsAtOnce;

 public:
  LINATTN_DEVICE FeatureRows(const Problem& problem, int slab) : problem_(problem), slab_(slab) {}

  // By one warp.
  LINATTN_DEVICE static void locate(const GradientWork& work, const Span& span, int head,
                                    StreamRows* to) {
    const int index = reread::lane();
    if (index >= 4) return;
    const Rows rows = work.features[index];
    to[index] = {rows.at(span.batch, head, span.tokens.begin), aligned_stride(rows)};
  }

  LINATTN_DEVICE void fetch() const {
    const StreamRows rows[2] = {inputs(0), inputs(1)};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      for_each_vector(rows[which], slab_, [&](int row, const Half* from, bool exists) {
        ptx::copy_async(&own_vector(which, row), from, exists);
      });
    }
  }

  // Replaces the rows whose factor is 0, which may hold anything, with zeros.
  LINATTN_DEVICE void clear_void_rows() const {
    const Memory& memory = Memory::get();
    if (!memory.has_void_rows) return;
#pragma unroll 1
    for (int row = first_row(); row < kSpan; row += kRowsAtOnce) {
      if (memory.factors[0][row] == 0) own_vector(0, row) = {};
      if (memory.factors[1][row] == 0) own_vector(1, row) = {};
    }
    __syncthreads();
  }

  LINATTN_DEVICE void store_grads(typename V::Tiles (&grads)[2], Piece<V>& scratch,
                                  bool is_last_slab) const {
    const bool is_normalised = problem_.feature_map == FeatureMap::kL2Norm;
    is_normalised ? project(grads, scratch, is_last_slab) : __syncthreads();
    for_each_tile([&](int which, int a, int c) {
      Memory::get().features[which].store(part_.token_tile(a), part_.channel_tile(c),
                                          Half::from(grads[which][a][c]));
    });
    __syncthreads();
    const StreamRows rows[2] = {results(0), results(1)};
    Half vectors[2][kOwnRows];
#pragma unroll
    for (int n = 0; n < 2 * kOwnRows; ++n)
      vectors[n / kOwnRows][n % kOwnRows] =
          own_vector(n / kOwnRows, first_row() + n % kOwnRows * kRowsAtOnce);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Half* vector = vectors[which];
      for_each_vector(rows[which], slab_, [&](int /*row*/, Half* to, bool exists) {
        if (exists) *to = *vector;
        ++vector;
      });
    }
    if (!is_normalised || slab_ == 0) return;
#pragma unroll 1
    for (int which = 0; which < 2; ++which) correct_first_slab(which, scratch);
  }

 private:
  LINATTN_DEVICE static StreamRows inputs(int which) { return Memory::get().feature_rows[which]; }
  LINATTN_DEVICE static StreamRows results(int which) { return inputs(2 + which); }

  LINATTN_DEVICE int first_row() const { return thread_ / kVectors % kRowsAtOnce; }

  // `row` is one of this thread's, so its vectors are permuted like those of the first.
  LINATTN_DEVICE Half& own_vector(int which, int row) const {
    Half* first = &Memory::get().features[which].vector(first_row(), thread_ % kVectors);
    return first[(row - first_row()) * kVectors];
  }

  // Calls visit(row, address, whether it exists) on this thread's vectors of a slab.
  template <class Visit>
  LINATTN_DEVICE void for_each_vector(const StreamRows& rows, int slab, Visit visit) const {
    const int column = slab * V::kSlab + thread_ % kVectors * kPerLane;
    const int first = first_row();
    const int size = column < problem_.key_dim ? tokens_ : 0;
    std::byte* address = rows.first + first * rows.stride + 2 * column;
#pragma unroll
    for (int row = 0; row < kSpan; row += kRowsAtOnce, address += kRowsAtOnce * rows.stride)
      visit(first + row, reinterpret_cast<Half*>(address), first + row < size);
  }

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int n = 0; n < 4 * V::kOwnTiles; ++n)
      visit(n / V::kOwnTiles / 2, n / V::kOwnTiles % 2, n % V::kOwnTiles);
  }

  // The multiple of x that a row's gradient loses, given the last slab's dot products.
  LINATTN_DEVICE float part_along(int which, int row, const Piece<V>& scratch) const {
    const Memory& memory = Memory::get();
    float along = Pack<float>{scratch.dots[which][0][row]}.sum();
    if (slab_ != 0) along += memory.first_dots[which][0][row];
    return along * memory.factors[which][row] * memory.factors[which][row];
  }
  LINATTN_DEVICE static float part_along_first(float along, float squares) {
    return along * inverse_norm(squares) * inverse_norm(squares);
  }

  LINATTN_DEVICE void project(typename V::Tiles (&grads)[2], Piece<V>& scratch,
                              bool is_last_slab) const {
    Memory& memory = Memory::get();
    Half features[2][2][V::kOwnTiles];
    for_each_tile([&](int which, int a, int c) {
      features[which][a][c] =
          memory.features[which].tile(part_.token_tile(a), part_.channel_tile(c), Side::kLeft);
    });
    const int row = part_.summed_row();
    const auto publish_dots = [&](int n, const auto& others) {
      RowValues shares[2][2] = {};
      for_each_tile([&](int which, int a, int c) {
        shares[which][a].add_shares(times(features[which][a][c], others[which][a][c]));
      });
      const float sums[2] = {part_.sum_rows(shares[0]), part_.sum_rows(shares[1])};
      scratch.dots[0][n][row].elements[part_.quarter] = sums[0];
      scratch.dots[1][n][row].elements[part_.quarter] = sums[1];
    };
    publish_dots(0, grads);
    if (!is_last_slab) publish_dots(1, features);
    __syncthreads();

    RowValues parts[2][2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float part = part_along(which, row, scratch);
      if (!is_last_slab) {
        const float dots[2] = {scratch.dots[which][0][row].sum(),
                               scratch.dots[which][1][row].sum()};
        part = part_along_first(dots[0], dots[1]);
        if (part_.quarter == 0) {
          memory.first_dots[which][0][row] = dots[0];
          memory.first_dots[which][1][row] = dots[1];
        }
      }
#pragma unroll
      for (int n = 0; n < 4; ++n) parts[which][n / 2].x[n % 2] = __shfl_sync(~0U, part, n, 4);
    }
    for_each_tile([&](int which, int a, int c) {
      grads[which][a][c] = minus(grads[which][a][c], times(features[which][a][c], parts[which][a]));
    });
  }

  // A thread reads back what it has stored.
  LINATTN_DEVICE void correct_first_slab(int which, const Piece<V>& scratch) const {
    const Memory& memory = Memory::get();
    Half features[kOwnRows];
    Half grads[kOwnRows];
    const auto load = [&](const StreamRows& rows, Half* to) {
      for_each_vector(rows, 0, [&](int row, const Half* from, bool /*exists*/) {
        *to++ = memory.factors[which][row] != 0 ? *from : Half{};
      });
    };
    load(inputs(which), features);
    load(results(which), grads);
    int n = 0;
    for_each_vector(results(which), 0, [&](int row, Half* to, bool exists) {
      const auto& dots = memory.first_dots[which];
      const float excess =
          part_along_first(dots[0][row], dots[1][row]) - part_along(which, row, scratch);
      const Floats corrected = plus(times(grads[n]), times(features[n], RowValues::all(excess)));
      if (exists) *to = Half::from(corrected);
      ++n;
    });
  }

  const Problem& problem_;
  const int slab_;
  const WarpPart<V> part_;
  const int thread_ = reread::thread_index();
  const int tokens_ = Memory::get().tokens;
};

}  // namespace linattn::cuda::attention::gated::raw

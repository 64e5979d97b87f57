// Moves a slab of q and k into shared memory and their gradients out of it, through "l2norm".
//
// That takes out of dx its part along x, which needs all channels. If there are two slabs, the
// first is stored less its part along its own channels of x. That is no larger than the true
// gradient, and is corrected once the second slab is known.
#pragma once

#include "cuda/attention/gated/raw/gradients/memory.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::raw {

// The whole block calls each member. `which` is 0 for q and 1 for k.
template <class V>
class FeatureRows {
  using Memory = GradientMemory<V>;
  using Half = typename V::Half;
  static constexpr int kVectors = V::kSlab / kPerLane / 4;  // of a slab, for each thread

 public:
  LINATTN_DEVICE FeatureRows(const Problem& problem, const OwnToken& token, int slab)
      : problem_(problem), token_(token), slab_(slab) {}

  // Starts the copies, and for the first slab finds the norms meanwhile.
  LINATTN_DEVICE void fetch() const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Half* row = token_row(inputs(which));
      for_each_vector(slab_, counts(which), [&](int, int index, int in_row, bool exists) {
        ptx::copy_async(&own_vector(which, index), row + in_row, exists);
      });
    }
  }

  LINATTN_DEVICE void find_norms() const {
    Memory& memory = Memory::get();
    float squares[2] = {};
#pragma unroll 1
    for (int slab = 0; is_normalised() && slab * V::kSlab < problem_.key_dim; ++slab) {
      Half vectors[2][kVectors];
      load(inputs(0), slab, counts(0), vectors[0]);
      load(inputs(1), slab, counts(1), vectors[1]);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        float share = 0;
#pragma unroll
        for (const Half& vector : vectors[which]) share += dot(vector, vector);
        squares[which] += sum_lanes<4>(share);
        if (slab == 0 && OwnToken::vector() == 0)
          memory.first_norms[which][OwnToken::row()] = inverse_norm(squares[which]);
      }
    }
    if (OwnToken::vector() != 0) return;
#pragma unroll
    for (int which = 0; which < 2; ++which)
      memory.norms[which][OwnToken::row()] = is_normalised() ? inverse_norm(squares[which]) : 1;
  }

  // No warp may still be using the pieces, or another warp's tiles of q and k.
  LINATTN_DEVICE void store_grads(typename V::Tiles (&grads)[2], bool is_last_slab) const {
    if (is_normalised()) project(grads, is_last_slab);
    for_each_tile([&](int which, int a, int c) {
      Memory::get().features[which].store(V::token_tile(a), V::channel_tile(c),
                                          Half::from(grads[which][a][c]));
    });
    __syncthreads();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Half* row = token_row(results(which));
      for_each_vector(slab_, token_.exists, [&](int, int index, int in_row, bool exists) {
        if (exists) row[in_row] = own_vector(which, index);
      });
    }
    if (!is_normalised() || slab_ == 0) return;
#pragma unroll 1
    for (int which = 0; which < 2; ++which) correct_first_slab(which);
  }

 private:
  LINATTN_DEVICE bool is_normalised() const { return problem_.feature_map == FeatureMap::kL2Norm; }
  LINATTN_DEVICE bool counts(int which) const { return which == 0 ? token_.reads : token_.writes; }
  LINATTN_DEVICE const Rows& inputs(int which) const {
    return which == 0 ? problem_.query : problem_.key;
  }
  LINATTN_DEVICE const Rows& results(int which) const {
    return which == 0 ? problem_.grad.query : problem_.grad.key;
  }

  // The span's first row stands in for those that it lacks.
  LINATTN_DEVICE Half* token_row(const Rows& rows) const {
    const Memory& memory = Memory::get();
    const int row = token_.exists ? reread::thread_index() / 4 : 0;
    return rows.at<Half>(memory.span.batch, memory.first_head, memory.span.tokens.begin + row);
  }

  LINATTN_DEVICE static Half& own_vector(int which, int index) {
    return Memory::get().features[which].vector(reread::thread_index() / 4, index);
  }

  // Calls visit(n, index in the slab, index in the row, whether it exists) on this thread's
  // vectors. Odd rows go in another order, against bank conflicts.
  template <class Visit>
  LINATTN_DEVICE void for_each_vector(int slab, bool has_row, Visit visit) const {
    const int first = reread::thread_index() % 8;
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      const int index = (first ^ n % 2 * 4) + n / 2 * 8;
      const int in_row = slab * V::kSlab / kPerLane + index;
      visit(n, index, in_row, has_row && in_row * kPerLane < problem_.key_dim);
    }
  }

  LINATTN_DEVICE void load(const Rows& rows, int slab, bool has_row, Half (&to)[kVectors]) const {
    const Half* row = token_row(rows);
    for_each_vector(slab, has_row, [&](int n, int, int in_row, bool exists) {
      to[n] = exists ? row[in_row] : Half{};
    });
  }

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int n = 0; n < 4 * V::kOwnTiles; ++n)
      visit(n / V::kOwnTiles / 2, n / V::kOwnTiles % 2, n % V::kOwnTiles);
  }

  // The multiple of x that a row's gradient loses, once project() has summed x . dx over the slab.
  LINATTN_DEVICE float part_along(int which, int row, bool is_last_slab) const {
    const Memory& memory = Memory::get();
    float along = Pack<float>{memory.pieces[0].alongs[which][row]}.sum();
    if (slab_ != 0) along += memory.first_alongs[which][row];
    const float norm = (is_last_slab ? memory.norms : memory.first_norms)[which][row];
    return along * norm * norm;
  }

  LINATTN_DEVICE void project(typename V::Tiles (&grads)[2], bool is_last_slab) const {
    Memory& memory = Memory::get();
    auto& alongs = memory.pieces[0].alongs;
    Half features[2][2][V::kOwnTiles];
    RowValues shares[2][2] = {};
    for_each_tile([&](int which, int a, int c) {
      features[which][a][c] =
          memory.features[which].tile(V::token_tile(a), V::channel_tile(c), Side::kLeft);
      shares[which][a].add_shares(times(features[which][a][c], grads[which][a][c]));
    });
#pragma unroll
    for (int which = 0; which < 2; ++which)
      alongs[which][V::summed_row()].elements[V::quarter()] = V::sum_rows(shares[which]);
    __syncthreads();
    RowValues parts[2][2];
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int row = V::token_tile(n / 2 % 2) * kTile + row_of(n % 2 * 2);
      parts[n / 4][n / 2 % 2].x[n % 2] = part_along(n / 4, row, is_last_slab);
    }
    for_each_tile([&](int which, int a, int c) {
      grads[which][a][c] = minus(grads[which][a][c], times(features[which][a][c], parts[which][a]));
    });
    if (const int n = thread_index(); !is_last_slab && n < 2 * kSpan)
      memory.first_alongs[n / kSpan][n % kSpan] = alongs[n / kSpan][n % kSpan].sum();
  }

  // A thread reads back what it has stored.
  LINATTN_DEVICE void correct_first_slab(int which) const {
    const Memory& memory = Memory::get();
    const int token = reread::thread_index() / 4;
    const float norm = memory.first_norms[which][token];
    const RowValues excess = RowValues::all(memory.first_alongs[which][token] * norm * norm -
                                            part_along(which, token, true));
    Half features[kVectors];
    Half grads[kVectors];
    load(inputs(which), 0, counts(which), features);
    load(results(which), 0, counts(which), grads);
    Half* row = token_row(results(which));
    for_each_vector(0, counts(which), [&](int n, int, int in_row, bool exists) {
      if (exists) row[in_row] = Half::from(plus(times(grads[n]), times(features[n], excess)));
    });
  }

  const Problem& problem_;
  const OwnToken& token_;
  int slab_;
};

}  // namespace linattn::cuda::attention::gated::raw

// What the sweeps of every rule are made of: a warp's ways into its records and its tensors.
#pragma once

#include "cuda/attention/staged/cursor.cuh"
#include "cuda/attention/staged/feed.cuh"
#include "cuda/attention/staged/stretch.cuh"

namespace linattn::cuda::attention::staged {

template <class V, int kKeyTiles>
class ColumnAccess {
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using TokenScalars = typename V::TokenScalars;
  static constexpr int kTiles = V::kTiles;

 protected:
  LINATTN_DEVICE explicit ColumnAccess(const Stretch& stretch)
      : stretch_(stretch), work_(stretch.work), problem_(work_.problem), active_(stretch.active) {}

  // Each token's sums take the contents of the tokens that the sweep meets up to it.
  template <Sweep kSweep, class Content>
  LINATTN_DEVICE static void add_triangle(Tiles& sums, const Content (&contents)[kTiles],
                                          const typename V::Triangle& triangle) {
    V::for_each_tile([&](int from) {
      const auto operand = as_operand(contents[from]);
      V::for_each_tile([&](int to) {
        if (kSweep == Sweep::kForward && from <= to)
          add_product(sums[to], operand, triangle[pair_index(to, from)].load(Side::kRight));
        if (kSweep == Sweep::kReverse && to <= from)
          add_product(sums[to], operand,
                      triangle[pair_index(from, to)].load_transposed(Side::kRight));
      });
    });
  }

  template <Sweep kSweep>
  LINATTN_DEVICE Feed<V, kKeyTiles, kSweep> start_feed(bool with_queries) const {
    const std::int64_t first =
        kSweep == Sweep::kForward ? stretch_.slots.begin : stretch_.slots.end - 1;
    return {work_.layout, stretch_.record(first), static_cast<int>(stretch_.slots.size()),
            with_queries};
  }

  template <Sweep kSweep>
  LINATTN_DEVICE Cursor<V, kSweep> of_keys(const Rows& rows) const {
    return cursor<kSweep>(rows, stretch_.line.keys, stretch_.line.slots.begin);
  }
  template <Sweep kSweep>
  LINATTN_DEVICE Cursor<V, kSweep> of_queries(const Rows& rows) const {
    return cursor<kSweep>(rows, stretch_.line.queries, stretch_.line.first_query_slot);
  }

  // z's tile lies beyond the width of every tensor, so it loads and stores nothing.
  template <Sweep kSweep>
  LINATTN_DEVICE Cursor<V, kSweep> cursor(const Rows& rows, Range tokens,
                                          std::int64_t first_slot) const {
    const std::int64_t first = tokens.begin + (stretch_.slots.begin - first_slot) * V::kChunk;
    const auto tensor =
        tensor_at<V>(rows, rows.at(stretch_.line.batch, stretch_.head, first), problem_.value_dim);
    return {tensor[stretch_.value_tile], first, static_cast<int>(stretch_.slots.size()), tokens};
  }

  template <Sweep kSweep, class Finish>
  LINATTN_DEVICE static void store(Cursor<V, kSweep>& to, const Tiles& tiles, Finish finish) {
    Half rows[kTiles];
    V::for_each_tile([&](int i) { rows[i] = finish(i, transposed(Half::from(tiles[i]))); });
    to.store(rows);
  }

  LINATTN_DEVICE static Half unmasked(const TokenScalars& scalars, int i, const Half& rows) {
    return LiveRows(scalars.keys[lane() / 4]).keep(i, rows);
  }

  LINATTN_DEVICE typename V::ValueOperands& operands(std::byte* record) const {
    return part_at<typename V::ValueOperands>(record, work_.layout.values)[stretch_.value_tile];
  }

  LINATTN_DEVICE static auto as_operand(const Floats& tile) {
    return Split<V::kValueTerms>::from(tile);
  }
  template <int kTerms>
  LINATTN_DEVICE static Split<kTerms> as_operand(const Split<kTerms>& tile) {
    return tile;
  }

  const Stretch& stretch_;
  const Work& work_;
  const Problem& problem_;
  const bool active_;
};

}  // namespace linattn::cuda::attention::staged

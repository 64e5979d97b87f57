// A warp's 16 columns of S or dS, or z or dz alone, in float32 registers. The tiles are transposed:
// their rows are values and their columns are key channels. z is row 0.
#pragma once

#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

template <class V, int kKeyTiles>
class StateColumns {
 public:
  LINATTN_DEVICE StateColumns(const Work& work, int value_tile)
      : problem_(work.problem), layout_(work.layout), value_tile_(value_tile) {}

  LINATTN_DEVICE bool is_z() const { return value_tile_ == layout_.value_tiles; }

  LINATTN_DEVICE void load(const StateRows& from, std::int64_t row, int head) {
    for_each_element(from, row, head, [](float& own, const float& stored) { own = stored; });
  }

  LINATTN_DEVICE void store(const StateRows& to, std::int64_t row, int head) {
    if (!(is_z() ? to.z : to.kv).owned_by(head)) return;
    for_each_element(to, row, head, [](float own, float& stored) { stored = own; });
  }

  // sums += S^T features^T
  template <int kTerms, class Features>
  LINATTN_DEVICE void read(const Features (&features)[kKeyTiles], typename V::Tiles& sums) const {
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c) {
      const auto state = Split<kTerms>::from(tiles_[c]);
#pragma unroll
      for (int i = 0; i < V::kTiles; ++i)
        add_product(sums[i], state, features[c][i].load(Side::kRight));
    }
  }

  // S^T = decays S^T + contents features; null stands for no decay. The writes are summed from
  // zero, because tensor cores cut each product off at the precision of the sum that it enters.
  template <class Contents, class Features, class Decays>
  LINATTN_DEVICE void write(const Contents (&contents)[V::kTiles],
                            const Features (&features)[kKeyTiles], Decays decays) {
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c) {
      if (c > 0 && c % 4 == 0 && is_padding(c)) break;
      Floats sum = {};
#pragma unroll
      for (int j = 0; j < V::kTiles; ++j)
        add_product(sum, contents[j], features[c][j].load_transposed(Side::kRight));
      if constexpr (!std::is_null_pointer_v<Decays>)
        tiles_[c] = times(tiles_[c], load_channels(decays + c * kTile));
      tiles_[c] = plus(tiles_[c], sum);
    }
  }

  // For the gradients.
  LINATTN_DEVICE void record(std::byte* record, Sweep sweep) const {
    if (V::kQuotient && is_z()) return record_z(record, sweep);
    store_tiles(record, layout_.states, sweep, [](const Floats& tile) { return tile; });
  }

  // What record() has rounded away.
  LINATTN_DEVICE void record_remainder(std::byte* record, Sweep sweep) const {
    store_tiles(record, layout_.remainders, sweep, [](const Floats& tile) {
      return minus(tile, value_of(Split<V::kStateTerms>::from(tile)));
    });
  }

  // Problem::centre must be written, but these kernels' backward pass does not centre the values.
  // It keeps more digits instead; see Format::write_terms().
  LINATTN_DEVICE void clear_centre(std::int64_t sequence, int head) const {
    const int v = value_tile_ * kTile + reread::lane() % kTile;
    if (reread::lane() < kTile && v < problem_.value_dim)
      problem_.centre.at<float>(sequence, head)[v] = 0;
  }

 private:
  template <class Change>
  LINATTN_DEVICE void store_tiles(std::byte* record, int part, Sweep sweep, Change change) const {
    auto* to =
        part_at<typename V::StateOperands>(record, part) + value_tile_ * (kKeyTiles / kBlockWarps);
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c)
      to[c / kBlockWarps].tiles[int(sweep)][c % kBlockWarps].store(change(tiles_[c]));
  }

  LINATTN_DEVICE void record_z(std::byte* record, Sweep sweep) const {
    float* to = part_at<float[kKeyTiles * kTile]>(record, layout_.z)[int(sweep)];
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c)
      store_channels(to + c * kTile, {{tiles_[c][0], tiles_[c][1], tiles_[c][4], tiles_[c][5]}});
  }

  // An unrolled loop branches on this every few tiles. Without such a branch the compiler loads the
  // operands of all tiles at once, and spills registers.
  LINATTN_DEVICE bool is_padding(int key_tile) const {
    return key_tile * kTile >= problem_.key_dim;
  }

  // Of this lane's upper or lower row.
  LINATTN_DEVICE int value(int half) const {
    return (is_z() ? 0 : value_tile_ * kTile) + channel_at(reread::lane() / 4) + 2 * half;
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_element(const StateRows& state, std::int64_t row, int head,
                                       Visit visit) {
    const Rows& rows = is_z() ? state.z : state.kv;
    if (!rows) return;
    const std::int64_t stride = is_z() ? sizeof(float) : rows.row_stride;
    const int values = is_z() ? 1 : problem_.value_dim;
    // The lane's four keys of each tile take turns in the first one's registers. Unrolled, this
    // loop's bounds and addresses would crowd the state out of the registers.
#pragma unroll 1
    for (int key = reread::lane() % 4 * 4, n = 0; n < 4; ++n, ++key) {
      std::byte* address = rows.at(row, head) + key * stride + value(0) * sizeof(float);
#pragma unroll
      for (int c = 0; c < kKeyTiles; ++c, address += kTile * stride) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float* x = tiles_[c].x + 2 * half;
          float own = x[0];
          if (c * kTile < problem_.key_dim - key && value(half) < values)
            visit(own, reinterpret_cast<float*>(address)[2 * half]);
          x[0] = x[1];
          x[1] = x[4];
          x[4] = x[5];
          x[5] = own;
        }
      }
    }
  }

  const Problem& problem_;
  const Layout& layout_;
  const int value_tile_;
  Floats tiles_[kKeyTiles] = {};
};

}  // namespace linattn::cuda::attention::staged

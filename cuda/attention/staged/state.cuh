// A warp's 16 columns of S or dS, or z or dz alone, in float32 registers. The tiles are transposed:
// their rows are values and their columns are key channels. z is row 0.
#pragma once

#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

template <class V, int kKeyTiles>
class StateColumns {
 public:
  LINATTN_DEVICE StateColumns(const Work& work, int head, int value_tile)
      : problem_(work.problem), layout_(work.layout), head_(head), value_tile_(value_tile) {}

  LINATTN_DEVICE bool is_z() const { return value_tile_ == layout_.value_tiles; }

  LINATTN_DEVICE void load(const StateRows& from, std::int64_t row) {
    for_each_element(from, row, [](float& own, const float& stored) { own = stored; });
  }

  LINATTN_DEVICE void store(const StateRows& to, std::int64_t row) {
    if (!(is_z() ? to.z : to.kv).owned_by(head_)) return;
    for_each_element(to, row, [](float own, float& stored) { stored = own; });
  }

  // sums += S^T features^T
  template <int kTerms, class Features>
  LINATTN_DEVICE void read(const Features (&features)[kKeyTiles], typename V::Tiles& sums) const {
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c) {
      const auto state = Split<kTerms>::from(tiles_[c]);
#pragma unroll
      for (int i = 0; i < V::kTiles; ++i) add_product(sums[i], state, features[c][i].load(Side::kRight));
    }
  }

  // S^T = decays S^T + contents features; null stands for no decay. The writes are summed from zero,
  // because tensor cores cut each product off at the precision of the sum that it enters.
  template <class Contents, class Features, class Decays>
  LINATTN_DEVICE void write(const Contents (&contents)[V::kTiles],
                            const Features (&features)[kKeyTiles], Decays decays) {
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c) {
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
    auto* to = part_at<typename V::StateOperands>(record, layout_.states) +
               value_tile_ * (kKeyTiles / kBlockWarps);
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c)
      to[c / kBlockWarps].tiles[int(sweep)][c % kBlockWarps].store(tiles_[c]);
  }

  LINATTN_DEVICE void record_z(std::byte* record, Sweep sweep) const {
    float* to = part_at<float[kKeyTiles * kTile]>(record, layout_.z)[int(sweep)];
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c)
      store_channels(to + c * kTile, {{tiles_[c][0], tiles_[c][1], tiles_[c][4], tiles_[c][5]}});
  }

  // Problem::centre, given a record that holds the final z.
  LINATTN_DEVICE void store_mean_value(std::byte* record, std::int64_t sequence) const {
    RowValues sums = {};
    float total = 0;
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c) {
      const ColumnValues z = load_channels(part_at<float>(record, layout_.z) + c * kTile);
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) sums.x[e / 2 % 2] += z[e] < 0 ? -tiles_[c][e] : tiles_[c][e];
      for (const float x : z.x) total += magnitude(x);
    }
    total = sum_lanes<4>(total);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_lanes<4>(sums.x[half]);
      if (lane() % 4 == 0 && value(half) < problem_.value_dim)
        problem_.centre.at<float>(sequence, head_)[value(half)] = total == 0 ? 0 : sum / total;
    }
  }

 private:
  // Of this lane's upper or lower row.
  LINATTN_DEVICE int value(int half) const {
    return (is_z() ? 0 : value_tile_ * kTile) + channel_at(row_of(2 * half));
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_element(const StateRows& state, std::int64_t row, Visit visit) {
    const Rows& rows = is_z() ? state.z : state.kv;
    if (!rows) return;
    const std::int64_t stride = is_z() ? sizeof(float) : rows.row_stride;
    const int first_key = lane() % 4 * 4;
    const int values = is_z() ? 1 : problem_.value_dim;
    const int keys[2] = {value(0) < values ? problem_.key_dim - first_key : 0,
                         value(1) < values ? problem_.key_dim - first_key : 0};
    std::byte* address = rows.at(row, head_) + first_key * stride + value(0) * sizeof(float);
#pragma unroll
    for (int c = 0; c < kKeyTiles; ++c, address += (kTile - 4) * stride) {
#pragma unroll
      for (int n = 0; n < 4; ++n, address += stride) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (c * kTile + n < keys[half])
            visit(tiles_[c].x[n % 2 + n / 2 * 4 + 2 * half], reinterpret_cast<float*>(address)[2 * half]);
        }
      }
    }
  }

  const Problem& problem_;
  const Layout& layout_;
  const int head_;
  const int value_tile_;
  Floats tiles_[kKeyTiles] = {};
};

}  // namespace linattn::cuda::attention::staged

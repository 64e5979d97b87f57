// Tiles as sums of terms: from rows of any width, through a ring of shared memory, and back.
#include <memory>

#include "cuda/tiles/ring.cuh"
#include "cuda/tiles/row_tiles.cuh"
#include "exact.h"
#include "half.h"

namespace linattn::cuda {
namespace {

constexpr int kTokens = 27;
constexpr int kTokenTiles = 2;
constexpr int kRowLength = 80;
constexpr int kChannelTiles = kRowLength / kTile;

// These take two terms, and float32 rows.
int wide_number(int row, int column) { return 257 * number(row, column, 4) + row; }

using Piece = StoredTile<2>[kTokenTiles];
using Pieces = Ring<sizeof(Piece), 3>;

struct Memory {
  alignas(16) std::uint16_t a[kTokens][kRowLength];
  alignas(16) float b[kTokens][kRowLength];
  alignas(16) float out[kTokens][kRowLength];
  alignas(16) std::uint16_t copy_of_a[kTokens][kRowLength];
  Piece pieces[kChannelTiles];
  float own_scores[kTile];
  float column_sums[kTile];
  LaneSums lane_sums[2][kWarp];
};

template <DType kDType, class Element>
LINATTN_DEVICE auto tiles_of(Element (&rows)[kTokens][kRowLength], int width) {
  using Tiles = RowTiles<kDType, kTokenTiles>;
  const Rows view{reinterpret_cast<std::byte*>(rows), 0, 0, sizeof rows[0]};
  return Tiles(view, view.data, width, width % 4 == 0 && kRowLength % 4 == 0);
}

// Calls visit(c, piece c), as the pieces arrive in shared memory.
template <class Visit>
LINATTN_DEVICE void for_each_piece(const Memory& memory, Visit visit) {
  Pieces ring(ptx::shared_memory());
  const auto fetch = [&](int c) {
    return [&memory, c](std::byte* slot) {
      constexpr int kBytes = sizeof(Piece);
      for (int at = 16 * lane(); c < kChannelTiles && at < kBytes; at += 16 * kWarp)
        ptx::copy_async(slot + at, reinterpret_cast<const std::byte*>(memory.pieces[c]) + at, true);
    };
  };
  __syncthreads();
  for (int c = 0; c < Pieces::kAhead; ++c) ring.prime(c, fetch(c));
  for (int c = 0; c < kChannelTiles; ++c)
    visit(c, *reinterpret_cast<const Piece*>(ring.next(fetch(c + Pieces::kAhead))));
}

// By one warp: out = (a b^T)^T a, where the scores take three terms.
template <DType kDType>
__global__ void attend_kernel(Memory* memory, int width) {
  const LiveRows live = LiveRows::first(kTokens);
  Split<1> a[kChannelTiles][kTokenTiles];
  for (int c = 0; c < kChannelTiles; ++c) {
    Halves<kDType> halves[kTokenTiles];
    Floats b[kTokenTiles];
    tiles_of<kDType>(memory->a, width)[c].load(live, halves);
    tiles_of<kDType>(memory->copy_of_a, width)[c].store(live, halves);
    tiles_of<DType::kFloat32>(memory->b, width)[c].load(live, b);
    for (int i = 0; i < kTokenTiles; ++i) {
      a[c][i] = Split<1>::from(times(halves[i]));
      memory->pieces[c][i].store(b[i]);
    }
  }
  Floats scores[kTokenTiles][kTokenTiles] = {};
  for_each_piece(*memory, [&](int c, const Piece& b) {
    for (int i = 0; i < kTokenTiles; ++i) {
      add_product(scores[i][0], a[c][i], b[0].load(Side::kRight));
      add_product(scores[i][1], a[c][i], transposed(b[1].load_transposed(Side::kLeft)));
    }
  });
  for (int c = 0; c < kChannelTiles; ++c) {
    Floats out[kTokenTiles] = {};
    for (int j = 0; j < kTokenTiles; ++j) {
      for (int i = 0; i < kTokenTiles; ++i)
        add_product(out[j], transposed(Split<3>::from(scores[i][j])), transposed(a[c][i]));
    }
    tiles_of<DType::kFloat32>(memory->out, width)[c].store(live, out);
  }
  const ColumnValues own = ColumnValues::diagonal_of(scores[0][0]);
  const ColumnValues sums = ColumnValues::sums([&](int e) { return scores[0][0][e]; });
  if (lane() / 4 == 3) {
    own.store(memory->own_scores);
    sums.store(memory->column_sums);
  }
  memory->lane_sums[0][lane()] = LaneSums::of<1>(static_cast<float>(lane() * lane()));
  memory->lane_sums[1][lane()] = LaneSums::of<4>(static_cast<float>(lane() * lane()));
}

int count_wrong_lane_sums(const LaneSums (&sums)[kWarp], int stride) {
  int wrong = 0;
  for (int own = 0; own < kWarp; ++own) {
    const auto sum_within = [&](int begin, int end) {
      return static_cast<float>(sum_of(kWarp, [&](int n) {
        return begin <= n && n < end && n % stride == own % stride ? n * n : 0;
      }));
    };
    wrong += sums[own].before != sum_within(0, own) || sums[own].total != sum_within(0, kWarp) ||
             sums[own].after != sum_within(own + 1, kWarp);
  }
  return wrong;
}

template <DType kDType>
int count_wrong(int width) {
  constexpr std::uint16_t kUntouched = 0xffff;  // NaN, so it also shows a read past the width
  constexpr float kFraction = 0.3F;             // likewise
  const auto memory = std::make_unique<Memory>();
  for (int r = 0; r < kTokens; ++r) {
    for (int c = 0; c < kRowLength; ++c) {
      memory->a[r][c] = c < width ? test::encode_half(kDType, number(r, c, 3)) : kUntouched;
      memory->b[r][c] = c < width ? static_cast<float>(wide_number(r, c)) : kFraction;
      memory->copy_of_a[r][c] = kUntouched;
      memory->out[r][c] = kFraction;
    }
  }
  on_device(*memory, [&](Memory* device) {
    launch(attend_kernel<kDType>, {1, kWarp, Pieces::kBytes}, nullptr, device, width);
  });
  const auto score = [&](int i, int j) {
    return sum_of(width, [&](int c) { return number(i, c, 3) * wide_number(j, c); });
  };
  int wrong = count_wrong_lane_sums(memory->lane_sums[0], 1) +
              count_wrong_lane_sums(memory->lane_sums[1], 4);
  for (int j = 0; j < kTokens; ++j) {
    for (int c = 0; c < kRowLength; ++c) {
      const int sum = sum_of(kTokens, [&](int i) { return score(i, j) * number(i, c, 3); });
      wrong += memory->out[j][c] != (c < width ? static_cast<float>(sum) : kFraction);
      wrong += memory->copy_of_a[j][c] != memory->a[j][c];
    }
  }
  for (int j = 0; j < kTile; ++j) {
    wrong += memory->own_scores[j] != static_cast<float>(score(j, j));
    wrong += memory->column_sums[j] !=
             static_cast<float>(sum_of(kTile, [&](int i) { return score(i, j); }));
  }
  return wrong;
}

}  // namespace
}  // namespace linattn::cuda

int main() try {
  using namespace linattn::cuda;
  using enum linattn::DType;
  int wrong = report("split tiles of bfloat16, 80 wide", count_wrong<kBFloat16>(80));
  wrong += report("split tiles of bfloat16, 41 wide", count_wrong<kBFloat16>(41));
  wrong += report("split tiles of float16, 68 wide", count_wrong<kFloat16>(68));
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}

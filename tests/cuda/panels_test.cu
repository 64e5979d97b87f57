// The general kernel's panels, and their products.
#include <memory>

#include "cuda/tiles/block_product.cuh"
#include "exact.h"

namespace linattn::cuda {
namespace {

// Wider than one round of the block's tiles, and no whole number of packs.
constexpr int kInner = 71, kOuter = 77;

template <class T>
struct PlainMemory {
  static constexpr int kInnerPacks = packs_in(kInner, sizeof(T));
  static constexpr int kOuterPacks = packs_in(kOuter, sizeof(T));

  T left[kPanelRows][kInner];
  T right[kPanelRows][kOuter];
  T product[kPanelRows][kOuter];     // left matrix
  T scores[kPanelRows][kPanelRows];  // left left^T
  T team_sums[kPanelRows][kPanelRows];
  T squares[kPanelRows];
  Pack<T> weights[kPanelRows / Pack<T>::kSize];
  Pack<T> matrix[kInnerPacks * Pack<T>::kSize][kOuterPacks];  // += left^T diag(weights) right
  Pack<T> panels[2][kOuterPacks * kPanelStride];
};

template <class T>
__global__ void product_kernel(PlainMemory<T>* memory) {
  constexpr int kInnerPacks = PlainMemory<T>::kInnerPacks;
  constexpr int kOuterPacks = PlainMemory<T>::kOuterPacks;
  const auto global = [](T* row, int width) {
    return GlobalRow<T>(reinterpret_cast<std::byte*>(row), width,
                        sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32);
  };
  const Panel<T> left{memory->panels[0]};
  const Panel<T> right{memory->panels[1]};
  const Matrix<T> matrix{memory->matrix[0], kOuterPacks};
  const RowTeam team = RowTeam::mine();
  team.for_each_pack(kOuterPacks, [&](int p) {
    left.pack(team.row, p) = global(memory->left[team.row], kInner).load(p);
    right.pack(team.row, p) = global(memory->right[team.row], kOuter).load(p);
  });
  const T squares = team.dot(right, right, kOuterPacks);
  if (team.lane == 5) memory->squares[team.row] = squares;
  T terms[kPanelRows];
  for (int n = 0; n < kPanelRows; ++n) terms[n] = memory->left[team.row][n * 3 + team.lane];
  team.sum_each(terms, [&](int n, T sum) { memory->team_sums[team.row][n] += sum; });
  __syncthreads();
  multiply_rows(left, left, kInnerPacks, [&](int i, int j, T dot) { memory->scores[i][j] += dot; });
  add_outer_products(
      left, right, [&](int n) { return memory->weights[n]; }, kInnerPacks, kOuterPacks, matrix,
      [](int /*row*/, int /*p*/, Pack<T> before, Pack<T> sum) { return before + sum; });
  __syncthreads();
  multiply(left, matrix, kInnerPacks, kOuterPacks,
           [&](int i, int p, Pack<T> sum) { global(memory->product[i], kOuter).store(p, sum); });
}

template <class T>
int count_wrong_products() {
  constexpr int kSize = Pack<T>::kSize;
  const auto left = [](int r, int c) { return number(r, c, 3); };
  const auto right = [](int r, int c) { return number(r, c, 4); };
  const auto matrix = [&](int r, int c) {
    return number(r, c, 1) +
           sum_of(kPanelRows, [&](int j) { return left(j, r) * j * right(j, c); });
  };
  const auto memory = std::make_unique<PlainMemory<T>>();
  for (int r = 0; r < kPanelRows; ++r) {
    memory->weights[r / kSize].elements[r % kSize] = static_cast<T>(r);
    for (int c = 0; c < kInner; ++c) memory->left[r][c] = static_cast<T>(left(r, c));
    for (int c = 0; c < kOuter; ++c) memory->right[r][c] = static_cast<T>(right(r, c));
  }
  for (int r = 0; r < kInner; ++r) {
    for (int c = 0; c < kOuter; ++c)
      memory->matrix[r][c / kSize].elements[c % kSize] = static_cast<T>(number(r, c, 1));
  }
  on_device(*memory, [](PlainMemory<T>* device) {
    launch(product_kernel<T>, {1, kPanelThreads}, nullptr, device);
  });
  int wrong = 0;
  const auto expect = [&](T actual, int count, auto term) {
    wrong += actual != static_cast<T>(sum_of(count, term));
  };
  for (int i = 0; i < kPanelRows; ++i) {
    expect(memory->squares[i], kOuter, [&](int c) { return right(i, c) * right(i, c); });
    for (int j = 0; j < kPanelRows; ++j) {
      expect(memory->scores[i][j], kInner, [&](int c) { return left(i, c) * left(j, c); });
      expect(memory->team_sums[i][j], kTeamLanes, [&](int lane) { return left(i, j * 3 + lane); });
    }
    for (int c = 0; c < kOuter; ++c)
      expect(memory->product[i][c], kInner, [&](int k) { return left(i, k) * matrix(k, c); });
  }
  return wrong;
}

}  // namespace
}  // namespace linattn::cuda

int main() try {
  using namespace linattn::cuda;
  int wrong = report("float32 block products", count_wrong_products<float>());
  wrong += report("float64 block products", count_wrong_products<double>());
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}

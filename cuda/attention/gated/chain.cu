// Turns the summaries into the carries: S = P S + U, stretch after stretch (segments.h). A block
// takes 16 columns of one head's state, and each of its warps every eighth tile of key channels.
#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {
namespace {

constexpr int kWarps = 8;
constexpr int kOwnTiles = kMaxKeyDim / kTile / kWarps;

// No entry of a transition that keeps or shrinks every state is above 1.
constexpr float kLargestEntry = 4;

// The state before a stretch. There are two, so that a step needs only one barrier.
struct Memory {
  StoredTile<2> states[2][kMaxKeyDim / kTile];
  bool expands[kWarps];
};

class Chain {
 public:
  LINATTN_DEVICE explicit Chain(const SweepWork& work)
      : work_(work),
        tiles_(key_tiles(work.problem.key_dim)),
        value_tile_(static_cast<int>(blockIdx.x) % value_tiles(work.problem.value_dim)),
        head_(static_cast<int>(blockIdx.x) / value_tiles(work.problem.value_dim)) {}

  LINATTN_DEVICE void run() {
    const Summaries& all = work_.summaries;
    for (std::int64_t n = 0; n < work_.segments.summaries(); ++n) {
      const Link link = *own_row<Link>(all.links, 0, head_, n);
      if (link == Link::kUnused || link == Link::kStarts) {
        expands_ = false;
        for_each_own([](Floats& state, int /*c*/) { state = {}; });
      } else {
        erases(work_.problem) ? multiply(n) : decay(n);
      }
      const bool ends_segment = (n + 1) % work_.segments.stretches == 0;
      if (link != Link::kUnused) {
        for_each_own([&](Floats& state, int c) {
          Floats& summary = tile(all.states, n, value_tile_, c);
          state = plus(state, summary);
          if (ends_segment) summary = state;
        });
      }
      if (ends_segment && value_tile_ == 0) store_verdict(n);
    }
  }

 private:
  LINATTN_DEVICE static Memory& memory() {
    return *reinterpret_cast<Memory*>(ptx::shared_memory());
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_own(Visit visit) {
#pragma unroll
    for (int n = 0; n < kOwnTiles; ++n) {
      if (const int c = warp() + n * kWarps; c < tiles_) visit(own_[n], c);
    }
  }

  LINATTN_DEVICE Floats& tile(const Rows& rows, std::int64_t summary, int row, int column) const {
    return own_row<Floats>(rows, 0, head_, summary)[(row * tiles_ + column) * kWarp + lane()];
  }

  // The total decay is applied in two halves; see half_log_decay().
  LINATTN_DEVICE void decay(std::int64_t n) {
    const float* logs = own_row<float>(work_.summaries.transitions, 0, head_, n);
    for_each_own([&](Floats& state, int c) {
      ColumnValues half = load_channels(logs + c * kTile);
#pragma unroll
      for (float& x : half.x) x = decay_of(half_log_decay<float>(x));
      state = times(times(state, half), half);
    });
  }

  LINATTN_DEVICE void multiply(std::int64_t n) {
    StoredTile<2>* before = memory().states[turn_++ % 2];
    for_each_own([&](const Floats& state, int c) { before[c].store(state); });
    __syncthreads();
    for_each_own([&](Floats& state, int c) {
      state = {};
      for (int first = 0; first < tiles_; first += 4) {
        Floats transition[4];
#pragma unroll
        for (int k = 0; k < 4; ++k)
          transition[k] = tile(work_.summaries.transitions, n, first + k, c);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (const float entry : transition[k].x)
            expands_ |= !(magnitude(entry) <= kLargestEntry);
          add_product(state, before[first + k].load(Side::kLeft),
                      transposed(Split<2>::from(transition[k])));
        }
      }
    });
  }

  LINATTN_DEVICE void store_verdict(std::int64_t n) const {
    const bool expands = __any_sync(~0U, expands_) != 0;
    if (lane() == 0) memory().expands[warp()] = expands;
    __syncthreads();
    const bool lacks = __any_sync(~0U, memory().expands[lane() % kWarps]) != 0;
    if (thread_index() == 0)
      *own_row<std::uint8_t>(work_.summaries.lacks_carry, 0, head_, n) = lacks ? 1 : 0;
    __syncthreads();
  }

  const SweepWork& work_;
  const int tiles_;
  const int value_tile_;
  const int head_;
  unsigned turn_ = 0;
  bool expands_ = false;  // in this lane's entries, since the state last started afresh
  Floats own_[kOwnTiles] = {};
};

__global__ void __launch_bounds__(kWarps* kWarp)
    chain_kernel(const __grid_constant__ SweepWork work) {
  Chain(work).run();
}

}  // namespace

void launch_chain(const SweepWork& work, cudaStream_t stream) {
  const std::int64_t blocks =
      std::int64_t{work.problem.heads} * value_tiles(work.problem.value_dim);
  launch(chain_kernel, {blocks, kWarps * kWarp, sizeof(Memory)}, stream, work);
}

}  // namespace linattn::cuda::attention::gated

// Turns the summaries into the carries: S = P S + U, stretch after stretch (segments.h). A block
// takes 16 columns of one head's state, and each of its warps every eighth tile of key channels.
#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {
namespace {

constexpr int kWarps = 8;
constexpr int kOwnTiles = kMaxKeyDim / kTile / kWarps;
constexpr int kAtOnce = 8;  // tiles of a transition that a warp loads

// No entry of a transition that keeps or shrinks every state is above 1.
constexpr float kLargestEntry = 4;

// The state before a stretch. There are two, so that a step needs only one barrier.
struct Memory {
  StoredTile<2> states[2][kMaxKeyDim / kTile];
  bool expands[kWarps];
};

// When normalising, one more block takes z.
LINATTN_INLINE int blocks_per_head(const SweepWork& work) {
  return value_tiles(work.problem.value_dim) + (work.summaries.z ? 1 : 0);
}

// The total decay is applied in two halves; see half_log_decay().
LINATTN_DEVICE float half_decay(float total_log) {
  return decay_of(half_log_decay<float>(total_log));
}

class Chain {
 public:
  LINATTN_DEVICE explicit Chain(const SweepWork& work)
      : work_(work),
        tiles_(key_tiles(work.problem.key_dim)),
        value_tile_(static_cast<int>(blockIdx.x) % blocks_per_head(work)),
        head_(static_cast<int>(blockIdx.x) / blocks_per_head(work)) {}

  LINATTN_DEVICE void run() {
    const std::int64_t count = work_.segments.summaries();
    Loads next = load(0);
    for (std::int64_t n = 0; n < count; ++n) {
      const Loads own = next;
      next = load(lesser(n + 1, count - 1));
      if (own.link == Link::kUnused || own.link == Link::kStarts) {
        expands_ = false;
        for_each_own([&](int i, int /*c*/) { state_[i] = {}; });
      } else {
        erases(work_.problem) ? multiply(n, own) : decay(n);
      }
      const bool ends_segment = (n + 1) % work_.segments.stretches == 0;
      if (own.link != Link::kUnused) {
        for_each_own([&](int i, int c) {
          state_[i] = plus(state_[i], own.states[i]);
          if (ends_segment) tile(work_.summaries.states, n, value_tile_, c) = state_[i];
        });
      }
      if (ends_segment && value_tile_ == 0) store_verdict(n);
    }
  }

  LINATTN_DEVICE bool has_z() const { return value_tile_ == value_tiles(work_.problem.value_dim); }

  // A thread takes one channel.
  LINATTN_DEVICE void run_z() const {
    static_assert(kWarps * kWarp >= kMaxKeyDim);
    const Summaries& all = work_.summaries;
    const int k = thread_index();
    float z = 0;
    for (std::int64_t n = 0; k < work_.problem.key_dim && n < work_.segments.summaries(); ++n) {
      const Link link = *own_row<Link>(all.links, 0, head_, n);
      float& own = own_row<float>(all.z, 0, head_, n)[k];
      if (link == Link::kContinues) {
        const float half = half_decay(own_row<float>(all.transitions, 0, head_, n)[k]);
        own += z * half * half;
      }
      z = link == Link::kUnused ? 0 : own;
    }
  }

 private:
  // What a step loads one step ahead. Beside an unused link, the rest may be anything.
  struct Loads {
    Link link;
    Floats states[kOwnTiles];
    Floats transitions[kAtOnce];  // the first that the warp needs
  };

  LINATTN_DEVICE Loads load(std::int64_t n) const {
    Loads loads{*own_row<Link>(work_.summaries.links, 0, head_, n), {}, {}};
    for_each_own(
        [&](int i, int c) { loads.states[i] = tile(work_.summaries.states, n, value_tile_, c); });
    if (erases(work_.problem)) load_transitions(n, 0, warp(), loads.transitions);
    return loads;
  }

  // The tiles of P^T from row `first` on in column c, or zeros beyond its edges.
  LINATTN_DEVICE void load_transitions(std::int64_t n, int first, int c,
                                       Floats (&to)[kAtOnce]) const {
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const bool exists = first + k < tiles_ && c < tiles_;
      to[k] = exists ? tile(work_.summaries.transitions, n, first + k, c) : Floats{};
    }
  }

  LINATTN_DEVICE static Memory& memory() {
    return *reinterpret_cast<Memory*>(ptx::shared_memory());
  }

  // Calls visit(index in state_, tile of key channels).
  template <class Visit>
  LINATTN_DEVICE void for_each_own(Visit visit) const {
#pragma unroll
    for (int n = 0; n < kOwnTiles; ++n) {
      if (const int c = warp() + n * kWarps; c < tiles_) visit(n, c);
    }
  }

  LINATTN_DEVICE Floats& tile(const Rows& rows, std::int64_t summary, int row, int column) const {
    return own_row<Floats>(rows, 0, head_, summary)[(row * tiles_ + column) * kWarp + lane()];
  }

  LINATTN_DEVICE void decay(std::int64_t n) {
    const float* logs = own_row<float>(work_.summaries.transitions, 0, head_, n);
    for_each_own([&](int i, int c) {
      ColumnValues half = load_channels(logs + c * kTile);
#pragma unroll
      for (float& x : half.x) x = half_decay(x);
      state_[i] = times(times(state_[i], half), half);
    });
  }

  LINATTN_DEVICE void multiply(std::int64_t n, Loads loads) {
    StoredTile<2>* before = memory().states[turn_++ % 2];
    for_each_own([&](int i, int c) { before[c].store(state_[i]); });
    __syncthreads();
    for_each_own([&](int i, int c) {
      state_[i] = {};
      for (int first = 0; first < tiles_; first += kAtOnce) {
        if (i > 0 || first > 0) load_transitions(n, first, c, loads.transitions);
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          const Floats& transition = loads.transitions[k];
#pragma unroll
          for (const float entry : transition.x) expands_ |= !(std::fabs(entry) <= kLargestEntry);
          add_product(state_[i], before[lesser(first + k, tiles_ - 1)].load(Side::kLeft),
                      transposed(Split<2>::from(transition)));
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
  Floats state_[kOwnTiles] = {};
};

__global__ void __launch_bounds__(kWarps* kWarp)
    chain_kernel(const __grid_constant__ SweepWork work) {
  Chain chain(work);
  chain.has_z() ? chain.run_z() : chain.run();
}

}  // namespace

void launch_chain(const SweepWork& work, cudaStream_t stream) {
  const std::int64_t blocks = std::int64_t{work.problem.heads} * blocks_per_head(work);
  launch(chain_kernel, {blocks, kWarps * kWarp, sizeof(Memory)}, stream, work);
}

}  // namespace linattn::cuda::attention::gated

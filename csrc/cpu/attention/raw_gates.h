// Raw gates on vectors, and their finishing pass. attention/raw_gates.h has the equations.
#pragma once

#include "attention/rules/delta.h"
#include "cpu/tiles/exp.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;
using namespace linattn::attention;

template <class T>
LINATTN_INLINE SlopedGate<Vec<T>> raw_beta(const Problem& problem, Vec<T> b) {
  return scaled_sigmoid(T(problem.raw_gates.largest_beta), b, tails_of<T>(b));
}

// One head's raw decay. A vector holds the gates of several tokens, or under a decay per channel
// those of one token from channel c on.
template <class T>
class HeadDecay : public RawDecay<T> {
 public:
  HeadDecay(const Problem& problem, int head) : RawDecay<T>(problem.raw_gates, head) {
    const Gates& bias = problem.raw_gates.bias;
    if (bias.width <= 1) {
      for (int c = 0; c < problem.log_decay.width; c += kLanes<T>)
        store(bias_ + c, splat(bias.of_head<T>(head)));
      return;
    }
    with_storage<T>(bias.dtype, [&]<class Stored>() {
      read_row(bias.rows.at<Stored>(0, head), bias.width, bias_, [](Vec<T> x, int) { return x; });
    });
  }

  LINATTN_INLINE Vec<T> biased(Vec<T> a, int c) const { return a + load(bias_ + c); }

  LINATTN_INLINE SlopedGate<Vec<T>> gate(Vec<T> x) const {
    return (*this)(x, [](Vec<T> y) LINATTN_LAMBDA { return tails_of<T>(y); });
  }

  LINATTN_INLINE Vec<T> log_decay(Vec<T> a, int c = 0) const { return gate(biased(a, c)).value; }

  // Turns one token's `width` gates into its log decays.
  void to_logs(T* gates, int width) const {
    read_row(gates, width, gates, [&](Vec<T> a, int c) LINATTN_LAMBDA { return log_decay(a, c); });
  }

 private:
  alignas(kVectorBytes) T bias_[kMaxDim];
};

// The finishing pass for one value head.
template <class T>
class RawGateGrads {
 public:
  RawGateGrads(const Problem& problem, const RawGateTotals& totals, int value_head)
      : problem_(problem), totals_(totals), head_(value_head * problem.value.sharing) {}

  void run() {
    if (totals_.b) finish_beta();
    if (totals_.a) finish_decay();
  }

 private:
  // Tokens whose terms are summed in T, before a double takes them.
  static constexpr int kBlock = 256;

  // Where the numbers of one vector lie: along the channels of a token, or else along the tokens.
  struct Piece {
    std::int64_t batch;
    std::int64_t token;
    int channel;
    int count;
    bool along_channels;
  };

  void finish_beta() const {
    for_each_block([&](std::int64_t batch, Range tokens) {
      for_each_piece(batch, tokens, 1, [&](const Piece& piece) LINATTN_LAMBDA {
        const Vec<T> slope = raw_beta<T>(problem_, read(DeltaRule::betas(problem_), piece)).slope;
        write(totals_.b, piece, chained(grad(DeltaRule::beta_grads(problem_), piece), slope));
      });
    });
  }

  void finish_decay() const {
    const int width = problem_.log_decay.width;
    const int lanes = round_up(width, kLanes<T>);
    const HeadDecay<T> decay(problem_, head_);
    double bias_totals[kMaxDim] = {};
    double rate_total = 0;
    for_each_block([&](std::int64_t batch, Range tokens) {
      alignas(kVectorBytes) T bias_sums[kMaxDim];
      std::memset(bias_sums, 0, lanes * sizeof(T));
      Vec<T> rate_sums{};
      for_each_piece(batch, tokens, width, [&](const Piece& piece) LINATTN_LAMBDA {
        const Vec<T> x = decay.biased(read(problem_.log_decay, piece), piece.channel);
        const SlopedGate<Vec<T>> gate = decay.gate(x);
        const Vec<T> log_grad = grad(problem_.grad.log_decay, piece);
        const Vec<T> raw_grad = chained(log_grad, gate.slope);
        write(totals_.a, piece, raw_grad);
        store(bias_sums + piece.channel, load(bias_sums + piece.channel) + raw_grad);
        rate_sums += decay.log_rate_grad(x, gate, log_grad);
      });
      for (int c = 0; c < lanes; ++c) bias_totals[width > 1 ? c : 0] += bias_sums[c];
      rate_total += sum_lanes<T>(rate_sums);
    });
    write_total(totals_.log_rate, 0, rate_total);
    for (int c = 0; c < width; ++c) write_total(totals_.bias, c, bias_totals[c]);
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    const Range all{0, problem_.key_length};
    for (std::int64_t batch = 0; all.size() > 0 && batch < problem_.batch; ++batch) {
      for (std::int64_t n = 0; n * kBlock < all.size(); ++n) visit(batch, all.slice(n, kBlock));
    }
  }

  template <class Visit>
  LINATTN_INLINE static void for_each_piece(std::int64_t batch, Range tokens, int width,
                                            Visit visit) {
    const bool along_channels = width > 1;
    for (std::int64_t t = tokens.begin; t < tokens.end; t += along_channels ? 1 : kLanes<T>) {
      for (int c = 0; c < width; c += kLanes<T>) {
        const int left = along_channels ? width - c : static_cast<int>(tokens.end - t);
        visit(Piece{batch, t, c, lesser(left, kLanes<T>), along_channels});
      }
    }
  }

  template <class Stored>
  LINATTN_INLINE static Stored& lane(const Rows& rows, int head, const Piece& piece, int i) {
    Stored* first = rows.at<Stored>(piece.batch, head, piece.token) + piece.channel;
    const std::int64_t step =
        piece.along_channels ? 1 : rows.row_stride / std::int64_t{sizeof(Stored)};
    return first[i * step];
  }

  // The lanes past the piece's end are 0.
  template <class Stored>
  LINATTN_INLINE static Vec<T> read_as(const Rows& rows, int head, const Piece& piece) {
    if (piece.along_channels && piece.count == kLanes<T>)
      return load(&lane<Stored>(rows, head, piece, 0));
    Stored lanes[kLanes<T>] = {};
    for (int i = 0; i < piece.count; ++i) lanes[i] = lane<Stored>(rows, head, piece, i);
    return load(lanes);
  }

  LINATTN_INLINE Vec<T> read(const Gates& gates, const Piece& piece) const {
    Vec<T> x;
    with_storage<T>(gates.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      x = read_as<Stored>(gates.rows, head_, piece);
    });
    return x;
  }

  // A gate's gradient, summed over the output heads that share it.
  LINATTN_INLINE Vec<T> grad(const Rows& grads, const Piece& piece) const {
    Vec<T> sum{};
    for (int n = 0; n < problem_.value.sharing; ++n) sum += read_as<T>(grads, head_ + n, piece);
    return sum;
  }

  LINATTN_INLINE void write(const Gates& to, const Piece& piece, Vec<T> x) const {
    with_storage<T>(to.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      if (piece.along_channels && piece.count == kLanes<T>)
        return store(&lane<Stored>(to.rows, head_, piece, 0), x);
      Stored lanes[kLanes<T>];
      store(lanes, x);
      for (int i = 0; i < piece.count; ++i) lane<Stored>(to.rows, head_, piece, i) = lanes[i];
    });
  }

  void write_total(const Gates& to, int channel, double total) const {
    if (to) write(to, {0, 0, channel, 1, true}, splat(T(total)));
  }

  const Problem& problem_;
  const RawGateTotals& totals_;
  int head_;  // the first output head
};

}  // namespace linattn::cpu::attention::LINATTN_ISA

// What a sweeping warp does with one chunk, for each rule and direction. format.h has the
// equations, and handover.cuh says what the scalars stand for. RWKV-7's equations are at its
// functions.
#pragma once

#include "cuda/attention/gated/sweep/saver.cuh"
#include "cuda/attention/gated/sweep/token_io.cuh"

namespace linattn::cuda::attention::gated {

// Without kHasQueries it only moves the state on.
template <class V, Sweep kSweep, bool kHasQueries, class Chunk>
class ChunkSweep {
  using enum Feature;
  using Tokens = Strip<V::kTiles>;

  // The terms in the products with the state. Those of raw float16 operands have 11 bits each, so
  // they need no more than bfloat16's.
  static constexpr int kRawKeyTerms = V::kErases ? 2 : 1;
  static constexpr int kQueryReads = V::kRaw ? 1 : V::kStateTerms;
  static constexpr int kKeyReads = V::kRaw ? kRawKeyTerms : V::kValueTerms;
  static constexpr int kWrites = V::kRaw ? kRawKeyTerms : V::kWriteTerms;

  // Of d(out) in the triangles: raw operands have not multiplied it by anything.
  static constexpr int kUpstream = V::kRaw ? V::kInputTerms : V::kValueTerms;

 public:
  LINATTN_DEVICE ChunkSweep(const Problem& problem, StateColumns<V>& state,
                            const Saver<V, kSweep>& saver, TokenIo<V, kSweep>& io, Chunk& chunk)
      : problem_(problem),
        state_(state),
        saver_(saver),
        io_(io),
        chunk_(chunk),
        m_(chunk.matrices()) {}

  LINATTN_DEVICE void run() {
    constexpr bool kForward = kSweep == Sweep::kForward;
    if (kHasQueries) io_.open_chunk(m_);
    if constexpr (V::kKind == Kind::kDplr) {
      kForward ? dplr_forward() : dplr_reverse();
    } else if constexpr (V::kKind == Kind::kDelta) {
      kForward ? delta_forward() : delta_reverse();
    } else {
      kForward ? additive_forward() : additive_reverse();
    }
  }

 private:
  LINATTN_DEVICE void additive_forward() {
    const Tokens v = io_.take(m_);
    const Tokens r = v * m_.value_scales;
    Tokens out = {};
    if (kHasQueries) {
      state_.read(chunk_, through<kQueries, kQueryReads>(out));
      out = plus<kScores, V::kValueTerms>(out * m_.query_reads, r);
      if (V::kTakesStateSpace) out = out + v * io_.skip();
    }
    save(out);
    if (V::kTakesStateSpace && kHasQueries && problem_.state_space.gate) out = io_.gated(out);
    if (kHasQueries)
      V::kKind == Kind::kQuotient ? io_.store_dots(out) : io_.store(m_, weighted(out));
    const Tokens written = r * m_.key_writes;
    io_.prefetch();
    state_.write(chunk_, through<kWriters, kWrites>(written));
  }

  LINATTN_DEVICE void additive_reverse() {
    Tokens du;
    state_.read(chunk_, through<kWriters, kKeyReads>(du));
    du = du * m_.key_writes;
    Tokens asked = {};
    if (kHasQueries) {
      const Tokens upstream = weighted(io_.take(m_));
      du = plus<kScores, kUpstream>(du, upstream);
      if (V::kTakesStateSpace) du = du + upstream * io_.skip();
      asked = upstream * m_.query_reads;
    }
    io_.store(m_, du * m_.value_scales);
    save(du);
    io_.prefetch();
    state_.write(chunk_, through<kQueries, kWrites>(asked));
  }

  LINATTN_DEVICE void delta_forward() {
    Tokens ks;
    Tokens qs;
    read_for_forward(ks, qs);
    const Tokens r =
        solve<kSweep>(m_.triangles[kSolver], io_.take(m_) * m_.value_scales + ks * m_.key_reads);
    save(r);
    io_.prefetch();
    const Tokens out = kHasQueries ? weighted(plus<kScores, 2>(qs * m_.query_reads, r)) : Tokens{};
    const Tokens written = r * m_.key_writes;
    state_.write(chunk_, through<kWriters, kWrites>(written));
    if (kHasQueries) io_.store(m_, out);
  }

  LINATTN_DEVICE void delta_reverse() {
    Tokens d;
    state_.read(chunk_, through<kWriters, kKeyReads>(d));
    d = d * m_.key_writes;
    Tokens asked = {};
    if (kHasQueries) {
      const Tokens upstream = weighted(io_.take(m_));
      d = plus<kScores, kUpstream>(d, upstream);
      asked = upstream * m_.query_reads;
    }
    const Tokens du = solve<kSweep>(m_.triangles[kSolver], d);
    save(du);
    if (!V::kRaw) io_.store(m_, du * m_.value_scales);
    const Tokens erased = du * m_.key_reads;
    io_.prefetch();
    write_for_reverse<kWrites>(erased, asked);
  }

  // With A and B for the rows of a and b, P_k = tril(Q K^T), P_b = tril(Q B^T), and A_k and A_b
  // likewise below the diagonal:
  //
  //   U = (I - A_b)^-1 (A S + A_k V)       out = Q S + P_k V + P_b U       S += K^T V + B^T U
  LINATTN_DEVICE void dplr_forward() {
    Tokens as;
    Tokens qs;
    read_for_forward(as, qs);
    const Tokens v = io_.take(m_);
    const Tokens u = solve<kSweep>(m_.triangles[kSolver], plus<kValueReads, V::kInputTerms>(as, v));
    save(u);
    if (kHasQueries) io_.store(m_, plus<kSecondScores, 2>(plus<kScores, V::kInputTerms>(qs, v), u));
    io_.prefetch();
    state_.write(chunk_, through<kWriters, V::kInputTerms>(v), through<kSecondWriters, 2>(u));
  }

  //   dU = (I - A_b)^-T (B dS + P_b^T d(out))       dv = K dS + P_k^T d(out) + A_k^T dU
  //   dS += Q^T d(out) + A^T dU
  LINATTN_DEVICE void dplr_reverse() {
    Tokens d;
    Tokens dv;
    state_.read(chunk_, through<kSecondWriters, 2>(d), through<kWriters, 2>(dv));
    const Tokens upstream = io_.take(m_);
    if (kHasQueries) {
      d = plus<kSecondScores, V::kInputTerms>(d, upstream);
      dv = plus<kScores, V::kInputTerms>(dv, upstream);
    }
    const Tokens du = solve<kSweep>(m_.triangles[kSolver], d);
    save(du);
    if (kHasQueries) io_.store(m_, plus<kValueReads, 2>(dv, du));
    io_.prefetch();
    write_for_reverse<V::kInputTerms>(du, upstream);
  }

  // A launch that saves always takes the loop with queries, so the summaries' has no such branch.
  LINATTN_DEVICE void save(const Tokens& tokens) const {
    if (kHasQueries) saver_.save(io_.chunk(), m_, tokens, state_);
  }

  LINATTN_DEVICE void read_for_forward(Tokens& by_readers, Tokens& by_queries) const {
    const auto readers = through<kReaders, kKeyReads>(by_readers);
    if (!kHasQueries) return state_.read(chunk_, readers);
    state_.read(chunk_, readers, through<kQueries, kQueryReads>(by_queries));
  }

  template <int kQueryTerms>
  LINATTN_DEVICE void write_for_reverse(const Tokens& by_readers, const Tokens& by_queries) {
    const auto readers = through<kReaders, kWrites>(by_readers);
    if (!kHasQueries) return state_.write(chunk_, readers);
    state_.write(chunk_, readers, through<kQueries, kQueryTerms>(by_queries));
  }

  // sums plus a triangle times x, or in reverse its transpose times x.
  template <Triangle kTriangle, int kTerms>
  LINATTN_DEVICE Tokens plus(const Tokens& sums, const Tokens& x) const {
    return plus_product<kSweep, kTerms>(sums, m_.triangles[kTriangle], x);
  }

  LINATTN_DEVICE Tokens weighted(const Tokens& x) const { return V::kRaw ? x : x * m_.weights; }

  const Problem& problem_;
  StateColumns<V>& state_;
  const Saver<V, kSweep>& saver_;
  TokenIo<V, kSweep>& io_;
  Chunk& chunk_;
  const Matrices<V>& m_;
};

}  // namespace linattn::cuda::attention::gated

// The end of a chunk in the general kernel: a team finishes each token's row of the result. Rows
// past the last token are computed too, since sums take whole warps, but are not stored.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/general/decay.cuh"

namespace linattn::cuda::attention {

template <class T>
class ResultRow {
 public:
  LINATTN_DEVICE ResultRow(const GeneralJob<T>& job, const GeneralDecay<T>& decay,
                           const GeneralTokens& tokens)
      : job_(job), problem_(job.problem), scratch_(job.scratch), decay_(decay), tokens_(tokens) {}

  // Adds what the row reads from the chunk's earlier writers. The result is `fresh` if it has only
  // just been read from the state.
  LINATTN_DEVICE void gather(bool fresh) const {
    update([&](Pack<T> x, int p) { return with_writers(x, fresh, scratch_.scores(), p); });
  }

  // Applies the normaliser. The token's own write joins last, if it `sees_itself`, since the
  // decay's gradient leaves it out.
  LINATTN_DEVICE void finish(bool sees_itself) const {
    T diagonal = sees_itself ? scratch_.diagonal()[team_.row] : 0;
    if (job_.role == Role::kOutput || job_.role == Role::kQueryGrad) diagonal = weigh(diagonal);
    if (problem_.grad.log_decay && has_features(job_.operands.target)) add_decay_terms();
    if (sees_itself)
      update([&](Pack<T> x, int p) { return x + own(scratch_.contents(), p) * diagonal; });
  }

  // A gradient goes back through phi first. An `ignored` token's row is 0 if its target
  // is_masked().
  LINATTN_DEVICE void store(bool ignored) const {
    const Input target = job_.operands.target;
    const FeatureMap map = has_features(target) ? problem_.feature_map : FeatureMap::kIdentity;
    const T along = map == FeatureMap::kL2Norm ? dot_targets(scratch_.result()) : 0;
    const auto undo = [&](FeatureMap known) {
      const T factor = scratch_.l2_factors()[team_.row];
      update([&](Pack<T> x, int p) {
        const Pack<T> y = own(scratch_.targets(), p);
        return Pack<T>::of([&](int e) { return input_grad(known, y[e], x[e], factor, along); });
      });
    };
    if (map == FeatureMap::kElu) undo(FeatureMap::kElu);
    if (map == FeatureMap::kRelu) undo(FeatureMap::kRelu);
    if (map == FeatureMap::kL2Norm) undo(FeatureMap::kL2Norm);
    if (ignored && is_masked(problem_, target))
      update([](Pack<T> /*x*/, int /*p*/) { return Pack<T>{}; });
    store_in(results_of(problem_, job_.role), problem_.dtype);
  }

  // The row as it stands, to or from a tensor with a head for each output head.
  LINATTN_DEVICE void store_in(const Rows& rows, DType dtype) const {
    const GlobalRow<T> to = job_.row_in(rows, dtype, tokens_, team_.row);
    team_.for_each_pack(job_.outer, [&](int p) { to.store(p, own(scratch_.result(), p)); });
  }

  LINATTN_DEVICE void add_from(const Rows& rows) const {
    const GlobalRow<T> from = job_.row_in(rows, kStateDType<T>, tokens_, team_.row);
    update([&](Pack<T> x, int p) { return x + from.load(p); });
  }

  // Replaces each pack of the row with change(pack, its number).
  template <class Change>
  LINATTN_DEVICE void update(Change change) const {
    team_.update(scratch_.result(), job_.outer, change);
  }

  LINATTN_DEVICE T dot_targets(Panel<T> other) const {
    return team_.dot(scratch_.targets(), other, job_.outer);
  }

  // In one lane of a token's team, calls visit(the token's element of a tensor).
  template <class Element = T, class Visit>
  LINATTN_DEVICE void with_element(const Rows& rows, Visit visit) const {
    if (team_.lane == 0 && team_.row < tokens_.size())
      visit(*job_.template address_in<Element>(rows, tokens_, team_.row));
  }

 private:
  static constexpr int kSize = Pack<T>::kSize;

  LINATTN_DEVICE Pack<T> own(Panel<T> panel, int p) const { return panel.pack(team_.row, p); }

  // `before` plus pack p of the earlier writers' contents, each times its factor in this row.
  LINATTN_DEVICE Pack<T> with_writers(Pack<T> before, bool fresh, Panel<T> factors, int p) const {
    const Panel<T> contents = scratch_.contents();
    Pack<T> sum{};
    if (decay_.on_contents()) {
      Pack<T> through = scratch_.gates().pack(0, p);
#pragma unroll 4
      for (int j = 0; j < team_.row; ++j) {
        const Pack<T> gate = scratch_.gates().pack(j + 1, p);
        sum = (sum + contents.pack(j, p) * factors(team_.row, j)) * gate;
        through = through * gate;
      }
      if (fresh) before = before * through;
    } else if (job_.writes) {
#pragma unroll 1
      for (int n = 0; n * kSize < team_.row; ++n) {
        const Pack<T> some = own(factors, n);
#pragma unroll
        for (int e = 0; e < kSize; ++e) sum += contents.pack(n * kSize + e, p) * some[e];
      }
    }
    return before + sum;
  }

  LINATTN_DEVICE T state_decay() const {
    return decay_.between(team_.row, GeneralDecay<T>::kState);
  }

  // z as the token finds it, before its own write.
  LINATTN_DEVICE Pack<T> z_before(int p) const {
    return with_writers(scratch_.z().pack(p) * state_decay(), true, scratch_.decays(), p);
  }

  // Turns the numerator into the output, or u = S d(out) into the gradient of phi(q); see
  // normalizer.h. It returns the factor of the token's own content in the new result.
  LINATTN_DEVICE T weigh(T diagonal) const {
    auto token = TokenWeights<T>::unnormalized(problem_);
    if (job_.normalizes && job_.role == Role::kOutput) {
      const T in_chunk = team_.sum(job_.writes ? kGeneralChunk / kSize : 0,
                                   [&](int n) { return own(scratch_.scores(), n); });
      const T in_state = team_.dot(scratch_.readers(), scratch_.z(), job_.inner) * state_decay();
      const T query_dot_z = in_state + (in_chunk + diagonal);
      token.weight = output_weight<T>(problem_, query_dot_z);
      if (problem_.denominators)
        with_element(problem_.denominators, [&](T& saved) { saved = query_dot_z; });
    } else if (job_.normalizes) {
      token = find_weights(diagonal);
      with_element<TokenWeights<T>>(problem_.grad.weights, [&](auto& saved) { saved = token; });
    }
    update([&](Pack<T> x, int p) {
      x = x * token.weight;
      return token.denominator_grad == 0 ? x : x + z_before(p) * token.denominator_grad;
    });
    return token.diagonal_grad(diagonal);
  }

  LINATTN_DEVICE TokenWeights<T> find_weights(T diagonal) const {
    TokenDots<T> dots{
        team_.sum(job_.outer, [&](int p) { return own(scratch_.targets(), p) * z_before(p); }),
        dot_targets(scratch_.result()),
        team_.dot(scratch_.readers(), scratch_.centre(), job_.inner)};
    dots.add_own_write(job_.writes ? dot_targets(scratch_.contents()) : 0, diagonal);
    const Rows& blends = problem_.grad.blends;
    return TokenWeights<T>::normalized(
        problem_, dots,
        blends && team_.row < tokens_.size()
            ? *job_.template address_in<Blend<T>>(blends, tokens_, team_.row)
            : Blend<T>{});
  }

  LINATTN_DEVICE void add_decay_terms() const {
    const Plan& plan = job_.work.plan;
    const Sweep sweep = job_.sweep;
    if (decay_.per_token()) {
      const T term = dot_targets(scratch_.result());
      with_element(problem_.grad.log_decay,
                   [&](T& sum) { add_decay_term(plan, sweep, term, sum); });
      return;
    }
    const GlobalRow<T> sums =
        job_.row_in(problem_.grad.log_decay, kStateDType<T>, tokens_, team_.row);
    team_.for_each_pack(job_.outer, [&](int p) {
      const Pack<T> terms = own(scratch_.targets(), p) * own(scratch_.result(), p);
      sums.store(p, with_decay_term(plan, sweep, terms, [&] { return sums.load(p); }));
    });
  }

  const GeneralJob<T>& job_;
  const Problem& problem_;
  const Scratch<T>& scratch_;
  const GeneralDecay<T>& decay_;
  const GeneralTokens& tokens_;
  const RowTeam team_ = RowTeam::mine();
};

}  // namespace linattn::cuda::attention

// Mamba-2's rule and weighted writes in the general kernel; attention/state_space.h has the
// equations. In the table of roles.cuh, step v takes the place of v, and dy that of d(out). A
// backward call with a gate plays kOutput again, and stores d(gate) in place of the output.
#pragma once

#include "cuda/attention/general/kernel.cuh"

namespace linattn::cuda::attention {

template <class T>
class GeneralSweep<T, StateSpaceRule> {
 public:
  LINATTN_DEVICE GeneralSweep(const GeneralJob<T>& job, const GeneralLoader<T>& loader,
                              const GeneralDecay<T>& decay)
      : job_(job),
        space_(job.problem.state_space),
        scratch_(job.scratch),
        loader_(loader),
        decay_(decay) {
    loader.set_source(Input::kGate, space_.gate, job.problem.dtype);
  }

  LINATTN_DEVICE void operator()(GeneralTokens tokens) const {
    const GeneralChunk<T> chunk(job_, decay_);
    const Loads loads{.inputs = job_.operands,
                      .readers = job_.reads,
                      .selectors = true,
                      .contents = true,
                      .targets = job_.reads && job_.role != Role::kOutput,
                      .masks_all = true};
    auto fetched = loader_.fetch(tokens, loads);
    T gate = decay_.fetch(tokens);
    for (; tokens.size() > 0; tokens = tokens.next()) {
      const bool ignored = fetched.ignored;
      loader_.load(tokens, loads, fetched);
      if (reread::warp() == 0) load_steps(tokens, gate);
      gate_out_grads(tokens, ignored);
      fetched = loader_.fetch(tokens.next(), loads);
      gate = decay_.fetch(tokens.next());
      __syncthreads();
      weigh_values();
      __syncthreads();

      if (job_.reads) {
        chunk.read(true);
        if (space_.own) hide_own_pairs();
        const ResultRow<T> result(job_, decay_, tokens);
        result.gather(true);
        result.finish(!space_.own);
        if (job_.role == Role::kOutput) finish_output(result, tokens, ignored);
        if (job_.role == Role::kValueGrad) finish_value_grad(result, tokens);
        if (space_.own) add_own_pairs(result, tokens, ignored);
        if (space_.divisor) divide(result, tokens, ignored);
        if (ignored) result.update([](Pack<T> /*x*/, int /*p*/) { return Pack<T>{}; });
        result.store_in(results(), job_.problem.dtype);
        __syncthreads();
      }
      chunk.write(true);
    }
  }

 private:
  LINATTN_DEVICE const Rows& results() const {
    const Problem& problem = job_.problem;
    if (job_.role == Role::kOutput && problem.backward) return problem.grad.state_space.gate;
    return results_of(problem, job_.role);
  }

  // By one warp: the step sizes, and the decay. Lane n brings what Problem::log_decay holds for
  // gate n, which with a rate is dt.
  LINATTN_DEVICE void load_steps(const GeneralTokens& tokens, T gate) const {
    const int row = reread::lane() - first_gate(job_.sweep);
    const bool exists = row >= 0 && row < tokens.size();
    const bool live = exists && !job_.problem.mask.ignores(job_.task.batch, tokens.token(row));
    const HeadSteps<T> steps(space_, job_.task.head);
    T size = 0;
    if (live) size = space_.has_rate() ? steps(gate).size : read(space_.dt, tokens.token(row));
    if (row >= 0 && row < kGeneralChunk) scratch_.rule_gates()[row] = size;
    decay_.set_per_token(!live ? 0 : space_.has_rate() ? size * steps.rate : gate);
  }

  LINATTN_DEVICE T read(const Gates& gates, std::int64_t token) const {
    return gates.read<T>(gates.rows.at(job_.task.batch, job_.task.head, token));
  }

  // A token's positions are neighbouring rows, which differ only in their last bits.
  LINATTN_DEVICE void hide_own_pairs() const {
    const RowTeam team = RowTeam::mine();
    team.for_each_pack(space_.rank, [&](int n) { scratch_.scores()(team.row, team.row ^ n) = 0; });
    __syncwarp();
  }

  // Adds the pairs of the team's position with those of its token, and with dv stores d(own). It
  // loads the rows again, since the step has weighed v in the scratch.
  LINATTN_DEVICE void add_own_pairs(const ResultRow<T>& result, const GeneralTokens& tokens,
                                    bool ignored) const {
    const RowTeam team = RowTeam::mine();
    const Operands& operands = job_.operands;
    T own_grad = 0;
#pragma unroll 1
    for (int n = 0; n < space_.rank; ++n) {
      const std::int64_t other = tokens.token(team.row ^ n);
      const bool exists = !ignored && greater(team.row, team.row ^ n) < tokens.size() &&
                          !job_.problem.mask.ignores(job_.task.batch, other);
      const auto dot = [&](Input own, Input others, int packs) {
        const GlobalRow<T> a = loader_.row(own, tokens.token(team.row), exists);
        const GlobalRow<T> b = loader_.row(others, other, exists);
        return team.sum(packs, [&](int p) { return a.load(p) * b.load(p); });
      };
      const T score = dot(operands.reader, operands.selector, job_.inner) * T(job_.problem.scale);
      if (job_.role == Role::kValueGrad)
        own_grad += score * dot(Input::kValue, Input::kGradOut, job_.outer);
      const std::int64_t writer = job_.sweep == Sweep::kForward ? other : tokens.token(team.row);
      const T factor = exists ? score * read(space_.own, writer) : 0;
      const GlobalRow<T> contents = loader_.row(operands.content, other, exists);
      result.update([&](Pack<T> x, int p) { return x + contents.load(p) * factor; });
    }
    if (job_.role == Role::kValueGrad)
      result.with_element(job_.problem.grad.state_space.own, [&](T& to) { to = own_grad; });
  }

  // The team's row of an input, which is empty if its token is absent or ignored.
  LINATTN_DEVICE GlobalRow<T> row_of(Input input, const GeneralTokens& tokens, bool ignored) const {
    const int row = RowTeam::mine().row;
    return loader_.row(input, tokens.token(row), row < tokens.size() && !ignored);
  }

  // Replaces each pack of the team's row of `input` with change(pack, its number), if it is loaded.
  template <class Change>
  LINATTN_DEVICE void update(Input input, Change change) const {
    const Operands& operands = job_.operands;
    Panel<T> panel = operands.selector == input ? scratch_.selectors() : scratch_.contents();
    if (operands.reader == input) panel = scratch_.readers();
    if (operands.reader == input || operands.selector == input || operands.content == input)
      RowTeam::mine().update(panel, job_.packs_of(Input::kValue), change);
  }

  LINATTN_DEVICE static Pack<T> silu(Pack<T> gate) {
    return Pack<T>::of([&](int e) { return gate[e] * sigmoid(gate[e]); });
  }

  // That of the team's token, or 0 if it is absent or ignored.
  LINATTN_DEVICE T inverse_divisor(const GeneralTokens& tokens, bool ignored) const {
    const int row = RowTeam::mine().row;
    if (ignored || row >= tokens.size()) return 0;
    return space_.inverse_divisor<T>(job_.task.batch, job_.task.head, tokens.token(row));
  }

  // Divides an output, or with dq stores d(divisor).
  LINATTN_DEVICE void divide(const ResultRow<T>& result, const GeneralTokens& tokens,
                             bool ignored) const {
    const T inverse = inverse_divisor(tokens, ignored);
    if (job_.role == Role::kOutput)
      result.update([&](Pack<T> x, int /*p*/) { return x * inverse; });
    if (job_.role != Role::kQueryGrad) return;
    const T grad = -result.dot_targets(scratch_.result()) * inverse;
    result.with_element(job_.problem.grad.state_space.divisor,
                        [&](T& to) { to = ignored ? 0 : grad; });
  }

  // d(out) becomes dy.
  LINATTN_DEVICE void gate_out_grads(const GeneralTokens& tokens, bool ignored) const {
    if (space_.divisor) {
      const T inverse = inverse_divisor(tokens, ignored);
      update(Input::kGradOut, [&](Pack<T> x, int /*p*/) { return x * inverse; });
    }
    if (!space_.gate) return;
    const GlobalRow<T> gates = row_of(Input::kGate, tokens, ignored);
    update(Input::kGradOut, [&](Pack<T> x, int p) { return x * silu(gates.load(p)); });
  }

  LINATTN_DEVICE void weigh_values() const {
    const T size = scratch_.rule_gates()[RowTeam::mine().row];
    update(Input::kValue, [&](Pack<T> x, int /*p*/) { return x * size; });
  }

  LINATTN_DEVICE Pack<T> skip(int p) const {
    return Pack<T>::of([&](int e) {
      const int v = lesser(p * Pack<T>::kSize + e, job_.problem.value_dim - 1);
      return space_.skip_of<T>(job_.task.head, v);
    });
  }

  // S^T q becomes the output, or in a backward call d(gate).
  LINATTN_DEVICE void finish_output(const ResultRow<T>& result, const GeneralTokens& tokens,
                                    bool ignored) const {
    if (space_.skip) {
      const GlobalRow<T> values = row_of(Input::kValue, tokens, ignored);
      result.update([&](Pack<T> y, int p) { return y + values.load(p) * skip(p); });
    }
    if (!space_.gate) return;
    const GlobalRow<T> gates = row_of(Input::kGate, tokens, ignored);
    if (!job_.problem.backward)
      return result.update([&](Pack<T> y, int p) { return y * silu(gates.load(p)); });
    const GlobalRow<T> out_grads = row_of(Input::kGradOut, tokens, ignored);
    result.update([&](Pack<T> y, int p) {
      const Pack<T> gate = gates.load(p);
      const auto slope = [&](int e) { return silu_slope(gate[e], sigmoid(gate[e])); };
      return y * (out_grads.load(p) * Pack<T>::of(slope));
    });
  }

  // Stores du . v, turns du into dv, and adds to the span's share of d(skip). The contents are dy,
  // and the targets v.
  LINATTN_DEVICE void finish_value_grad(const ResultRow<T>& result,
                                        const GeneralTokens& tokens) const {
    const StateSpaceGrads& grad = job_.problem.grad.state_space;
    const T write_grad = result.dot_targets(scratch_.result());
    result.with_element(grad.dt, [&](T& to) { to = write_grad; });
    const int row = RowTeam::mine().row;
    const T size = scratch_.rule_gates()[row];
    result.update(
        [&](Pack<T> du, int p) { return du * size + scratch_.contents().pack(row, p) * skip(p); });
    if (!grad.skip) return;
    const Span span = span_around(job_.problem, job_.work.plan, job_.task, tokens.first);
    T* share = grad.skip.at<T>(job_.task.batch, job_.task.head, span.share);
#pragma unroll 1
    for (int v = reread::thread_index(); v < job_.problem.value_dim; v += kPanelThreads) {
      T sum = 0;
#pragma unroll 4
      for (int i = 0; i < kGeneralChunk; ++i)
        sum += scratch_.contents()(i, v) * scratch_.targets()(i, v);
      share[v] += sum;
    }
  }

  const GeneralJob<T>& job_;
  const StateSpace& space_;
  const Scratch<T>& scratch_;
  const GeneralLoader<T>& loader_;
  const GeneralDecay<T>& decay_;
};

}  // namespace linattn::cuda::attention

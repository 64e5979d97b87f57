// RWKV-7's rule in the general kernel. It is the product of roles.cuh on the rows of
// attention/rules/dplr.h: the even rows of a panel are given, and the odd ones are fed back.
#include "cuda/attention/general/kernel.cuh"

namespace linattn::cuda::attention {

// The rule is causal and never split, so every chunk both reads and writes.
template <class T>
class GeneralSweep<T, DplrRule> {
  using Tokens = TokenChunk<kGeneralChunk / 2>;

 public:
  LINATTN_DEVICE GeneralSweep(const GeneralJob<T>& job, const GeneralLoader<T>& loader,
                              const GeneralDecay<T>& decay)
      : job_(job), problem_(job.problem), scratch_(job.scratch), loader_(loader), decay_(decay) {
    loader.set_source(Input::kQuery, problem_.low_rank.a, problem_.dtype, 1);
    loader.set_source(Input::kKey, problem_.low_rank.b, problem_.dtype, 1);
    loader.set_source(Input::kValue, problem_.grad.residuals, kStateDType<T>, 1);
    loader.set_source(Input::kGradOut, problem_.grad.residual_grads, kStateDType<T>, 1);
    const RowTeam team = RowTeam::mine();
    if (team.lane == 0) scratch_.weights()[team.row] = 1;
  }

  LINATTN_DEVICE void operator()(GeneralTokens all) const {
    const GeneralChunk<T> chunk(job_, decay_);
    const Loads loads{job_.operands, true, true, true, !solves() && problem_.grad.log_decay};
    Tokens tokens{all.first, all.remaining, all.direction};
    typename GeneralLoader<T>::Fetched fetched;
    loader_.fetch_rows(loads, TeamRows{*this, tokens}, fetched);
    for (; tokens.size() > 0; tokens = tokens.next()) {
      loader_.load_rows(loads, TeamRows{*this, tokens}, fetched);
      scale_upstream_grads();
      decay_.load_channels(log_decays(tokens));
      loader_.fetch_rows(loads, TeamRows{*this, tokens.next()}, fetched);
      __syncthreads();

      score_partners();
      chunk.read(true);
      if (solves()) {
        substitute(tokens.size());
        __syncthreads();
        store_solution(tokens);
      } else {
        differentiate(tokens);
      }
      chunk.write(true);
    }
  }

 private:
  // Whether the role finds the fed-back contents. The others load them from what it has stored.
  LINATTN_DEVICE bool solves() const { return !transposes_state(job_.role); }

  // This team's row, of an input or of a result like it.
  struct Place {
    std::int64_t token;
    bool is_in_segment;
    bool is_live;
  };

  LINATTN_DEVICE static bool is_fed_back() { return RowTeam::mine().row % 2 == 1; }

  LINATTN_DEVICE Place place_in(Input input, const Tokens& tokens) const {
    const int n = RowTeam::mine().row / 2;
    const Range segment = n < tokens.size() ? job_.task.keys : Range{};
    const bool is_write = input == Input::kKey || input == Input::kValue;
    const std::int64_t token = tokens.token(n) + (is_fed_back() && !is_write ? 1 : 0);
    return {token, segment.begin <= token && token < segment.end,
            DplrRule::is_live(problem_, job_.task.batch, segment, token)};
  }

  struct TeamRows {
    const GeneralSweep& sweep;
    Tokens tokens;

    LINATTN_DEVICE GlobalRow<T> operator()(Input input) const {
      const Place place = sweep.place_in(input, tokens);
      const bool is_unknown = is_fed_back() && sweep.solves() && !has_features(input);
      return sweep.loader_.row(input, place.token, place.is_live && !is_unknown, is_fed_back());
    }
  };

  // A token's gate acts before both of its rows, or in reverse after them.
  LINATTN_DEVICE GlobalRow<T> log_decays(const Tokens& tokens) const {
    const Gates& logs = problem_.log_decay;
    const Place place = place_in(Input::kKey, tokens);
    const bool has_gate = place.is_live && is_fed_back() == (job_.sweep == Sweep::kReverse);
    return {logs.rows.at(job_.task.batch, job_.task.head, place.token), has_gate ? logs.width : 0,
            logs.dtype};
  }

  LINATTN_DEVICE void scale_upstream_grads() const {
    if (job_.role == Role::kOutput || is_fed_back()) return;
    const Panel<T> panel = job_.role == Role::kQueryGrad ? scratch_.readers()
                           : solves()                    ? scratch_.contents()
                                                         : scratch_.selectors();
    RowTeam::mine().update(panel, job_.packs_of(Input::kGradOut),
                           [&](Pack<T> x, int /*p*/) { return x * T(problem_.scale); });
  }

  // rule_gates()[i] = the score of row i with the other row of its token.
  LINATTN_DEVICE void score_partners() const {
    const RowTeam team = RowTeam::mine();
    const T score = team.sum(job_.inner, [&](int p) {
      return scratch_.readers().pack(team.row, p) * scratch_.selectors().pack(team.row ^ 1, p);
    });
    if (team.lane == 0) scratch_.rule_gates()[team.row] = score;
  }

  // A thread takes a column through the tokens: it adds the chunk's own writes to the result, and
  // so finds the fed-back contents.
  LINATTN_DEVICE void substitute(int tokens) const {
    constexpr int kSize = Pack<T>::kSize;
#pragma unroll 1
    for (int c = reread::thread_index(); c < job_.outer * kSize; c += kPanelThreads) {
      T written[kGeneralChunk];
      T results[kGeneralChunk];
      T fed_back = scratch_.rule_values()[c];
#pragma unroll
      for (int i = 0; i < kGeneralChunk; ++i) {
        const bool exists = i / 2 < tokens;
        if (i % 2 == 0) {
          written[i] = scratch_.contents()(i, c);
          written[i + 1] = exists ? fed_back : 0;
        }
        T in_chunk = 0;
#pragma unroll
        for (int j = 0; j < i / 2 * 2; ++j)
          in_chunk += scratch_.scores().pack(i, j / kSize)[j % kSize] * written[j];
        in_chunk += scratch_.diagonal().pack(i / kSize)[i % kSize] * written[i] +
                    scratch_.rule_gates().pack(i / kSize)[i % kSize] * written[i ^ 1];
        results[i] = scratch_.result()(i, c) + in_chunk;
        if (i % 2 == 1 && exists) fed_back = results[i];
      }
      scratch_.rule_values()[c] = fed_back;
#pragma unroll
      for (int i = 0; i < kGeneralChunk; ++i) {
        scratch_.result()(i, c) = results[i];
        if (i % 2 == 1) scratch_.contents()(i, c) = written[i];
      }
    }
  }

  // The output, or dv. The backward pass also keeps u, or du.
  LINATTN_DEVICE void store_solution(const Tokens& tokens) const {
    const Gradients& grad = problem_.grad;
    const bool forward = job_.sweep == Sweep::kForward;
    if (forward && is_fed_back() != problem_.backward) return;
    const Rows& given = forward ? problem_.out : grad.value;
    const Rows& fed_back = forward ? grad.residuals : grad.residual_grads;
    const Place place = place_in(forward ? Input::kGradOut : Input::kValue, tokens);
    store(is_fed_back() ? fed_back : given, is_fed_back() ? kStateDType<T> : problem_.dtype, place,
          problem_.backward ? 1 : T(problem_.scale));
  }

  // The pairs within a token join last, since the decay's gradient leaves them out. It ends with a
  // barrier.
  LINATTN_DEVICE void differentiate(const Tokens& tokens) const {
    const RowTeam team = RowTeam::mine();
    const Panel<T> terms = scratch_.targets();
    const Panel<T> contents = scratch_.contents();
    const GeneralTokens none{};  // gather() and update() touch no tensor
    const ResultRow<T> result(job_, decay_, none);
    result.gather(true);
    result.update([&](Pack<T> x, int p) {
      terms.pack(team.row, p) = terms.pack(team.row, p) * x;
      return x + contents.pack(team.row, p) * scratch_.diagonal()[team.row] +
             contents.pack(team.row ^ 1, p) * scratch_.rule_gates()[team.row];
    });
    const LowRank& low_rank = problem_.grad.low_rank;
    const Rows& fed_back = job_.role == Role::kQueryGrad ? low_rank.a : low_rank.b;
    const Place place = place_in(job_.operands.target, tokens);
    store(is_fed_back() ? fed_back : results_of(problem_, job_.role), problem_.dtype, place, 1);
    __syncthreads();

    if (!problem_.grad.log_decay || is_fed_back()) return;
    const GlobalRow<T> sums = row_in(problem_.grad.log_decay, kStateDType<T>, place);
    team.for_each_pack(job_.outer, [&](int p) {
      const Pack<T> both = terms.pack(team.row, p) + terms.pack(team.row + 1, p);
      sums.store(p,
                 with_decay_term(job_.work.plan, job_.sweep, both, [&] { return sums.load(p); }));
    });
  }

  LINATTN_DEVICE GlobalRow<T> row_in(const Rows& rows, DType dtype, const Place& place) const {
    return job_.row_in(rows, dtype, {place.token, place.is_in_segment ? 1 : 0, 1}, 0);
  }

  LINATTN_DEVICE void store(const Rows& rows, DType dtype, const Place& place, T scale) const {
    const RowTeam team = RowTeam::mine();
    const GlobalRow<T> to = row_in(rows, dtype, place);
    team.for_each_pack(job_.outer, [&](int p) {
      to.store(p, place.is_live ? scratch_.result().pack(team.row, p) * scale : Pack<T>{});
    });
  }

  const GeneralJob<T>& job_;
  const Problem& problem_;
  const Scratch<T>& scratch_;
  const GeneralLoader<T>& loader_;
  const GeneralDecay<T>& decay_;
};

template void launch_placed<float, DplrRule, Memory::kShared>(const Work&, const Placement&,
                                                              std::int64_t, std::byte*,
                                                              cudaStream_t);
template void launch_placed<float, DplrRule, Memory::kAny>(const Work&, const Placement&,
                                                           std::int64_t, std::byte*, cudaStream_t);
template void launch_placed<double, DplrRule, Memory::kAny>(const Work&, const Placement&,
                                                            std::int64_t, std::byte*, cudaStream_t);

}  // namespace linattn::cuda::attention

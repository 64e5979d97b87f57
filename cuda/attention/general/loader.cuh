// Brings a chunk's rows into the general kernel's panels, in two steps. fetch() starts the loads
// into registers, and load() uses them a chunk later, when they have arrived.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/general/job.cuh"

namespace linattn::cuda::attention {

// Which panels take new rows, and from which inputs. The others keep what they hold.
struct Loads {
  Operands inputs;
  bool readers = false;
  bool selectors = false;
  bool contents = false;
  bool targets = false;
  bool weighted = true;    // or else the tokens' weights are 1
  bool masks_all = false;  // or else is_masked() decides
};

template <class T>
class GeneralLoader {
  static constexpr int kPanels = 4;
  static constexpr int kLanePacks = 2;  // that a thread fetches of a row at a time
  static constexpr int kTeamPacks = kLanePacks * kTeamLanes;

 public:
  // A thread's share of its team's token. Rows wider than kTeamPacks are completed by load().
  struct Fetched {
    Pack<T> packs[kPanels][kLanePacks];
    TokenWeights<T> weights;
    bool ignored;
  };

  LINATTN_DEVICE explicit GeneralLoader(const GeneralJob<T>& job) : job_(job) {}

  // Once for a job: takes the caller's tensors as sources. A barrier must follow.
  LINATTN_DEVICE void start() const {
#pragma unroll
    for (const Input input : {Input::kQuery, Input::kKey, Input::kValue, Input::kGradOut})
      set_source(input, rows_of(job_.problem, input), job_.problem.dtype);
  }

  // Says where an input's rows come from instead, before that barrier. With two writes, a token's
  // second row has sources of its own.
  LINATTN_DEVICE void set_source(Input input, const Rows& rows, DType dtype, int row = 0) const {
    if (reread::thread_index() != 0 || !rows) return;
    source(input, row) = {rows.at(job_.task.batch, job_.task.head), rows.row_stride,
                          width_of(job_.problem, input), dtype};
  }

  LINATTN_DEVICE Fetched fetch(const GeneralTokens& tokens, const Loads& loads) const {
    const RowTeam team = RowTeam::mine();
    const bool live = team.row < tokens.size();
    Fetched fetched;
    fetch_rows(loads, TeamRows{*this, tokens}, fetched);
    const bool scaled = job_.sweep == Sweep::kReverse && loads.weighted;
    fetched.weights = {scaled ? T(job_.problem.scale) : 1, 0};
    if (live && scaled && job_.writes && job_.normalizes) {
      fetched.weights =
          *job_.template address_in<TokenWeights<T>>(job_.problem.grad.weights, tokens, team.row);
    }
    // In a non-causal call a chunk is of queries or of keys, and only keys have a mask.
    const bool has_keys =
        job_.problem.causal || (job_.sweep == Sweep::kForward ? job_.writes : job_.reads);
    fetched.ignored =
        live && has_keys && job_.problem.mask.ignores(job_.task.batch, tokens.token(team.row));
    return fetched;
  }

  // Features go through phi, values lose the centre, and ignored or absent tokens become zeros.
  LINATTN_DEVICE void load(const GeneralTokens& tokens, const Loads& loads,
                           Fetched& fetched) const {
    const RowTeam team = RowTeam::mine();
    const auto is_zero = [&](Input input) {
      return team.row >= tokens.size() ||
             (fetched.ignored && (loads.masks_all || is_masked(job_.problem, input)));
    };
    load_rows(loads, TeamRows{*this, tokens}, fetched);
    for_each_panel(loads, [&](int n, Input input, Panel<T> panel) {
      const T factor = prepare(team, input, is_zero(input), panel);
      if (n == kPanels - 1 && team.lane == 0) job_.scratch.l2_factors()[team.row] = factor;
    });
    if (team.lane == 0) {
      job_.scratch.weights()[team.row] = fetched.weights.weight;
      job_.scratch.offsets()[team.row] =
          job_.role == Role::kKeyGrad ? fetched.weights.denominator_grad : 0;
    }
  }

  // The same two steps for rows as they are stored. row_of(input) is the team's GlobalRow.
  template <class RowOf>
  LINATTN_DEVICE void fetch_rows(const Loads& loads, RowOf row_of, Fetched& fetched,
                                 int first = 0) const {
    for_each_panel(loads, [&](int n, Input input, Panel<T> /*panel*/) {
      row_of(input).load(first + RowTeam::mine().lane, kTeamLanes, fetched.packs[n]);
    });
  }

  template <class RowOf>
  LINATTN_DEVICE void load_rows(const Loads& loads, RowOf row_of, Fetched& fetched) const {
    const RowTeam team = RowTeam::mine();
#pragma unroll 1
    for (int first = 0; first < greater(job_.inner, job_.outer); first += kTeamPacks) {
      if (first > 0) fetch_rows(loads, row_of, fetched, first);
      for_each_panel(loads, [&](int n, Input input, Panel<T> panel) {
#pragma unroll
        for (int i = 0; i < kLanePacks; ++i) {
          const int p = first + i * kTeamLanes + team.lane;
          if (p < job_.packs_of(input)) panel.pack(team.row, p) = fetched.packs[n][i];
        }
      });
    }
  }

  // One of a token's rows, which is empty unless it `exists`.
  LINATTN_DEVICE GlobalRow<T> row(Input input, std::int64_t token, bool exists, int nth = 0) const {
    const Source from = source(input, nth);
    return {from.first + token * from.row_stride, exists ? from.width : 0, from.dtype};
  }

 private:
  // One head of an input. These lie in the scratch, where an input can index them.
  struct alignas(kPackBytes) Source {
    std::byte* first;
    std::int64_t row_stride;
    int width;
    DType dtype;
  };
  static constexpr int kInputs = static_cast<int>(Input::kGate) + 1;
  static_assert(2 * kInputs * sizeof(Source) <= kSourceTableBytes);

  LINATTN_DEVICE Source& source(Input input, int row) const {
    return reinterpret_cast<Source*>(
        job_.scratch.sources())[row * kInputs + static_cast<int>(input)];
  }

  struct TeamRows {
    const GeneralLoader& loader;
    const GeneralTokens& tokens;

    LINATTN_DEVICE GlobalRow<T> operator()(Input input) const {
      const int row = RowTeam::mine().row;
      return loader.row(input, tokens.token(row), row < tokens.size());
    }
  };

  template <class Visit>
  LINATTN_DEVICE void for_each_panel(const Loads& loads, Visit visit) const {
    if (loads.readers) visit(0, loads.inputs.reader, job_.scratch.readers());
    if (loads.selectors) visit(1, loads.inputs.selector, job_.scratch.selectors());
    if (loads.contents) visit(2, loads.inputs.content, job_.scratch.contents());
    if (loads.targets) visit(3, loads.inputs.target, job_.scratch.targets());
  }

  // Treats the team's row as `input`, and returns its l2_factor or 1.
  LINATTN_DEVICE T prepare(RowTeam team, Input input, bool is_zero, Panel<T> panel) const {
    const int packs = job_.packs_of(input);
    const FeatureMap map =
        has_features(input) && !job_.is_bare ? job_.problem.feature_map : FeatureMap::kIdentity;
    const T factor = map == FeatureMap::kL2Norm ? l2_factor(team.dot(panel, panel, packs)) : 1;
    const auto apply = [&](FeatureMap known) {
      team.update(panel, packs, [&](Pack<T> x, int /*p*/) {
        return Pack<T>::of([&](int e) { return feature(known, x[e], factor); });
      });
    };
    if (is_zero) {
      team.for_each_pack(packs, [&](int p) { panel.pack(team.row, p) = {}; });
      return 1;
    }
    if (map == FeatureMap::kElu) {
      apply(FeatureMap::kElu);
      clear_padding(team, panel);
    } else if (map == FeatureMap::kRelu) {
      apply(FeatureMap::kRelu);
    } else if (map == FeatureMap::kL2Norm) {
      apply(FeatureMap::kL2Norm);
    } else if (input == Input::kValue && job_.normalizes && is_centred(job_.problem)) {
      team.update(panel, packs,
                  [&](Pack<T> x, int p) { return x - job_.scratch.centre().pack(p); });
    }
    return factor;
  }

  // The padding must be 0, and elu maps that to 1.
  LINATTN_DEVICE void clear_padding(RowTeam team, Panel<T> features) const {
    constexpr int kSize = Pack<T>::kSize;
    const int width = job_.problem.key_dim;
    if (width % kSize == 0 || team.lane != width / kSize % kTeamLanes) return;
    Pack<T>& last = features.pack(team.row, width / kSize);
    last = Pack<T>::of([&](int e) { return e < width % kSize ? last[e] : 0; });
  }

  const GeneralJob<T>& job_;
};

}  // namespace linattn::cuda::attention

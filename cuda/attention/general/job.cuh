// What a block of the general kernel works on: one role of one route, and its scratch memory.
#pragma once

#include "cuda/attention/general/placement.h"
#include "cuda/attention/roles.cuh"
#include "cuda/tiles/row_team.cuh"

namespace linattn::cuda::attention {

using GeneralTokens = TokenChunk<kGeneralChunk>;

template <class T>
inline constexpr DType kStateDType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;

// The arrays of a Placement. A panel has a row for each token of the chunk.
template <class T>
class Scratch {
 public:
  LINATTN_DEVICE Scratch(const Placement& placement, std::byte* shared, std::byte* global_end)
      : at_(placement), shared_(shared), global_end_(global_end) {}

  // M, with rows of `packs`.
  LINATTN_DEVICE Matrix<T> state(int packs) const {
    return {anywhere(at_.state), odd_stride(packs)};
  }

  // The operands of roles.cuh, and the features that a gradient goes back through.
  LINATTN_DEVICE Panel<T> readers() const { return {anywhere(at_.readers)}; }
  LINATTN_DEVICE Panel<T> selectors() const { return {anywhere(at_.selectors)}; }
  LINATTN_DEVICE Panel<T> contents() const { return {anywhere(at_.contents)}; }
  LINATTN_DEVICE Panel<T> result() const { return {anywhere(at_.result)}; }
  LINATTN_DEVICE Panel<T> targets() const { return {anywhere(at_.targets)}; }

  // scores(i, j) = (reader_i . selector_j weights[j] + offsets[j]) decays(i, j) where j is of an
  // earlier token, else 0. A row's score with itself is in `diagonal`.
  LINATTN_DEVICE Panel<T> scores() const { return {in_shared(at_.scores)}; }
  LINATTN_DEVICE Vector<T> diagonal() const { return vector(at_.diagonal); }
  LINATTN_DEVICE Vector<T> weights() const { return vector(at_.weights); }
  LINATTN_DEVICE Vector<T> offsets() const { return vector(at_.offsets); }

  // For each token, the l2_factor of its target and a number that is the rule's to use.
  LINATTN_DEVICE Vector<T> l2_factors() const { return vector(at_.l2_factors); }
  LINATTN_DEVICE Vector<T> rule_gates() const { return vector(at_.rule_gates); }
  // [V], for a rule with two writes to carry from chunk to chunk.
  LINATTN_DEVICE Vector<T> rule_values() const { return vector(at_.rule_values); }

  // See decay.cuh.
  LINATTN_DEVICE Panel<T> decays() const { return {in_shared(at_.decays)}; }
  LINATTN_DEVICE Panel<T> gates() const { return {anywhere(at_.gates)}; }
  LINATTN_DEVICE Vector<T> total_high() const { return vector(at_.total_high); }
  LINATTN_DEVICE Vector<T> total_low() const { return vector(at_.total_low); }

  // See State.
  LINATTN_DEVICE Vector<T> z() const { return vector(at_.z); }
  LINATTN_DEVICE Vector<T> centre() const { return vector(at_.centre); }
  LINATTN_DEVICE Vector<T> survival() const { return vector(at_.survival); }
  LINATTN_DEVICE Vector<T> norms() const { return vector(at_.norms); }

  // See loader.cuh.
  LINATTN_DEVICE std::byte* sources() const { return shared_ + at_.sources; }

  // It is kept here because the main loop has no registers to spare for it.
  LINATTN_DEVICE Route& route() const { return *reinterpret_cast<Route*>(shared_ + at_.route); }

 private:
  LINATTN_DEVICE Pack<T>* anywhere(int at) const {
    return reinterpret_cast<Pack<T>*>((at < 0 ? global_end_ : shared_) + at);
  }
  LINATTN_DEVICE Pack<T>* in_shared(int at) const {
    return reinterpret_cast<Pack<T>*>(shared_ + at);
  }
  LINATTN_DEVICE Vector<T> vector(int at) const { return {reinterpret_cast<T*>(shared_ + at)}; }

  const Placement& at_;
  std::byte* shared_;
  std::byte* global_end_;
};

template <class T>
struct GeneralJob {
  template <class Rule>
  LINATTN_DEVICE GeneralJob(const Work& launched, Role played, Rule /*rule*/, Scratch<T> arrays)
      : work(launched),
        problem(work.problem),
        route(arrays.route()),
        task(route.task),
        role(played),
        sweep(sweep_of(work.pass)),
        operands(operands_of(role)),
        is_bare(Rule::kIsBare),
        normalizes(!Rule::kErases && !is_bare && problem.normalize),
        has_raw_decay(Rule::kErases && Rule::kWrites == 1 && problem.raw_gates.has_decay()),
        token_rows(Rule::kWrites),
        inner(packs_of(operands.selector)),
        outer(packs_of(operands.content)),
        scratch(arrays),
        state(arrays.state(outer)) {}

  LINATTN_DEVICE int packs_of(Input input) const {
    return packs_in(width_of(problem, input), sizeof(T));
  }

  // A token's row of a result or of a pass's scratch. No heads share those, which saves a division.
  template <class Element = T>
  LINATTN_DEVICE Element* address_in(const Rows& rows, const GeneralTokens& tokens, int row) const {
    const Rows unshared{rows.data, rows.batch_stride, rows.head_stride, rows.row_stride};
    return unshared.at<Element>(task.batch, task.head, tokens.token(row));
  }

  // The same for rows like those of `result`. Past the chunk's last token they are empty, and so
  // is an output that no one reads.
  LINATTN_DEVICE GlobalRow<T> row_in(const Rows& rows, DType dtype, const GeneralTokens& tokens,
                                     int row) const {
    const int width = rows && row < tokens.size() ? width_of(problem, operands.content) : 0;
    return {address_in<std::byte>(rows, tokens, row), width, dtype};
  }

  const Work& work;
  const Problem& problem;
  const Route& route;
  const Task& task;
  const Role role;
  const Sweep sweep;
  const Operands operands;
  const bool is_bare;
  const bool normalizes;
  const bool has_raw_decay;
  const int token_rows;  // a token has a row of the panels for each of its writes
  const int inner;       // packs in a row of readers or selectors
  const int outer;       // of contents or results
  const Scratch<T> scratch;
  const Matrix<T> state;  // M

  // What the tokens of the present sweep do.
  bool reads = false;
  bool writes = false;
};

}  // namespace linattn::cuda::attention

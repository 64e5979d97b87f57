// A rule's work within a chunk. The passes call each member once a chunk. These are the additive
// rule's, which writes the values as they are; every other rule overrides what it does differently.
#pragma once

#include <memory>

#include "cpu/attention/multiplier.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// What a chunk of a forward sweep writes.
template <class T>
struct Writes {
  const Features<T>& keys;
  TokenRows<T>& values;
  const Decay<T, Sweep::kForward>* decay;  // null unless the rule decays
  Multiplier<T>& multiplier;
};

// What the reverse sweep has found for a chunk, once the chunk's queries have written into dS.
template <class T>
struct WriteGrads {
  const Features<T>& keys;
  const TokenColumns<T>& value_columns;  // as they were written
  const TokenRows<T>& out_grads;
  TokenRows<T>& key_grads;
  TokenRows<T>& value_grads;
  Decay<T, Sweep::kReverse>* decay;
  Multiplier<T>& multiplier;
};

template <class T>
class ChunkRule {
 public:
  ChunkRule(const Problem& problem, const Plan& plan, Lookahead& ahead)
      : problem_(problem), plan_(plan), ahead_(ahead) {}
  virtual ~ChunkRule() = default;

  // With a decay per token, in every pass: turns the gates as they are stored into log decays.
  virtual void to_log_decays(const Chunk<T>& /*chunk*/, T (& /*gates*/)[kChunk]) {}

  // Forward in time, before the chunk reads S: turns v into the values that it writes.
  virtual void prepare_writes(const Chunk<T>& /*chunk*/, const Chunk<T>& /*next*/,
                              const Writes<T>& /*writes*/) {}

  // Before the outputs are stored, and once their gradients are loaded.
  virtual void finish_outputs(const Chunk<T>& /*chunk*/, TokenRows<T>& /*out*/) {}
  virtual void prepare_out_grads(const Chunk<T>& /*chunk*/, const Chunk<T>& /*next*/,
                                 TokenRows<T>& /*out_grads*/) {}

  // In Pass::kResiduals, after prepare_writes(): stores what load_written_values() needs.
  virtual void save_writes(const Chunk<T>& /*chunk*/, const Chunk<T>& /*next*/) {}

  // In the gradient passes: the values that the chunk wrote, less the centre.
  virtual void load_written_values(const Chunk<T>& chunk, const Chunk<T>& next, const T* centre,
                                   TokenRows<T>& to) {
    chunk.load_values(problem_.value, Side::kKey, to, centre);
    next.prefetch(problem_.value, problem_.value_dim, ahead_);
  }

  // Before a gradient pass writes a chunk without prepare_writes(). Only a reverse one has queries.
  virtual void prepare_grads(const Chunk<T>& /*chunk*/, const Features<T>& /*keys*/,
                             const Features<T>* /*queries*/, Multiplier<T>& /*multiplier*/) {}

  // In reverse: adds to dS what reaches it through prepare_writes().
  virtual void erase(const Chunk<T>& /*chunk*/, const WriteGrads<T>& /*grads*/) {}

  // After that, the rest of the derivative of prepare_writes(): first for v and the gates, and then
  // for k.
  virtual void differentiate_values(const Chunk<T>& /*chunk*/, const WriteGrads<T>& /*grads*/) {}
  virtual void differentiate_keys(const Chunk<T>& /*chunk*/, const WriteGrads<T>& /*grads*/) {}

  // In reverse, last.
  virtual void store_key_grads(const Chunk<T>& chunk, const WriteGrads<T>& grads) {
    chunk.store_feature_grads(grads.keys, grads.key_grads, Side::kKey, problem_.grad.key);
  }

  // Once the queries' gradient is complete.
  virtual void differentiate_queries(const Chunk<T>& /*chunk*/, const Features<T>& /*queries*/,
                                     const TokenRows<T>& /*query_grads*/) {}

  // In the queries' pass, before the chunk writes: the other gradients that depend on S.
  virtual void read_for_grads(const Chunk<T>& /*chunk*/, const Chunk<T>& /*next*/,
                              const Features<T>& /*queries*/, const Writes<T>& /*writes*/,
                              View<T> /*transposed_kv*/) {}

 protected:
  const Problem& problem_;
  const Plan& plan_;
  Lookahead& ahead_;
};

// The class for one of the rules in attention/rules.h, whose file specialises it.
template <class T, class Rule>
class ChunkRuleFor final : public ChunkRule<T> {
 public:
  using ChunkRule<T>::ChunkRule;
};

// The one for a call. kernels.cpp defines it, since only that file sees every specialisation.
template <class T>
std::unique_ptr<ChunkRule<T>> make_chunk_rule(const Problem& problem, const Plan& plan,
                                              Lookahead& ahead);

}  // namespace linattn::cpu::attention::LINATTN_ISA

// Copies rows out of the histories, or adds their gradients back.
#pragma once

#include "window/task.h"

namespace linattn::window {

struct Gather {
  enum class What : std::uint8_t {
    kEvicted,  // for each token, the row that it evicts: the linear part's keys and values
    kFinal,    // the first `rows` of each final state
    kInitial,  // each sequence's initial state, as it lies
  };

  // A history whose width is 0 is left out.
  struct Tensor {
    HistoryRows history;
    Rows gathered;  // with zeros where there is no such row
    DType dtype = DType::kFloat32;
  };

  What what = What::kEvicted;
  DType dtype = DType::kFloat32;  // of the call
  bool backward = false;          // then history += gathered
  Layout layout;
  std::int64_t rows = 0;
  int heads = 0;  // by which the tensors are indexed
  Tensor key;
  Tensor value;

  // Dense, and written if they are there.
  bool* evicts_none = nullptr;      // [B, T]
  std::int64_t* lengths = nullptr;  // [N], of the final states

  LINATTN_INLINE Blocks blocks(int size) const {
    const bool is_evicted = what == What::kEvicted;
    return {layout.sequences, size, is_evicted, is_evicted ? 0 : greater<std::int64_t>(rows, 1)};
  }
  LINATTN_INLINE std::int64_t task_count(const Blocks& of) const {
    return of.count(layout.sequences) * heads;
  }
};

// One block of rows of one head. No two rows of a call are the same row of a history.
class GatherTask {
 public:
  LINATTN_INLINE GatherTask(const Gather& gather, const Blocks& blocks, std::int64_t number)
      : GatherTask(gather, static_cast<int>(number % gather.heads), blocks.split.length,
                   blocks.locate(gather.layout.sequences, number / gather.heads)) {}

  LINATTN_INLINE Range rows() const { return rows_; }

  // For the row's key and value, calls move(from, to, width). That copies, or in a backward call
  // adds. `from` is null for zeros.
  template <class Move>
  LINATTN_INLINE void move_row(std::int64_t row, Move move) const {
    const std::int64_t key = key_in(row);
    const auto move_tensor = [&](const Gather::Tensor& tensor) LINATTN_LAMBDA {
      if (tensor.history.width == 0 || !tensor.gathered.owned_by(head_)) return;
      const Row gathered{tensor.gathered.at(in_state_ ? sequence_ : history_.batch(), head_, row),
                         tensor.dtype};
      Row own{nullptr, tensor.dtype};
      if (gather_.what != Gather::What::kInitial) {
        if (key != History::kNone) own = history_.row(tensor.history, head_, key);
      } else if (history_.held() > 0) {
        own = {tensor.history.state.at(history_.slot(), head_, row), tensor.history.state_dtype};
      }
      if (!gather_.backward) {
        move(own, gathered, tensor.history.width);
      } else if (own.data != nullptr) {
        move(gathered, own, tensor.history.width);
      }
    };
    move_tensor(gather_.key);
    move_tensor(gather_.value);
  }

  // One thread calls each of these.
  LINATTN_INLINE void note_row(std::int64_t row) const {
    if (head_ != 0 || gather_.evicts_none == nullptr) return;
    gather_.evicts_none[history_.batch() * gather_.layout.sequences.length + row] =
        key_in(row) == History::kNone;
  }
  LINATTN_INLINE void note_length() const {
    if (head_ != 0 || rows_.begin != 0 || gather_.lengths == nullptr) return;
    gather_.lengths[sequence_] = lesser(history_.size(), gather_.layout.state_rows());
  }

 private:
  LINATTN_INLINE GatherTask(const Gather& gather, int head, std::int64_t size,
                            const Blocks::Place& place)
      : gather_(gather),
        history_(gather.layout, place.sequence),
        sequence_(place.sequence),
        head_(head),
        in_state_(place.in_state),
        rows_((in_state_ ? Range{0, gather.rows} : history_.tokens()).slice(place.index, size)) {}

  LINATTN_INLINE std::int64_t key_in(std::int64_t row) const {
    return in_state_ ? history_.in_ordered_row(row, history_.size()) : history_.evicted_by(row);
  }

  const Gather& gather_;
  History history_;
  std::int64_t sequence_;
  int head_;
  bool in_state_;
  Range rows_;
};

}  // namespace linattn::window

// The records of an open step. Steps makes and ends them, and a Sequence changes its own rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "kvcore/manager.hpp"
#include "manager/block_table.hpp"

namespace kvcore {

class Sequence;
struct Step;
struct Row;

// How a sequence finds one of its open rows.
struct RowRef {
  Step* step = nullptr;
  std::uint32_t index = 0;

  [[nodiscard]] Row* get() const noexcept;
};

// Slots [start, end) of a sequence. A row can touch each lane's blocks before position `blocks`, so
// they must stay held. That is beyond its slots if it has lookahead or has been shifted. Those
// before borrowed() are still in the sequence's table, which holds them for it. The row takes over
// the others as the sequence lets them go. It holds its states itself, unless it borrows those too.
//
// A row is voided when its sequence falls back behind it. The forward pass may still run it, so it
// keeps its blocks, but its commit changes nothing.
struct Row {
  struct Part {
    BlockTable table;  // all its ids, once it borrows fewer than all
    std::uint32_t borrowed = 0;
    std::uint32_t unheld =
        0;  // those before this position had left its sequence, or were a leader's
  };
  struct Output {
    static constexpr BlockId kTaken = -1;
    std::uint32_t after = 0;  // the state is written after so many of the row's tokens
    BlockId block = kTaken;
  };
  struct States {
    BlockTable input;
    std::vector<Output> outputs;
    bool in_place = false;  // the last output is the input
  };
  struct Own {
    std::vector<Part> parts;     // none, or one for each lane with tokens
    std::vector<States> states;  // for each of the others, if it `has_states`
    bool has_states = false;
    Buffer<Token> inputs;                // its known tokens, once it is voided
    std::uint32_t earliest = kMaxCount;  // and what earliest() was then
  };

  Sequence* seq = nullptr;  // null after the sequence's release
  RowRef older;             // the sequence's row in the step before
  Own* own = nullptr;       // its step's; null as long as it has nothing of its own
  std::uint32_t start = 0;
  std::uint32_t end = 0;
  std::uint32_t blocks = 0;
  std::uint32_t gain = 0;  // the tokens that it samples, during a commit
  bool samples = false;
  bool copied = false;  // in some lane, its first block is the target of a copy
  bool voided = false;
  // It is its sequence's only row with slots, and has one. It writes over the sequence's states.
  bool borrows_states = false;
  // It is its sequence's oldest row and not voided. Its one slot is for the last known token, there
  // is room for another token, and its commit has nothing to publish or to slide.
  bool is_routine = false;

  [[nodiscard]] std::span<const States> states() const noexcept {
    return own != nullptr && own->has_states ? own->states : std::span<const States>();
  }
  [[nodiscard]] std::uint32_t borrowed(std::uint32_t lane) const noexcept {
    return own != nullptr && !own->parts.empty() ? own->parts[lane].borrowed : blocks;
  }
  [[nodiscard]] std::uint32_t count() const noexcept { return end - start; }
  [[nodiscard]] static std::uint32_t skipped() noexcept { return 0; }  // as in GroupRow
  [[nodiscard]] std::uint32_t pages() const noexcept {
    return blocks;
  }  // the same, without options

  // The tokens whose KV is sure to be right whether the row runs or not. Its copy may never be
  // made, which takes the head of that block; a state that it writes over stands for all.
  [[nodiscard]] std::uint32_t intact(std::uint32_t block_size) const noexcept {
    if (borrows_states || std::ranges::any_of(states(), &States::in_place)) return 0;
    return copied ? start - (start % block_size) : end;
  }

  // These look at the sequence, and so are defined in sequence.hpp.

  // The table that has its ids, which needs `blocks` to be above 0.
  [[nodiscard]] inline const BlockTable& table(std::uint32_t lane) const noexcept;
  [[nodiscard]] inline const BlockId* ids() const noexcept;  // of the first lane
  // The sequence's stamp, or 0 if the row's ids are no longer the sequence's.
  [[nodiscard]] inline std::uint64_t stamp(std::uint32_t lane = 0) const noexcept;
  [[nodiscard]] inline std::int64_t position_of(std::uint32_t slot) const noexcept;
  // The least that its start can be shifted to.
  [[nodiscard]] inline std::uint32_t earliest() const noexcept;
  // The tokens of its slots, as far as they are known.
  [[nodiscard]] inline Tokens inputs() const noexcept;
};

// Adds a row's count of tokens and its entry of kSeqLens to the shape's lengths.
inline void add_lengths(StepShape& shape, std::uint32_t tokens, std::uint32_t length) noexcept {
  shape.max_query_len = std::max(shape.max_query_len, tokens);
  shape.max_seq_len = std::max(shape.max_seq_len, length);
  shape.context += length;
}

// The Row::Own of a step's rows. Later rows reuse them with their memory, so that a row need not
// allocate for its states.
class RowOwns {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  Row::Own& of(Row& row) {
    if (row.own != nullptr) return *row.own;
    if (size_ == all_.size()) all_.push_back(std::make_unique<Row::Own>());
    return *(row.own = all_[size_++].get());
  }
  // The rows that got those from index `size` on have gone.
  void truncate(std::size_t size) noexcept {
    while (size_ > size) {
      Row::Own& own = *all_[--size_];
      own = {.states = std::move(own.states)};
    }
  }

 private:
  std::vector<std::unique_ptr<Row::Own>> all_;
  std::size_t size_ = 0;
};

// A shared block that the engine must copy before a row writes to it.
struct Copy {
  BlockTable source;  // one block
  BlockId target = 0;
};

// Slots of a row that the engine must copy from a segment.
struct Move {
  BlockTable source;  // all the segment's blocks
  std::uint32_t row = 0;
  Splice slots;
  std::uint32_t first = 0;
  std::int64_t shift = 0;
};

// A sequence that follows a row of the step: its first blocks are among those that the row
// computes.
struct Share {
  std::uint32_t leader = 0;  // the row
  std::uint32_t index = 0;   // of the follower's row in Step::followers
  bool is_lost = false;      // while the step ends: will those blocks not count as written?
};

// The record of one forward pass: its rows, and the copies that must come before it. `Steps` owns
// it.
struct Step {
  std::vector<Row> rows;
  RowOwns owns;
  std::vector<Copy> copies;
  std::vector<Move> moves;            // by row and slot
  StepShape shape;                    // as if it computed those too, and as its rows were added
  std::uint64_t serial = 0;           // transfers before this were planned before its last add()
  std::vector<WrittenTable> written;  // for each view
  StepOptions options;
  std::vector<Share> shares;  // oldest first, but while the step commits
  // For each share, a row with no blocks that stands for the follower's slots from 0 to the end of
  // the shared blocks. No table lists it, but it is voided and keeps its sequence busy as any row
  // does.
  std::unique_ptr<Step> followers;
};

inline Row* RowRef::get() const noexcept { return step == nullptr ? nullptr : &step->rows[index]; }

}  // namespace kvcore

// What the manager keeps for sequences and steps.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "containers/buffer.hpp"
#include "index/tree.hpp"
#include "kvcore/tables.hpp"
#include "manager/prompt.hpp"

namespace kvcore {

// One lane's block ids for positions [base, end()), of which its owner holds those from hold.begin
// on. Up to hold.end they belong to extents of the tree. The rest are private, with one reference
// in the arena for each table that holds them.
struct Table {
  Buffer<BlockId> blocks;
  std::uint32_t base = 0;
  Hold hold;
  std::uint8_t group = 0;

  // For one that holds nothing of the tree.
  void restart(std::uint32_t position) noexcept {
    base = position;
    hold = {.run = kRoot, .begin = position, .end = position};
  }
  [[nodiscard]] std::uint32_t end() const noexcept { return base + blocks.size(); }
  [[nodiscard]] Path path() const noexcept { return {blocks.data(), base, group}; }
  // Where it must be split.
  [[nodiscard]] Hold held_from(std::uint32_t position) const noexcept {
    return {hold.run, std::max(position, hold.begin), hold.end};
  }
  [[nodiscard]] Blocks range(std::uint32_t from, std::uint32_t to) const noexcept {
    return {blocks.data() + (from - base), to - from};
  }
};

// A table for each lane.
class Tables {
 public:
  Tables() = default;
  explicit Tables(const Lanes& lanes) : others_(lanes.size() - 1) {
    for (std::uint32_t lane = 0; lane < lanes.size(); ++lane) {
      (*this)[lane].group = lanes[lane].group;
      (*this)[lane].restart(lanes[lane].begin);
    }
  }

  [[nodiscard]] std::uint32_t size() const noexcept {
    return static_cast<std::uint32_t>(others_.size()) + 1;
  }
  Table& operator[](std::uint32_t lane) noexcept { return lane == 0 ? first_ : others_[lane - 1]; }
  const Table& operator[](std::uint32_t lane) const noexcept {
    return lane == 0 ? first_ : others_[lane - 1];
  }
  template <class Visit>
  void for_each(Visit visit) {
    visit(first_);
    std::ranges::for_each(others_, visit);
  }
  template <class Visit>
  void for_each(Visit visit) const {
    visit(first_);
    std::ranges::for_each(others_, visit);
  }

 private:
  Table first_;
  std::vector<Table> others_;
};

// Prefix lengths, in blocks, that later prompts are likely to share: where this one left the paths
// of the tree; the end of its latest turn, without and with its last token; and the end of the
// range that it gave the highest priority.
using Landmarks = std::array<std::uint32_t, 4>;

// A place on a sequence's path that it does not hold, so it may have gone.
struct Trail {
  RunHandle run = 0;
  std::uint32_t end = 0;
};

struct Step;
struct Row;

struct RowRef {
  Step* step = nullptr;
  std::uint32_t index = 0;

  [[nodiscard]] Row* get() const noexcept;
};

// Which of a sequence's blocks are not exact. All that follows a lossy block derives from it.
struct Loss {
  std::uint32_t begin = kNone;
  std::uint32_t quantized_end = 0;  // blocks from `begin` to here may have been quantized

  [[nodiscard]] Fidelity at(std::uint32_t position) const noexcept {
    if (position < begin) return Fidelity::kExact;
    return position < quantized_end ? Fidelity::kQuantized : Fidelity::kDerived;
  }
  // The next position at which that changes.
  [[nodiscard]] std::uint32_t change_after(std::uint32_t position) const noexcept {
    if (position < begin) return begin;
    return position < quantized_end ? quantized_end : kNone;
  }
  void add(Fidelity fidelity, std::uint32_t from, std::uint32_t to) noexcept {
    if (fidelity != Fidelity::kExact) begin = std::min(begin, from);
    if (fidelity == Fidelity::kQuantized) quantized_end = std::max(quantized_end, to);
  }
  void cut(std::uint32_t keep) noexcept {
    *this = keep <= begin ? Loss() : Loss{begin, std::min(quantized_end, keep)};
  }
};

// The claim on a sequence's blocks from `begin` up to the next.
struct ClaimFrom {
  std::uint32_t begin;
  Claim claim;
};

// Where the tokens stand if some were pruned or compressed away. Indices count only the others.
struct Gaps {
  std::vector<std::int64_t> positions;  // of its first tokens
  std::int64_t next = 0;                // of the token after those; the rest follow on
  std::uint64_t dropped = 0;
};

// A segment's place in a composed sequence.
struct Insert {
  Prompt segment;
  Splice slots;
  std::uint32_t first = 0;  // the segment's slot that slots.begin is a copy of
  std::int64_t shift = 0;   // the position of the document's first token
};

struct Pin {
  Tables tables;
  Timers::iterator timer;
};

// What a sequence has in, or is getting from, the lower tiers.
struct Away {
  struct Source {
    std::uint32_t end;  // a position
    std::uint32_t tier;
  };
  RunHandle fragment = 0;             // its unfinished last blocks and states, when it was trimmed
  std::uint32_t fragment_end = 0;     // tokens
  Tables arriving;                    // hold the fragment's device blocks during a load
  std::vector<Source> sources;        // of the load
  std::uint32_t credited = 0;         // tokens before this are not the load's gain
  std::vector<std::uint64_t> loaded;  // tokens, by tier
  std::vector<std::uint64_t> hit;     // each tier's share of Sequence::hit
};

// Invariants:
//   while it is loading it has no row, `computed` is whole blocks, and the table covers the load
//   computed <= tokens.size()
//   its rows that are not voided cover slots [computed, frontier()), oldest first
//   the tables cover the frontier; blocks wholly beyond it are reserved, and nobody else's
//   a window's table starts no later than `computed` needs; a state's has the one after `computed`
//   `publish_limit` and `hit_limit` end before the first slot that is copied from a segment
//   every full computed block below `publish_limit` is in the tree, unless `epoch` is stale
struct Sequence {
  Buffer<Token> tokens;
  Tables tables;
  std::uint32_t computed = 0;
  std::uint32_t scheduled = 0;
  // The frontier's blocks are known to be its alone, and it has no states, is no segment and has
  // no slots left to copy. This only spares add() the look.
  bool owns_frontier = false;
  bool has_started = false;  // it has had a row with slots, or is a fork
  RowRef newest;             // its rows in open steps, linked by Row::older
  std::uint64_t call = 0;    // the last call that listed it, to notice repeats
  std::uint64_t stamp = 0;   // unique, and renewed when the table changes other than by growing
  std::uint32_t epoch = 0;   // the tree's, when its KV began
  std::uint32_t publish_limit = 0;  // blocks
  std::uint32_t reserved = 0;       // blocks, of each full lane
  std::uint32_t max_hit = 0;        // tokens that its caller lets it take from others
  std::uint32_t hit_limit = 0;      // tokens; the cache has no right KV for later ones
  std::uint32_t reached = 0;        // the most of its present tokens that were computed and lost
  std::uint32_t hit = 0;            // tokens that the totals count as its hit
  std::uint32_t loading = 0;        // tokens
  Landmarks landmarks{};
  Trail trail;  // how far it has published, which spares a checkpoint the way from the root
  Want want;
  Loss loss;
  std::unique_ptr<Away> away;                          // null until it is needed
  std::shared_ptr<const Gaps> gaps;                    // null if it has none
  std::shared_ptr<const std::vector<Insert>> inserts;  // null unless it is composed
  Usage usage;
  std::shared_ptr<const std::vector<ClaimFrom>> claims;  // null if it asked for none
  Marks marks;

  [[nodiscard]] std::uint32_t frontier() const noexcept { return computed + scheduled; }
  [[nodiscard]] bool in_step() const noexcept { return newest.step != nullptr; }
  // The most tokens that the cache may give it.
  [[nodiscard]] std::uint32_t most_cached() const noexcept {
    return std::min(hit_limit, std::max({max_hit, reached, computed}));
  }
  // Sets `computed`, and returns what it was.
  std::uint32_t fall_to(std::uint32_t length) noexcept {
    reached = std::max(reached, computed);
    return std::exchange(computed, length);
  }
  [[nodiscard]] std::int64_t position_of(std::uint32_t index) const noexcept {
    if (!gaps) return index;
    const std::size_t listed = gaps->positions.size();
    return index < listed ? gaps->positions[index]
                          : gaps->next + static_cast<std::int64_t>(index - listed);
  }
  // Do its rows from this slot on need no more than those of a prompt?
  [[nodiscard]] bool is_ordinary_from(std::uint32_t slot) const noexcept {
    return inserts ? inserts->empty() || inserts->back().slots.end <= slot : !marks.is_segment();
  }
  [[nodiscard]] Key key() const noexcept { return {tokens.data(), marks, &tokens}; }
};

// Slots [start, end) of a sequence. A row can touch each lane's blocks before position `blocks`, so
// they must stay held. Those before borrowed() are still in the sequence's table, which holds them
// for it. The row takes over the others as the sequence lets them go. States it holds itself.
struct Row {
  struct Part {
    Table table;  // all its ids, once it borrows fewer than all
    std::uint32_t borrowed = 0;
  };
  struct Output {
    static constexpr BlockId kTaken = -1;
    std::uint32_t after = 0;  // so many of the row's tokens
    BlockId block = kTaken;
  };
  struct States {
    Table input;
    std::vector<Output> outputs;
    bool in_place = false;  // the last output is the input
  };
  struct Own {
    std::vector<Part> parts;     // none, or one for each lane with tokens
    std::vector<States> states;  // for each of the others, unless the row is empty
    Buffer<Token> inputs;        // its known tokens, once it is voided
  };

  Sequence* seq = nullptr;  // null after the sequence's release
  RowRef older;
  std::unique_ptr<Own> own;  // null as long as it has nothing of its own
  std::uint32_t start = 0;
  std::uint32_t end = 0;
  std::uint32_t blocks = 0;
  std::uint32_t gain = 0;  // the tokens that it samples, during a commit
  bool samples = false;
  bool copied = false;  // in some lane, its first block is the target of a copy
  bool voided = false;

  Own& make_own() {
    if (!own) own = std::make_unique<Own>();
    return *own;
  }
  [[nodiscard]] std::span<const States> states() const noexcept {
    return own ? std::span<const States>(own->states) : std::span<const States>();
  }
  [[nodiscard]] std::uint32_t borrowed(std::uint32_t lane) const noexcept {
    return own && !own->parts.empty() ? own->parts[lane].borrowed : blocks;
  }
  // Of a row with blocks.
  [[nodiscard]] const Table& table(std::uint32_t lane) const noexcept {
    return borrowed(lane) < blocks ? own->parts[lane].table : seq->tables[lane];
  }
  [[nodiscard]] const BlockId* ids() const noexcept {
    return !own && seq != nullptr ? seq->tables[0].blocks.data()
           : blocks == 0          ? nullptr
                                  : table(0).blocks.data();
  }
  [[nodiscard]] std::uint32_t count() const noexcept { return end - start; }
  [[nodiscard]] static std::uint32_t skipped() noexcept { return 0; }  // as in GroupRow
  // 0 unless the row's ids are its sequence's.
  [[nodiscard]] std::uint64_t stamp(std::uint32_t lane = 0) const noexcept {
    return borrowed(lane) == blocks && seq != nullptr ? seq->stamp : 0;
  }

  // The tokens whose KV is sure to be right whether the row runs or not. Its copy may never be
  // made, which takes the head of that block; a state that it writes over stands for all.
  [[nodiscard]] std::uint32_t intact(std::uint32_t block_size) const noexcept {
    if (std::ranges::any_of(states(), &States::in_place)) return 0;
    return copied ? start - (start % block_size) : end;
  }

  [[nodiscard]] std::int64_t position_of(std::uint32_t slot) const noexcept {
    return seq == nullptr ? slot : seq->position_of(slot);
  }

  // The tokens of its slots, as far as they are known.
  [[nodiscard]] Tokens inputs() const noexcept {
    if (voided) return own ? own->inputs.view() : Tokens();
    const std::uint32_t known = std::min(end, seq->tokens.size());
    return known > start ? Tokens(seq->tokens.data() + start, known - start) : Tokens();
  }
};

struct Copy {
  Table source;  // one block
  BlockId target = 0;
};

// The part of an insert that lies in a row.
struct Move {
  Table source;  // all the segment's blocks
  std::uint32_t row = 0;
  Splice slots;
  std::uint32_t first = 0;
  std::int64_t shift = 0;
};

// What the step last wrote to a dense block table, so that it need only write the difference.
struct WrittenTable {
  struct Line {
    std::uint64_t stamp = 0;    // the sequence's; 0 matches none
    std::uint32_t skipped = 0;  // its first blocks, which are not listed
    std::uint32_t filled = 0;   // entries [0, filled) are its ids
    std::size_t padded = 0;     // entries [filled, padded) are padding
  };
  std::uint64_t id = 0;
  BlockId pad = 0;
  std::vector<Line> lines;
};

struct Step {
  std::vector<Row> rows;
  std::vector<Copy> copies;
  std::vector<Move> moves;            // by row and slot
  StepShape shape;                    // as if it computed those too
  std::uint64_t serial = 0;           // transfers before this were planned before its last add()
  std::vector<WrittenTable> written;  // for each view
};

inline Row* RowRef::get() const noexcept { return step == nullptr ? nullptr : &step->rows[index]; }

// Does one of its open rows, or one of its voided rows, rely on the block at `position`?
inline bool has_row_on(const Sequence& seq, std::uint32_t lane, std::uint32_t position,
                       bool voided_only) noexcept {
  for (const Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    if (row->borrowed(lane) > position && (row->voided || !voided_only)) return true;
  }
  return false;
}

// Does it still have all that it needs to go on from an earlier token?
inline bool can_fall_to(const Sequence& seq, const Tree& tree, std::uint32_t tokens) noexcept {
  if (tokens == 0) return true;
  const Lanes& lanes = tree.lanes();
  for (std::uint32_t lane = 0; lane < lanes.with_tokens(); ++lane) {
    const std::uint32_t first = lanes[lane].first(tokens / tree.block_size());
    const std::uint32_t last = lanes[lane].last(((tokens - 1) / tree.block_size()) + 1);
    if (first < std::min(last, seq.tables[lane].base)) return false;
  }
  return !lanes.have_states();
}

}  // namespace kvcore

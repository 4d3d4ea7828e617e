#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "alloc/arena.hpp"
#include "containers/pool.hpp"
#include "index/tree.hpp"
#include "kvcore/manager.hpp"
#include "manager/group_rows.hpp"
#include "manager/migration.hpp"
#include "manager/records.hpp"
#include "manager/room.hpp"

namespace kvcore {

// BlockManager without its lock; kvcore/manager.hpp describes the public calls.
//
// Each call validates, then prepares, then applies. Preparing does all that can run out of memory,
// and nothing that a caller can see. Applying cannot throw.
class Core {
 public:
  explicit Core(ManagerOptions options);

  [[nodiscard]] const ManagerOptions& options() const noexcept { return options_; }
  [[nodiscard]] std::uint32_t available() const noexcept {
    if (lanes_.are_plain()) return arena_.available() + tree_.cached();
    const Tier& device = tiers_[kDevice];
    return static_cast<std::uint32_t>(device.capacity() - device.units(&Arena::held));
  }
  [[nodiscard]] std::vector<GroupStats> group_stats() const;
  [[nodiscard]] Stats stats() const noexcept;

  [[nodiscard]] Sequence& at(SequenceId id) { return sequences_.at(id, "sequence", "manager"); }
  [[nodiscard]] Step& at(StepId id) { return steps_.at(id, "step", "manager"); }
  [[nodiscard]] bool contains(SequenceId id) const noexcept { return sequences_.contains(id); }
  [[nodiscard]] bool contains(StepId id) const noexcept { return steps_.contains(id); }
  [[nodiscard]] bool contains(TransferId id) const noexcept { return transfers_.contains(id); }

  // sequences.cpp
  SequenceId admit(Tokens tokens, const AdmitOptions& options);
  [[nodiscard]] Match lookup(Tokens tokens, const AdmitOptions& options) const;
  [[nodiscard]] Prefix prefix(Tokens tokens, const AdmitOptions& options) const;
  SequenceId fork(Sequence& seq);
  void append(Sequence& seq, Tokens tokens, std::span<const Media> media);
  void truncate(Sequence& seq, std::uint32_t length);
  std::uint32_t resume(Sequence& seq);
  void release(SequenceId id);
  [[nodiscard]] Origin origin(const Sequence& seq) const;
  [[nodiscard]] std::vector<BlockId> block_table(const Sequence& seq, std::uint32_t group) const;

  // segments.cpp
  SequenceId compose(std::span<const Part> parts, const AdmitOptions& options,
                     std::uint32_t recompute);

  // footprint.cpp
  [[nodiscard]] std::uint64_t footprint(std::uint64_t length, std::uint64_t count) const noexcept;
  // About the units that its tables lack for `length` tokens.
  [[nodiscard]] std::uint64_t shortfall(const Sequence& seq, std::uint64_t length) const noexcept;

  // grow.cpp
  std::uint64_t add(Step& step, SequenceIds ids, std::span<const std::int32_t> counts,
                    SequenceIds victims, SequenceIds sources);
  std::uint64_t reserve(Sequence& seq, std::uint32_t length, SequenceIds victims);
  std::uint32_t reclaim(std::uint32_t blocks, SequenceIds victims);

  // steps.cpp
  StepId step();
  void commit(Step& step, const Sampled& sampled);
  void abort(Step& step);
  void release(StepId id);

  // tables.cpp
  [[nodiscard]] StepShape shape(const Step& step, View view) const;
  void write_tables(Step& step, const TableBuffers& buffers) const;

  // loading.cpp
  std::uint64_t load(Sequence& seq, std::uint32_t limit, SequenceIds victims);
  [[nodiscard]] std::vector<Transfer> transfers();
  [[nodiscard]] std::uint32_t blocking() const noexcept { return transfers_.blocking(); }
  [[nodiscard]] bool is_current(TransferId id) { return transfers_.is_current(id); }
  void finish(TransferId id, std::uint32_t arrived);
  void release(TransferId id) noexcept;

  // Throws if there are no events.
  [[nodiscard]] Announcer& announcer();

  // keeping.cpp
  struct Round {
    std::vector<RunEvent> events;
    std::vector<std::vector<RunInfo>> tiers;  // to be scored
  };
  void advance(double now) noexcept;
  Pinned pin(Tokens tokens, const AdmitOptions& options, double ttl);
  bool unpin(PinId id);
  void reset() noexcept;
  struct Dropped {
    std::uint64_t blocks = 0;
    std::uint32_t head = 0;  // the prefix's first blocks, which stay
  };
  Dropped drop(const Prefix& dropped);
  [[nodiscard]] const std::vector<std::string>& kinds() const noexcept { return kinds_; }
  Round begin_round(std::uint64_t blocks, std::uint32_t first_tier);
  void end_round(std::span<const RunInfo> runs, std::span<const double> scores);

  // prune.cpp
  Pruned prune(Sequence& seq, std::span<const std::int32_t> keep, bool renumber,
               SequenceIds victims);

  // resize.cpp
  std::vector<BlockCopy> resize(std::uint32_t num_blocks, SequenceIds victims);

  // compact.cpp
  std::vector<std::vector<BlockCopy>> compact();

  // placing.cpp
  [[nodiscard]] std::vector<RunInfo> runs(std::uint32_t tier, std::uint64_t blocks,
                                          bool with_held = false) const;
  [[nodiscard]] std::vector<RunInfo> runs(const Sequence& seq) const;
  // At most the units that move() copies.
  [[nodiscard]] std::uint64_t units_of(std::span<const RunHandle> runs,
                                       bool with_ancestors) const noexcept;
  std::uint64_t move(std::span<const RunHandle> runs, Migration::Order order);
  std::uint64_t prefetch(Tokens tokens, const AdmitOptions& options, std::uint32_t tier);
  Location restore(std::uint32_t tier, std::uint32_t codec, Fidelity fidelity, const Prefix& prefix,
                   std::uint32_t start, std::uint32_t group, bool evict);
  void clear(std::uint32_t tier);
  [[nodiscard]] std::vector<TierStats> tier_stats() const;

  // check.cpp
  void check() const;

 private:
  // A sequence falls back to `limit` tokens: rows that reach further are voided.
  struct Rollback {
    Sequence* seq;
    std::uint32_t limit;
    std::uint32_t computed;
    std::uint32_t frontier;
  };
  // A new row that writes to a block which is not its sequence's alone.
  struct Writer {
    Row* row;
    std::uint32_t lane;
    std::uint32_t position;
    Copy copy;
    bool copies = false;
  };
  // A new row that copies from a segment.
  struct Splicer {
    Row* row;
    const Sequence* source;
    Move move;
  };
  // What the new rows of an add() need besides being linked.
  struct Needs {
    Demand blocks{};  // without copies
    std::vector<Writer> writers;
    std::vector<Sequence*> sources;
    std::vector<Splicer> splices;
  };

  [[nodiscard]] std::uint32_t blocks_for(std::uint32_t tokens) const noexcept {
    tokens += options_.block_size - 1;
    return block_shift_ == kNone ? tokens / options_.block_size : tokens >> block_shift_;
  }

  // footprint.cpp
  void check_fits(std::uint64_t tokens, const char* what) const {
    if (tokens > max_length_) [[unlikely]]
      refuse_length(tokens, what);
  }
  [[noreturn]] void refuse_length(std::uint64_t tokens, const char* what) const;
  void check_row_fits(const Row& row) const;
  [[nodiscard]] std::uint64_t units_for(const Demand& blocks) const noexcept;
  [[nodiscard]] std::uint64_t usable(std::uint32_t capacity) const noexcept;
  [[nodiscard]] std::uint32_t most_tokens(std::uint32_t capacity) const noexcept;
  [[nodiscard]] std::uint64_t blocks_needed(const Tree::Found& hit,
                                            std::uint32_t length) const noexcept;

  // sequences.cpp
  [[nodiscard]] Tree::Found find_hit(Key key, std::size_t length, std::uint32_t max_hit,
                                     const Want& want) const noexcept;
  [[nodiscard]] Want want_of(const AdmitOptions& options) const;
  [[nodiscard]] Prompt check_prompt(Tokens tokens, const AdmitOptions& options) const;
  SequenceId admit(Tokens tokens, Marks&& marks, const AdmitOptions& options, std::uint32_t exact);
  // May its table be swapped for cached blocks?
  [[nodiscard]] bool may_move(const Sequence& seq) const noexcept {
    return !seq.in_step() && seq.loading == 0 && (seq.epoch == tree_.epoch() || seq.computed == 0);
  }
  void count_hit(Sequence& seq) noexcept;
  SequenceId adopt(Sequence&& seq) noexcept;
  void reserve_tokens(Sequence& seq, std::size_t length);

  // segments.cpp
  void check_can_splice() const;
  void check_splice_fits(std::uint32_t end, std::uint64_t source_slots, const char* advice) const;
  static void check_not_segment(const Sequence& seq, const char* call);
  SequenceId admit_segment(Tokens tokens, const AdmitOptions& options, const Segment& segment);
  static std::shared_ptr<const std::vector<Insert>> inserts_within(const Sequence& seq,
                                                                   std::uint32_t length);
  void note_splices(Row& row, Needs& needs) const;
  void begin_splices(Step& step, Needs& needs) noexcept;

  // holding.cpp
  [[nodiscard]] Tables new_tables(std::uint32_t blocks) const;
  void read_hit(const Tree::Found& hit, Tables& tables);
  void hold_hit(const Tree::Found& hit, Tables& tables, std::uint32_t new_from) noexcept;
  void split(const Table& table, std::uint32_t position);
  Hold share(const Table& table, std::uint32_t begin, std::uint32_t end) noexcept;
  void drop(Table& table, std::uint32_t from) noexcept;
  void prepare_cut(Sequence& seq, std::uint32_t keep, const Row* ending = nullptr);
  std::uint32_t hand_over(Sequence& seq, std::uint32_t lane, std::uint32_t from) noexcept;
  void cut(Sequence& seq, std::uint32_t keep) noexcept;
  Rollback prepare_rollback(Sequence& seq, std::uint32_t limit, std::uint32_t computed,
                            const Row* ending = nullptr);
  void roll_back(const Rollback& rollback) noexcept;

  // windows.cpp
  void value(const Tables& tables) noexcept;
  void value_landmarks(const Sequence& seq, std::uint32_t lane, std::uint32_t from);
  void slide(Sequence& seq) noexcept;
  void forget_tokens(Sequence& seq);

  // states.cpp
  [[nodiscard]] bool is_checkpoint(const Sequence& seq, const Lane& lane,
                                   std::uint32_t tokens) const noexcept;
  void plan_states(Row& row, Demand& demand);
  void deal_states(Row& row) noexcept;
  void commit_states(Row& row) noexcept;
  void free_outputs(const Step& step) noexcept;

  // grow.cpp
  void check_victims(SequenceIds victims);
  [[nodiscard]] Room open_room() const noexcept;
  std::uint64_t plan(Room& room, SequenceIds victims);
  void trim(const Room& room) noexcept;
  void prepare_gather(const Demand& demand);
  void gather(const Demand& demand) noexcept;
  Blocks draw(std::uint32_t group, std::uint32_t count, std::uint32_t home) noexcept;
  void deal(Sequence& seq, std::uint32_t lane, std::uint32_t blocks) noexcept;
  StepShape draft_rows(Step& step, SequenceIds ids, std::span<const std::int32_t> counts,
                       Needs& needs);
  void note_needs(Row& row, Needs& needs);
  std::uint64_t make_room(Step& step, Needs& needs, SequenceIds victims);
  void move_to_copy(Step& step, Writer& writer) noexcept;
  void take_from_index(Step& step, const Writer& writer) noexcept;

  // steps.cpp
  void prepare_commit(Row& row, std::size_t index, const Sampled& sampled,
                      std::vector<Rollback>& rollbacks);
  void clear(Step& step) noexcept;
  void release_own_blocks(Step& step) noexcept;
  bool publish(Sequence& seq, std::uint32_t lane, std::uint32_t end) noexcept;
  void advance(Row& row) noexcept;

  // loading.cpp
  void note_fidelity(Sequence& seq, std::uint32_t from) const noexcept;
  [[nodiscard]] Traits traits_at(const Sequence& seq, std::uint32_t lane,
                                 std::uint32_t position) const noexcept;
  [[nodiscard]] RunId fragment_of(const Sequence& seq) const noexcept;
  [[nodiscard]] bool has_piece(const Lane& lane, std::uint32_t tokens) const noexcept;
  void drop_fragment(Sequence& seq) noexcept;
  void save_tail(Sequence& victim, std::uint32_t keep) noexcept;
  struct Load;
  void find_load(Sequence& seq, std::uint32_t limit, Load& load);
  std::uint64_t prepare_load(Sequence& seq, Load& load, Room& room, SequenceIds victims);
  void begin_load(Sequence& seq, const Load& load, const Demand& demand) noexcept;
  bool start_loading(Sequence& seq, std::uint32_t lane, const Stretch& source) noexcept;
  [[nodiscard]] std::pair<std::uint32_t, State> progress_of_load(
      const Sequence& seq) const noexcept;
  void settle_loads() noexcept;
  void end_load(Sequence& seq, std::uint32_t keep) noexcept;
  void cancel_load(Sequence& seq) noexcept;
  void settle_transfers(std::uint64_t serial) noexcept;

  // keeping.cpp
  using Claims = std::vector<ClaimFrom>;
  [[nodiscard]] std::shared_ptr<const Claims> claims_for(const Retention& retention,
                                                         std::uint32_t prompt) const;
  std::uint32_t kind_named(const std::string& name);
  void note_release(const Sequence& seq);
  void unpin(std::uint32_t index) noexcept;
  std::uint64_t drop_scope(std::string_view scope);
  void disown(const std::function<bool(const Sequence&)>& is_affected) noexcept;

  // prune.cpp
  [[nodiscard]] std::vector<BlockId> reuse_blocks(const Sequence& seq,
                                                  std::span<const std::int32_t> keep,
                                                  std::uint32_t first, bool renumber) const;

  // resize.cpp
  void check_size(std::uint32_t num_blocks) const;
  void check_plain(const char* call) const;
  void check_can_renumber(const char* purpose) const;
  void check_can_shrink(std::uint32_t num_blocks) const;
  template <class NewId>
  void renumber(NewId new_id) noexcept;
  void set_size(std::uint32_t num_blocks) noexcept;

  // placing.cpp
  void check_place(std::uint32_t tier, std::uint32_t codec = kAny,
                   std::uint32_t domain = kAny) const;
  [[nodiscard]] std::uint64_t cached_in(std::uint32_t tier) const noexcept {
    return lanes_.are_plain() ? tree_.order().cached(tier) : tiers_[tier].units(&Arena::idle);
  }
  void check_group(std::uint32_t group) const;
  void make_way(Key key, std::uint32_t start, std::uint32_t end, const Traits& traits);
  void survey(const Tree::Found& found, Match& match) const;

  // tables.cpp
  [[nodiscard]] Stripe stripe_of(View view) const;

  // check.cpp
  void check_lane(const Sequence& seq, std::uint32_t number) const;
  void check_sequence(const Sequence& seq) const;

  ManagerOptions options_;
  std::vector<Tier> tiers_;
  Arena& arena_;  // the device's
  Tree tree_;
  const Lanes& lanes_ = tree_.lanes();
  Transfers transfers_{tree_, tiers_};
  Migration migration_{tree_, tiers_, transfers_, options_};
  std::uint32_t block_shift_;  // kNone unless the block size is a power of two
  std::uint32_t num_blocks_ = 0;
  std::uint32_t capacity_ = 0;
  std::uint32_t max_length_ = 0;
  Pool<Sequence> sequences_;
  Pool<Step> steps_;
  std::vector<Sequence*> loading_;
  bool has_gaps_ = false;  // has any sequence had them?
  Pool<Pin> pins_;
  Timers pin_timers_;
  double now_ = std::numeric_limits<double>::lowest();
  std::vector<std::string> kinds_ = {""};
  Stats totals_;
  std::uint64_t call_ = 0;
  std::uint64_t stamp_ = 0;
  // Scratch, kept for its memory.
  std::vector<Row*> growing_;                      // new rows that need blocks
  Buffer<BlockId> gathered_;                       // the blocks for them
  std::array<std::uint32_t, kMaxGroups> dealt_{};  // where each group's next one is
};

// Gives every device block the id that `new_id` makes of its group and its id. No row may be open.
template <class NewId>
void Core::renumber(NewId new_id) noexcept {
  const auto change = [&](Buffer<BlockId>& blocks, std::uint32_t group) {
    for (BlockId& block : std::span(blocks.data(), blocks.size())) block = new_id(group, block);
  };
  const auto change_table = [&](Table& table) { change(table.blocks, table.group); };
  tree_.for_each_device_extent([&](Extent& extent) { change(extent.blocks, extent.traits.group); });
  pins_.for_each(
      [&](std::uint32_t index, const Pin&) { pins_[index].tables.for_each(change_table); });
  sequences_.for_each([&](std::uint32_t index, const Sequence&) {
    sequences_[index].tables.for_each(change_table);
    sequences_[index].stamp = ++stamp_;
  });
}

inline Want in_any_tier(Want want) noexcept {
  want.last_tier = kAny;
  want.state = State::kArriving;
  return want;
}

}  // namespace kvcore

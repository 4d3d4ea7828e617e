#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "index/requests.hpp"
#include "manager/block_table.hpp"
#include "manager/landmarks.hpp"
#include "manager/loss.hpp"
#include "manager/own_states.hpp"
#include "manager/step.hpp"
#include "manager/token_list.hpp"
#include "manager/totals.hpp"

namespace kvcore {

// The sequences of a large batch do not fit in the fastest cache, so a loop over rows prefetches
// for the one that is so many rows ahead.
inline constexpr std::ptrdiff_t kPrefetchRows = 8;

// What the eviction order is told of a sequence when it is released.
struct Wishes {
  Usage usage;
  std::shared_ptr<const std::vector<ClaimFrom>> claims;  // null if it asked for no priority
  std::uint32_t dearest_end = 0;  // the end, in tokens, of the range with its highest priority
  std::uint32_t prompt = 0;       // tokens
};

// One request's tokens, its block table in each lane, and how many of the tokens have their KV.
// Only its own methods change it. Those named prepare_... do all that may run out of memory for the
// transition that follows, and change nothing that a caller of the manager can see.
//
// Invariants:
//   computed <= the tokens
//   its rows that are not voided cover the slots [computed, frontier), oldest first
//   the tables cover the frontier; blocks wholly beyond it are reserved or spare, and nobody else's
//   a window's table starts no later than `computed` needs; a state's has the one after `computed`
//   every full keyed block below `publish_limit` is in the tree, if the sequence is current
//   `publish_limit` and `hit_limit` end before the first slot that is copied from a segment
//   while it is loading, `computed` is whole blocks and the tables cover the load; it has rows only
//   if it overlaps, and then the load counts as scheduled and comes before them
//   while it follows, `computed` is 0 and its tables begin with ids that only the leader's row
//   holds once it is fixed it has no row and no load, and its tables begin and end where the engine
//   says; a state's table then has the state that it started from or last published, or none
class Sequence {
 public:
  // It falls back to `limit` tokens: rows that reach further are voided.
  struct Rollback {
    Sequence* seq;
    std::uint32_t limit;
    std::uint32_t computed;
    std::uint32_t frontier;
    std::uint32_t shift = 0;  // or, if this is not 0, its rows move back by so many slots
  };
  struct Truncation {
    Rollback rollback;
    std::uint32_t hoped;  // what it would have computed, if windows and states could go back
    std::shared_ptr<const Gaps> gaps;
    std::shared_ptr<const std::vector<Insert>> inserts;
  };
  // Its unfinished last blocks and its states, as a lower tier has had them since it was trimmed.
  struct Fragment {
    RunId run = kNone;
    std::uint32_t end = 0;    // tokens
    std::uint32_t keyed = 0;  // those of them whose KV does not depend on tokens that came later
  };

  Sequence() = default;
  // It has no blocks yet. Only its first `exact` tokens may be hit or cached.
  Sequence(BlockPool& pool, Totals& totals, TokenList&& tokens, const AdmitOptions& options,
           std::uint32_t exact);

  // Asks the CPU for what a decode step reads of one, which may be null.
  static void prefetch(const Sequence* seq) noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(seq) - 8;  // with its pool's generation
    for (std::uintptr_t offset = 0; offset < kDecodeBytes; offset += 64)
      __builtin_prefetch(
          reinterpret_cast<const void*>(address + offset));  // NOLINT(*-no-int-to-ptr)
  }

  [[nodiscard]] const TokenList& tokens() const noexcept { return tokens_; }
  // The token of a slot, or -1 if that is not known yet.
  [[nodiscard]] Token token_at(std::uint32_t slot) const noexcept {
    if (slot + 1 == sampled_end_) [[likely]]
      return sampled_;
    return slot < tokens_.size() ? tokens_.ids[slot] : -1;
  }
  [[nodiscard]] const BlockTables& tables() const noexcept { return tables_; }
  [[nodiscard]] std::uint32_t computed() const noexcept { return computed_; }
  // Those of them whose keys are known.
  [[nodiscard]] std::uint32_t keyed() const noexcept {
    return std::min(computed_, tokens_.keyed());
  }
  [[nodiscard]] std::uint32_t frontier() const noexcept { return computed_ + scheduled_; }
  [[nodiscard]] std::uint32_t loading() const noexcept { return loading_; }  // tokens
  [[nodiscard]] bool overlaps() const noexcept { return overlap_ != Overlap::kNo; }
  // Has the load that its rows rely on failed? They are voided when one of their steps ends.
  [[nodiscard]] bool has_lost_load() const noexcept { return overlap_ == Overlap::kLost; }
  // The tokens that are computed, loading or in a row.
  [[nodiscard]] std::uint32_t reach() const noexcept {
    return frontier() + (overlaps() ? 0 : loading_);
  }
  [[nodiscard]] RowRef newest() const noexcept { return newest_; }  // the rest follow by Row::older
  [[nodiscard]] bool in_step() const noexcept { return newest_.step != nullptr; }
  // Unique, and renewed whenever its block ids change other than by growing.
  [[nodiscard]] std::uint64_t stamp() const noexcept { return stamp_; }
  // While this is true, add() skips the checks for copy-on-write and segments.
  [[nodiscard]] bool owns_frontier() const noexcept { return owns_frontier_; }
  // May a row for its next token write over its states, which nobody else can read?
  [[nodiscard]] bool can_lend_states(const BlockPool& pool) const noexcept {
    if (in_step() || computed_ == tokens_.size() || tokens_.gaps) return false;
    for (std::uint32_t lane = pool.lanes().with_tokens(); lane < pool.lanes().size(); ++lane) {
      const BlockTable& table = tables_[lane];
      if (table.ids().empty() || table.is_shared(pool, table.base())) return false;
    }
    return true;
  }
  // False once a drop or a reset has covered its KV. It then neither publishes nor hits.
  [[nodiscard]] bool is_current() const noexcept { return epoch_ == pool_->tree().epoch(); }
  [[nodiscard]] std::uint32_t publish_limit() const noexcept { return publish_limit_; }  // blocks
  [[nodiscard]] const Want& want() const noexcept { return want_; }
  [[nodiscard]] const Loss& loss() const noexcept { return loss_; }
  [[nodiscard]] const Wishes& wishes() const noexcept { return wishes_; }
  [[nodiscard]] const HitCount& hits() const noexcept { return hits_; }
  [[nodiscard]] Fragment fragment() const noexcept {
    return {fragment_ == 0 ? kNone : pool_->tree().find(fragment_), fragment_end_, fragment_keyed_};
  }
  [[nodiscard]] Progress progress() const noexcept;
  [[nodiscard]] Origin origin() const;
  [[nodiscard]] std::vector<BlockId> block_table(std::uint32_t group) const;

  // The longest cached prefix that it may take, of `limit` tokens at most.
  [[nodiscard]] Tree::Found find_hit(const Want& want,
                                     std::uint32_t limit = kMaxCount) const noexcept;
  // May its tables be swapped for cached blocks?
  [[nodiscard]] bool may_move() const noexcept {
    return is_idle() && (is_current() || computed_ == 0);
  }
  // Is nobody relying on its blocks: no row, no load, and no table of the engine's?
  [[nodiscard]] bool is_idle() const noexcept { return !in_step() && loading_ == 0 && !is_fixed(); }
  // Does it still have all that it needs to go on from an earlier token?
  [[nodiscard]] bool can_fall_to(std::uint32_t tokens) const noexcept;
  // Does one of its open rows, or one of its voided rows, rely on the block at `position`?
  [[nodiscard]] bool has_row_on(std::uint32_t lane, std::uint32_t position,
                                bool voided_only) const noexcept;
  // Is a recurrent lane's state after so many tokens worth caching?
  [[nodiscard]] bool is_checkpoint(const Lane& lane, std::uint32_t tokens) const noexcept;
  // The next length after this one that can be.
  [[nodiscard]] std::uint32_t next_stop(const Lane& lane, std::uint32_t tokens) const noexcept {
    return landmarks_.next_stop(*pool_, lane, tokens, tokens_);
  }
  // About the units that its tables lack for `length` tokens.
  [[nodiscard]] std::uint64_t shortfall(std::uint64_t length) const noexcept;

  [[nodiscard]] bool is_listed_in(std::uint64_t call) const noexcept { return call_ == call; }
  // Returns false if it was already listed in the call with this number.
  bool list_in(std::uint64_t call) noexcept { return std::exchange(call_, call) != call; }

  // --- Outside steps (sequence.cpp) ---

  void prepare_start(const Tree::Found& hit) { tables_.read(pool_->tree(), hit); }
  void start(const Tree::Found& hit, Wishes&& wishes, bool is_counted) noexcept;
  // The child holds its blocks from here on, so nothing may fail before the caller has stored it.
  [[nodiscard]] Sequence fork();
  void append(Tokens tokens, std::span<const Media> media);
  [[nodiscard]] Truncation prepare_truncation(std::uint32_t length);
  void truncate(std::uint32_t length, Truncation&& truncation) noexcept;
  // Moves to cached blocks, if they reach beyond `computed`. Returns the tokens gained.
  std::uint32_t resume();
  // For partial hits, just before it falls to 0 or ends: caches its unfinished last block, and its
  // states there. Returns whether it has changed anything.
  bool publish_tail() noexcept;
  // It lets go of everything. `rollback` is one to 0 tokens.
  void end(const Rollback& rollback) noexcept;
  // A drop or a reset has covered it.
  void disown() noexcept;
  // For a prune. It first lets go of its blocks from position `first` on, and then gets others.
  void begin_prune(std::uint32_t first) noexcept;
  void end_prune(TokenList&& tokens, std::uint32_t computed, Blocks blocks) noexcept;
  template <class NewId>
  void renumber(const NewId& new_id) noexcept {
    tables_.for_each([&](BlockTable& table) { table.renumber(new_id); });
    stamp_ = pool_->new_stamp();
  }

  // --- Gaining and losing blocks (sequence_blocks.cpp) ---

  void prepare_table(std::uint32_t lane, std::size_t blocks) { tables_[lane].reserve(blocks); }
  void extend(std::uint32_t lane, Blocks blocks) noexcept { tables_[lane].extend(blocks); }
  // Its full lanes keep so many blocks, which they must have, even beyond its frontier.
  void reserve(std::uint32_t blocks) noexcept { reserved_ = std::max(reserved_, blocks); }
  void end_reservation() noexcept;
  // Prepares any transition that lets go of its blocks from position `keep` on. `ending` is a row
  // that will be gone by then.
  void prepare_cut(std::uint32_t keep, const Row* ending = nullptr);
  [[nodiscard]] Rollback prepare_rollback(std::uint32_t limit, std::uint32_t computed,
                                          const Row* ending = nullptr);
  void roll_back(const Rollback& rollback) noexcept;
  // As a victim, it keeps only so many blocks. Unless `fallback` is null, it has the windows
  // and the states of that length, which take the place of the sequence's own.
  void trim(std::uint32_t keep, BlockTables* fallback) noexcept;
  // Its windows let go of what they no longer need.
  void slide() noexcept;

  // --- In steps (sequence_rows.cpp) ---

  // For a new row with slots that was not sure to own its blocks, before it is linked.
  void begin_row(const Row& row) noexcept;
  // A row that borrows its states takes its own hold of them, unless it is `ending`.
  void hand_over_states(const Row* ending = nullptr);
  // Copy-on-write. The claim on the block of `source` passes to that, and `target` takes its place.
  void move_to_copy(std::uint32_t lane, BlockTable& source, BlockId target) noexcept;
  // It will write to a shared block after all. Returns whether that had to leave the tree.
  bool write_in_place(std::uint32_t lane, std::uint32_t position) noexcept;
  // The row is to be copied from a segment that is not exact.
  void inherit_loss(std::uint32_t position) noexcept {
    loss_.add(Fidelity::kDerived, position, position);
  }
  void link(RowRef at, std::uint32_t slots) noexcept {
    newest_ = at;
    scheduled_ += slots;
  }
  // The inverse, for its newest row.
  void unlink_unused(const Row& row) noexcept {
    newest_ = row.older;
    scheduled_ -= row.count();
  }
  void unlink(const Step& step, const Row& row) noexcept {
    RowRef* link = &newest_;
    while (link->step != &step) link = &link->get()->older;
    *link = row.older;
  }
  void prepare_tokens(std::size_t length);
  void add_sampled(Token token) noexcept {
    sampled_ = token;
    sampled_end_ = tokens_.size() + 1;
    tokens_.ids.push(token);
  }
  void add_sampled(Tokens sampled) noexcept {
    if (sampled.size() == 1) [[likely]]
      return add_sampled(sampled[0]);
    tokens_.ids.append(sampled);
  }
  // All of its oldest row was computed.
  void complete(const Row& row) noexcept {
    computed_ = row.end;
    scheduled_ -= row.count();
  }
  // The same up to `computed`, after which it has rejected drafts. It shifts the later rows if it
  // can, and otherwise voids them.
  [[nodiscard]] Rollback prepare_rejection(const Row& row, std::uint32_t computed);
  void reject(const Rollback& rollback) noexcept;
  // After a row's commit: caches the blocks that have filled, keeps the right state, and slides.
  void publish(Row& row) noexcept;

  // --- Following another's row (sequence_shares.cpp) ---

  [[nodiscard]] bool is_following() const noexcept { return followed_ > 0; }
  // The longest prefix, in blocks, that it may take from one of these rows, and which row that is.
  // It is 0 unless that gains tokens.
  [[nodiscard]] std::pair<std::uint32_t, const Row*> find_leader(
      std::span<const Row> rows) const noexcept;
  // It gives up its blocks for the ids of the leader's first `blocks`. Returns their tokens, for
  // which the caller must link a row.
  std::uint32_t follow(const Sequence& leader, std::uint32_t blocks);
  // Those are written, so the leader publishes them and it takes its own hold.
  void claim(Sequence& leader) noexcept;

  // --- With a table of the engine's (sequence_fixed.cpp) ---

  [[nodiscard]] bool is_fixed() const noexcept { return ids_ != Ids::kMovable; }
  [[nodiscard]] bool has_told_ids() const noexcept { return ids_ == Ids::kTold; }
  [[nodiscard]] bool is_stuck() const noexcept { return ids_ == Ids::kStuck; }
  // Do its windows have all that the token after so many attends to?
  [[nodiscard]] bool has_windows_for(std::uint32_t tokens) const noexcept;
  void check_not_fixed(const char* call) const;
  void check_is_fixed() const;
  void check_can_fix() const;
  // The engine learns all its ids, and so they are fixed.
  void tell_ids() noexcept {
    fix();
    ids_ = Ids::kTold;
  }
  [[nodiscard]] const OwnStates& own_states() const noexcept { return own_states_; }
  void prepare_states(std::uint32_t count) { own_states_.prepare_add(lanes(), count); }
  template <class BlocksOf>
  void add_states(std::uint32_t count, const BlocksOf& blocks_of) noexcept {
    own_states_.add(count, blocks_of);
  }
  // As the calls of BlockManager.
  void publish(std::uint32_t computed, Tokens sampled);
  void publish_state(std::uint32_t entry, std::uint32_t tokens);
  void free_state(std::uint32_t entry);
  void slide_to(std::uint32_t tokens);
  // Its blocks after `computed` tokens, where its tables are split, become private again.
  void roll_back_in_place(std::uint32_t computed, std::uint32_t length) noexcept;
  // It keeps its blocks, but must neither write nor publish.
  void get_stuck() noexcept;

  // --- With lower tiers (sequence_tiers.cpp) ---

  // Is the lane's last block a piece of the fragment, if it is trimmed at so many tokens?
  [[nodiscard]] bool has_piece(const Lane& lane, std::uint32_t tokens) const noexcept;
  void prepare_load() { hits_.prepare_load(pool_->tiers().size()); }
  void note_hit(const Tree::Found& hit) noexcept { landmarks_.note_hit(*pool_, hit); }
  // It is to load up to token `tokens`. It lets go of its blocks from position `from` on, and
  // leaves those in `reserved` to the caller. Returns what it had computed.
  std::uint32_t begin_load(std::uint32_t from, std::uint32_t tokens,
                           std::span<const Buffer<BlockId>> reserved) noexcept;
  void extend(std::uint32_t lane, const Hold& range, Blocks blocks) noexcept {
    tables_[lane].extend(pool_->tree(), range, blocks);
  }
  // Its tables now reach `tokens`, or less if the load is not whole. `pieces` is the fidelity of
  // its last block.
  void await_load(std::uint32_t tokens, bool is_whole, Fidelity pieces,
                  std::span<const Buffer<BlockId>> reserved) noexcept;
  // The load's blocks before position `keep` have arrived, and it lets go of the others.
  void end_load(std::uint32_t keep, bool used_fragment) noexcept;
  // It may get rows before its load ends. A rollback that leaves it no row then gives the load up.
  void overlap() noexcept {
    scheduled_ += loading_;
    overlap_ = Overlap::kYes;
  }
  void lose_load() noexcept { overlap_ = Overlap::kLost; }
  void count_load(std::uint32_t tier, std::uint32_t tokens) noexcept {
    hits_.add_load(*totals_, tier, tokens);
    hits_.follow(*totals_, computed_);
  }
  void stop_counting() noexcept { hits_.stop(); }

  // --- With KV from another engine (sequence_imports.cpp) ---

  [[nodiscard]] bool is_importing() const noexcept { return withheld_limit_ != kNone; }
  // Returns the blocks that the lane lacks to go on after `tokens`.
  std::uint32_t prepare_import(std::uint32_t lane, std::uint32_t tokens);
  // It counts `tokens` as computed, and publishes nothing. The caller must extend its tables.
  void begin_import(std::uint32_t tokens) noexcept;
  void end_import(std::uint32_t tokens);  // as that of BlockManager

  void check() const;  // check.cpp

 private:
  enum class Ids : std::uint8_t { kMovable, kFixed, kTold, kStuck };
  enum class Overlap : std::uint8_t { kNo, kYes, kLost };

  [[nodiscard]] const Lanes& lanes() const noexcept { return pool_->lanes(); }
  [[nodiscard]] std::uint32_t block_size() const noexcept { return pool_->block_size(); }
  [[nodiscard]] Traits traits_at(std::uint32_t lane, std::uint32_t position) const noexcept;
  void check_not_segment(const char* call) const;
  void check_lane(std::uint32_t number) const;
  // Sets `computed`, and returns what it was.
  std::uint32_t fall_to(std::uint32_t tokens) noexcept {
    reached_ = std::max(reached_, computed_);
    return std::exchange(computed_, tokens);
  }
  void cut_tokens(std::uint32_t length) noexcept;
  void go_back(const Rollback& rollback) noexcept;
  void recover(std::uint32_t hoped) noexcept;
  void fix() noexcept;
  void release_state() noexcept;
  [[nodiscard]] std::uint32_t window_start(std::uint32_t lane, std::uint32_t tokens) const noexcept;
  // It is about to compute KV, from this token on.
  void begin_computing(std::uint32_t start) noexcept {
    if (start == 0) epoch_ = pool_->tree().epoch();
    if (loading_ == 0) hits_.stop();
  }
  void publish_blocks(std::uint32_t blocks) noexcept;
  // The most tokens that it may take from the cache, or from another's row. `max_hit` limits what
  // it takes from others, and not what it has had itself.
  [[nodiscard]] std::uint32_t most_to_hit() const noexcept {
    return std::min(std::max({max_hit_, reached_, computed_}), hit_limit_);
  }
  std::uint32_t hand_over(std::uint32_t lane, std::uint32_t from) noexcept;
  void cut(std::uint32_t keep) noexcept;
  void forget_tokens();
  bool lengthen_run(std::uint32_t blocks) noexcept;
  bool publish_lane(std::uint32_t lane, std::uint32_t end) noexcept;
  bool publish_head(std::uint32_t lane, std::uint32_t length, State state) noexcept;
  void publish_own_state(std::uint32_t lane, std::uint32_t length) noexcept;
  [[nodiscard]] RunId run_before(const Hold& hold);
  void keep_states(Row& row) noexcept;
  void note_fidelity(std::uint32_t from) noexcept;
  void save_tail(std::uint32_t keep) noexcept;
  void drop_fragment() noexcept;

  // A decode step reads only the fields down to the ids in `tokens_`, which take about so much.
  static constexpr std::size_t kDecodeBytes = 160;
  BlockTables tables_;
  std::uint32_t computed_ = 0;
  std::uint32_t scheduled_ = 0;
  RowRef newest_;
  std::uint64_t call_ = 0;
  std::uint64_t stamp_ = 0;
  // A copy of the token before `sampled_end_`, unless that is 0. It spares the next step's tables a
  // visit to a page of its own for each row.
  Token sampled_ = 0;
  std::uint32_t sampled_end_ = 0;
  bool owns_frontier_ = false;
  Ids ids_ = Ids::kMovable;
  Overlap overlap_ = Overlap::kNo;
  TokenList tokens_;

  BlockPool* pool_ = nullptr;
  Totals* totals_ = nullptr;
  std::uint32_t epoch_ = 0;  // the tree's, when its KV began
  std::uint32_t publish_limit_ = 0;
  // While it imports: what `publish_limit_` will be again. Otherwise kNone.
  std::uint32_t withheld_limit_ = kNone;
  std::uint32_t reserved_ = 0;   // blocks, of each full lane
  std::uint32_t max_hit_ = 0;    // tokens that its caller lets it take from others
  std::uint32_t hit_limit_ = 0;  // tokens; the cache has no right KV for later ones
  std::uint32_t reached_ = 0;    // the most of its present tokens that were computed and lost
  std::uint32_t loading_ = 0;
  std::uint32_t followed_ = 0;  // blocks, of which it has only the ids
  Landmarks landmarks_;
  // How far a recurrent lane has published, which spares its next checkpoint the way from the root.
  // The sequence does not hold that run, so it may have gone.
  RunHandle trail_ = 0;
  std::uint32_t trail_end_ = 0;
  RunHandle fragment_ = 0;
  std::uint32_t fragment_end_ = 0;
  std::uint32_t fragment_keyed_ = 0;
  OwnStates own_states_;
  // Once it is fixed: the entry of the state in its tables, and the tokens which that comes after.
  std::uint32_t state_entry_ = 0;
  std::uint32_t state_tokens_ = 0;
  Want want_;
  Loss loss_;
  Wishes wishes_;
  HitCount hits_;
};

const BlockTable& Row::table(std::uint32_t lane) const noexcept {
  return borrowed(lane) < blocks ? own->parts[lane].table : seq->tables()[lane];
}

const BlockId* Row::ids() const noexcept {
  if (blocks == 0) return nullptr;
  return (own == nullptr ? seq->tables()[0] : table(0)).ids().data();
}

std::uint64_t Row::stamp(std::uint32_t lane) const noexcept {
  return borrowed(lane) == blocks && seq != nullptr ? seq->stamp() : 0;
}

std::int64_t Row::position_of(std::uint32_t slot) const noexcept {
  return seq == nullptr ? slot : seq->tokens().position_of(slot);
}

std::uint32_t Row::earliest() const noexcept {
  if (voided) return own != nullptr ? std::min(start, own->earliest) : start;
  return std::min(start, seq->tokens().size());
}

Tokens Row::inputs() const noexcept {
  if (voided) return own != nullptr ? own->inputs.view() : Tokens();
  const std::uint32_t known = std::min(end, seq->tokens().size());
  return known > start ? seq->tokens().ids.view().subspan(start, known - start) : Tokens();
}

}  // namespace kvcore

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <unordered_map>
#include <vector>

#include "containers/spare_vectors.hpp"
#include "index/children.hpp"
#include "index/claims.hpp"
#include "index/eviction_order.hpp"
#include "index/key.hpp"
#include "index/run.hpp"
#include "index/sessions.hpp"
#include "index/siblings.hpp"

namespace kvcore {

// Blocks [begin, end) of the path that ends with `run`, whose end is `end`; or none, and then `run`
// is the root. Whoever holds a block of a full group also sees to it that those before it stay
// held.
struct Hold {
  RunId run = kRoot;
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
};

// A holder's block ids by position on the path. They tell which of a run's extents it holds.
struct Path {
  const BlockId* blocks;
  std::uint32_t base = 0;  // the position of blocks[0]
  std::uint8_t group = 0;
  std::uint8_t tier = kDevice;
  std::uint8_t codec = 0;

  BlockId operator[](std::uint32_t position) const noexcept { return blocks[position - base]; }
};

// Extents on a range of a path, named in a way that outlasts splits. While they are anchored it
// outlasts everything.
struct Stretch {
  Hold range;
  Traits traits;
  std::vector<BlockId> blocks;

  [[nodiscard]] Path path() const noexcept {
    return {blocks.data(), range.begin, traits.group, traits.tier, traits.codec};
  }
};

// Which of a run's extents will do. The best is in the highest tier, ready, exact and at home.
struct Want {
  Fidelity worst = Fidelity::kQuantized;
  std::uint32_t home = kAny;
  std::uint32_t first_tier = kDevice;
  std::uint32_t last_tier = kDevice;
  State state = State::kReady;  // kArriving accepts both
  std::uint8_t group = 0;       // match() looks at all of them
  bool needs_states = true;     // for match()

  [[nodiscard]] Want of(std::uint32_t other) const noexcept {
    Want want = *this;
    want.group = static_cast<std::uint8_t>(other);
    return want;
  }
};

// The path-compressed radix tree over blocks. It keeps the runs, their extents, and the count of
// each extent's holders. An extent that nobody holds waits in the eviction order, and its blocks
// are handed to the sink when it leaves. The tree trusts its callers and has no lock.
//
// Splitting a run can throw but changes nothing that a caller can see. So callers first split() at
// the positions they need, and then make their changes with the calls that cannot throw.
class Tree {
 public:
  // Receives the blocks that the tree has no more use for. It must not throw.
  using Sink = std::function<void(const Traits&, Blocks)>;

  // The part of a hit that lies in the block after its whole ones.
  struct Inside {
    std::uint32_t tokens = 0;
    std::uint32_t known = 0;  // tokens that the path has beyond Found::known
    RunId blocks = kNone;     // the run that has their KV
    RunId states = kNone;     // the unfinished run that has the states after them
  };

  struct Found {
    RunId run = kRoot;
    std::uint32_t begin = 0;  // like `end`, it may lie inside a run
    std::uint32_t end = 0;
    std::uint32_t known = 0;  // how far the path goes, with groups that cannot serve it that far
    std::uint32_t slack = 0;  // in_lane() also serves a prefix that is this much shorter
    RunId known_run = kRoot;
    Inside inside;
    Want want;
  };

  Tree(const TreeOptions& options, Sink sink);
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;

  [[nodiscard]] std::uint32_t block_size() const noexcept { return block_size_; }
  // One tier of one domain, and one group. Then there is no hole, anchor or replica, and an idle
  // extent is alone.
  [[nodiscard]] bool is_plain() const noexcept { return plain_; }
  [[nodiscard]] const Lanes& lanes() const noexcept { return lanes_; }
  // For buffers that may become a run's tokens or an extent's ids.
  [[nodiscard]] Heap& heap() noexcept { return heap_; }
  // For the ids of stretches, and others that are not kept for long.
  [[nodiscard]] SpareVectors<BlockId>& spare_ids() noexcept { return spare_ids_; }
  [[nodiscard]] EvictionOrder& order() noexcept { return order_; }
  [[nodiscard]] const EvictionOrder& order() const noexcept { return order_; }
  [[nodiscard]] Claims& claims() noexcept { return claims_; }
  [[nodiscard]] const Claims& claims() const noexcept { return claims_; }
  [[nodiscard]] Sessions& sessions() noexcept { return sessions_; }
  [[nodiscard]] const Sessions& sessions() const noexcept { return sessions_; }
  [[nodiscard]] std::uint32_t cached() const noexcept { return order_.cached(kDevice); }
  [[nodiscard]] std::uint32_t replica_blocks() const noexcept { return replica_blocks_; }
  [[nodiscard]] std::uint32_t runs() const noexcept { return runs_.size() - 1; }
  [[nodiscard]] std::uint32_t epoch() const noexcept { return epoch_; }
  [[nodiscard]] const Run& run(RunId id) const noexcept { return runs_[id]; }
  [[nodiscard]] const Extent& extent(ExtentId id) const noexcept { return extents_[id]; }
  [[nodiscard]] std::uint32_t clock() const noexcept { return clock_; }  // admissions
  [[nodiscard]] RunObserver& observer() noexcept { return observer_; }
  [[nodiscard]] const RunObserver& observer() const noexcept { return observer_; }
  void tick() noexcept { ++clock_; }

  // Calls `visit` with each run of `range`, from its tail upwards. It may destroy that run.
  template <class Visit>
  void for_each_run(Hold range, Visit visit) const {
    for (RunId id = range.run; range.end > range.begin;) {
      const Run& run = runs_[id];
      range.end = run.begin;
      visit(std::exchange(id, run.parent));
    }
  }

  template <class Visit>
  void for_each_extent(RunId run, Visit visit) const {
    for (ExtentId id = runs_[run].extent; id != kNone;) visit(std::exchange(id, extents_[id].next));
  }

  // Calls `visit` with the best extent of each run of `found`, from its tail upwards, and with the
  // positions that it has of it.
  template <class Visit>
  void for_each_found(const Found& found, Visit visit) const {
    RunId id = found.run;
    for (std::uint32_t end = found.end; end > found.begin; id = runs_[id].parent) {
      const std::uint32_t begin = std::max(runs_[id].begin, found.begin);
      if (begin < end) visit(extents_[choose(id, found.want)], begin, std::exchange(end, begin));
    }
  }

  // `visit` may change the blocks' ids, for a pool that renumbers them.
  template <class Visit>
  void for_each_device_extent(Visit visit) {
    extents_.for_each([&](ExtentId id, const Extent& extent) {
      if (extent.traits.tier == kDevice) visit(id, extents_[id]);
    });
  }
  void resize(std::uint32_t device_blocks) noexcept;

  // --- search.cpp ---

  // The extent of `run` that `path` goes through.
  [[nodiscard]] ExtentId extent_on(RunId run, Path path) const noexcept;
  // The best one for `want`, or kNone.
  [[nodiscard]] ExtentId choose(RunId run, const Want& want) const noexcept;
  [[nodiscard]] Stretch stretch(ExtentId id);

  // Is there a copy as good as this one, in its tier or from `first_tier` on, that is no replica?
  [[nodiscard]] bool has_equal(ExtentId id, std::uint32_t first_tier) const noexcept;

  // The longest prefix of the key's first `blocks` blocks that every lane can serve with the
  // extents wanted; what one lane needs of it; and the ids of that.
  [[nodiscard]] Found match(Key key, std::uint32_t blocks, const Want& want = {}) const noexcept;
  [[nodiscard]] static Found in_lane(Found found, const Lane& lane) noexcept {
    found.want.group = lane.group;
    if (found.inside.tokens > 0 && lane.covers(found.end)) [[unlikely]] {
      found.run = lane.is_state() ? found.inside.states : found.inside.blocks;
      found.begin = lane.is_state() ? found.end : lane.first(found.end);
      ++found.end;
      return found;
    }
    found.begin = lane.first(found.end - found.slack);
    // Where a chunk starts, the lane may lack the block before.
    found.end = lane.last(found.end - (lane.first(found.end) == found.end ? found.slack : 0));
    return found;
  }
  void read(const Found& found, BlockId* out) const noexcept;
  [[nodiscard]] Prefix prefix(RunId run) const;

  // Blocks [begin, end) of `hold`, which must be split at both. The counts do not change.
  [[nodiscard]] Hold part(Hold hold, std::uint32_t begin, std::uint32_t end) const noexcept;

  [[nodiscard]] RunHandle handle(RunId run) const noexcept;
  // kNone if the run has gone, or is from before a reset.
  [[nodiscard]] RunId find(RunHandle handle) const noexcept;

  // --- heads.cpp ---

  // As match(), for the key's first `length` tokens. With partial hits it may end inside a block.
  [[nodiscard]] Found match_tokens(Key key, std::uint32_t length, const Want& want) const noexcept;
  [[nodiscard]] std::uint32_t tokens_of(const Found& found) const noexcept {
    return (found.end * block_size_) + found.inside.tokens;
  }
  // Calls `visit` with each unfinished child of `parent` that is the head of the key's next block,
  // within its first `length` tokens, and with the child's count of tokens. It must not remove any.
  template <class Visit>
  void for_each_head(RunId parent, Key key, std::uint32_t length, Visit visit) const {
    if (!has_heads_) return;
    siblings_.find_within(head_of(parent, runs_[parent].end, key, length),
                          [&](RunId id, std::uint32_t filled) {
                            visit(id, filled);
                            return false;
                          });
  }
  [[nodiscard]] std::uint32_t count_heads(RunId parent, Key key,
                                          std::uint32_t length) const noexcept;
  // As publish(), for the block at hold.end, of which only the first `filled` slots are written.
  void publish_head(Hold& hold, Key key, Path path, std::uint32_t filled, const Traits& traits,
                    RunId before);

  // --- tree.cpp ---

  // Makes a run end at `position`, on the path to `run`, and returns that run.
  RunId split(RunId run, std::uint32_t position);
  // The same at both ends of a range, which it returns.
  Hold split(RunId run, std::uint32_t begin, std::uint32_t end);

  // As much of the key's first `blocks` blocks as the tree has runs for, with extents or without.
  Hold follow(Key key, std::uint32_t blocks);

  // Gives the tree the path's blocks from hold.end up to `end`, and extends `hold`, which may be
  // empty, over them. If it throws, `hold` covers those that it took. For an empty one, the way
  // starts at `before`.
  void publish(Hold& hold, Key key, Path path, std::uint32_t end, const Traits& traits = {},
               RunId before = kRoot);

  struct Gain {
    const BlockId* blocks;
    std::uint8_t group;
  };
  // As publish() for several groups of one holder, whose holds end with this run, if they can all
  // go on in it. Returns whether they could; the caller must then lengthen the holds.
  bool lengthen(RunId id, const Key& key, std::span<const Gain> gains, std::uint32_t end,
                const Traits& traits);
  // In place of split() and release(), for windows that let go of their `hold` before `position`:
  // those blocks join the run before, if its windows are idle and it is otherwise alike. Returns
  // whether they could. `leaving` has a bit for the group of each such window, and `staying` for
  // each group in which the same holder has both runs.
  bool pass_to_parent(Hold hold, std::uint32_t position, std::uint32_t leaving,
                      std::uint32_t staying) noexcept;

  // These may leave a run with neither extent nor child, which the caller must fill or
  // remove_if_empty(). The child of `parent` on the key's path, up to `end` at most.
  RunId descend(RunId parent, Key key, std::uint32_t end);
  // A new child, whatever children there are.
  RunId add_run(RunId parent, Buffer<Token> tokens, std::string_view mark);
  void remove_if_empty(RunId id) noexcept;

  // To call when a holder's tokens have moved: its runs stop keeping the old storage alive.
  void let_go_of_old_tokens(Hold hold) noexcept;

  // --- extents.cpp ---

  // Holds what match() found. Runs from position `new_from` on count a hit.
  [[nodiscard]] Hold acquire(const Found& found, std::uint32_t new_from = 0);

  // One more holder, and one fewer.
  void retain(Hold hold, Path path, bool is_hit = false) noexcept;
  void release(Hold hold, Path path) noexcept;
  void anchor(Hold range, Path path) noexcept;
  void anchor(const Stretch& stretch) noexcept { anchor(stretch.range, stretch.path()); }
  void unanchor(const Stretch& stretch) noexcept;

  // Adds them all to their runs, which come from the tail upwards, or throws and adds none.
  void attach(std::span<Extent> extents);
  // The end of a transfer, in place of unanchor(): its blocks before `arrived` are ready.
  void land(const Stretch& target, std::uint32_t arrived) noexcept;
  // Its blocks from position `from` on, where it must be split, are damaged.
  void spoil(const Stretch& anchored, std::uint32_t from) noexcept;
  void await(Hold hold, Path path, Awaited awaited) noexcept;
  // An anchored extent is freed as soon as it is idle and a lower tier has the run, unless a
  // sequence holds it first.
  void mark_leaving(ExtentId id) noexcept {
    extents_[id].traits.is_leaving = extents_[id].holds == 0;
  }
  // Makes the range's extents of that group in `tier` the most recently used.
  void touch(Hold range, std::uint32_t tier, std::uint32_t group) noexcept;
  // A later hit may well need these blocks, so they are not expendable when they leave a window.
  // They become minor only if nothing else has asked for more.
  void mark_reusable(Hold range, std::uint32_t group, bool is_minor = false) noexcept;
  void mark_minor(RunId run) noexcept { mark(run, runs_[run].reusable, true); }
  void mark_before_end(RunId run) noexcept { runs_[run].is_before_end = true; }
  void mark_shared(RunId run) noexcept { runs_[run].is_shared = true; }
  void mark_expendable(RunId run, std::uint32_t group) noexcept;
  // Frees a run's idle extents of one group. The run must have a child or another extent.
  void free_idle(RunId run, std::uint32_t group) noexcept;

  // Takes an extent out of the tree and leaves its blocks to its holders, whose holds are void.
  void detach(ExtentId id) noexcept;

  // The idle extent to evict next from a domain, or from kAny; kNone if there is none.
  [[nodiscard]] ExtentId victim(std::uint32_t tier, std::uint32_t domain) noexcept;

  // Gives the sink the last `count` blocks of an idle extent, or all, if it cannot be split.
  void shorten(ExtentId id, std::uint32_t count) noexcept;

  // For a plain tree. Fills `out`, from its end, with evicted blocks, so
  // that the blocks of a path keep their order. There must be that many. They skip the sink.
  void evict(std::span<BlockId> out) noexcept;

  // --- forgetting.cpp ---

  // Frees all cached blocks. Held ones are never found again, and are freed with their last hold.
  void reset() noexcept;
  // Frees the idle extents of one tier, or of kAny.
  void clear(std::uint32_t tier) noexcept;
  // Frees each idle extent of a tier from its first lost block on.
  void clear(std::uint32_t tier, const std::function<bool(const Traits&, BlockId)>& is_lost);
  // As reset(), for one run that has no children.
  void forget(RunId leaf) noexcept;
  // The highest run that only prompts beginning with the key's first `blocks` blocks use, or kNone.
  [[nodiscard]] RunId own_branch(Key key, std::uint32_t blocks) const noexcept;
  // As reset(), for the runs that pass the test and all below them. Returns their blocks.
  std::uint64_t forget_below(const std::function<bool(RunId)>& is_top);

  // --- check.cpp ---

  // The caller tallies every hold and anchor that exists; check() then compares, and shows `visit`
  // each extent.
  using Tally = std::unordered_map<ExtentId, std::uint32_t>;
  void tally(Hold hold, Path path, Tally& counts) const;
  void check(const Tally& holds, const Tally& anchors,
             const std::function<void(const Extent&)>& visit) const;

 private:
  [[nodiscard]] std::size_t tokens_in(std::uint32_t blocks) const noexcept {
    return std::size_t{blocks} * block_size_;
  }
  [[nodiscard]] std::uint32_t hash(RunId parent, std::string_view mark,
                                   const Token* block) const noexcept;
  [[nodiscard]] RunId find_child(RunId parent, std::string_view mark,
                                 const Token* block) const noexcept;
  [[nodiscard]] RunId find_child(RunId parent, Key key) const noexcept;
  [[nodiscard]] std::uint32_t agreement(const Run& run, Key key, std::uint32_t end) const noexcept;
  [[nodiscard]] Found match_lanes(Key key, std::uint32_t blocks, const Want& want) const noexcept;
  [[nodiscard]] RunId containing(RunId run, std::uint32_t end) const noexcept;
  [[nodiscard]] bool is_useless(ExtentId id) const noexcept;

  [[nodiscard]] Siblings::Head head_of(RunId parent, std::uint32_t position, Key key,
                                       std::uint32_t length) const noexcept;
  [[nodiscard]] bool serves(RunId id, std::uint32_t position, const Want& want,
                            bool states) const noexcept;
  [[nodiscard]] bool has_windows(RunId run, std::uint32_t position,
                                 const Want& want) const noexcept;
  [[nodiscard]] Inside find_inside(RunId run, std::uint32_t position, Key key, std::uint32_t length,
                                   const Want& want) const noexcept;

  void link(RunId id) noexcept;
  void unlink(RunId id) noexcept;
  RunId add_run(RunId parent, Key key, std::uint32_t end);
  void extend(Hold& hold, Key key, Path path, std::uint32_t end, const Traits& traits);
  void merge_with_child(RunId id) noexcept;
  void reserve_run();
  void destroy_run(RunId id) noexcept;

  void hold(ExtentId id, bool is_hit) noexcept;
  void unanchor(ExtentId id) noexcept;
  void attach(Extent&& extent) noexcept;
  // The tiers that events should have a group's blocks of it in, a bit for each.
  [[nodiscard]] std::uint64_t presence(RunId id, std::uint32_t group) const noexcept;
  void announce(RunId id) noexcept {
    if (!observer_.announcer().is_on()) return;
    for (const Lane& lane : lanes_) {
      observer_.announcer().update(id, lane.group, presence(id, lane.group));
    }
  }
  void mark(RunId id, std::uint32_t reusable, bool is_minor) noexcept;
  void sweep(RunId run) noexcept;
  void promote_replica(RunId run) noexcept;
  void cut_tail(ExtentId id, std::uint32_t count) noexcept;
  void discard(ExtentId id) noexcept;
  [[nodiscard]] std::int64_t units(const Traits& traits, std::uint32_t blocks) const noexcept {
    return static_cast<std::int64_t>(lanes_.units(traits.group, blocks));
  }
  // Do policies hear of it?
  [[nodiscard]] bool is_reported(const Traits& traits) const noexcept {
    return observer_.is_on() && traits.group == lanes_[0].group;
  }
  // How many extents the run's children have of a group in a tier, for a tree that is not plain.
  [[nodiscard]] std::size_t index_below(RunId run, const Traits& traits) const noexcept {
    return (std::size_t{run} * pools_) + (std::size_t{traits.tier} * lanes_.groups()) +
           traits.group;
  }
  [[nodiscard]] std::uint32_t& below(RunId run, const Traits& traits) noexcept {
    return below_[index_below(run, traits)];
  }
  // Is no other extent of use only together with this one?
  [[nodiscard]] bool is_leaf(const Extent& extent) const noexcept {
    if (plain_) return runs_[extent.run].children == 0;
    return lanes_.kind_of(extent.traits.group) != GroupKind::kFull ||
           below_[index_below(extent.run, extent.traits)] == 0;
  }

  void check_run(RunId id, const Run& run) const;

  std::uint32_t block_size_;
  std::uint32_t hash_mask_;
  Lanes lanes_;
  bool plain_;
  bool has_heads_;
  Sink sink_;
  Heap heap_;
  Pool<Run> runs_;
  Pool<Extent> extents_;
  Children children_{runs_};
  Siblings siblings_{runs_, block_size_};  // empty without partial hits
  std::uint32_t clock_ = 0;
  RunObserver observer_;
  EvictionOrder order_;
  Claims claims_{runs_, extents_, order_};
  Sessions sessions_{runs_};
  std::deque<std::uint32_t> below_;
  std::uint32_t pools_;  // tiers times groups
  std::uint32_t replica_blocks_ = 0;
  std::uint32_t epoch_ = 0;
  SpareVectors<BlockId> spare_ids_;
};

}  // namespace kvcore

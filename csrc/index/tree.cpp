// The calls that change the shape of the tree.
#include "index/tree.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

// Up to this many blocks are cheaper to append to their parent than to keep as a run of their own.
constexpr std::uint32_t kShortRun = 32;
// The room that a run takes beyond its blocks when it grows by one.
constexpr std::uint32_t kSpareBlocks = 32;

std::uint32_t mask_of(std::uint32_t hash_bits) {
  if (hash_bits > 32) fail(ErrorKind::kArgument, "hash_bits is ", hash_bits, "; the most is 32");
  return static_cast<std::uint32_t>((std::uint64_t{1} << hash_bits) - 1);
}

// Of the tokens and ids in the largest tier, when it is full.
std::uint64_t full_bytes(const TreeOptions& options) {
  const std::uint64_t blocks = std::ranges::max(options.capacities) / options.groups.size();
  return blocks * ((options.block_size * sizeof(Token)) + sizeof(BlockId));
}

bool are_claimed_alike(const Run& a, const Run& b) noexcept {
  if (!a.notes && !b.notes) return true;
  static const Notes none;
  const Notes& first = a.notes ? *a.notes : none;
  const Notes& second = b.notes ? *b.notes : none;
  return !first.timer && !second.timer && first.claims == second.claims &&
         a.priority == b.priority && first.member.session == second.member.session &&
         first.member.turn == second.member.turn && a.is_over == b.is_over &&
         (first.claims.empty() || a.has_plain_use == b.has_plain_use);
}

bool are_kept_alike(const Run& a, const Run& b) noexcept {
  return are_claimed_alike(a, b) && a.reusable == b.reusable && a.is_minor == b.is_minor &&
         !a.is_before_end && !a.is_shared &&
         (!a.notes || !b.notes ||
          (a.notes->wait == b.notes->wait && a.notes->is_waiting == b.notes->is_waiting));
}

}  // namespace

Tree::Tree(const TreeOptions& options, Sink sink)
    : block_size_(options.block_size),
      hash_mask_(mask_of(options.hash_bits)),
      lanes_(options.groups, options.block_size),
      plain_(options.domains == std::vector{1U} && lanes_.are_plain()),
      has_heads_(options.partial_hits),
      sink_(std::move(sink)),
      heap_(full_bytes(options)),
      observer_(runs_, extents_, options),
      order_(extents_, runs_, observer_, clock_, lanes_, options),
      pools_(static_cast<std::uint32_t>(options.domains.size()) * lanes_.groups()) {
  reserve_run();
  runs_.make();  // the root
}

void Tree::resize(std::uint32_t device_blocks) noexcept {
  observer_.quotas().resize(device_blocks);
  if (EvictionPolicy* learner = observer_.learner()) learner->resize(device_blocks);
}

// After this, making one run does not throw.
void Tree::reserve_run() {
  children_.reserve(runs_.size());
  runs_.reserve(1);
  const std::size_t counts = plain_ ? 0 : (runs_.size() + std::size_t{1}) * pools_;
  if (below_.size() < counts) below_.resize(counts);
}

void Tree::destroy_run(RunId id) noexcept {
  if (const Run& run = runs_[id]; run.notes) {
    claims_.remove(*run.notes);
    sessions_.remove(*run.notes);
    observer_.remove(run);
  }
  runs_.destroy(id);
}

void Tree::link(RunId id) noexcept {
  Run& run = runs_[id];
  run.hash = hash(run.parent, run.mark_text(), run.tokens.data());
  children_.insert(id);
  if (has_heads_) siblings_.insert(id);
}

void Tree::unlink(RunId id) noexcept {
  children_.erase(id);
  if (has_heads_) siblings_.erase(id);
}

// The old id stays on the tail, so that children and holders need not be told.
RunId Tree::split(RunId run, std::uint32_t position) {
  const RunId tail_id = containing(run, position);
  Run& tail = runs_[tail_id];
  if (tail.end == position) return tail_id;

  const std::uint32_t count = position - tail.begin;
  std::uint32_t extents = 0;
  for_each_extent(tail_id, [&](ExtentId) { ++extents; });
  extents_.reserve(extents);
  reserve_run();
  auto notes = tail.notes ? std::make_unique<Notes>(*tail.notes) : nullptr;
  if (notes) {
    Sessions::copy_place(*notes);
    try {
      claims_.copy_timer(*notes);
    } catch (const std::bad_alloc&) {
      sessions_.remove(*notes);
      throw;
    }
  }

  const RunId head_id = runs_.make();
  if (notes && notes->timer) (*notes->timer)->second = head_id;
  if (notes && notes->member.session != nullptr) *notes->member.place = head_id;
  unlink(tail_id);
  Run& head = runs_[head_id];
  head = {.tokens = tail.tokens.split(static_cast<std::uint32_t>(tokens_in(count))),
          .mark = std::move(tail.mark),
          .notes = std::move(notes),
          .parent = std::exchange(tail.parent, head_id),
          .begin = std::exchange(tail.begin, position),
          .end = position,
          .children = 1,
          .epoch = tail.epoch,
          .hits = tail.hits,
          .used = tail.used,
          .priority = tail.priority,
          .has_plain_use = tail.has_plain_use,
          .is_common = tail.is_common,
          .is_over = tail.is_over,
          .in_segment = tail.in_segment,
          .is_minor = tail.is_minor,
          .reusable = tail.reusable};
  link(head_id);
  link(tail_id);
  if (observer_.is_on()) observer_.split(head, tail);

  ExtentId* last = &head.extent;
  for_each_extent(tail_id, [&](ExtentId id) {
    Extent& extent = extents_[id];
    const ExtentId made = head.last_extent = *last = extents_.make();
    extents_[made] = {.blocks = extent.blocks.split(count),
                      .run = head_id,
                      .holds = extent.holds,
                      .anchors = extent.anchors,
                      .traits = extent.traits,
                      .entered = extent.entered};
    if (!plain_) ++below(head_id, extent.traits);
    if (extent.holds == 0) {
      order_.resized(id, extents_[made].blocks.view(), false);
      order_.enter_after(id, made);
    }
    last = &extents_[made].next;
  });
  return head_id;
}

Hold Tree::split(RunId run, std::uint32_t begin, std::uint32_t end) {
  if (begin >= end) return {.run = kRoot, .begin = begin, .end = begin};
  run = split(run, end);
  if (begin > 0) split(run, begin);
  return {.run = run, .begin = begin, .end = end};
}

// The inverse of split(), for an idle run whose short and only child is next to it in the eviction
// order. The child's id stays.
void Tree::merge_with_child(RunId head_id) noexcept {
  Run& head = runs_[head_id];
  if (head.children != 1 || head.extent == kNone) return;
  const Extent& first = extents_[head.extent];
  if (!first.is_idle() || first.links.older == kNone) return;
  const RunId id = extents_[first.links.older].run;
  Run& tail = runs_[id];
  if (tail.parent != head_id || tail.mark || tail.is_unfinished || tail.length() > kShortRun)
    return;
  if (!are_kept_alike(head, tail)) return;
  try {
    ExtentId a = head.extent;
    ExtentId b = tail.extent;
    for (; a != kNone && b != kNone; a = extents_[a].next, b = extents_[b].next) {
      if (!extents_[a].is_idle() || !extents_[b].is_idle()) return;
      if (extents_[a].traits != extents_[b].traits) return;
      // A window that has been left behind must not become as young as the one after it.
      const bool is_kept_window = (head.reusable >> extents_[a].traits.group & 1U) != 0;
      if (is_kept_window && extents_[a].entered != extents_[b].entered) return;
      extents_[a].blocks.reserve(tail.end - head.begin);
    }
    if (a != b) return;
    head.tokens.reserve(tokens_in(tail.end - head.begin));
  } catch (const std::bad_alloc&) {
    return;  // two runs serve as well as one
  }

  unlink(id);
  unlink(head_id);
  ExtentId kept = tail.extent;
  for_each_extent(head_id, [&](ExtentId gone) {
    order_.leave(gone);
    order_.resized(kept, extents_[gone].blocks.view(), true);
    if (!plain_) --below(head_id, extents_[gone].traits);
    extents_[gone].blocks.append(extents_[kept].blocks.view());
    extents_[kept].blocks = std::move(extents_[gone].blocks);
    kept = extents_[kept].next;
    extents_.destroy(gone);
  });
  head.tokens.append(tail.tokens.view());
  tail.tokens = std::move(head.tokens);
  tail.mark = std::move(head.mark);
  tail.parent = head.parent;
  tail.begin = head.begin;
  tail.hits = head.hits;
  tail.used = head.used;
  tail.has_plain_use |= head.has_plain_use;
  tail.is_common |= head.is_common;
  if (observer_.is_on()) {
    head.notes->sum = tail.notes->sum;
    std::swap(head.notes->member, tail.notes->member);
    std::swap(head.notes, tail.notes);
  }
  link(id);
  destroy_run(head_id);
}

void Tree::let_go_of_old_tokens(Hold hold) noexcept {
  for_each_run(hold, [this](RunId id) { runs_[id].tokens.shrink_if_orphaned(); });
}

void Tree::publish(Hold& hold, Key key, Path path, std::uint32_t end, const Traits& traits,
                   RunId before) {
  if (hold.run != kRoot || hold.end == 0) return extend(hold, key, path, end, traits);
  // It holds nothing that would keep its path, which may have gone.
  try {
    for (hold.run = before; runs_[hold.run].end < hold.end;) {
      hold.run = descend(hold.run, {key.tokens, key.marks}, hold.end);
    }
    extend(hold, key, path, end, traits);
  } catch (const std::bad_alloc&) {
    if (hold.begin == hold.end) remove_if_empty(std::exchange(hold.run, kRoot));
    throw;
  }
}

void Tree::extend(Hold& hold, Key key, Path path, std::uint32_t end, const Traits& traits) {
  while (hold.end < end) {
    RunId next = find_child(hold.run, key);
    const std::uint32_t stop =
        next != kNone ? agreement(runs_[next], key, end) : key.marks.next_after(hold.end, end);
    const Blocks blocks(path.blocks + (hold.end - path.base), stop - hold.end);
    const Gain gain{blocks.data(), traits.group};
    if (next != kNone || hold.begin == hold.end ||
        !lengthen(hold.run, key, {&gain, 1}, stop, traits)) {
      Buffer<BlockId> ids(heap_, blocks);
      if (next != kNone) next = split(next, stop);
      extents_.reserve(1);
      hold.run = next != kNone ? next : add_run(hold.run, key, stop);
      attach({.blocks = std::move(ids), .run = hold.run, .holds = 1, .traits = traits});
      announce(hold.run);
      if (next == kNone && is_reported(traits)) {
        observer_.record(RunEvent::Type::kInserted, runs_[hold.run], kDevice);
      }
    }
    hold.end = stop;
  }
}

// A sequence that is alone on its last run, and shares its tokens with it, adds only ids to it.
bool Tree::lengthen(RunId id, const Key& key, std::span<const Gain> gains, std::uint32_t end,
                    const Traits& traits) {
  Run& run = runs_[id];
  if (run.children != 0 || key.storage == nullptr || run.reusable != 0 ||
      !run.tokens.ends_at(*key.storage, key.stored_at(tokens_in(run.end))) ||
      (run.notes && (!run.notes->claims.empty() || run.notes->member.session != nullptr)) ||
      !key.marks.at(run.end).empty() || key.marks.next_after(run.end, end) < end) {
    return false;
  }
  ExtentId each = run.extent;
  for (const Gain& gain : gains) {
    if (each == kNone) return false;
    Extent& extent = extents_[each];
    Traits own = extent.traits;
    if (extent.holders() != 1 || std::exchange(own.group, traits.group) != gain.group ||
        own != traits) {
      return false;
    }
    // A run that gains a single block is decoding, and will gain more.
    if (!extent.blocks.has_room(end - run.begin))
      extent.blocks.reserve(end - run.begin + (end == run.end + 1 ? kSpareBlocks : 0));
    each = extent.next;
  }
  if (each != kNone) return false;

  const std::uint32_t count = end - run.end;
  each = run.extent;
  for (const Gain& gain : gains) {
    Extent& extent = extents_[each];
    extent.blocks.append({gain.blocks, count});
    if (observer_.is_on()) observer_.count(run, kDevice, units(extent.traits, count));
    each = extent.next;
  }
  run.tokens.widen(tokens_in(count));
  run.end = end;
  if (observer_.is_on()) {
    observer_.lengthen(run, end - count);
    observer_.announcer().lengthen(id, end - count);
  }
  return true;
}

bool Tree::pass_to_parent(Hold hold, std::uint32_t position, std::uint32_t leaving,
                          std::uint32_t staying) noexcept {
  const RunId id = containing(hold.run, hold.begin + 1);
  Run& tail = runs_[id];
  Run& head = runs_[tail.parent];
  if (staying == 0 || position >= tail.end) return false;
  // link() will hash this block, which nothing has read for a whole window.
  const Token* const first = tail.tokens.data() + tokens_in(position - tail.begin);
  __builtin_prefetch(first);
  __builtin_prefetch(first + block_size_ - 1);
  if (tail.mark || head.children != 1 || tail.epoch != epoch_ || head.hits != tail.hits ||
      !are_kept_alike(head, tail)) {
    return false;
  }
  const std::uint32_t length = position - head.begin;
  try {
    std::uint32_t unseen = leaving | staying;
    ExtentId a = head.extent;
    ExtentId b = tail.extent;
    for (; a != kNone && b != kNone; a = extents_[a].next, b = extents_[b].next) {
      Extent& to = extents_[a];
      const Extent& from = extents_[b];
      const std::uint32_t bit = 1U << from.traits.group;
      if ((unseen & bit) == 0 || to.traits != from.traits || from.holders() != 1 ||
          to.anchors != 0 || to.holds != ((staying & bit) != 0 ? 1 : 0)) {
        return false;
      }
      // A window that has been left behind must not become as young as the one after it.
      if ((head.reusable & leaving & bit) != 0 && to.entered != clock_) return false;
      unseen &= ~bit;
      if (!to.blocks.has_room(length)) to.blocks.reserve(length + kSpareBlocks);
    }
    if (a != b) return false;
    // The run before is held, and gives this room back when it no longer is.
    if (!head.tokens.has_room(tokens_in(length)))
      head.tokens.reserve(tokens_in(length + kSpareBlocks));
  } catch (const std::bad_alloc&) {
    return false;
  }

  const std::uint32_t count = position - tail.begin;
  unlink(id);
  head.tokens.append(tail.tokens.view().first(tokens_in(count)));
  tail.tokens.drop_front(static_cast<std::uint32_t>(tokens_in(count)));
  head.end = tail.begin = position;
  head.used = clock_;
  link(id);
  if (observer_.is_on()) observer_.move_border(head, tail, position - count);
  ExtentId from = tail.extent;
  for_each_extent(tail.parent, [&](ExtentId to) {
    Buffer<BlockId>& source = extents_[std::exchange(from, extents_[from].next)].blocks;
    const Blocks blocks = source.view().first(count);
    extents_[to].blocks.append(blocks);
    if (extents_[to].holds == 0) {
      order_.resized(to, blocks, true);
      order_.renew(to);
    }
    source.drop_front(count);
  });
  return true;
}

Hold Tree::follow(Key key, std::uint32_t blocks) {
  Hold path;
  while (path.end < blocks) {
    const RunId child = find_child(path.run, key);
    if (child == kNone) break;
    path.end = agreement(runs_[child], key, blocks);
    path.run = split(child, path.end);
  }
  return path;
}

RunId Tree::descend(RunId parent, Key key, std::uint32_t end) {
  const RunId child = find_child(parent, key);
  return child != kNone ? split(child, agreement(runs_[child], key, end))
                        : add_run(parent, key, key.marks.next_after(runs_[parent].end, end));
}

RunId Tree::add_run(RunId parent, Key key, std::uint32_t end) {
  const std::uint32_t begin = runs_[parent].end;
  return add_run(
      parent,
      key.storage != nullptr
          ? key.storage->slice(key.stored_at(tokens_in(begin)), key.stored_at(tokens_in(end)))
          : Buffer<Token>(heap_, {key.tokens + tokens_in(begin), tokens_in(end - begin)}),
      key.marks.at(begin));
}

RunId Tree::add_run(RunId parent, Buffer<Token> tokens, std::string_view mark) {
  const std::uint32_t begin = runs_[parent].end;
  const std::uint32_t end = begin + (tokens.size() / block_size_);
  Run run{.tokens = std::move(tokens),
          .mark = mark.empty() ? nullptr : std::make_unique<std::string>(mark),
          .parent = parent,
          .begin = begin,
          .end = end,
          .epoch = epoch_,
          .used = clock_,
          .in_segment = parent == kRoot ? begins_segment(mark) : runs_[parent].in_segment};
  if (has_heads_ && run.tokens.view().back() == kNoToken) {
    run.is_unfinished = true;
    run.reusable = static_cast<std::uint16_t>(~lanes_.local_groups());
  }
  reserve_run();
  if (observer_.is_on()) observer_.add(run, clock_);
  const RunId id = runs_.make();
  runs_[id] = std::move(run);
  ++runs_[parent].children;
  link(id);
  return id;
}

void Tree::remove_if_empty(RunId id) noexcept {
  while (id != kRoot && runs_[id].extent == kNone && runs_[id].children == 0) {
    const RunId parent = runs_[id].parent;
    unlink(id);
    --runs_[parent].children;
    destroy_run(std::exchange(id, parent));
  }
}

}  // namespace kvcore

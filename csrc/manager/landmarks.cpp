#include "manager/landmarks.hpp"

#include <algorithm>

namespace kvcore {
namespace {

std::uint32_t round_down(std::uint32_t tokens, std::uint32_t multiple) noexcept {
  return tokens - (tokens % multiple);
}

// The lengths at which a hit can end are multiples of this.
std::uint32_t grain(const BlockPool& pool) noexcept {
  return pool.options().partial_hits ? 1 : pool.block_size();
}

}  // namespace

std::uint32_t Landmarks::before_end(const BlockPool& pool, std::uint32_t length) noexcept {
  return round_down(length - std::min(length, kRewritten + pool.options().key_lookahead),
                    grain(pool));
}

void Landmarks::note_hit(const BlockPool& pool, const Tree::Found& hit) noexcept {
  const std::uint32_t length = pool.tree().tokens_of(hit);
  const std::uint32_t known = (hit.known * pool.block_size()) + hit.inside.known;
  if (length >= before_end_ && turn_start_ > 0) return;  // it has regained its own
  turn_start_ = std::max(turn_start_, length);
  if (known > length) branch_ = known;
  habit_ = habit_of(pool, hit, known);
}

Landmarks::Habit Landmarks::habit_of(const BlockPool& pool, const Tree::Found& hit,
                                     std::uint32_t known) noexcept {
  const Tree& tree = pool.tree();
  const Tree::Inside& inside = hit.inside;
  const std::uint32_t length = tree.tokens_of(hit);
  const RunId tail = pool.lanes().have_states() ? inside.states : inside.blocks;
  RunId id = tree.part({.run = inside.tokens > 0 ? tail : hit.run}, 0, pool.blocks_for(length)).run;
  const Run& last = tree.run(id);
  const std::uint32_t margin = kRewritten + grain(pool);
  if (length == 0 || last.children > 1 || last.is_shared || known >= length + margin)
    return Habit::kUnknown;
  const bool is_whole = !last.is_unfinished || last.filled() == inside.tokens;
  if (last.children == 0 && known == length && !last.is_before_end && is_whole &&
      last.is_unfinished == (inside.tokens > 0)) {
    return Habit::kAppends;
  }
  // A window may have served a little more than was kept for this.
  for (; id != kRoot && (tree.run(id).end * pool.block_size()) + margin > length;
       id = tree.run(id).parent) {
    if (tree.run(id).is_before_end) return Habit::kRewrites;
  }
  return Habit::kUnknown;
}

std::uint32_t Landmarks::next_stop(const BlockPool& pool, const Lane& lane, std::uint32_t length,
                                   const TokenList& tokens) const noexcept {
  const std::uint32_t size = pool.block_size();
  const auto after = [=](std::uint32_t every) { return round_down(length, every) + every; };
  std::uint32_t next = std::max(after(size), round_down(pool.settled(tokens.size()), size));
  if (lane.checkpoint > 0) next = std::min(next, after(lane.checkpoint * size));
  for (const std::uint32_t landmark : all()) {
    if (landmark > length) next = std::min(next, landmark);
  }
  return next;
}

void Landmarks::note_return(const BlockPool& pool, std::uint32_t tokens) noexcept {
  branch_ = round_down(tokens, grain(pool));
}

void Landmarks::note_dearest(const BlockPool& pool, std::uint32_t tokens) noexcept {
  dearest_ = round_down(tokens, pool.block_size());
}

void Landmarks::note_turn(const BlockPool& pool, std::uint32_t had,
                          const TokenList& tokens) noexcept {
  const std::uint32_t size = pool.block_size();
  turn_start_ = had;
  before_end_ = before_end(pool, tokens.size());
  ends_ = {round_down(pool.settled(tokens.size()), size), round_down(tokens.size(), size)};
  kept_ = {};
  if (branch_ <= had) branch_ = 0;  // from now on the tree tells whether anything branches there
}

bool Landmarks::is_lasting(const BlockPool& pool, const Lane& lane,
                           std::uint32_t length) const noexcept {
  return std::ranges::count(lasting(), length) > 0 ||
         (lane.checkpoint > 0 && length % (lane.checkpoint * pool.block_size()) == 0);
}

bool Landmarks::is_minor(const Lane& lane, std::uint32_t length) const noexcept {
  if (length == dearest_ || (length == branch_ && !is_rewritten())) return false;
  if (length == before_end_) return habit_ == Habit::kAppends;
  // What the windows hold in the end is marked then.
  return length < before_end_ || is_rewritten() || lane.is_window();
}

bool Landmarks::has(const BlockPool& pool, const Lane& lane, std::uint32_t length,
                    const TokenList& tokens) const noexcept {
  const std::uint32_t size = pool.block_size();
  const bool is_end = tokens.size() <= ends_[1] + size && std::ranges::count(ends_, length) > 0;
  return is_end || (length % size == 0 && length + size > pool.settled(tokens.size())) ||
         is_lasting(pool, lane, length);
}

void Landmarks::note_published(BlockPool& pool, const Lane& lane, const BlockTable& table,
                               const TokenList& tokens, std::uint32_t from, std::uint32_t length) {
  Tree& tree = pool.tree();
  const Hold& hold = table.hold();
  const auto is_new = [&](std::uint32_t landmark) {
    return lane.is_state() ? landmark == length
                           : from * pool.block_size() < landmark && landmark <= length;
  };
  if (lane.kind == Lane::Kind::kSinks) return tree.mark_reusable(hold, lane.group);
  if (lane.is_state()) tree.mark_reusable(hold, lane.group, is_minor(lane, length));
  for (const std::uint32_t landmark : all()) {
    if (!lane.is_window() || !is_new(landmark)) continue;
    const std::uint32_t begin = std::max(table.base(), pool.first_needed(lane, landmark));
    tree.mark_reusable(tree.split(hold.run, begin, pool.blocks_for(landmark)), lane.group,
                       is_minor(lane, landmark));
  }
  if (is_new(before_end_)) {
    const RunId run = tree.split(hold.run, pool.blocks_for(before_end_));
    kept_[lane.is_state() ? 1 : 0] = tree.handle(run);
    tree.mark_before_end(run);
    supersede_turns(pool, lane, run, tokens);
  } else if (length > before_end_) {
    if (lane.is_state()) supersede_state(pool, lane, hold.run);
    refresh(pool, lane);
  }
}

void Landmarks::refresh(BlockPool& pool, const Lane& lane) const noexcept {
  if (!lane.is_window() && !lane.is_state()) return;
  Tree& tree = pool.tree();
  const RunId run = tree.find(kept_[lane.is_state() ? 1 : 0]);
  if (run == kNone) return;
  tree.touch({run, pool.first_needed(lane, before_end_), tree.run(run).end}, kDevice, lane.group);
}

// `run` ends with the new turn's own landmark. Whatever lies above a branch or has been given a
// priority is for others too.
void Landmarks::supersede_turns(BlockPool& pool, const Lane& lane, RunId run,
                                const TokenList& tokens) const noexcept {
  Tree& tree = pool.tree();
  const std::uint32_t size = pool.block_size();
  bool is_branched = false;
  const auto supersede = [&](RunId id) {
    is_branched ? tree.mark_minor(id) : tree.mark_expendable(id, lane.group);
  };
  for (RunId id = tree.run(run).parent; tree.run(id).end > lane.begin;
       run = std::exchange(id, tree.run(id).parent)) {
    const Run& each = tree.run(id);
    const std::uint32_t others = each.children - (tree.run(run).is_unfinished ? 0 : 1);
    const std::uint32_t heads =
        others == 0 ? 0 : tree.count_heads(id, tokens.key(), tokens.keyed());
    const bool is_own_branch = each.end == branch_ / size;
    // The branch that a rewritten end leaves behind is most likely dead.
    if (is_rewritten() ? others > heads + 1 : others > heads || is_own_branch) tree.mark_shared(id);
    if (each.is_shared && !is_own_branch) return;
    is_branched |= others > heads && !is_own_branch;
    if (each.end * size > turn_start_) continue;
    if (each.priority > kDefaultPriority) return;
    if (heads > 0 && lane.is_state()) {
      tree.for_each_head(id, tokens.key(), turn_start_, [&](RunId head, std::uint32_t filled) {
        if (std::ranges::count(lasting(), (each.end * size) + filled) == 0) supersede(head);
      });
    }
    const bool is_needed = std::ranges::any_of(lasting(), [&](std::uint32_t landmark) {
      return each.begin < pool.blocks_for(landmark) && pool.first_needed(lane, landmark) < each.end;
    });
    if (!is_needed) supersede(id);
  }
}

// `run` has a state after the turn's last lasting landmark, and takes the place of the one before.
// An answer leaves one at every block, so those are freed at once.
void Landmarks::supersede_state(BlockPool& pool, const Lane& lane, RunId run) const noexcept {
  Tree& tree = pool.tree();
  const Want any = in_any_tier({}).of(lane.group);
  for (RunId id = tree.run(run).parent; id != kRoot; id = tree.run(id).parent) {
    const Run& each = tree.run(id);
    const std::uint32_t length = each.end * pool.block_size();
    if (length <= before_end_ || each.children > 1 || each.is_shared) return;
    if (tree.choose(id, any) == kNone) continue;
    const bool is_end = std::ranges::count(ends_, length) > 0;
    // Without a state before the turn's end, the one at its end serves a repeated prompt.
    if (is_lasting(pool, lane, length) || (is_end && kept_[1] == 0) ||
        each.priority > kDefaultPriority) {
      return;
    }
    // Pins, routers and persistent tiers know only whole blocks.
    if (tree.run(run).is_unfinished) return tree.mark_minor(id);
    tree.mark_expendable(id, lane.group);
    if (!is_end && each.length() == 1) tree.free_idle(id, lane.group);
    return;
  }
}

}  // namespace kvcore

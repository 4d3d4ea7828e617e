// How a sequence's KV goes down to the lower tiers when it is trimmed, and comes back.
#include <algorithm>
#include <new>
#include <tuple>
#include <utility>

#include "manager/core.hpp"

namespace kvcore {

// What a load will take: the best copy of each run that a lane needs, in order, and then of its
// piece of the fragment.
struct Core::Load {
  explicit Load(Tree& tree) : anchors(tree) {}

  Anchors anchors;
  std::vector<std::uint32_t> lanes;       // of each of those
  std::vector<Buffer<BlockId>> reserved;  // for each lane, its blocks beyond the load
  std::uint32_t from = 0;    // the position before which the sequence keeps what it has
  std::uint32_t tokens = 0;  // that it reaches; 0 if that gains nothing
};

// Notes which of the blocks that its tables hold from `from` on are not exact.
void Core::note_fidelity(Sequence& seq, std::uint32_t from) const noexcept {
  seq.loss.cut(from);
  if (tiers_.size() == 1) return;
  seq.tables.for_each([&](const Table& table) {
    tree_.for_each_run(table.held_from(from), [&](RunId id) {
      const Run& run = tree_.run(id);
      seq.loss.add(tree_.extent(tree_.extent_on(id, table.path())).traits.fidelity, run.begin,
                   run.end);
    });
  });
}

Traits Core::traits_at(const Sequence& seq, std::uint32_t lane,
                       std::uint32_t position) const noexcept {
  const Table& table = seq.tables[lane];
  return {
      .domain = static_cast<std::uint16_t>(arena_.domain_of(table.path()[position], table.group)),
      .group = table.group,
      .fidelity = seq.loss.at(position)};
}

RunId Core::fragment_of(const Sequence& seq) const noexcept {
  return seq.away ? tree_.find(seq.away->fragment) : kNone;
}

// Is the lane's last block part of the fragment of a sequence that has computed `tokens`?
bool Core::has_piece(const Lane& lane, std::uint32_t tokens) const noexcept {
  return lane.is_state() ||
         (tokens % options_.block_size != 0 && lane.covers(tokens / options_.block_size));
}

void Core::drop_fragment(Sequence& seq) noexcept {
  if (const RunId run = fragment_of(seq); run != kNone) tree_.forget(run);
}

// Before a victim is cut to `keep` blocks. Its full blocks are written down when they are evicted.
void Core::save_tail(Sequence& victim, std::uint32_t keep) noexcept {
  if (victim.epoch != tree_.epoch()) return;
  const std::uint32_t end = blocks_for(victim.computed);
  bool is_unfinished = false;
  victim.tables.for_each([&](const Table& table) {
    tree_.await(table.held_from(keep), table.path(),
                victim.want.worst == Fidelity::kExact ? Awaited::kExactly : Awaited::kYes);
    is_unfinished |= table.hold.end < std::min(end, table.end());
  });
  const std::uint32_t filled = ((victim.computed - 1) % options_.block_size) + 1;
  is_unfinished |= filled < options_.block_size;
  if (end <= keep || !is_unfinished || end > victim.publish_limit) return;
  drop_fragment(victim);
  RunId run = kRoot;
  try {
    run = tree_.add_fragment(filled);
    for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
      if (!has_piece(lanes_[lane], victim.computed)) continue;
      migration_.save_piece(run, victim.tables[lane].path()[end - 1],
                            traits_at(victim, lane, end - 1));
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it will be recomputed
  }
  victim.away->fragment = tree_.run(run).extent == kNone ? 0 : tree_.handle(run);
  victim.away->fragment_end = victim.computed;
  tree_.remove_if_empty(run);
}

void Core::find_load(Sequence& seq, std::uint32_t limit, Load& load) {
  const std::uint32_t size = options_.block_size;
  // A window or a state cannot be continued from the middle, so then the whole hit is taken anew.
  if (lanes_.are_plain()) load.from = std::min(seq.tables[0].hold.end, seq.computed / size);
  Want want = in_any_tier(seq.want);
  const std::uint32_t most = std::min(seq.most_cached(), limit);
  Tree::Found found = find_hit(seq.key(), seq.tokens.size(), most, want);
  std::uint32_t tokens = std::max(found.end, load.from) * size;

  RunId fragment = fragment_of(seq);
  if (fragment != kNone) {
    const std::uint32_t saved = seq.away->fragment_end;
    const std::uint32_t end = std::min(saved, seq.tokens.size() - 1);
    want.needs_states = false;
    const Tree::Found head = find_hit(seq.key(), seq.tokens.size(), std::min(most, saved), want);
    const bool is_whole = std::ranges::all_of(lanes_, [&](const Lane& lane) {
      return !has_piece(lane, saved) || tree_.choose(fragment, want.of(lane.group)) != kNone;
    });
    if (is_whole && std::max(head.end, load.from) == saved / size && end > tokens && end <= limit &&
        (end == saved || !lanes_.have_states())) {
      std::tie(found, tokens) = std::tie(head, end);
    } else {
      fragment = kNone;
    }
  }
  if (tokens <= seq.computed) return;

  prepare_cut(seq, load.from);
  for (std::uint32_t number = 0; number < lanes_.size(); ++number) {
    const Lane& lane = lanes_[number];
    const Tree::Found part = Tree::in_lane(found, lane);
    std::vector<ExtentId> path;
    if (fragment != kNone && has_piece(lane, tokens))
      path.push_back(tree_.choose(fragment, part.want));
    if (fragment == kNone || !lane.is_state()) {
      tree_.for_each_run(tree_.split(part.run, std::max(part.begin, load.from), part.end),
                         [&](RunId run) { path.push_back(tree_.choose(run, part.want)); });
    }
    load.lanes.resize(load.lanes.size() + path.size(), number);
    std::for_each(path.rbegin(), path.rend(), [&](ExtentId id) { load.anchors.add(id); });
  }
  load.tokens = tokens;
}

std::uint64_t Core::prepare_load(Sequence& seq, Load& load, Room& room, SequenceIds victims) {
  for (const Stretch& source : load.anchors.stretches()) {
    if (source.traits.tier != kDevice)
      room.budget().need(source.traits.group, source.blocks.size());
  }
  // Its own blocks in that range go, and help to make the room. Reserved ones beyond it stay.
  const std::uint32_t end = blocks_for(load.tokens);
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    Table& table = seq.tables[lane];
    const std::uint32_t replaced =
        lanes_[lane].is_full() ? std::min(end, table.end()) : table.end();
    for (const BlockId block : table.range(std::min(table.hold.end, replaced), replaced)) {
      if (arena_.references(block, table.group) == 1) room.budget().gain(table.group, block);
    }
    load.reserved.emplace_back(table.range(replaced, table.end()));
    table.blocks.reserve(std::min<std::size_t>(end, std::size_t{lanes_[lane].reach} + 1) +
                         load.reserved.back().size());
  }
  seq.call = ++call_;
  if (const std::uint64_t missing = plan(room, victims)) return missing;
  if (!seq.away) seq.away = std::make_unique<Away>();
  seq.away->loaded.resize(tiers_.size());
  seq.away->hit.resize(tiers_.size());
  seq.away->sources.reserve(load.lanes.size() + 1);
  seq.away->arriving = Tables(lanes_);
  seq.away->arriving.for_each([](Table& table) {
    table.restart(0);
    table.blocks.reserve(1);
  });
  reserve_more(loading_, 1);
  return 0;
}

void Core::begin_load(Sequence& seq, const Load& load, const Demand& demand) noexcept {
  const std::uint32_t size = options_.block_size;
  const std::uint32_t end = blocks_for(load.tokens);
  for (std::uint32_t lane = lanes_.size(); lane-- > 0;) {
    Table& table = seq.tables[lane];
    table.blocks.truncate(table.blocks.size() - load.reserved[lane].size());
    drop(table, load.from);
    if (!lanes_[lane].is_full())
      table.restart(lanes_[lane].first(lanes_[lane].is_state() ? end : load.tokens / size));
  }
  Away& away = *seq.away;
  away.credited = seq.fall_to(load.from * size);
  seq.epoch = tree_.epoch();
  gather(demand);

  // A token counts for the slowest tier that it needs anything from.
  bool is_whole = true;
  std::uint32_t slowest = kDevice;
  for (const std::uint32_t* lane = load.lanes.data();
       const Stretch& source : load.anchors.stretches()) {
    is_whole = start_loading(seq, *lane, source);
    if (!is_whole) break;
    const std::uint32_t tier =
        source.traits.tier == kDevice ? source.traits.origin : source.traits.tier;
    if (*lane++ == 0 && lanes_[0].is_full()) {
      away.sources.push_back({.end = seq.tables[0].end(), .tier = tier});
    } else {
      slowest = std::max(slowest, tier);
    }
  }
  away.sources.push_back({.end = end, .tier = slowest});
  for (Away::Source& source : away.sources) source.tier = std::max(source.tier, slowest);

  for (std::uint32_t group = 0, taken = 0; options_.domains == 1 && group < lanes_.groups();
       ++group) {
    taken += static_cast<std::uint32_t>(demand[group]);
    arena_.free(gathered_.view().first(taken).subspan(dealt_[group]), group);
  }
  const std::uint32_t reached = lanes_.are_plain() ? seq.tables[0].end() * size : kNone;
  seq.loading = std::min(load.tokens, reached) - seq.computed;
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    seq.tables[lane].blocks.append(load.reserved[lane].view());
  }
  if (!is_whole) seq.reserved = load.reserved[0].size() > 0 ? seq.tables[0].end() : 0;
  note_fidelity(seq, load.from);
  away.arriving.for_each([&](const Table& piece) {
    if (piece.blocks.size() == 0) return;
    seq.loss.add(tree_.extent(tree_.extent_on(piece.hold.run, piece.path())).traits.fidelity,
                 end - 1, end);
  });
  value(seq.tables);
  seq.stamp = ++stamp_;
  seq.owns_frontier = false;
  loading_.push_back(&seq);
  if (!is_whole && !lanes_.are_plain()) cancel_load(seq);
}

std::uint64_t Core::load(Sequence& seq, std::uint32_t limit, SequenceIds victims) {
  check_victims(victims);
  if (!may_move(seq)) return 0;
  {
    Load load(tree_);
    find_load(seq, limit, load);
    if (load.tokens == 0) return 0;
    Room room = open_room();
    if (const std::uint64_t missing = prepare_load(seq, load, room, victims)) return missing;
    trim(room);
    begin_load(seq, load, room.demand());
  }
  settle_loads();
  return 0;
}

// Lengthens a table with the source's blocks, or with those that they will arrive in.
bool Core::start_loading(Sequence& seq, std::uint32_t lane, const Stretch& source) noexcept {
  Table& table = seq.tables[lane];
  Blocks blocks = source.blocks;
  if (source.traits.tier != kDevice) {
    blocks = draw(table.group, static_cast<std::uint32_t>(blocks.size()), seq.want.home);
    try {
      transfers_.send(TransferKind::kLoad, source, true, {.fidelity = source.traits.fidelity},
                      blocks);
    } catch (const std::bad_alloc&) {
      arena_.free(blocks, table.group);
      return false;
    }
  }
  tree_.retain(source.range, {blocks.data(), source.range.begin, table.group}, true);
  table.blocks.append(blocks);
  if (source.range.run != fragment_of(seq)) {
    table.hold = {.run = source.range.run, .begin = table.base, .end = source.range.end};
    return true;
  }
  // The table's reference is the one that is left when the fragment has gone.
  arena_.retain(blocks, table.group);
  seq.away->arriving[lane].blocks.append(blocks);
  seq.away->arriving[lane].hold = source.range;
  return true;
}

// The first position of its load that is not ready, and why; or the load's end.
std::pair<std::uint32_t, State> Core::progress_of_load(const Sequence& seq) const noexcept {
  const std::uint32_t end = blocks_for(seq.computed + seq.loading);
  std::pair first(end, State::kReady);
  const auto look = [&](const Table& table, std::uint32_t from, std::uint32_t shift) {
    tree_.for_each_run(table.held_from(from), [&](RunId run) {
      const State state = tree_.extent(tree_.extent_on(run, table.path())).traits.state;
      if (state != State::kReady) first = std::min(first, {tree_.run(run).begin + shift, state});
    });
  };
  seq.away->arriving.for_each([&](const Table& piece) { look(piece, 0, end - 1); });
  seq.tables.for_each(
      [&](const Table& table) { look(table, seq.computed / options_.block_size, 0); });
  return first;
}

void Core::settle_loads() noexcept {
  for (std::size_t i = 0; i < loading_.size();) {
    Sequence& seq = *loading_[i];
    const auto [position, state] = progress_of_load(seq);
    if (state == State::kArriving) {
      ++i;
    } else {
      end_load(seq, position);
    }
  }
}

// The load's blocks before `keep` have arrived, and the sequence lets go of the others.
void Core::end_load(Sequence& seq, std::uint32_t keep) noexcept {
  Away& away = *seq.away;
  const std::uint32_t size = options_.block_size;
  const std::uint32_t end = seq.computed + std::exchange(seq.loading, 0);
  if (keep * size < end && !can_fall_to(seq, tree_, keep * size)) keep = 0;
  seq.computed = std::min(end, keep * size);
  for (const auto& [source_end, tier] : away.sources) {
    const std::uint32_t reached =
        std::max(away.credited, std::min(seq.computed, source_end * size));
    const std::uint32_t gained = reached - std::exchange(away.credited, reached);
    away.loaded[tier] += gained;
    tiers_[tier].totals.hit_tokens += gained;
    if (tier == kDevice) totals_.resumed_tokens += gained;
  }
  count_hit(seq);
  away.sources.clear();
  bool has_fragment = false;
  away.arriving.for_each([&](const Table& piece) { has_fragment |= piece.blocks.size() > 0; });
  if ((has_fragment && seq.computed == end) || seq.computed >= away.fragment_end)
    drop_fragment(seq);
  if (seq.computed < end) {
    seq.reserved = std::min(seq.reserved, keep);
    cut(seq, keep);
  }
  away.arriving.for_each([this](Table& piece) { drop(piece, 0); });
  std::erase(loading_, &seq);
}

void Core::cancel_load(Sequence& seq) noexcept {
  if (seq.loading > 0) end_load(seq, seq.computed / options_.block_size);
}

// After a transfer has ended, or a step that was planned after those before `serial`.
[[gnu::noinline]] void Core::settle_transfers(std::uint64_t serial) noexcept {
  transfers_.cancel_hopeless(serial);
  settle_loads();
}

std::vector<Transfer> Core::transfers() {
  const std::pair before(transfers_.size(), transfers_.serial());
  settle_transfers(0);
  try {
    return transfers_.hand_out();
  } catch (const std::bad_alloc&) {
    if (before == std::pair(transfers_.size(), transfers_.serial())) throw;
    return {};  // it has ended some, so it must not throw; the others come from the next call
  }
}

void Core::finish(TransferId id, std::uint32_t arrived) {
  transfers_.finish(id, arrived) ? settle_loads() : settle_transfers(0);
}

void Core::release(TransferId id) noexcept {
  transfers_.cancel(id);
  settle_transfers(0);
}

}  // namespace kvcore

// The calls that read the tree.
#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>

#include "index/tree.hpp"

namespace kvcore {
namespace {

std::uint64_t mix(std::uint64_t state, std::uint64_t word) noexcept {
  state = (state ^ word) * 0x9E3779B97F4A7C15U;
  return state ^ (state >> 32U);
}

std::uint64_t mix(std::uint64_t state, const void* data, std::size_t size) noexcept {
  const auto* bytes = static_cast<const unsigned char*>(data);
  for (; size >= 8; size -= 8, bytes += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes, 8);
    state = mix(state, word);
  }
  std::uint64_t rest = 0;
  for (; size > 0; --size) rest = (rest << 8U) | *bytes++;
  return mix(state, rest);
}

std::size_t common_prefix(const Token* a, const Token* b, std::size_t count) noexcept {
  // memcmp is vectorised for this CPU but does not say where, so narrow it down in two rounds.
  std::size_t same = 0;
  for (const std::size_t stride : {std::size_t{1024}, std::size_t{32}}) {
    while (same < count) {
      const std::size_t next = std::min(stride, count - same);
      if (std::memcmp(a + same, b + same, next * sizeof(Token)) != 0) break;
      same += next;
    }
  }
  return static_cast<std::size_t>(std::mismatch(a + same, a + count, b + same).first - a);
}

}  // namespace

std::uint32_t Tree::hash(RunId parent, std::string_view mark, const Token* block) const noexcept {
  const std::uint64_t scoped = mix(parent, mark.data(), mark.size());
  return static_cast<std::uint32_t>(mix(scoped, block, tokens_in(1) * sizeof(Token))) & hash_mask_;
}

RunId Tree::find_child(RunId parent, std::string_view mark, const Token* block) const noexcept {
  if (runs_[parent].children == 0) return kNone;
  const std::uint32_t wanted = hash(parent, mark, block);
  for (RunId id = children_.chain(wanted); id != kNone; id = runs_[id].next_in_bucket) {
    const Run& run = runs_[id];
    if (run.hash == wanted && run.parent == parent && run.epoch == epoch_ &&
        run.mark_text() == mark && std::equal(block, block + block_size_, run.tokens.data())) {
      return id;
    }
  }
  return kNone;
}

RunId Tree::find_child(RunId parent, Key key) const noexcept {
  const std::uint32_t position = runs_[parent].end;
  return find_child(parent, key.marks.at(position), key.tokens + tokens_in(position));
}

// Where the key parts from a run that find_child() gave for it, or `end` if that is sooner.
std::uint32_t Tree::agreement(const Run& run, Key key, std::uint32_t end) const noexcept {
  end = key.marks.next_after(run.begin, std::min(end, run.end));
  const std::size_t same = common_prefix(run.tokens.data(), key.tokens + tokens_in(run.begin),
                                         tokens_in(end - run.begin));
  return run.begin + static_cast<std::uint32_t>(same / block_size_);
}

ExtentId Tree::choose(RunId run, const Want& want) const noexcept {
  if (plain_) return runs_[run].extent;
  ExtentId best = kNone;
  std::tuple<std::uint8_t, State, Fidelity, bool> best_rank;
  for_each_extent(run, [&](ExtentId id) {
    const Traits& traits = extents_[id].traits;
    if (traits.group != want.group || traits.tier < want.first_tier ||
        traits.tier > want.last_tier || traits.state > want.state || traits.fidelity > want.worst) {
      return;
    }
    const bool is_away = want.home == kAny ? traits.replica : traits.domain != want.home;
    const std::tuple rank(traits.tier, traits.state, traits.fidelity, is_away);
    if (best != kNone && rank >= best_rank) return;
    best = id;
    best_rank = rank;
  });
  return best;
}

Tree::Found Tree::match(Key key, std::uint32_t blocks, const Want& want) const noexcept {
  if (!lanes_.are_plain()) return match_lanes(key, blocks, want);
  Found found{.want = want};
  while (found.end < blocks && found.end == runs_[found.run].end) {
    const RunId child = find_child(found.run, key);
    if (child == kNone || choose(child, want) == kNone) break;
    found.run = child;
    found.end = agreement(runs_[child], key, blocks);
  }
  return found;
}

Tree::Found Tree::match_lanes(Key key, std::uint32_t blocks, const Want& want) const noexcept {
  Found found{.want = want};
  std::array<std::uint32_t, kMaxLanes> gapless{};  // from where each lane has every block
  const std::uint32_t lanes = want.needs_states ? lanes_.size() : lanes_.with_tokens();
  for (RunId id = kRoot; found.known < blocks && found.known == runs_[id].end;) {
    id = find_child(id, key);
    if (id == kNone) break;
    const std::uint32_t end = agreement(runs_[id], key, blocks);
    for (std::uint32_t i = 0; i < lanes; ++i) {
      const Lane& lane = lanes_[i];
      if (found.known >= lane.end || end <= lane.begin) continue;
      if (choose(id, want.of(lane.group)) == kNone) {
        if (!lane.is_window() && !lane.is_state()) return found;
        gapless[i] = end;
      }
    }
    const std::uint32_t served = lanes_.longest_served(found.known, end, {gapless.data(), lanes});
    if (served > found.known) std::tie(found.run, found.end) = std::tie(id, served);
    found.known = end;
    found.known_run = id;
  }
  return found;
}

void Tree::read(const Found& found, BlockId* out) const noexcept {
  for_each_found(found, [&](const Extent& extent, std::uint32_t begin, std::uint32_t end) {
    std::copy_n(extent.blocks.data() + (begin - runs_[extent.run].begin), end - begin,
                out + (begin - found.begin));
  });
}

Prefix Tree::prefix(RunId run) const {
  Prefix prefix{.tokens = std::vector<Token>(tokens_in(runs_[run].end))};
  for (; run != kRoot; run = runs_[run].parent) {
    const Run& each = runs_[run];
    std::ranges::copy(each.tokens.view(), prefix.tokens.data() + tokens_in(each.begin));
    if (each.mark) prefix.marks.push_back({.position = each.begin, .text = *each.mark});
  }
  std::ranges::reverse(prefix.marks);
  return prefix;
}

// The run, on the path to `run`, that has the last block before `end`.
RunId Tree::containing(RunId run, std::uint32_t end) const noexcept {
  if (end == 0) return kRoot;
  while (runs_[run].begin >= end) run = runs_[run].parent;
  return run;
}

Hold Tree::part(Hold hold, std::uint32_t begin, std::uint32_t end) const noexcept {
  return {.run = begin == end ? kRoot : containing(hold.run, end), .begin = begin, .end = end};
}

ExtentId Tree::extent_on(RunId run, Path path) const noexcept {
  for (ExtentId id = runs_[run].extent;; id = extents_[id].next) {
    const Extent& extent = extents_[id];
    if (extent.next == kNone ||
        (extent.traits.group == path.group && extent.traits.tier == path.tier &&
         extent.traits.codec == path.codec && extent.blocks[0] == path[runs_[run].begin])) {
      return id;
    }
  }
}

Stretch Tree::stretch(ExtentId id) {
  const Extent& extent = extents_[id];
  std::vector<BlockId> blocks = spare_ids_.take();
  blocks.assign(extent.blocks.view().begin(), extent.blocks.view().end());
  return {.range = {extent.run, runs_[extent.run].begin, runs_[extent.run].end},
          .traits = extent.traits,
          .blocks = std::move(blocks)};
}

bool Tree::has_equal(ExtentId id, std::uint32_t first_tier) const noexcept {
  const Traits& own = extents_[id].traits;
  for (ExtentId at = runs_[extents_[id].run].extent; at != kNone; at = extents_[at].next) {
    const Traits& other = extents_[at].traits;
    if (at != id && other.group == own.group && other.tier >= first_tier &&
        other.tier <= own.tier && !other.replica && other.state == State::kReady &&
        other.fidelity <= own.fidelity) {
      return true;
    }
  }
  return false;
}

bool Tree::is_useless(ExtentId id) const noexcept {
  const Extent& extent = extents_[id];
  const auto is_below = [&] {
    const Want below{.first_tier = extent.traits.tier + 1U, .last_tier = kAny};
    return choose(extent.run, below.of(extent.traits.group)) != kNone;
  };
  return extent.is_idle() &&
         (extent.traits.state == State::kFailed || runs_[extent.run].epoch != epoch_ ||
          (extent.traits.is_leaving && is_below()) ||
          (!extent.traits.replica && has_equal(id, extent.traits.tier)));
}

std::uint64_t Tree::presence(RunId id, std::uint32_t group) const noexcept {
  std::uint64_t tiers = 0;
  for_each_extent(id, [&](ExtentId each) {
    const Traits& traits = extents_[each].traits;
    if (traits.group != group || traits.state == State::kFailed) return;
    tiers |= std::uint64_t{1} << traits.tier;
  });
  const Run& run = runs_[id];
  return run.epoch == epoch_ && !run.is_fragment() && !run.in_segment && !run.is_unfinished ? tiers
                                                                                            : 0;
}

RunHandle Tree::handle(RunId run) const noexcept {
  return (RunHandle{runs_.handle<Handle<Run>>(run).generation} << 32U) | run;
}

RunId Tree::find(RunHandle handle) const noexcept {
  const auto run = static_cast<RunId>(handle);
  const auto generation = static_cast<std::uint32_t>(handle >> 32U);
  const bool exists = generation % 2 == 1 && runs_.contains(Handle<Run>{&runs_, run, generation});
  return exists && run != kRoot && runs_[run].epoch == epoch_ ? run : kNone;
}

}  // namespace kvcore

#include "manager/trim_plan.hpp"

#include <algorithm>
#include <array>

#include "manager/retreat.hpp"

namespace kvcore {
namespace {

std::uint64_t name_in(const BlockTable& table, std::uint32_t number) noexcept {
  return (std::uint64_t{table.group()} << 32U) | number;
}

std::uint64_t name_at(const BlockTable& table, std::uint32_t position) noexcept {
  return name_in(table, static_cast<std::uint32_t>(table.at(position)));
}

}  // namespace

std::uint32_t spare_extents(const Tree& tree, RunId run, std::uint32_t group) noexcept {
  std::uint32_t count = 0;
  tree.for_each_extent(run, [&](ExtentId id) {
    const Traits& traits = tree.extent(id).traits;
    count +=
        traits.tier == kDevice && traits.group == group && traits.state == State::kReady ? 1 : 0;
  });
  return tree.run(run).epoch == tree.epoch() ? count - 1 : count;
}

void TrimPlan::write(Sequence& seq, std::uint32_t lane, std::uint32_t position, const Step& step) {
  const BlockTable& table = seq.tables()[lane];
  const std::uint64_t block = name_at(table, position);
  const auto [entry, is_first] = writers_of_.try_emplace(block, writers_.size());
  if (is_first) {
    const std::uint32_t holders = position < table.hold().end
                                      ? table.extent(tree_, table.hold().run).holders()
                                      : arena_.references(table.at(position), table.group());
    const auto sources = std::ranges::count(step.copies, block, [](const Copy& copy) {
      return name_at(copy.source, copy.source.base());
    });
    writers_.push_back({.lane = lane, .others = holders - static_cast<std::uint32_t>(sources)});
  }
  Writers& writers = writers_[entry->second];
  // When the previous writer moves to its copy, its open rows stay on this block.
  if (!is_first) writers.pinned |= writers.last->has_row_on(lane, writers.position, false);
  writers.pinned |= seq.has_row_on(lane, position, true);
  writers.last = &seq;
  writers.position = position;
  --writers.others;
  budget_.need(table.group(), 1);
}

void TrimPlan::give_up(const BlockTable& table, std::uint32_t holders, std::uint32_t begin,
                       std::uint32_t end) {
  if (holders == 1) return budget_.gain(table.group(), table.at(end - 1), end - begin);
  ++dropped_[name_at(table, end - 1)].holders;
}

void TrimPlan::spare_copy(Writers& writers) noexcept {
  writers.in_place = true;
  budget_.spare(tree_.lanes()[writers.lane].group);
}

std::uint64_t TrimPlan::plan(std::span<Sequence* const> victims) {
  std::vector<Writers*> cached;  // only the index shares their block
  std::unordered_map<Name, std::uint32_t> detached;
  for (Writers& writers : writers_) {
    if (writers.others > 0 || writers.pinned) continue;
    const BlockTable& table = writers.last->tables()[writers.lane];
    const RunId run = table.hold().run;
    if (writers.position >= table.hold().end ||
        detached[name_in(table, run)]++ < spare_extents(tree_, run, table.group())) {
      spare_copy(writers);
    } else {
      cached.push_back(&writers);
    }
  }
  for (Writers* writers : cached) {
    if (budget_.missing() > 0) spare_copy(*writers);
  }

  missing_ = budget_.missing();
  for (Sequence* victim : victims) {
    if (missing_ == 0) break;
    cuts_.push_back({.victim = victim, .keep = kNone});
    if (const std::optional<Retreat> retreat = find_retreat(pool_, *victim, budget_)) {
      fallback_ = retreat->point;
      cuts_.back().keep = retreat->point.end;
      trimmed_ += retreat->units;
      missing_ = 0;
    } else {
      tree_.lanes().are_plain() ? trim(victim->tables()[0]) : trim_lanes(*victim);
    }
  }
  // Each victim was followed down as if it lost everything. It need only go as far as the last
  // block that was worth something.
  for (const auto& [cut, dropped, end] : droppers_) {
    if (dropped->gained > 0) cuts_[cut].keep = std::min(cuts_[cut].keep, end - dropped->gained);
  }
  std::erase_if(cuts_, [](const Cut& cut) { return cut.keep == kNone; });
  for (auto& [victim, keep] : std::span(cuts_).first(cuts_.size() - (fallback_ ? 1 : 0))) {
    const std::uint64_t tokens = std::uint64_t{keep} * tree_.block_size();
    if (tokens < victim->computed() && !victim->can_fall_to(keep * tree_.block_size())) keep = 0;
  }
  return missing_;
}

void TrimPlan::trim(const BlockTable& table) {
  for (std::uint32_t end = table.end(); end > table.hold().end && missing_ > 0; --end) {
    let_go(table, arena_.references(table.at(end - 1)), end - 1, end);
  }
  for (RunId id = table.hold().run; id != kRoot && missing_ > 0; id = tree_.run(id).parent) {
    const Run& run = tree_.run(id);
    let_go(table, table.extent(tree_, id).holders(), run.begin, run.end);
  }
}

// A position at a time, in all lanes together.
void TrimPlan::trim_lanes(const Sequence& victim) {
  std::array<RunId, kMaxLanes> runs{};
  for (std::uint32_t lane = 0; lane < victim.tables().size(); ++lane) {
    runs[lane] = victim.tables()[lane].hold().run;
  }
  const auto held_up_to = [&victim](std::uint32_t most) {
    std::uint32_t end = 0;
    victim.tables().for_each([&](const BlockTable& table) {
      if (table.base() < std::min(most, table.end()))
        end = std::max(end, std::min(most, table.end()));
    });
    return end;
  };
  for (std::uint32_t end = held_up_to(kNone); end > 0 && missing_ > 0; end = held_up_to(end - 1)) {
    for (std::uint32_t lane = 0; lane < victim.tables().size() && missing_ > 0; ++lane) {
      const BlockTable& table = victim.tables()[lane];
      if (end <= table.base() || end > table.end()) continue;
      std::uint32_t holders = arena_.references(table.at(end - 1), table.group());
      if (end <= table.hold().end) {
        while (tree_.run(runs[lane]).begin >= end) runs[lane] = tree_.run(runs[lane]).parent;
        holders = table.extent(tree_, runs[lane]).holders();
      }
      let_go(table, holders, end - 1, end);
    }
  }
}

// The latest victim lets go of positions [begin, end), which have the same holders.
void TrimPlan::let_go(const BlockTable& table, std::uint32_t holders, std::uint32_t begin,
                      std::uint32_t end) {
  const auto count = [&](std::uint32_t blocks) {
    trimmed_ += tree_.lanes().units(table.group(), blocks);
    missing_ = budget_.missing();
    return blocks;
  };
  const auto gain = [&] {
    const auto blocks = static_cast<std::uint32_t>(std::min<std::uint64_t>(end - begin, missing_));
    budget_.gain(table.group(), table.at(end - 1), blocks);
    return count(blocks);
  };
  if (holders == 1) {
    cuts_.back().keep = end - gain();
    return;
  }
  const Name last = name_at(table, end - 1);
  Dropped& dropped = dropped_[last];
  droppers_.push_back({cuts_.size() - 1, &dropped, end});
  if (++dropped.holders == holders) {
    dropped.gained = gain();
  } else if (const auto entry = writers_of_.find(last); entry != writers_of_.end()) {
    Writers& writers = writers_[entry->second];
    if (writers.pinned || writers.others != dropped.holders) return;
    spare_copy(writers);
    dropped.gained = count(1);
  }
}

bool TrimPlan::writes_in_place(const Sequence& seq, std::uint32_t lane,
                               std::uint32_t position) const {
  const Writers& writers = writers_[writers_of_.at(name_at(seq.tables()[lane], position))];
  return writers.in_place && writers.last == &seq;
}

}  // namespace kvcore

#include "manager/transfers.hpp"

#include <algorithm>
#include <charconv>
#include <new>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

constexpr std::size_t kUsualSpans = 32;

bool is_same_pool(const Traits& a, const Traits& b) noexcept {
  return a.tier == b.tier && a.codec == b.codec && a.group == b.group;
}

// Needs room in `to`.
void join(Stretch& to, Hold range, Blocks blocks) noexcept {
  const bool follows = range.begin == to.range.end;
  to.blocks.insert(follows ? to.blocks.end() : to.blocks.begin(), blocks.begin(), blocks.end());
  to.range = follows ? Hold{range.run, to.range.begin, range.end}
                     : Hold{to.range.run, range.begin, to.range.end};
}

Location locate(const Tier& tier, const Stretch& stretch) {
  Location at{.tier = stretch.traits.tier, .codec = stretch.traits.codec, .blocks = stretch.blocks};
  at.offsets.resize(at.blocks.size());
  const std::uint32_t own = tier.class_of(stretch.traits);
  const std::uint64_t size = tier.sizes[own];
  if (tier.per_slab[own] * size == tier.slab_size) {  // a plain array, which needs no division
    std::ranges::transform(at.blocks, at.offsets.begin(),
                           [=](BlockId block) { return static_cast<std::uint32_t>(block) * size; });
  } else {
    std::ranges::transform(at.blocks, at.offsets.begin(),
                           [&](BlockId block) { return tier.offset(stretch.traits, block); });
  }
  return at;
}

// The sizes are those of a block at each end.
auto spans_of(const Location& source, std::uint64_t source_size, const Location& target,
              std::uint64_t target_size) {
  decltype(Transfer::spans) spans;
  spans.reserve(std::min(target.blocks.size(), kUsualSpans));
  for (std::size_t begin = 0, end = 1; begin < target.blocks.size(); begin = end++) {
    while (end < target.blocks.size() &&
           source.offsets[end] == source.offsets[end - 1] + source_size &&
           target.offsets[end] == target.offsets[end - 1] + target_size) {
      ++end;
    }
    spans.push_back(
        {source.blocks[begin], target.blocks[begin], static_cast<std::int32_t>(end - begin)});
  }
  return spans;
}

// The slots that were written in each of a run's blocks.
std::uint32_t filled(const Run& run, std::uint32_t block_size) noexcept {
  if (!run.is_fragment()) return run.is_unfinished ? run.filled() : block_size;
  const std::string_view mark = run.mark_text();
  std::uint32_t slots = 0;
  std::from_chars(mark.data() + kFragmentMark.size(), mark.data() + mark.size(), slots);
  return slots;
}

}  // namespace

void Transfers::place(Hold range, const Traits& traits, Blocks blocks) {
  const Tier& tier = tiers_[traits.tier];
  for (std::uint32_t done = 0; done < blocks.size();) {
    done += tier.same_domain(traits, blocks.subspan(done));
    tree_.split(range.run, range.begin + done);
  }
  std::vector<Extent> extents;
  tree_.for_each_run(range, [&](RunId id) {
    const Run& run = tree_.run(id);
    const Blocks own = blocks.subspan(run.begin - range.begin, run.length());
    extents.push_back({.blocks = Buffer<BlockId>(tree_.heap(), own),
                       .run = id,
                       .anchors = traits.state == State::kArriving ? 1U : 0U,
                       .traits = traits});
    extents.back().traits.domain =
        static_cast<std::uint16_t>(tier.arena.domain_of(own[0], tier.class_of(traits)));
  });
  tree_.attach(extents);
}

// The newest transfer, if one like `planned` on `range` only makes it longer.
Transfers::Planned* Transfers::joinable(const Planned& planned, Hold range) noexcept {
  if (open_.empty()) return nullptr;
  Planned& last = planned_[open_.back()];
  if (last.handed_out || last.kind != planned.kind ||
      last.anchors_source != planned.anchors_source ||
      !is_same_pool(last.source.traits, planned.source.traits) ||
      !is_same_pool(last.target.traits, planned.target.traits) ||
      last.target.traits.fidelity != planned.target.traits.fidelity) {
    return nullptr;
  }
  const auto leads_to = [this](Hold head, Hold tail) {
    return head.end == tail.begin && tree_.part(tail, 0, tail.begin).run == head.run;
  };
  return leads_to(last.target.range, range) || leads_to(range, last.target.range) ? &last : nullptr;
}

void Transfers::reserve() {
  planned_.reserve(1);
  reserve_more(open_, 1);
}

// Needs reserve().
void Transfers::add(Planned&& planned) noexcept {
  planned.serial = serial_++;
  ++waiting_;
  blocking_ += planned.is_blocking() ? 1 : 0;
  open_.push_back(planned_.make());
  planned_[open_.back()] = std::move(planned);
}

void Transfers::send(TransferKind kind, const Stretch& source, bool anchors_source, Traits target,
                     Blocks blocks) {
  const std::uint32_t end = source.range.begin + static_cast<std::uint32_t>(blocks.size());
  const Hold range{tree_.split(source.range.run, end), source.range.begin, end};
  target.group = source.traits.group;
  target.state = State::kArriving;
  target.origin = source.traits.tier;
  const Hold none{.begin = range.begin, .end = range.begin};
  Planned planned{.kind = kind,
                  .source = {none, source.traits},
                  .target = {none, target},
                  .anchors_source = anchors_source};
  Planned* const last = joinable(planned, range);
  if (last == nullptr) {
    planned.source.blocks = tree_.spare_ids().take();
    planned.target.blocks = tree_.spare_ids().take();
  }
  Planned& whole = last != nullptr ? *last : planned;
  reserve_more(whole.source.blocks, blocks.size());
  reserve_more(whole.target.blocks, blocks.size());
  reserve();
  place(range, target, blocks);

  if (anchors_source) tree_.anchor(range, source.path());
  join(whole.source, range, Blocks(source.blocks).first(blocks.size()));
  join(whole.target, range, blocks);
  if (last == nullptr) add(std::move(planned));
}

void Transfers::erase(const Traits& traits, Blocks blocks) noexcept {
  try {
    Planned planned{.kind = TransferKind::kErase,
                    .source = {.traits = traits, .blocks = {blocks.begin(), blocks.end()}}};
    if (Planned* const last = joinable(planned, {})) {
      last->source.blocks.insert(last->source.blocks.end(), blocks.begin(), blocks.end());
      return;
    }
    reserve();
    add(std::move(planned));
  } catch (const std::bad_alloc&) {
    return;  // the record stays until its place is written to again
  }
}

bool Transfers::is_current(TransferId id) {
  const Planned& planned = planned_.at(id, "transfer", "manager");
  return planned.kind == TransferKind::kErase ||
         tree_.run(planned.target.range.run).epoch == tree_.epoch();
}

State Transfers::state_of_source(const Planned& planned) const noexcept {
  if (planned.kind == TransferKind::kErase) return State::kReady;
  if (tree_.run(planned.target.range.run).epoch != tree_.epoch()) return State::kFailed;
  State worst = State::kReady;
  if (!planned.anchors_source) return worst;
  tree_.for_each_run(planned.source.range, [&](RunId run) {
    worst = std::max(worst, tree_.extent(tree_.extent_on(run, planned.source.path())).traits.state);
  });
  return worst;
}

Transfer Transfers::describe(std::uint32_t index) const {
  const Planned& planned = planned_[index];
  const Tier& from = tiers_[planned.source.traits.tier];
  const Tier& to = tiers_[planned.target.traits.tier];
  const Hold range = planned.target.range;
  const std::uint32_t group = planned.source.traits.group;
  const bool is_whole = tree_.lanes().is_opaque(group);
  Transfer transfer{
      .id = planned_.handle<TransferId>(index),
      .kind = planned.kind,
      .blocking = planned.is_blocking(),
      .urgent = !planned.anchors_source,
      .fidelity = planned.target.traits.fidelity,
      .group = group,
      .source = locate(from, planned.source),
      .target = locate(to, planned.target),
      .filled = is_whole ? tree_.block_size() : filled(tree_.run(range.run), tree_.block_size()),
      .start = range.begin};
  if (to.options.persistent) transfer.prefix = tree_.prefix(range.run);

  const auto units = [&](const Tier& tier, const Location& at) {
    return tree_.lanes().units(group, tier.options.codecs[at.codec].size);
  };
  transfer.spans = spans_of(transfer.source, units(from, transfer.source), transfer.target,
                            units(to, transfer.target));
  return transfer;
}

std::vector<Transfer> Transfers::hand_out() {
  std::vector<Transfer> ready;
  if (waiting_ == 0) return ready;
  // Tiers with blocks that were given away, and are still to be read or erased.
  std::uint64_t reading = 0;
  std::uint64_t erasing = 0;
  const auto bit = [](const Stretch& end) { return std::uint64_t{1} << end.traits.tier; };
  for (const std::uint32_t index : open_) {
    const Planned& planned = planned_[index];
    const bool erases = planned.kind == TransferKind::kErase;
    const std::uint64_t waits =
        erases ? reading & bit(planned.source) : (reading | erasing) & bit(planned.target);
    if (!planned.handed_out && waits == 0 && state_of_source(planned) == State::kReady) {
      ready.push_back(describe(index));
    }
    if (!planned.anchors_source) (erases ? erasing : reading) |= bit(planned.source);
  }
  for (const Transfer& transfer : ready) planned_[transfer.id.index].handed_out = true;
  waiting_ -= static_cast<std::uint32_t>(ready.size());
  return ready;
}

bool Transfers::finish(TransferId id, std::uint32_t arrived, bool keep_source) {
  if (id.owner == &planned_ && !contains(id)) {
    fail(ErrorKind::kHandle, "this transfer was already finished");
  }
  const Planned& planned = planned_.at(id, "transfer", "manager");
  const auto count = static_cast<std::uint32_t>(planned.source.blocks.size());
  if (arrived == kAny) arrived = count;
  if (arrived > count) {
    fail(ErrorKind::kArgument, "arrived is ", arrived, " but the transfer has ", count, " blocks");
  }
  if (planned.kind != TransferKind::kErase) {
    const Hold range = planned.target.range;
    tree_.split(range.run, range.begin + arrived);
    // A failed read would only fail again.
    if (!keep_source && planned.source.traits.tier > planned.target.traits.tier) {
      tree_.spoil(planned.source, range.begin + arrived);
    }
  }
  end(id.index, arrived);
  return arrived == count;
}

void Transfers::end(std::uint32_t index, std::uint32_t arrived) noexcept {
  Planned planned = std::move(planned_[index]);
  planned_.destroy(index);
  open_.erase(std::ranges::find(open_, index));
  blocking_ -= planned.is_blocking() ? 1 : 0;
  waiting_ -= planned.handed_out ? 0 : 1;

  const std::uint32_t from = planned.source.traits.tier;
  const std::uint32_t to = planned.target.traits.tier;
  const auto units = [&](std::uint64_t blocks) {
    return tree_.lanes().units(planned.source.traits.group, blocks);
  };
  tiers_[std::max(from, to)].totals.failed_blocks += units(planned.source.blocks.size() - arrived);
  if (planned.kind == TransferKind::kErase) return;
  tiers_[from].totals.read_blocks += units(arrived);
  tiers_[to].totals.written_blocks += units(arrived);
  if (planned.anchors_source) tree_.unanchor(planned.source);
  tree_.land(planned.target, planned.target.range.begin + arrived);
  tree_.spare_ids().give(std::move(planned.source.blocks));
  tree_.spare_ids().give(std::move(planned.target.blocks));
}

std::uint32_t Transfers::anchored_in(std::uint32_t tier) const noexcept {
  return static_cast<std::uint32_t>(std::ranges::count_if(open_, [&](std::uint32_t index) {
    const Planned& planned = planned_[index];
    return (planned.anchors_source && planned.source.traits.tier == tier) ||
           (planned.kind != TransferKind::kErase && planned.target.traits.tier == tier);
  }));
}

bool Transfers::withholds_loads() const noexcept {
  return waiting_ > 0 && std::ranges::any_of(open_, [&](std::uint32_t index) {
           const Planned& planned = planned_[index];
           return !planned.handed_out && planned.kind != TransferKind::kErase &&
                  planned.target.traits.tier == kDevice;
         });
}

bool Transfers::has_overdue(std::uint64_t serial) const noexcept {
  return std::ranges::any_of(open_,
                             [&](std::uint32_t i) { return planned_[i].is_overdue(serial); });
}

// A transfer comes after those that it reads from, so one pass also ends what relied on them.
void Transfers::cancel_hopeless(std::uint64_t serial) noexcept {
  for (std::size_t i = 0; waiting_ > 0 && i < open_.size();) {
    const Planned& planned = planned_[open_[i]];
    if (planned.is_overdue(serial) ||
        (!planned.handed_out && state_of_source(planned) == State::kFailed)) {
      end(open_[i], 0);
    } else {
      ++i;
    }
  }
}

void Transfers::tally(Tree::Tally& anchors) const {
  std::uint32_t blocking = 0;
  for (const std::uint32_t index : open_) {
    const Planned& planned = planned_[index];
    if (planned.anchors_source) tree_.tally(planned.source.range, planned.source.path(), anchors);
    tree_.tally(planned.target.range, planned.target.path(), anchors);
    blocking += planned.is_blocking() ? 1 : 0;
  }
  audit(open_.size() == planned_.size() && blocking == blocking_, "the transfers are miscounted");
}

}  // namespace kvcore

// How callers steer eviction: retention, pins, dropping, and policies of their own.
#include <algorithm>
#include <cmath>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {
namespace {

constexpr std::size_t kEventBatch = 4096;

void check_duration(double seconds, const char* name) {
  if (!(seconds >= 0)) fail(ErrorKind::kArgument, name, " is ", seconds, " but cannot be negative");
}

void check_claim(const Claim& claim) {
  if (claim.priority > kMaxPriority) {
    fail(ErrorKind::kArgument, "a priority is ", claim.priority, " but must be from 0 to ",
         kMaxPriority);
  }
  check_duration(claim.duration, "a duration");
}

}  // namespace

// In blocks, in order, and with no gap.
std::shared_ptr<const Core::Claims> Core::claims_for(const Retention& retention,
                                                     std::uint32_t prompt) const {
  std::vector<Retention::Range> ranges = retention.ranges;
  std::ranges::sort(ranges, {}, &Retention::Range::start);
  check_claim(retention.decode);
  Claims claims;
  std::uint32_t done = 0;
  const auto fill_gap = [&](std::uint32_t end) {
    if (done < prompt) claims.push_back({blocks_for(done), Claim()});
    if (end > prompt) claims.push_back({blocks_for(std::max(done, prompt)), retention.decode});
  };
  for (auto [start, end, claim] : ranges) {
    check_claim(claim);
    if (end == kAny) end = std::max(start, prompt);
    if (start > end || end > kMaxCount) {
      fail(ErrorKind::kArgument, "retention range (", start, ", ", end, ") ends before it starts");
    }
    if (start == end) continue;
    if (start < done) {
      fail(ErrorKind::kArgument, "retention range (", start, ", ", end,
           ") overlaps the one before it, which ends at ", done);
    }
    if (start > done) fill_gap(start);
    claims.push_back({blocks_for(start), claim});
    done = end;
  }
  fill_gap(kAny);
  return std::make_shared<const Claims>(std::move(claims));
}

std::uint32_t Core::kind_named(const std::string& name) {
  if (name.empty()) return 0;
  const auto number = static_cast<std::uint32_t>(std::ranges::find(kinds_, name) - kinds_.begin());
  if (number == kMaxKinds) return 0;
  if (number == kinds_.size()) kinds_.push_back(name);
  return number;
}

// Before a sequence's release. It may throw only before it has changed anything.
void Core::note_release(const Sequence& seq) {
  // Without a full lane it holds only part of its path, but its claims are on all of it.
  const Table& lead = seq.tables[0];
  Hold rest = lanes_[0].is_full() ? lead.hold : Hold();
  if (!lanes_[0].is_full() && seq.epoch == tree_.epoch()) {
    rest = tree_.follow(seq.key(), std::min(seq.computed / options_.block_size, seq.publish_limit));
  }
  if (seq.claims) {
    for (const ClaimFrom& each : *seq.claims) tree_.split(rest.run, std::min(each.begin, rest.end));
    for (auto each = seq.claims->rbegin(); each != seq.claims->rend(); ++each) {
      if (each->begin >= rest.end) continue;
      tree_.claim({rest.run, each->begin, rest.end}, each->claim);
      rest = tree_.part(rest, 0, each->begin);
    }
  } else {
    tree_.claim(rest, {});
  }
  if (tree_.observer().is_on()) tree_.note_release(lead.hold, lead.path(), seq.usage);
}

void Core::advance(double now) noexcept {
  if (!(now > now_)) return;  // time never runs backwards
  tree_.advance(now_ = now);
  while (!pin_timers_.empty() && pin_timers_.begin()->first <= now)
    unpin(pin_timers_.begin()->second);
}

Pinned Core::pin(Tokens tokens, const AdmitOptions& options, double ttl) {
  check_duration(ttl, "ttl");
  const Prompt prompt = check_prompt(tokens, options);
  tokens = prompt.tokens();
  const auto most =
      static_cast<std::uint32_t>(std::min<std::size_t>(tokens.size(), options_.history));
  Tree::Found found = tree_.match(prompt.key(), most / options_.block_size, want_of(options));
  // These very tokens hit a block less, for which a window or a state needs one more.
  if (std::size_t{found.end} * options_.block_size == tokens.size()) {
    found.slack =
        find_hit(prompt.key(), tokens.size(), kMaxCount, found.want).end + 1 == found.end ? 1 : 0;
  }
  std::uint64_t total = tree_.pinned_blocks();
  for (const Lane& lane : lanes_) total += tree_.unpinned(Tree::in_lane(found, lane));
  if (total > options_.pin_budget) {
    fail(ErrorKind::kCapacity, "with this prefix ", total,
         " blocks would be pinned, but pin_budget is ", options_.pin_budget,
         "; unpin something or raise the budget");
  }
  Pin pin{.tables = new_tables(0)};
  read_hit(found, pin.tables);
  pins_.reserve(1);
  // The node first, so that nothing can fail once the pin exists.
  Timers spare;
  spare.emplace(now_ + ttl, 0);

  auto node = spare.extract(spare.begin());
  const std::uint32_t index = node.mapped() = pins_.make();
  pin.timer = pin_timers_.insert(std::move(node));
  hold_hit(found, pin.tables, kNone);
  pin.tables.for_each(
      [this](const Table& table) { tree_.count_pin(table.hold, table.path(), true); });
  pins_[index] = std::move(pin);
  return {pins_.handle<PinId>(index), found.end * options_.block_size};
}

void Core::unpin(std::uint32_t index) noexcept {
  Pin& pin = pins_[index];
  pin.tables.for_each([this](Table& table) {
    tree_.count_pin(table.hold, table.path(), false);
    drop(table, 0);
  });
  pin_timers_.erase(pin.timer);
  pins_.destroy(index);
}

bool Core::unpin(PinId id) {
  if (id.owner != &pins_) fail(ErrorKind::kHandle, "this pin belongs to another manager");
  if (!pins_.contains(id)) return false;
  unpin(id.index);
  return true;
}

// After runs were forgotten: the pins on them end, and so does what their sequences may share.
void Core::disown(const std::function<bool(const Sequence&)>& is_affected) noexcept {
  const auto is_stale = [this](const Tables& tables) {
    bool found = false;
    tables.for_each([&](const Table& table) {
      found |= table.hold.run != kRoot && tree_.run(table.hold.run).epoch != tree_.epoch();
    });
    return found;
  };
  pins_.for_each([&](std::uint32_t index, const Pin& pin) {
    if (is_stale(pin.tables)) unpin(index);
  });
  sequences_.for_each([&](std::uint32_t index, const Sequence& seq) {
    if (!is_stale(seq.tables) && !is_affected(seq)) return;
    cancel_load(sequences_[index]);
    drop_fragment(sequences_[index]);
    sequences_[index].epoch = tree_.epoch() - 1;
  });
  settle_transfers(0);
}

void Core::reset() noexcept {
  tree_.reset();
  ++totals_.resets;
  disown([](const Sequence&) { return true; });
}

std::uint64_t Core::drop_scope(std::string_view scope) {
  const Owner wanted = owner_of(scope);
  const auto matches = [&](std::string_view mark) {
    const Owner owner = owner_of(mark);
    return (wanted.salt.empty() || owner.salt == wanted.salt) &&
           (wanted.adapter.empty() || owner.adapter == wanted.adapter);
  };
  const std::function<bool(const Sequence&)> is_affected = [&](const Sequence& seq) {
    return matches(seq.marks.at(0));
  };
  const std::uint64_t blocks = tree_.forget_below([&](RunId id) {
    return tree_.run(id).parent == kRoot && matches(tree_.run(id).mark_text());
  });
  disown(is_affected);
  return blocks;
}

Core::Dropped Core::drop(const Prefix& dropped) {
  const Tokens tokens = dropped.tokens;
  if (tokens.size() > kMaxLength || tokens.size() % options_.block_size != 0) {
    fail(ErrorKind::kArgument, "there are ", tokens.size(),
         " tokens, but they must be whole blocks of ", options_.block_size);
  }
  copy_tokens(tokens, nullptr);
  const auto whole = static_cast<std::uint32_t>(tokens.size() / options_.block_size);
  const Marks marks(dropped.marks, std::max(whole, 1U));
  if (whole == 0) return {.blocks = drop_scope(marks.at(0))};
  const std::function<bool(const Sequence&)> is_affected = [&](const Sequence& seq) {
    return seq.tokens.size() >= tokens.size() && seq.marks.at(0) == marks.at(0) &&
           std::ranges::equal(tokens, seq.tokens.view().first(tokens.size()));
  };
  const Key key{tokens.data(), marks};
  const RunId top = tree_.own_branch(key, whole);
  const std::uint32_t head =
      top != kNone ? tree_.run(top).begin : std::min(tree_.follow(key, whole).end, whole - 1);
  const std::uint64_t blocks =
      top == kNone ? 0 : tree_.forget_below([top](RunId id) { return id == top; });
  disown(is_affected);
  return {blocks, head};
}

// What the Scorer must see before a call that may take `blocks` blocks of `first_tier`.
Core::Round Core::begin_round(std::uint64_t blocks, std::uint32_t first_tier) {
  Round round;
  for (std::uint32_t number = first_tier; number < tiers_.size(); ++number) {
    Tier& tier = tiers_[number];
    const std::uint64_t taken = blocks - std::min<std::uint64_t>(blocks, tier.unused());
    const std::uint64_t evicted = std::min<std::uint64_t>(taken, cached_in(number));
    if (evicted == 0 || tier.totals.evicted_blocks + evicted <= tier.scored_until) continue;
    round.tiers.push_back(runs(number, UINT64_MAX));
    const double batch = options_.scorer->batch * static_cast<double>(tier.capacity());
    tier.scored_until =
        tier.totals.evicted_blocks + (batch > 0 ? evicted + static_cast<std::uint64_t>(batch) : 0);
  }
  if (!round.tiers.empty() || tree_.observer().events() >= kEventBatch) {
    round.events = tree_.observer().drain();
  }
  return round;
}

void Core::end_round(std::span<const RunInfo> runs, std::span<const double> scores) {
  if (!runs.empty() && scores.size() == runs.size()) tree_.rank(runs[0].tier, runs, scores);
}

}  // namespace kvcore

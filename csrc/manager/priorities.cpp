#include "manager/priorities.hpp"

#include <algorithm>

#include "containers/fail.hpp"
#include "manager/pins.hpp"

namespace kvcore {
namespace {

void check_claim(const Claim& claim) {
  if (claim.priority > kMaxPriority) {
    fail(ErrorKind::kArgument, "a priority is ", claim.priority, " but must be from 0 to ",
         kMaxPriority);
  }
  check_duration(claim.duration, "a duration");
}

// In blocks, in order, and with no gap.
std::vector<ClaimFrom> claims_for(const BlockPool& pool, const Retention& retention,
                                  std::uint32_t prompt) {
  std::vector<Retention::Range> ranges = retention.ranges;
  std::ranges::sort(ranges, {}, &Retention::Range::start);
  check_claim(retention.decode);
  std::vector<ClaimFrom> claims;
  std::uint32_t done = 0;
  const auto fill_gap = [&](std::uint32_t end) {
    if (done < prompt) claims.push_back({pool.blocks_for(done), Claim()});
    if (end > prompt) claims.push_back({pool.blocks_for(std::max(done, prompt)), retention.decode});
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
    claims.push_back({pool.blocks_for(start), claim});
    done = end;
  }
  fill_gap(kAny);
  return claims;
}

std::uint32_t dearest_end(const Retention& retention, std::uint32_t prompt) {
  if (retention.ranges.empty()) return 0;
  const Retention::Range& range = *std::ranges::max_element(
      retention.ranges, {},
      [](const auto& each) { return std::pair(each.claim.priority, each.start); });
  return range.claim.priority > kDefaultPriority ? std::min(range.end, prompt) : 0;
}

}  // namespace

Wishes Priorities::read(const AdmitOptions& options, std::uint32_t length) const {
  if (!options.retention) return {};
  return {.claims = std::make_shared<const std::vector<ClaimFrom>>(
              claims_for(pool_, *options.retention, length)),
          .dearest_end = dearest_end(*options.retention, length)};
}

std::uint32_t Priorities::kind_named(const std::string& name) {
  if (name.empty()) return 0;
  const auto number = static_cast<std::uint32_t>(std::ranges::find(kinds_, name) - kinds_.begin());
  if (number == kMaxKinds) return 0;
  if (number == kinds_.size()) kinds_.push_back(name);
  return number;
}

Usage Priorities::admit(const Sequence& seq, std::uint32_t blocks, const Tree::Found& hit,
                        const std::string& kind) {
  Tree& tree = pool_.tree();
  if (!tree.observer().is_on()) return {};
  const std::uint32_t number = kind_named(kind);
  EvictionPolicy* learner = tree.observer().learner();
  if (learner == nullptr) return {.kind = number};
  const Tree::Found found = pool_.has_tiers() ? seq.find_hit(in_any_tier(seq.want())) : hit;
  return learner->admit(tree.split(found.run, found.end), seq.tokens().key(), blocks, number);
}

void Priorities::release(const Sequence& seq) {
  Tree& tree = pool_.tree();
  const auto claim = [&tree](Hold range, const Claim& wanted) {
    tree.for_each_run(range, [&](RunId id) { tree.claims().add(id, wanted); });
  };
  // Without a full lane it holds only part of its path, but its claims are on all of it.
  const BlockTable& lead = seq.tables()[0];
  const bool is_full = pool_.lanes()[0].is_full();
  Hold rest = is_full ? lead.hold() : Hold();
  if (!is_full && seq.is_current()) {
    rest = tree.follow(seq.tokens().key(),
                       std::min(seq.computed() / pool_.block_size(), seq.publish_limit()));
  }
  if (const auto& claims = seq.wishes().claims) {
    for (const ClaimFrom& each : *claims) tree.split(rest.run, std::min(each.begin, rest.end));
    for (auto each = claims->rbegin(); each != claims->rend(); ++each) {
      if (each->begin >= rest.end) continue;
      claim({rest.run, each->begin, rest.end}, each->claim);
      rest = tree.part(rest, 0, each->begin);
    }
  } else {
    claim(rest, {});
  }
  if (!tree.observer().is_on()) return;
  tree.for_each_run(lead.hold(), [&](RunId id) {
    tree.observer().release(tree.run(id), seq.wishes().usage, lead.hold().end,
                            lead.extent(tree, id).holds == 1);
  });
}

}  // namespace kvcore

#include "manager/allocation_plan.hpp"

#include <numeric>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

Budget budget_of(const BlockPool& pool) noexcept {
  const Lanes& lanes = pool.lanes();
  return lanes.groups() == 1 ? Budget(lanes, pool.available()) : Budget(lanes, pool.arena());
}

}  // namespace

TrimPlan& AllocationPlan::trimming() {
  if (!trimming_) {
    trimming_ = std::make_unique<TrimPlan>(pool_, budget_of(pool_));
  }
  return *trimming_;
}

bool AllocationPlan::has_room_for(const Demand& more) const noexcept {
  if (trimming_) return false;
  Budget budget = budget_of(pool_);
  for (std::uint32_t group = 0; group < pool_.lanes().groups(); ++group)
    budget.need(group, demand_[group] + more[group]);
  return budget.missing() == 0;
}

std::uint64_t AllocationPlan::prepare() {
  const std::uint32_t groups = pool_.lanes().groups();
  // With one group of size 1, any available block serves any need, so counting them is enough.
  if (trimming_ ||
      (pool_.lanes().are_plain() ? demand_[0] > pool_.available() : !has_room_for({}))) {
    Budget& budget = trimming().budget();
    for (std::uint32_t group = 0; group < groups; ++group) budget.need(group, demand_[group]);
    if (const std::uint64_t missing = plan_trimming()) return missing;
    demand_ = budget.demand();
  }
  blocks_.reserve(std::reduce(demand_.begin(), demand_.begin() + groups));
  return 0;
}

std::uint64_t AllocationPlan::prepare_to_fit(std::uint32_t slabs) {
  if (pool_.lanes().groups() > 1) {
    trimming_ = std::make_unique<TrimPlan>(pool_, Budget(pool_.lanes(), pool_.arena(), slabs));
  } else {
    trimming().budget().need(0, pool_.arena().slabs() - slabs);
  }
  return plan_trimming();
}

std::uint64_t AllocationPlan::plan_trimming() {
  std::vector<Sequence*> idle;
  for (const SequenceId id : trimming_->budget().missing() > 0 ? victims_ : SequenceIds()) {
    Sequence& victim = sequences_.at(id);
    if (involve(victim) && victim.is_idle()) idle.push_back(&victim);
  }
  const std::uint64_t missing = trimming_->plan(idle);
  for (const auto& [victim, keep] : trimming_->cuts()) victim->prepare_cut(keep);
  if (const std::optional<Tree::Found>& point = trimming_->fallback()) {
    fallback_ = std::make_unique<BlockTables>(pool_.lanes(), 0);
    for_each_local_lane([&](std::uint32_t lane, const Lane& kind) {
      (*fallback_)[lane].read(pool_.tree(), Tree::in_lane(*point, kind));
    });
  }
  return missing;
}

void AllocationPlan::trim() noexcept {
  if (!trimming_) return;
  if (const std::optional<Tree::Found>& point = trimming_->fallback()) {
    for_each_local_lane([&](std::uint32_t lane, const Lane& kind) {
      (*fallback_)[lane].acquire(pool_.tree(), Tree::in_lane(*point, kind), kNone);
    });
  }
  for (const TrimPlan::Cut& cut : trimming_->cuts())
    cut.victim->trim(cut.keep, &cut == &trimming_->cuts().back() ? fallback_.get() : nullptr);
  sequences_.totals().counts.trimmed_blocks += trimming_->trimmed();
}

void AllocationPlan::allocate() noexcept {
  for (std::uint32_t group = 0; group < pool_.lanes().groups(); ++group) {
    next_[group] = blocks_.size();
    blocks_.extend(demand_[group]);
  }
  if (blocks_.size() > 0 && pool_.options().domains == 1) pool_.allocate(demand_, blocks_.data());
}

void AllocationPlan::free_rest() noexcept {
  if (pool_.options().domains > 1) return;
  for (std::uint32_t group = 0, end = 0; group < pool_.lanes().groups(); ++group) {
    end += static_cast<std::uint32_t>(demand_[group]);
    pool_.arena().free(blocks_.view().first(end).subspan(next_[group]), group);
  }
}

std::uint32_t AllocationPlan::reclaim(std::uint32_t units) {
  trimming_ = std::make_unique<TrimPlan>(pool_, Budget(pool_.lanes(), 0));
  trimming_->budget().need_units(units);
  plan_trimming();
  const std::uint32_t before = pool_.available();
  trim();
  return pool_.available() - before;
}

std::uint64_t reserve(BlockPool& pool, AllocationPlan& plan, Sequence& seq, std::uint32_t length) {
  seq.check_not_fixed("reserve for");
  pool.capacity().check_fits(length, "sequence");
  plan.involve(seq);
  const std::uint32_t blocks = pool.blocks_for(length);
  std::uint32_t full = 0;  // lanes; those come first
  for (; full < pool.lanes().size() && pool.lanes()[full].is_full(); ++full)
    plan.need(seq, full, blocks);
  if (const std::uint64_t missing = plan.prepare()) return missing;

  plan.apply();
  for (std::uint32_t lane = 0; lane < full; ++lane) plan.assign(seq, lane, blocks);
  if (full > 0) seq.reserve(blocks);
  return 0;
}

std::uint64_t begin_import(BlockPool& pool, AllocationPlan& plan, Sequence& seq,
                           std::uint32_t tokens) {
  if (!seq.is_idle() || seq.is_importing() || !seq.tokens().is_ordinary_from(0) ||
      seq.tokens().gaps) {
    fail(ErrorKind::kState, "only a prompt that has just been admitted can import KV");
  }
  if (tokens <= seq.computed() || tokens > seq.tokens().size()) {
    fail(ErrorKind::kArgument, "tokens is ", tokens, " but must be above the ", seq.computed(),
         " that are computed, and at most the sequence's ", seq.tokens().size());
  }
  plan.involve(seq);
  const Lanes& lanes = pool.lanes();
  for (std::uint32_t lane = 0; lane < lanes.size(); ++lane)
    plan.need(lanes[lane].group, seq.prepare_import(lane, tokens));
  if (const std::uint64_t missing = plan.prepare()) return missing;

  plan.apply();
  seq.begin_import(tokens);
  for (std::uint32_t lane = 0; lane < lanes.size(); ++lane)
    plan.assign(seq, lane, pool.blocks_for(tokens));
  return 0;
}

}  // namespace kvcore

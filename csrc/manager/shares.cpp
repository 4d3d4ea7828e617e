#include "manager/shares.hpp"

#include <algorithm>
#include <memory>
#include <tuple>

namespace kvcore {

std::uint32_t share(Step& step, Sequence& seq) {
  const auto [blocks, leader] = seq.find_leader(step.rows);
  if (blocks == 0) return 0;
  if (!step.followers) step.followers = std::make_unique<Step>();
  std::vector<Row>& rows = step.followers->rows;
  reserve_more(rows, 1);
  reserve_more(step.shares, 1);
  const std::uint32_t had = seq.computed();
  const std::uint32_t tokens = seq.follow(*leader->seq, blocks);

  const auto index = static_cast<std::uint32_t>(rows.size());
  rows.push_back({.seq = &seq, .end = tokens});
  step.shares.push_back(
      {.leader = static_cast<std::uint32_t>(leader - step.rows.data()), .index = index});
  seq.link({.step = step.followers.get(), .index = index}, tokens);
  return tokens - had;
}

// A leader that is itself a follower has the older share, so one pass decides them all.
std::vector<Sequence::Rollback> prepare_losses(Step& step, bool is_aborted) {
  std::vector<Sequence::Rollback> losses;
  for (Share& each : step.shares) {
    const Row& follower = step.followers->rows[each.index];
    const Row& leader = step.rows[each.leader];
    each.is_lost = !follower.voided && (is_aborted || leader.voided || is_lost(step, leader));
    if (each.is_lost) losses.push_back(follower.seq->prepare_rollback(0, 0));
  }
  return losses;
}

bool is_lost(const Step& step, const Row& row) noexcept {
  for (RowRef at = row.older; at.step != nullptr; at = at.get()->older) {
    if (at.step == step.followers.get()) return step.shares[at.index].is_lost;
  }
  return false;
}

// A leader publishes the shortest of its shares first, so that a run ends where each hold does.
void settle_shares(Step& step) noexcept {
  std::ranges::sort(step.shares, {}, [&](const Share& each) {
    return std::tuple(each.leader, step.followers->rows[each.index].end, each.index);
  });
  for (const Share& each : step.shares) {
    const Row& row = step.followers->rows[each.index];
    if (row.seq == nullptr) continue;
    row.seq->unlink(*step.followers, row);
    if (row.voided) continue;
    row.seq->claim(*step.rows[each.leader].seq);
    row.seq->complete(row);
  }
}

void clear_shares(Step& step) noexcept {
  for (const Row& row : step.followers->rows) {
    if (row.seq != nullptr) row.seq->slide();
  }
  step.followers->rows.clear();
  step.followers->owns.truncate(0);
  step.shares.clear();
}

}  // namespace kvcore

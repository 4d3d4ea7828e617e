#include "index/run_observer.hpp"

#include <new>

#include "containers/fail.hpp"
#include "index/fingerprint.hpp"

namespace kvcore {
namespace {

constexpr std::size_t kMostEvents = 1U << 20U;

}  // namespace

RunObserver::RunObserver(Pool<Run>& runs, Pool<Extent>& extents, const TreeOptions& options)
    : runs_(runs),
      block_size_(options.block_size),
      quotas_(extents, options.capacities, options.quota, options.quotas),
      announcer_(runs, options),
      policy_(make_policy(runs, options)),
      learner_(policy_ && policy_->learns() ? policy_.get() : nullptr),
      has_journal_(options.scored),
      has_ids_(has_journal_ || learner_ != nullptr || announcer_.is_on()),
      is_on_(has_ids_ || quotas_.are_set()) {}

void RunObserver::add(Run& run, std::uint32_t clock) {
  run.notes = std::make_unique<Notes>();
  Notes& notes = *run.notes;
  notes.inserted = clock;
  announcer_.prepare(notes);
  if (has_ids_) {
    const Sum first = sum_before(run) + sum_in(run, run.begin, run.begin + 1);
    notes.id = id_of(first);
    notes.sum = first + sum_in(run, run.begin + 1, run.end);
  }
  if (announcer_.is_on() && run.parent == kRoot) {
    const auto [salt, adapter] = owner_of(run.mark_text());
    const std::string_view both = run.mark_text().substr(0, salt.size() + adapter.size());
    if (!both.empty()) notes.owner = std::make_shared<const std::string>(both);
  }
  if (run.parent != kRoot) {
    notes.owner = runs_[run.parent].notes->owner;
    notes.tenant = runs_[run.parent].notes->tenant;
    if (notes.tenant != nullptr) ++notes.tenant->runs;
  } else if (quotas_.are_set() && !run.is_fragment()) {
    notes.tenant = quotas_.join(run.mark_text());
  }
}

void RunObserver::split(const Run& head, const Run& tail) noexcept {
  if (head.notes->tenant != nullptr) ++head.notes->tenant->runs;
  if (!has_ids_) return;
  head.notes->sum = head.length() < tail.length()
                        ? sum_before(head) + sum_in(head, head.begin, head.end)
                        : tail.notes->sum - sum_in(tail, tail.begin, tail.end);
  tail.notes->id = id_of(head.notes->sum + sum_in(tail, tail.begin, tail.begin + 1));
}

void RunObserver::lengthen(const Run& run, std::uint32_t from) noexcept {
  if (has_ids_) run.notes->sum += sum_in(run, from, run.end);
}

void RunObserver::move_border(const Run& head, const Run& tail, std::uint32_t from) noexcept {
  if (!has_ids_) return;
  lengthen(head, from);
  tail.notes->id = id_of(head.notes->sum + sum_in(tail, tail.begin, tail.begin + 1));
}

void RunObserver::remove(const Run& run) noexcept {
  if (run.notes->tenant != nullptr) quotas_.leave(*run.notes->tenant);
}

void RunObserver::write(const RunEvent& event) noexcept {
  try {
    if (has_journal_ && journal_.size() < kMostEvents) journal_.push_back(event);
  } catch (const std::bad_alloc&) {
    return;  // a policy may miss an event
  }
}

void RunObserver::record(RunEvent::Type type, const Run& run, std::uint32_t tier) noexcept {
  write({type, run.notes->id, run.length(), run.begin, run.hits, tier});
}

void RunObserver::evict(const Run& run, std::uint32_t from, std::uint32_t tier,
                        bool is_leading) noexcept {
  if (!has_ids_ || run.is_fragment()) return;
  Notes& notes = *run.notes;
  const bool is_whole = from == run.begin;
  const Sum before = from - run.begin < run.end - from
                         ? sum_before(run) + (is_whole ? Sum() : sum_in(run, run.begin, from))
                         : notes.sum - sum_in(run, from, run.end);
  const std::uint64_t id = is_whole ? notes.id : id_of(before + sum_in(run, from, from + 1));
  if (is_leading) write({RunEvent::Type::kEvicted, id, run.end - from, from, run.hits, tier});
  if (learner_ != nullptr && run.extent == run.last_extent) learner_->evict(run, from, before, id);
  if (!is_whole) notes.sum = before;
}

void RunObserver::check(RunId id) const {
  if (!has_ids_) return;
  const Run& run = runs_[id];
  audit(run.notes->id == id_of(sum_before(run) + sum_in(run, run.begin, run.begin + 1)) &&
            run.notes->sum == sum_before(run) + sum_in(run, run.begin, run.end),
        "run ", id, " has a stale id");
}

}  // namespace kvcore

// The manager's lock, and what must happen outside it.
#include "kvcore/manager.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <mutex>
#include <variant>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {
namespace {

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool expires(const Retention& retention) noexcept {
  return retention.decode.duration != kForever ||
         std::ranges::any_of(retention.ranges,
                             [](const auto& range) { return range.claim.duration != kForever; });
}

}  // namespace

struct BlockManager::State {
  using Discarded = std::variant<SequenceId, StepId, TransferId>;

  explicit State(const ManagerOptions& options) : core(options) {}

  void discard(Discarded id) noexcept {
    try {
      const std::scoped_lock lock(discarded_mutex);
      discarded.push_back(id);
      has_discarded.store(true, std::memory_order_release);
    } catch (const std::exception&) {
      return;  // there is room for every live handle, so only stale ones can bring this about
    }
  }

  // Gives out a sequence or a step. Destructors run when memory has run out, so the room to discard
  // a handle is set aside before it exists.
  template <class Make>
  auto issue(Make make) {
    expect_handles(1);
    const auto id = make();
    ++handles;
    return id;
  }
  void expect_handles(std::size_t more) {
    if (handles + more <= discard_room) [[likely]]
      return;
    const std::scoped_lock lock(discarded_mutex);
    discarded.reserve(2 * (handles + more));
    discard_room = 2 * (handles + more);
  }

  // Releases them in order. If one runs out of memory, those before it are stale by the next try.
  void release_discarded() {
    const std::scoped_lock lock(discarded_mutex);
    for (const Discarded& entry : discarded) {
      std::visit(
          [this](auto id) {
            if (!core.contains(id)) return;
            core.release(id);
            --handles;
          },
          entry);
    }
    discarded.clear();
    has_discarded.store(false, std::memory_order_relaxed);
  }

  [[nodiscard, gnu::noinline]] double read_clock() const {
    const double now = core.options().clock ? core.options().clock() : steady_seconds();
    if (!std::isfinite(now))
      fail(ErrorKind::kArgument, "the clock gave ", now, ", which is no time");
    return now;
  }

  std::mutex mutex;
  Core core;
  std::size_t handles = 0;  // sequences, steps and transfers that callers have
  std::size_t discard_room = 0;
  std::atomic<bool> is_timed = false;
  std::atomic<bool> is_consulting = false;
  std::atomic<bool> has_discarded = false;
  std::mutex discarded_mutex;
  std::vector<Discarded> discarded;
};

// The only way to the core.
class BlockManager::Locked {
 public:
  explicit Locked(const BlockManager& manager)
      : state_(*manager.state_),
        is_timed_(state_.is_timed.load(std::memory_order_relaxed)),
        now_(is_timed_ ? state_.read_clock() : 0),
        lock_(state_.mutex) {
    if (is_timed_) state_.core.advance(now_);
    if (state_.has_discarded.load(std::memory_order_acquire)) state_.release_discarded();
  }
  Core* operator->() const noexcept { return &state_.core; }

 private:
  State& state_;
  bool is_timed_;
  double now_;
  std::scoped_lock<std::mutex> lock_;
};

BlockManager::BlockManager(const ManagerOptions& options)
    : state_(std::make_unique<State>(options)) {}
BlockManager::~BlockManager() = default;

// Before a call that may evict. `demand` is given the core, and says about how many blocks of
// `tier` the call takes.
template <class Demand>
void BlockManager::consult(Demand demand, std::uint32_t tier) {
  Scorer* const scorer = options().scorer.get();
  if (scorer == nullptr || state_->is_consulting.exchange(true)) return;
  const auto end = [](State* state) { state->is_consulting = false; };
  const std::unique_ptr<State, decltype(end)> at_exit(state_.get());
  const Core::Round round = [&] {
    const Locked core(*this);
    return core->begin_round(demand(core), tier);
  }();
  if (!round.events.empty()) scorer->observe(round.events);
  for (const std::vector<RunInfo>& runs : round.tiers) {
    if (runs.empty()) continue;
    const std::vector<double> scores = scorer->score(runs);
    Locked(*this)->end_round(runs, scores);
  }
}

SequenceId BlockManager::admit(Tokens tokens, const AdmitOptions& options) {
  if (options.retention && expires(*options.retention)) state_->is_timed = true;
  const Locked core(*this);
  return state_->issue([&] { return core->admit(tokens, options); });
}

Match BlockManager::lookup(Tokens tokens, const AdmitOptions& options) {
  return Locked(*this)->lookup(tokens, options);
}

SequenceId BlockManager::compose(std::span<const Part> parts, const AdmitOptions& options,
                                 std::uint32_t recompute) {
  if (options.retention && expires(*options.retention)) state_->is_timed = true;
  const Locked core(*this);
  return state_->issue([&] { return core->compose(parts, options, recompute); });
}

SequenceId BlockManager::fork(SequenceId seq) {
  const Locked core(*this);
  return state_->issue([&] { return core->fork(core->at(seq)); });
}

void BlockManager::append(SequenceId seq, Tokens tokens, std::span<const Media> media) {
  const Locked core(*this);
  core->append(core->at(seq), tokens, media);
}

void BlockManager::truncate(SequenceId seq, std::uint32_t length) {
  const Locked core(*this);
  core->truncate(core->at(seq), length);
}

std::uint32_t BlockManager::resume(SequenceId seq) {
  const Locked core(*this);
  return core->resume(core->at(seq));
}

void BlockManager::release(SequenceId seq) {
  const Locked core(*this);
  core->release(seq);
  --state_->handles;
}

Progress BlockManager::progress(SequenceId seq) {
  const Locked core(*this);
  const Sequence& found = core->at(seq);
  const std::uint32_t length = found.tokens.size();
  return {.length = length,
          .computed = found.computed,
          .scheduled = found.scheduled,
          .loading = found.loading,
          .pending = length - std::min(length, found.frontier() + found.loading),
          .pruned = found.gaps ? found.gaps->dropped : 0,
          .lossy = found.loss.begin != kNone};
}

Origin BlockManager::origin(SequenceId seq) {
  const Locked core(*this);
  return core->origin(core->at(seq));
}

std::vector<Token> BlockManager::tokens(SequenceId seq) {
  const Locked core(*this);
  const Tokens tokens = core->at(seq).tokens.view();
  return {tokens.begin(), tokens.end()};
}

std::vector<std::int64_t> BlockManager::positions(SequenceId seq) {
  const Locked core(*this);
  const Sequence& found = core->at(seq);
  std::vector<std::int64_t> positions(found.tokens.size());
  for (std::uint32_t i = 0; i < positions.size(); ++i) positions[i] = found.position_of(i);
  return positions;
}

std::vector<Splice> BlockManager::splices(SequenceId seq) {
  const Locked core(*this);
  std::vector<Splice> splices;
  if (const auto& inserts = core->at(seq).inserts) {
    for (const Insert& insert : *inserts) splices.push_back(insert.slots);
  }
  return splices;
}

Pruned BlockManager::prune(SequenceId seq, std::span<const std::int32_t> keep, bool renumber,
                           SequenceIds victims) {
  consult([&](const Locked&) { return keep.size() / options().block_size; });
  const Locked core(*this);
  return core->prune(core->at(seq), keep, renumber, victims);
}

std::vector<BlockId> BlockManager::block_table(SequenceId seq, std::uint32_t group) {
  const Locked core(*this);
  return core->block_table(core->at(seq), group);
}

std::uint64_t BlockManager::footprint(std::uint32_t length, std::uint32_t count) {
  return Locked(*this)->footprint(length, count);
}

std::uint64_t BlockManager::reserve(SequenceId seq, std::uint32_t length, SequenceIds victims) {
  consult([&](const Locked& core) { return core->shortfall(core->at(seq), length); });
  const Locked core(*this);
  return core->reserve(core->at(seq), length, victims);
}

std::uint32_t BlockManager::reclaim(std::uint32_t blocks, SequenceIds victims) {
  return Locked(*this)->reclaim(blocks, victims);
}

StepId BlockManager::step() {
  const Locked core(*this);
  return state_->issue([&] { return core->step(); });
}

std::uint64_t BlockManager::add(StepId step, SequenceIds seqs, std::span<const std::int32_t> counts,
                                SequenceIds victims, SequenceIds sources) {
  consult([&](const Locked& core) {
    std::uint64_t blocks = 0;
    for (std::size_t i = 0; i < seqs.size() && !counts.empty(); ++i) {
      const Sequence& seq = core->at(seqs[i]);
      const auto count = static_cast<std::uint64_t>(std::max(counts[i % counts.size()], 0));
      blocks += core->shortfall(seq, seq.frontier() + count);
    }
    return blocks;
  });
  const Locked core(*this);
  return core->add(core->at(step), seqs, counts, victims, sources);
}

StepShape BlockManager::shape(StepId step, View view) {
  const Locked core(*this);
  return core->shape(core->at(step), view);
}

void BlockManager::write_tables(StepId step, const TableBuffers& buffers) {
  const Locked core(*this);
  core->write_tables(core->at(step), buffers);
}

void BlockManager::commit(StepId step, const Sampled& sampled) {
  const Locked core(*this);
  core->commit(core->at(step), sampled);
}

void BlockManager::abort(StepId step) {
  const Locked core(*this);
  core->abort(core->at(step));
}

std::uint64_t BlockManager::load(SequenceId seq, std::uint32_t limit, SequenceIds victims) {
  consult([&](const Locked& core) {
    const Sequence& found = core->at(seq);
    return options().tiers.empty() ? 0
                                   : core->shortfall(found, std::min(found.tokens.size(), limit));
  });
  const Locked core(*this);
  return core->load(core->at(seq), limit, victims);
}

std::vector<std::uint64_t> BlockManager::loaded(SequenceId seq) {
  const Locked core(*this);
  const Away* away = core->at(seq).away.get();
  std::vector<std::uint64_t> tokens = away != nullptr ? away->loaded : std::vector<std::uint64_t>();
  tokens.resize(options().tiers.size() + 1);
  return tokens;
}

std::vector<Transfer> BlockManager::transfers() {
  const Locked core(*this);
  state_->expect_handles(core->stats().transfers);
  std::vector<Transfer> ready = core->transfers();
  state_->handles += ready.size();
  return ready;
}

// Workers ask this, so it leaves the clock and the discarded handles to the engine's calls.
bool BlockManager::is_current(TransferId transfer) {
  const std::scoped_lock lock(state_->mutex);
  return state_->core.is_current(transfer);
}

std::uint32_t BlockManager::blocking() { return Locked(*this)->blocking(); }

void BlockManager::finish(TransferId transfer, std::uint32_t arrived) {
  const Locked core(*this);
  core->finish(transfer, arrived);
  --state_->handles;
}

std::vector<RunInfo> BlockManager::runs(std::uint32_t tier, std::uint64_t blocks, bool with_held) {
  return Locked(*this)->runs(tier, blocks, with_held);
}

std::vector<RunInfo> BlockManager::runs(SequenceId seq) {
  const Locked core(*this);
  return core->runs(core->at(seq));
}

std::uint64_t BlockManager::demote(std::span<const RunHandle> runs, std::uint32_t tier,
                                   std::uint32_t codec) {
  consult([&](const Locked& core) { return core->units_of(runs, false); }, tier);
  return Locked(*this)->move(runs, {.kind = TransferKind::kDemote, .tier = tier, .codec = codec});
}

std::uint64_t BlockManager::promote(std::span<const RunHandle> runs, std::uint32_t tier,
                                    std::uint32_t domain) {
  consult([&](const Locked& core) { return core->units_of(runs, true); }, tier);
  return Locked(*this)->move(runs,
                             {.kind = TransferKind::kPromote, .tier = tier, .domain = domain});
}

std::uint64_t BlockManager::replicate(std::span<const RunHandle> runs, std::uint32_t domain) {
  consult([&](const Locked& core) { return core->units_of(runs, false); });
  return Locked(*this)->move(runs, {.kind = TransferKind::kReplicate, .domain = domain});
}

std::uint64_t BlockManager::prefetch(Tokens tokens, const AdmitOptions& options,
                                     std::uint32_t tier) {
  consult([&](const Locked& core) { return core->footprint(tokens.size(), 1); }, tier);
  return Locked(*this)->prefetch(tokens, options, tier);
}

Location BlockManager::restore(std::uint32_t tier, std::uint32_t codec, Fidelity fidelity,
                               const Prefix& prefix, std::uint32_t start, std::uint32_t group,
                               bool evict) {
  if (evict) {
    consult([&](const Locked& core) { return core->footprint(prefix.tokens.size(), 1); }, tier);
  }
  return Locked(*this)->restore(tier, codec, fidelity, prefix, start, group, evict);
}

Prefix BlockManager::prefix(Tokens tokens, const AdmitOptions& options) {
  return Locked(*this)->prefix(tokens, options);
}

void BlockManager::clear(std::uint32_t tier) { Locked(*this)->clear(tier); }
std::vector<CacheEvent> BlockManager::events() { return Locked(*this)->announcer().drain(); }
std::vector<CacheEvent> BlockManager::snapshot() { return Locked(*this)->announcer().snapshot(); }

Pinned BlockManager::pin(Tokens tokens, const AdmitOptions& options, double ttl) {
  if (ttl != kForever) state_->is_timed = true;
  return Locked(*this)->pin(tokens, options, ttl);
}

bool BlockManager::unpin(PinId pin) { return Locked(*this)->unpin(pin); }

std::uint64_t BlockManager::drop(const Label& salt, const Label& adapter) {
  const Marks marks({.salt = salt, .adapter = adapter}, 0, 1);
  if (marks.at(0).empty()) {
    fail(ErrorKind::kArgument, "name a prefix, a salt or an adapter to drop; reset() drops all");
  }
  return drop(Prefix{.marks = {{0, std::string(marks.at(0))}}});
}

std::uint64_t BlockManager::drop(Tokens tokens, const AdmitOptions& options) {
  const Prefix dropped = prefix(tokens, options);
  if (dropped.tokens.empty()) {
    fail(ErrorKind::kArgument, "a prefix of ", tokens.size(), " tokens has no whole block of ",
         this->options().block_size, " to tell it by");
  }
  return drop(dropped);
}

std::uint64_t BlockManager::drop(const Prefix& dropped) {
  const auto [blocks, head] = Locked(*this)->drop(dropped);
  if (options().on_drop) options().on_drop(dropped, head);
  return blocks;
}

void BlockManager::reset() {
  Locked(*this)->reset();
  if (options().on_drop) options().on_drop({}, 0);
}

std::vector<BlockCopy> BlockManager::resize(std::uint32_t num_blocks, SequenceIds victims) {
  consult([&](const Locked& core) {
    const std::uint64_t capacity = core->stats().capacity;
    return capacity - std::min<std::uint64_t>(capacity, num_blocks);
  });
  return Locked(*this)->resize(num_blocks, victims);
}

AllStats BlockManager::all_stats() {
  const Locked core(*this);
  return {core->stats(), core->tier_stats(), core->group_stats()};
}

std::vector<std::vector<BlockCopy>> BlockManager::compact() { return Locked(*this)->compact(); }
std::vector<GroupStats> BlockManager::group_stats() { return Locked(*this)->group_stats(); }
std::vector<std::string> BlockManager::kinds() { return Locked(*this)->kinds(); }
std::vector<TierStats> BlockManager::tier_stats() { return Locked(*this)->tier_stats(); }
void BlockManager::discard(TransferId transfer) noexcept { state_->discard(transfer); }
void BlockManager::discard(SequenceId seq) noexcept { state_->discard(seq); }
void BlockManager::discard(StepId step) noexcept { state_->discard(step); }
std::uint32_t BlockManager::available() { return Locked(*this)->available(); }
Stats BlockManager::stats() { return Locked(*this)->stats(); }
const ManagerOptions& BlockManager::options() const noexcept { return state_->core.options(); }
void BlockManager::check() { Locked(*this)->check(); }

}  // namespace kvcore

// A sequence whose block ids are fixed, because the engine has a table of its own for it.
#include "containers/fail.hpp"
#include "manager/sequence.hpp"

namespace kvcore {
namespace {

// Null if the pool has nowhere to copy a block to.
EarlyBlocks* prepared_early_blocks(BlockPool& pool) {
  if (!pool.has_tiers() && pool.options().domains <= 1) return nullptr;
  EarlyBlocks& early = pool.migration().early_blocks();
  early.prepare(pool.capacity().num_blocks());
  return &early;
}

}  // namespace

void Sequence::check_not_fixed(const char* call) const {
  if (!is_fixed()) return;
  fail(ErrorKind::kState, "cannot ", call,
       " a sequence whose table the engine keeps; use allocate, publish, slide and roll_back");
}

void Sequence::check_is_fixed() const {
  if (is_fixed()) return;
  fail(ErrorKind::kState,
       "the engine does not keep this sequence's table; call allocate first, or use steps");
}

void Sequence::check_can_fix() const {
  if (ids_ == Ids::kStuck) {
    fail(ErrorKind::kState, "the sequence could not be rolled back in place; release it");
  }
  if (is_fixed()) return;
  const auto refuse = [](const char* why) {
    fail(ErrorKind::kState, "the engine cannot keep the table of a sequence ", why);
  };
  if (pool_->options().partial_hits)
    refuse("whose manager has partial_hits, which need copies; use steps");
  if (pool_->options().history < kMaxCount) refuse("whose manager has a history; use steps");
  if (tokens_.gaps || tokens_.inserts || tokens_.marks.is_segment())
    refuse("that is pruned, composed or a segment; use steps");
  if (in_step()) refuse("that is in an open step; commit or abort first");
  if (loading_ > 0) refuse("that is loading; finish its transfers first");
  const std::uint32_t last = computed_ / block_size();
  for (std::uint32_t lane = 0; computed_ % block_size() != 0 && lane < lanes().with_tokens();
       ++lane) {
    if (lanes()[lane].covers(last) && tables_[lane].is_shared(*pool_, last))
      refuse("that shares its unfinished block; compute a token of it in a step first");
  }
}

void Sequence::fix() noexcept {
  if (is_fixed()) return;
  ids_ = Ids::kFixed;
  begin_computing(computed_);
  owns_frontier_ = false;
  reserved_ = 0;
  state_tokens_ = computed_;
  drop_fragment();
}

std::uint32_t Sequence::window_start(std::uint32_t lane, std::uint32_t tokens) const noexcept {
  const Lane& own = lanes()[lane];
  if (!own.is_window()) return own.begin;
  if (own.chunk > 0) return tokens / block_size() / own.chunk * own.chunk;
  const std::uint32_t back = pool_->options().groups[own.group].window - 1;
  return std::max(own.begin, (tokens - std::min(tokens, back)) / block_size());
}

bool Sequence::has_windows_for(std::uint32_t tokens) const noexcept {
  for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane) {
    if (window_start(lane, tokens) < tables_[lane].base()) return false;
  }
  return true;
}

void Sequence::publish(std::uint32_t computed, Tokens sampled) {
  check_is_fixed();
  check_can_fix();
  const std::size_t length = tokens_.size() + sampled.size();
  if (length > kMaxLength) pool_->capacity().refuse_length(length, "sequence");
  if (computed < computed_ || computed > length) {
    fail(ErrorKind::kArgument, "computed is ", computed, " but must be from the ", computed_,
         " that are published to the sequence's ", length, " tokens");
  }
  for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane) {
    if (tables_[lane].end() >= lanes()[lane].last(pool_->blocks_for(computed))) continue;
    fail(ErrorKind::kArgument, "computed is ", computed, " but the sequence has slots for only ",
         tables_[lane].end() * block_size(), " tokens; allocate first");
  }
  copy_tokens(sampled, nullptr);
  prepare_tokens(length);
  EarlyBlocks* const early = prepared_early_blocks(*pool_);

  for (std::uint32_t lane = 0; early != nullptr && lane < lanes().with_tokens(); ++lane) {
    const BlockTable& table = tables_[lane];
    const std::uint32_t end = std::min(table.end(), computed / block_size());
    if (table.hold().end < end) early->add(table.group(), table.range(table.hold().end, end));
  }
  tokens_.ids.append(sampled);
  computed_ = computed;
  publish_blocks(pool_->whole_blocks(computed_));
}

void Sequence::publish_state(std::uint32_t entry, std::uint32_t tokens) {
  check_is_fixed();
  check_can_fix();
  const std::uint32_t index = own_states_.index_of(entry);
  if (tokens == 0 || tokens % block_size() != 0 || tokens > keyed()) {
    fail(ErrorKind::kArgument, "tokens is ", tokens, " but must be a positive multiple of ",
         block_size(), ", and at most the ", keyed(), " that are published",
         keyed() < computed_ ? " and have the key_lookahead after them" : "");
  }
  const std::uint32_t blocks = tokens / block_size();
  const std::uint32_t first = lanes().with_tokens();
  for (std::uint32_t lane = first; lane < lanes().size(); ++lane) prepare_table(lane, 1);
  EarlyBlocks* const early = prepared_early_blocks(*pool_);

  release_state();
  for (std::uint32_t lane = first; lane < lanes().size(); ++lane) {
    const Blocks block = own_states_.tables()[lane - first].range(index, index + 1);
    pool_->arena().retain(block, lanes()[lane].group);
    tables_[lane].restart(blocks - 1);
    tables_[lane].extend(block);
    if (early != nullptr) early->add(lanes()[lane].group, block);
  }
  own_states_.free(*pool_, index);
  state_entry_ = entry;
  state_tokens_ = tokens;
  for (std::uint32_t lane = first; lane < lanes().size(); ++lane) {
    if (is_current() && blocks <= publish_limit_) publish_lane(lane, blocks);
  }
}

void Sequence::free_state(std::uint32_t entry) {
  check_is_fixed();
  const bool has_state = lanes().have_states() && !tables_[lanes().size() - 1].ids().empty();
  if (has_state && entry == state_entry_) return release_state();
  own_states_.free(*pool_, own_states_.index_of(entry));
}

void Sequence::release_state() noexcept {
  for (std::uint32_t lane = lanes().with_tokens(); lane < lanes().size(); ++lane) {
    tables_[lane].release(*pool_);
    tables_[lane].restart(0);
  }
}

void Sequence::slide_to(std::uint32_t tokens) {
  check_can_fix();
  if (tokens > kMaxLength) pool_->capacity().refuse_length(tokens, "sequence");
  const auto base = [&](std::uint32_t lane) { return window_start(lane, tokens); };
  if (tables_.slide_within_run(pool_->tree(), base)) return fix();
  for (std::uint32_t lane = 0; lane < lanes().size(); ++lane)
    tables_[lane].split(pool_->tree(), window_start(lane, tokens));

  fix();
  for (std::uint32_t lane = 0; lane < lanes().size(); ++lane)
    tables_[lane].slide(*pool_, window_start(lane, tokens));
}

void Sequence::roll_back_in_place(std::uint32_t computed, std::uint32_t length) noexcept {
  if (computed < state_tokens_) release_state();
  for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane)
    tables_[lane].withdraw(pool_->tree(), computed / block_size());
  loss_.cut(pool_->blocks_for(computed));
  computed_ = computed;
  if (length < tokens_.size()) cut_tokens(length);
}

void Sequence::get_stuck() noexcept {
  ids_ = Ids::kStuck;
  disown();
}

}  // namespace kvcore

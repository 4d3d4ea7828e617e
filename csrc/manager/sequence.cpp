// A sequence's life outside steps.
#include "manager/sequence.hpp"

#include <new>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

constexpr std::uint32_t kAnswerRoom = 1024;  // tokens

// What is left of the inserts after a truncation to `length` tokens.
std::shared_ptr<const std::vector<Insert>> inserts_within(const TokenList& tokens,
                                                          std::uint32_t length) {
  const auto& inserts = tokens.inserts;
  if (!inserts || inserts->empty() || inserts->back().slots.end < length) return inserts;
  const auto gone =
      std::ranges::find_if(*inserts, [=](const Insert& it) { return it.slots.end >= length; });
  if (gone->slots.begin < length) {
    fail(ErrorKind::kArgument, "length is ", length, ", but slots ", gone->slots.begin, " to ",
         gone->slots.end, " are copied from a segment, and the last token must be computed");
  }
  return std::make_shared<const std::vector<Insert>>(inserts->begin(), gone);
}

// The same for the gaps. What comes next follows the last token that is left.
std::shared_ptr<const Gaps> gaps_within(const TokenList& tokens, std::uint32_t length) {
  if (!tokens.gaps || length > tokens.gaps->positions.size()) return tokens.gaps;
  Gaps gaps = *tokens.gaps;
  gaps.positions.resize(length);
  gaps.next = gaps.positions.back() + 1;
  if (tokens.inserts) gaps.dropped = static_cast<std::uint64_t>(gaps.next) - length;
  return std::make_shared<const Gaps>(std::move(gaps));
}

}  // namespace

Sequence::Sequence(BlockPool& pool, Totals& totals, TokenList&& tokens, const AdmitOptions& options,
                   std::uint32_t exact)
    : tables_(pool.lanes(), pool.blocks_for(tokens.size()) + pool.blocks_for(kAnswerRoom)),
      tokens_(std::move(tokens)),
      pool_(&pool),
      totals_(&totals),
      publish_limit_(options.store ? kMaxCount : 0),
      max_hit_(options.max_hit),
      hit_limit_(exact),
      want_(pool.want_of(options)) {
  if (options.store && exact < kMaxCount) publish_limit_ = exact / block_size();
  if (!lanes().are_plain())
    publish_limit_ = std::min(publish_limit_, pool.options().history / block_size());
}

Progress Sequence::progress() const noexcept {
  return {.length = tokens_.size(),
          .computed = computed_,
          .scheduled = scheduled_ - (overlap_ == Overlap::kYes ? loading_ : 0),
          .loading = has_lost_load() ? 0 : loading_,
          .pending = tokens_.size() - std::min(tokens_.size(), reach()),
          .pruned = tokens_.dropped(),
          .lossy = loss_.is_any()};
}

Origin Sequence::origin() const {
  const Marks& marks = tokens_.marks;
  const std::uint32_t end = pool_->blocks_for(tokens_.size());
  Origin origin{
      .store = publish_limit_ >= end, .current = is_current(), .segment = marks.is_segment()};
  for (std::uint32_t at = 0; at < end; at = marks.next_after(at, end))
    decode(marks.at(at), origin.scope);
  return origin;
}

// A window's table does not say where it begins, so it must end with the slots: no spare block.
std::vector<BlockId> Sequence::block_table(std::uint32_t group) const {
  const std::uint32_t used = pool_->blocks_for(reach());
  std::vector<BlockId> blocks;
  // The lane of the sinks comes after that of their window.
  for (std::uint32_t number = lanes().size(); number-- > 0;) {
    const Lane& lane = lanes()[number];
    const BlockTable& table = tables_[number];
    if (lane.group != group) continue;
    const Blocks ids = lane.is_full() || lane.is_state() || is_fixed()
                           ? table.ids()
                           : table.range(table.base(), lane.last(used));
    blocks.insert(blocks.end(), ids.begin(), ids.end());
  }
  return blocks;
}

Tree::Found Sequence::find_hit(const Want& want, std::uint32_t limit) const noexcept {
  return pool_->find_hit(tokens_.key(), tokens_.size(), std::min(most_to_hit(), limit), want);
}

void Sequence::check_not_segment(const char* call) const {
  if (!tokens_.marks.is_segment()) return;
  fail(ErrorKind::kState, "cannot ", call, " a segment, whose tokens are its key; admit another");
}

// A sequence that grows at all is likely to go on, so it gets room for an answer.
void Sequence::prepare_tokens(std::size_t length) {
  if (tokens_.ids.has_room(length)) return;
  const std::size_t most = pool_->capacity().max_length();
  tokens_.ids.reserve(std::max(length, std::min(length + kAnswerRoom, most)));
  tables_.for_each(
      [&](const BlockTable& each) { pool_->tree().let_go_of_old_tokens(each.hold()); });
}

void Sequence::start(const Tree::Found& hit, Wishes&& wishes, bool is_counted) noexcept {
  tables_.acquire(pool_->tree(), hit, 0);
  note_fidelity(0);
  computed_ = pool_->tree().tokens_of(hit);
  epoch_ = pool_->tree().epoch();
  stamp_ = pool_->new_stamp();
  wishes_ = std::move(wishes);
  if (lanes().local_groups() != 0) {
    landmarks_.note_turn(*pool_, 0, tokens_);
    landmarks_.note_dearest(*pool_, wishes_.dearest_end);
    note_hit(hit);
  }
  totals_->has_gaps |= tokens_.gaps != nullptr;
  if (!is_counted) return hits_.stop();
  ++totals_->counts.admitted;
  totals_->counts.prompt_tokens += tokens_.size();
  totals_->by_tier[kDevice].all += computed_;
  hits_.follow(*totals_, computed_);
}

Sequence Sequence::fork() {
  check_not_fixed("fork");
  if (in_step()) {
    fail(ErrorKind::kState,
         "cannot fork a sequence that is in an open step; commit or abort first");
  }
  // What follows will differ, so neither may keep KV that depends on it.
  const std::uint32_t hoped = keyed();
  const Rollback fall =
      hoped < computed_ ? prepare_rollback(hoped, computed_) : Rollback{.computed = computed_};
  const std::uint32_t blocks = pool_->blocks_for(fall.computed);
  const std::uint32_t used = blocks == 0 ? 0 : lanes().size();  // it may be loading a later window
  Sequence child;
  child.pool_ = pool_;
  child.totals_ = totals_;
  child.tokens_ = {.gaps = tokens_.gaps, .inserts = tokens_.inserts, .marks = tokens_.marks};
  child.prepare_tokens(tokens_.size());
  child.tokens_.ids.append(tokens_.ids.view());
  child.tables_ = BlockTables(lanes(), 0);
  for (std::uint32_t lane = 0; lane < used; ++lane) {
    const std::uint32_t last = lanes()[lane].last(blocks);
    if (last < tables_[lane].base()) {  // it falls to the end of a chunk, where it needs no block
      child.tables_[lane].restart(last);
    } else {
      child.tables_[lane] = tables_[lane].copy_ids(tables_[lane].base(), last);
    }
  }

  for (std::uint32_t lane = 0; lane < used; ++lane) {
    BlockTable& table = child.tables_[lane];
    if (table.base() == tables_[lane].base())
      table.share(*pool_, tables_[lane], table.base(), table.end());
  }
  child.computed_ = fall.computed;
  child.stamp_ = pool_->new_stamp();
  child.epoch_ = epoch_;
  child.publish_limit_ = publish_limit_;
  child.max_hit_ = max_hit_;
  child.hit_limit_ = hit_limit_;
  child.reached_ = std::max(reached_, hoped);
  child.landmarks_ = landmarks_;
  child.want_ = want_;
  child.wishes_ = wishes_;
  child.loss_ = loss_;
  child.loss_.cut(blocks);
  child.hits_.stop();
  owns_frontier_ = false;
  if (fall.seq != nullptr) go_back(fall);
  recover(hoped);
  child.recover(hoped);
  return child;
}

void Sequence::append(Tokens tokens, std::span<const Media> media) {
  check_not_segment("append to");
  const std::size_t length = tokens_.size() + tokens.size();
  if (length > kMaxLength) pool_->capacity().refuse_length(length, "sequence");
  copy_tokens(tokens, nullptr);
  Marks marks;
  if (!media.empty()) {
    marks = tokens_.marks;
    marks.add(media, tokens_.size(), length, block_size());
  }
  if (tokens.empty()) return;
  pool_->capacity().check_fits(length, "sequence");
  prepare_tokens(length);

  // The slots of a row that samples may hold drafts, or a token that is now not the next.
  const Row* first_sampling = nullptr;
  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->samples && !row->voided) first_sampling = row;
  }
  std::uint32_t limit = first_sampling != nullptr ? first_sampling->start : kMaxCount;
  // No pass has seen the new tokens, on which the last slots depend if keys look ahead.
  if (frontier() > tokens_.keyed()) limit = std::min(limit, tokens_.keyed());
  const std::uint32_t hoped = keyed();
  if (is_fixed()) {
    computed_ = hoped;
    if (computed_ < state_tokens_) release_state();
  } else if (limit < kMaxCount) {
    go_back(prepare_rollback(limit, computed_));
  }
  if (fragment_end_ > tokens_.keyed()) drop_fragment();
  tokens_.ids.append(tokens);
  if (!media.empty()) tokens_.marks = std::move(marks);
  recover(hoped);
  if (tokens.size() >= Landmarks::kRewritten)  // fewer are more likely sampled tokens or drafts
    landmarks_.note_turn(*pool_, static_cast<std::uint32_t>(length - tokens.size()), tokens_);
}

Sequence::Truncation Sequence::prepare_truncation(std::uint32_t length) {
  check_not_segment("truncate");
  check_not_fixed("truncate");
  if (length == 0 || length > tokens_.size()) {
    fail(ErrorKind::kArgument, "length is ", length, " but must be from 1 to the sequence's ",
         tokens_.size(), " tokens");
  }
  auto inserts = inserts_within(tokens_, length);
  return {.rollback = prepare_rollback(pool_->settled(length), computed_),
          .hoped = std::min(computed_, pool_->settled(length)),
          .gaps = gaps_within(tokens_, length),
          .inserts = std::move(inserts)};
}

void Sequence::cut_tokens(std::uint32_t length) noexcept {
  tokens_.ids.truncate(length);
  sampled_end_ = 0;
  reached_ = std::min(reached_, pool_->settled(length));
  trail_end_ = std::min(trail_end_, tokens_.keyed() / block_size());
  if (tokens_.marks.truncate(length)) {
    // The scope still claims the whole range, whatever tokens now come in its place.
    publish_limit_ = std::min(publish_limit_, tokens_.keyed() / block_size());
    hit_limit_ = std::min(hit_limit_, tokens_.keyed());
  }
}

void Sequence::truncate(std::uint32_t length, Truncation&& truncation) noexcept {
  reserved_ = 0;
  if (pool_->settled(length) < fragment_end_) drop_fragment();
  go_back(truncation.rollback);
  cut_tokens(length);
  tokens_.gaps = std::move(truncation.gaps);
  tokens_.inserts = std::move(truncation.inserts);
  recover(truncation.hoped);
}

// A window or a state that was kept inside its last block is of use only with that block.
void Sequence::go_back(const Rollback& rollback) noexcept {
  if (rollback.computed == 0 && lanes().local_groups() != 0 && pool_->options().partial_hits)
    publish_tail();
  roll_back(rollback);
}

// It was to go back to `hoped` tokens. If its windows or states have made it fall further, it takes
// what the cache has, and will keep them where it was going, in case it goes back again.
void Sequence::recover(std::uint32_t hoped) noexcept {
  if (lanes().local_groups() == 0 || computed_ >= hoped) return;
  try {
    resume();
    landmarks_.note_return(*pool_, hoped);
  } catch (const std::bad_alloc&) {
    return;  // a cache may miss
  }
}

std::uint32_t Sequence::resume() {
  if (!may_move()) return 0;
  const Tree::Found hit = find_hit(want_);
  const std::uint32_t computed = pool_->tree().tokens_of(hit);
  if (computed <= computed_) return 0;
  const std::uint32_t end = pool_->blocks_for(computed);
  BlockTables tables(lanes(), std::max(end, tables_[0].end()));
  tables.read(pool_->tree(), hit);

  tables.acquire(pool_->tree(), hit, computed_ / block_size());
  note_hit(hit);
  for (std::uint32_t lane = lanes().size(); lane-- > 0;) {
    // Blocks beyond the hit are reserved ones, and move to the new table.
    BlockTable& old = tables_[lane];
    if (lanes()[lane].is_full() && old.end() > end) {
      tables[lane].extend(old.range(end, old.end()));
      old.disown(end);
    }
    old.release(*pool_);
  }
  tables_ = std::move(tables);
  note_fidelity(0);
  stamp_ = pool_->new_stamp();
  epoch_ = pool_->tree().epoch();
  owns_frontier_ = false;
  const std::uint32_t gained = computed - std::exchange(computed_, computed);
  totals_->counts.resumed_tokens += gained;
  totals_->by_tier[kDevice].all += gained;
  hits_.follow(*totals_, computed_);
  return gained;
}

void Sequence::end(const Rollback& rollback) noexcept {
  if (is_fixed()) slide();  // what its windows hold from here on is kept for later hits
  own_states_.free_all(*pool_);
  drop_fragment();
  if (lanes().local_groups() != 0) {
    for (const Lane& lane : lanes()) landmarks_.refresh(*pool_, lane);
  }
  tokens_.ids = {};  // first, so that its last run inherits the storage and need not copy
  reserved_ = 0;
  roll_back(rollback);
  for (Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    row->voided = true;  // an empty row at the very start outlives any rollback
    row->seq = nullptr;
  }
}

void Sequence::disown() noexcept {
  drop_fragment();
  epoch_ = pool_->tree().epoch() - 1;
}

void Sequence::begin_prune(std::uint32_t first) noexcept {
  const bool is_lossy = loss_.is_any();
  reserved_ = 0;
  cut(first);
  if (is_lossy) inherit_loss(first);
}

// The KV from the first new block on depends on tokens that have gone, so it is nobody's prefix.
void Sequence::end_prune(TokenList&& tokens, std::uint32_t computed, Blocks blocks) noexcept {
  const std::uint32_t first = tables_[0].end();
  tables_[0].extend(blocks);
  tokens_ = std::move(tokens);
  sampled_end_ = 0;
  pool_->tree().let_go_of_old_tokens(tables_[0].hold());
  computed_ = computed;
  stamp_ = pool_->new_stamp();
  publish_limit_ = std::min(publish_limit_, first);
  hit_limit_ = std::min(hit_limit_, first * block_size());
  static_cast<void>(tokens_.marks.truncate(std::max(first * block_size(), 1U)));  // its salt stays
  drop_fragment();
  totals_->has_gaps = true;
}

}  // namespace kvcore

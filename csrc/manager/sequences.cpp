// A sequence's life outside steps.
#include <algorithm>
#include <new>
#include <utility>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {
namespace {

constexpr std::uint32_t kAnswerRoom = 1024;  // tokens

void mark_turn(Sequence& seq, std::uint32_t block_size) noexcept {
  seq.landmarks[1] = (seq.tokens.size() - 1) / block_size;
  seq.landmarks[2] = seq.tokens.size() / block_size;
}

std::uint32_t dearest_end(const std::optional<Retention>& retention, std::uint32_t prompt) {
  if (!retention || retention->ranges.empty()) return 0;
  const Retention::Range& range = *std::ranges::max_element(
      retention->ranges, {},
      [](const auto& each) { return std::pair(each.claim.priority, each.start); });
  return range.claim.priority > kDefaultPriority ? std::min(range.end, prompt) : 0;
}

}  // namespace

Tree::Found Core::find_hit(Key key, std::size_t length, std::uint32_t max_hit,
                           const Want& want) const noexcept {
  if (!key.marks.is_segment()) --length;  // a prompt needs the logits of its last token
  // A tier may have more than `history`, from another manager.
  const auto most =
      static_cast<std::uint32_t>(std::min<std::size_t>({length, max_hit, options_.history}));
  return tree_.match(key, most / options_.block_size, want);
}

Want Core::want_of(const AdmitOptions& options) const {
  if (options.home != kAny) check_place(kDevice, kAny, options.home);
  return {.worst = options.exact ? Fidelity::kExact : Fidelity::kQuantized, .home = options.home};
}

Prompt Core::check_prompt(Tokens tokens, const AdmitOptions& options) const {
  if (options.segment) check_can_splice();
  if (tokens.size() > kMaxLength) refuse_length(tokens.size(), "prompt");
  copy_tokens(tokens, nullptr);
  return {tokens, options.scope, options.segment, options_.block_size};
}

// A sequence's hit is what it has computed at its first row. Until then the totals follow it. What
// it has loaded counts for the slowest tier first, since it may have been trimmed and loaded again.
void Core::count_hit(Sequence& seq) noexcept {
  if (seq.has_started) return;
  totals_.hit_tokens += seq.computed;
  totals_.hit_tokens -= std::exchange(seq.hit, seq.computed);
  std::uint64_t left = seq.hit;
  for (std::size_t tier = seq.away ? seq.away->hit.size() : 0; tier-- > 1;) {
    const std::uint64_t share = std::min(left, seq.away->loaded[tier]);
    tiers_[tier].totals.first_hit_tokens += share - std::exchange(seq.away->hit[tier], share);
    left -= share;
  }
}

// Needs sequences_.reserve(1).
SequenceId Core::adopt(Sequence&& seq) noexcept {
  const std::uint32_t index = sequences_.make();
  seq.stamp = ++stamp_;
  sequences_[index] = std::move(seq);
  return sequences_.handle<SequenceId>(index);
}

// A sequence that grows at all is likely to go on, so it gets room for an answer.
void Core::reserve_tokens(Sequence& seq, std::size_t length) {
  if (seq.tokens.has_room(length)) return;
  seq.tokens.reserve(
      std::max<std::size_t>(length, std::min<std::size_t>(length + kAnswerRoom, max_length_)));
  seq.tables.for_each([this](const Table& table) { tree_.let_go_of_old_tokens(table.hold); });
}

SequenceId Core::admit(Tokens tokens, const AdmitOptions& options) {
  if (options.segment) return admit_segment(tokens, options, *options.segment);
  return admit(tokens, Prompt(tokens, options.scope, {}, options_.block_size).marks, options,
               kMaxCount);
}

// Only the first `exact` tokens may be hit or cached.
SequenceId Core::admit(Tokens tokens, Marks&& marks, const AdmitOptions& options,
                       std::uint32_t exact) {
  check_fits(tokens.size(), "prompt");
  const std::uint32_t size = options_.block_size;
  const std::uint32_t max_hit = std::min(options.max_hit, exact);
  Sequence seq;
  seq.want = want_of(options);
  seq.marks = std::move(marks);
  seq.tables =
      new_tables(blocks_for(static_cast<std::uint32_t>(tokens.size())) + blocks_for(kAnswerRoom));
  copy_tokens(tokens, seq.tokens.extend(tokens.size()));
  sequences_.reserve(1);
  if (options.retention) seq.claims = claims_for(*options.retention, seq.tokens.size());

  const Tree::Found hit = find_hit(seq.key(), tokens.size(), max_hit, seq.want);
  read_hit(hit, seq.tables);
  if (tree_.observer().is_on()) {
    seq.usage = tree_.observe(
        seq.key(), options.store ? std::min(seq.tokens.size(), exact) / size : 0,
        tiers_.size() == 1 ? hit
                           : find_hit(seq.key(), tokens.size(), max_hit, in_any_tier(seq.want)),
        kind_named(options.kind));
  }
  hold_hit(hit, seq.tables, 0);
  tree_.tick();
  note_fidelity(seq, 0);
  seq.computed = hit.end * options_.block_size;
  seq.epoch = tree_.epoch();
  seq.publish_limit = options.store ? kMaxCount : 0;
  if (options.store && exact < kMaxCount) seq.publish_limit = exact / size;
  seq.max_hit = options.max_hit;
  seq.hit_limit = exact;
  if (!lanes_.are_plain()) {
    seq.publish_limit = std::min(seq.publish_limit, options_.history / size);
    seq.landmarks = {hit.known, 0, 0, dearest_end(options.retention, seq.tokens.size()) / size};
    mark_turn(seq, size);
  }
  if (options.counted) {
    ++totals_.admitted;
    totals_.prompt_tokens += tokens.size();
    tiers_[kDevice].totals.hit_tokens += seq.computed;
  }
  seq.has_started = !options.counted;  // so that no hit of it is counted later either
  count_hit(seq);
  return adopt(std::move(seq));
}

Match Core::lookup(Tokens tokens, const AdmitOptions& options) const {
  const Want want = want_of(options);
  const Prompt prompt = check_prompt(tokens, options);
  tokens = prompt.tokens();
  if (options.retention) {  // so that it refuses what admit() would
    static_cast<void>(claims_for(*options.retention, static_cast<std::uint32_t>(tokens.size())));
  }
  const Key key = prompt.key();
  const Tree::Found hit = find_hit(key, tokens.size(), options.max_hit, want);
  Match match{.tokens = hit.end * options_.block_size,
              .blocks_needed = blocks_needed(hit, static_cast<std::uint32_t>(tokens.size()))};
  survey(
      tiers_.size() == 1 ? hit : find_hit(key, tokens.size(), options.max_hit, in_any_tier(want)),
      match);
  return match;
}

Prefix Core::prefix(Tokens tokens, const AdmitOptions& options) const {
  const Prompt prompt = check_prompt(tokens, options);
  const auto end = static_cast<std::uint32_t>(prompt.tokens().size() / options_.block_size);
  const Tokens whole = prompt.tokens().first(std::size_t{end} * options_.block_size);
  Prefix prefix{.tokens = {whole.begin(), whole.end()}};
  for (std::uint32_t at = 0; at < end; at = prompt.marks.next_after(at, end)) {
    const std::string_view mark = prompt.marks.at(at);
    if (!mark.empty()) prefix.marks.push_back({at, std::string(mark)});
  }
  return prefix;
}

SequenceId Core::fork(Sequence& seq) {
  if (seq.in_step()) {
    fail(ErrorKind::kState,
         "cannot fork a sequence that is in an open step; commit or abort first");
  }
  const std::uint32_t blocks = blocks_for(seq.computed);
  Sequence child;
  reserve_tokens(child, seq.tokens.size());
  child.tokens.append(seq.tokens.view());
  child.tables = Tables(lanes_);
  const std::uint32_t lanes = blocks == 0 ? 0 : lanes_.size();  // it may be loading a later window
  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    const Table& table = seq.tables[lane];
    child.tables[lane].base = table.base;
    child.tables[lane].blocks.append(table.range(table.base, lanes_[lane].last(blocks)));
  }
  child.marks = seq.marks;
  sequences_.reserve(1);

  for (std::uint32_t lane = 0; lane < lanes; ++lane) {
    Table& table = child.tables[lane];
    table.hold = share(seq.tables[lane], table.base, table.end());
  }
  child.landmarks = seq.landmarks;
  child.computed = seq.computed;
  child.epoch = seq.epoch;
  child.publish_limit = seq.publish_limit;
  child.max_hit = seq.max_hit;
  child.hit_limit = seq.hit_limit;
  child.reached = seq.reached;
  child.has_started = true;
  child.want = seq.want;
  child.usage = seq.usage;
  child.gaps = seq.gaps;
  child.inserts = seq.inserts;
  child.claims = seq.claims;
  child.loss = seq.loss;
  child.loss.cut(blocks);
  seq.owns_frontier = false;
  return adopt(std::move(child));
}

void Core::append(Sequence& seq, Tokens tokens, std::span<const Media> media) {
  check_not_segment(seq, "append to");
  const std::size_t length = seq.tokens.size() + tokens.size();
  if (length > kMaxLength) refuse_length(length, "sequence");
  copy_tokens(tokens, nullptr);
  Marks marks;
  if (!media.empty()) {
    marks = seq.marks;
    marks.add(media, seq.tokens.size(), length, options_.block_size);
  }
  if (tokens.empty()) return;
  check_fits(length, "sequence");
  reserve_tokens(seq, length);

  // The slots of a row that samples may hold drafts, or a token that is now not the next.
  const Row* first_sampling = nullptr;
  for (const Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    if (row->samples && !row->voided) first_sampling = row;
  }
  if (first_sampling != nullptr) {
    roll_back(prepare_rollback(seq, first_sampling->start, seq.computed));
  }
  seq.tokens.append(tokens);
  if (tokens.size() >= options_.block_size && tokens.size() > 1)
    mark_turn(seq, options_.block_size);
  if (!media.empty()) seq.marks = std::move(marks);
}

void Core::truncate(Sequence& seq, std::uint32_t length) {
  check_not_segment(seq, "truncate");
  if (length == 0 || length > seq.tokens.size()) {
    fail(ErrorKind::kArgument, "length is ", length, " but must be from 1 to the sequence's ",
         seq.tokens.size(), " tokens");
  }
  auto inserts = inserts_within(seq, length);
  const std::uint32_t hoped = std::min(seq.computed, length - 1);
  const Rollback rollback = prepare_rollback(seq, length - 1, seq.computed);
  if (seq.gaps && length <= seq.gaps->positions.size()) {
    // What comes next follows the last token that is left.
    Gaps gaps = *seq.gaps;
    gaps.positions.resize(length);
    gaps.next = gaps.positions.back() + 1;
    if (inserts) gaps.dropped = static_cast<std::uint64_t>(gaps.next) - length;
    seq.gaps = std::make_shared<const Gaps>(std::move(gaps));
  }
  seq.inserts = std::move(inserts);
  seq.reserved = 0;
  cancel_load(seq);
  if (seq.away && length <= seq.away->fragment_end) drop_fragment(seq);
  roll_back(rollback);
  seq.tokens.truncate(length);
  seq.reached = std::min(seq.reached, length - 1);
  seq.trail.end = std::min(seq.trail.end, length / options_.block_size);
  if (seq.marks.truncate(length)) {
    // The scope still claims the whole range, whatever tokens now come in its place.
    seq.publish_limit = std::min(seq.publish_limit, length / options_.block_size);
    seq.hit_limit = std::min(seq.hit_limit, length);
  }
  try {
    if (!lanes_.are_plain() && seq.computed < hoped) resume(seq);
  } catch (const std::bad_alloc&) {
    return;  // a cache may miss
  }
}

std::uint32_t Core::resume(Sequence& seq) {
  if (!may_move(seq)) return 0;
  const Tree::Found hit = find_hit(seq.key(), seq.tokens.size(), seq.most_cached(), seq.want);
  const std::uint32_t computed = hit.end * options_.block_size;
  if (computed <= seq.computed) return 0;

  Tables tables = new_tables(std::max(hit.end, seq.tables[0].end()));
  read_hit(hit, tables);

  hold_hit(hit, tables, seq.computed / options_.block_size);
  for (std::uint32_t lane = lanes_.size(); lane-- > 0;) {
    // Blocks beyond the hit are reserved ones, and move to the new table.
    Table& old = seq.tables[lane];
    if (lanes_[lane].is_full() && old.end() > hit.end) {
      tables[lane].blocks.append(old.range(hit.end, old.end()));
      old.blocks.truncate(hit.end);
    }
    drop(old, 0);
  }
  seq.tables = std::move(tables);
  note_fidelity(seq, 0);
  seq.stamp = ++stamp_;
  seq.epoch = tree_.epoch();
  seq.owns_frontier = false;
  const std::uint32_t gained = computed - std::exchange(seq.computed, computed);
  totals_.resumed_tokens += gained;
  tiers_[kDevice].totals.hit_tokens += gained;
  count_hit(seq);
  return gained;
}

void Core::release(SequenceId id) {
  Sequence& seq = at(id);
  const Rollback rollback = prepare_rollback(seq, 0, 0);
  note_release(seq);
  cancel_load(seq);
  drop_fragment(seq);
  seq.tokens = {};  // first, so that its last run inherits the storage and need not copy
  seq.reserved = 0;
  roll_back(rollback);
  for (Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    row->voided = true;  // an empty row at the very start outlives any rollback
    row->seq = nullptr;
  }
  sequences_.destroy(id.index);
}

Origin Core::origin(const Sequence& seq) const {
  const std::uint32_t end = blocks_for(seq.tokens.size());
  Origin origin{.store = seq.publish_limit >= end,
                .current = seq.epoch == tree_.epoch(),
                .segment = seq.marks.is_segment()};
  for (std::uint32_t at = 0; at < end; at = seq.marks.next_after(at, end))
    decode(seq.marks.at(at), origin.scope);
  return origin;
}

std::vector<BlockId> Core::block_table(const Sequence& seq, std::uint32_t group) const {
  check_group(group);
  std::vector<BlockId> blocks;
  seq.tables.for_each([&](const Table& table) {
    const Blocks own = table.blocks.view();
    // Sinks come after their window.
    if (table.group == group) blocks.insert(blocks.begin(), own.begin(), own.end());
  });
  return blocks;
}

}  // namespace kvcore

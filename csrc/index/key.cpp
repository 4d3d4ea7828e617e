#include "index/key.hpp"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "containers/fail.hpp"
#include "containers/vectorised.hpp"

namespace kvcore {
namespace {

void encode(std::string& text, std::size_t number) {
  for (unsigned shift = 0; shift < 32; shift += 8) text += static_cast<char>(number >> shift);
}

void encode(std::string& text, const Label& label) {
  if (label.value.size() > kMaxLabel) {
    fail(ErrorKind::kArgument, "a label has ", label.value.size(), " bytes; the most is ",
         kMaxLabel, ", so pass its digest");
  }
  text += static_cast<char>(label.type);
  encode(text, label.value.size());
  text += label.value;
}

std::uint32_t decode_number(std::string_view bytes) noexcept {
  std::uint32_t value = 0;
  for (unsigned shift = 0; const char byte : bytes)
    value |= std::uint32_t{static_cast<unsigned char>(byte)} << std::exchange(shift, shift + 8);
  return value;
}

constexpr std::size_t kFieldHeader = 6;  // the kind, the type and the length

// The field that begins the mark, or nothing if that is of another kind.
std::string_view take_field(std::string_view& mark, char kind) noexcept {
  if (mark.size() < kFieldHeader || mark[0] != kind) return {};
  const std::string_view field = mark.substr(0, kFieldHeader + decode_number(mark.substr(2, 4)));
  mark.remove_prefix(field.size());
  return field;
}

bool is_set(const Label& label) {
  return label.type != Label::Type::kAbsent || !label.value.empty();
}

// The bits of all the tokens, or-ed together, in the same pass as the copy.
KVCORE_VECTORISED Token copy_and_merge(const Token* __restrict source, std::size_t count,
                                       Token* __restrict target) {
  Token bits = 0;
  if (target == nullptr) {
    for (std::size_t i = 0; i < count; ++i) bits |= source[i];
    return bits;
  }
  // A processor fetches four streams from memory sooner than one, so it takes a cache line of each
  // quarter in turn.
  constexpr std::size_t kStreams = 4;
  constexpr std::size_t kLine = 16;
  const std::size_t part = count / kStreams / kLine * kLine;
  std::array<Token, kLine> merged{};
  for (std::size_t line = 0; line < part; line += kLine) {
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      const std::size_t at = (stream * part) + line;
#pragma GCC unroll 1  // or GCC unrolls it before it can make it a vector
      for (std::size_t i = 0; i < kLine; ++i) merged[i] |= target[at + i] = source[at + i];
    }
  }
  for (std::size_t i = kStreams * part; i < count; ++i) bits |= target[i] = source[i];
  for (const Token each : merged) bits |= each;
  return bits;
}

}  // namespace

Marks::Marks(const Scope& scope, std::size_t length, std::uint32_t block_size) {
  add_owner(scope);
  add(scope.media, 0, length, block_size);
}

void Marks::add_owner(const Scope& scope) {
  for (const auto& [kind, label] : {std::pair{'s', &scope.salt}, std::pair{'a', &scope.adapter}}) {
    if (!is_set(*label)) continue;
    fields_.push_back({.block = 0, .start = 0, .end = 0, .offset = text_.size()});
    text_ += kind;
    encode(text_, *label);
  }
}

Marks::Marks(const Scope& scope, Tokens prompt, std::uint32_t block_size, std::uint32_t ahead)
    : ahead_(ahead) {
  add_owner(scope);
  if (ahead > 0) {
    Label first{.type = Label::Type::kBytes};
    for (const Token token : prompt.first(prompt.size() - keys_of(prompt).size()))
      encode(first.value, static_cast<std::size_t>(token));
    fields_.push_back({.block = 0, .start = 0, .end = ahead, .offset = text_.size()});
    text_ += 'k';
    encode(text_, first);
  }
  add(scope.media, 0, prompt.size(), block_size);
}

Marks::Marks(std::span<const Prefix::Mark> marks, std::size_t blocks) {
  for (const auto& [position, text] : marks) {
    if (position >= blocks || (!fields_.empty() && position <= fields_.back().block)) {
      fail(ErrorKind::kArgument, "a mark is on block ", position,
           ", but marks must be in order and on the prefix's ", blocks, " blocks");
    }
    if (text.find_first_of("sakmng") != 0) {
      fail(ErrorKind::kArgument, "the mark on block ", position, " is not the encoding of a scope");
    }
    fields_.push_back({.block = position, .start = 0, .end = 0, .offset = text_.size()});
    text_ += text;
  }
}

void Marks::add(std::span<const Media> media, std::size_t begin, std::size_t end,
                std::uint32_t block_size) {
  if (media.empty()) return;
  std::vector<const Media*> sorted;
  for (const Media& range : media) {
    if (range.start < begin || range.start >= range.end || range.end > end) {
      fail(ErrorKind::kArgument, "media range (", range.start, ", ", range.end,
           ") must not be empty and must lie within tokens ", begin, " to ", end);
    }
    if (range.digest.value.empty()) {
      fail(ErrorKind::kArgument, "media range (", range.start, ", ", range.end,
           ") has no digest, so it could not be told from other content");
    }
    sorted.push_back(&range);
  }
  std::ranges::sort(sorted, {}, [](const Media* range) {
    return std::tie(range->start, range->end, range->digest.type, range->digest.value);
  });
  for (const Media* range : sorted) {
    std::string text = "m";
    encode(text, range->start);
    encode(text, range->end);
    encode(text, range->digest);
    const std::uint32_t block = range->start / block_size;
    insert(block, *range, text);
    if (block > 0 && range->start % block_size < ahead_) {
      text.front() = 'n';
      insert(block - 1, *range, text);
    }
  }
}

// After the block's other fields.
void Marks::insert(std::uint32_t block, const Media& range, std::string_view text) {
  const auto next = first_from(block + 1);
  const std::size_t offset = next == fields_.end() ? text_.size() : next->offset;
  text_.insert(offset, text);
  const auto own = fields_.insert(
      next, {.block = block, .start = range.start, .end = range.end, .offset = offset});
  std::for_each(own + 1, fields_.end(), [&](Field& later) { later.offset += text.size(); });
}

void Marks::add(const Segment& segment, Tokens document) {
  fields_.push_back({.block = 0, .start = 0, .end = 0, .offset = text_.size()});
  text_ += 'g';
  encode(text_, segment.extractor);
  encode(text_, document.size());
  is_segment_ = true;
  if (segment.positions.empty()) return;  // the slots have the tokens
  for (const Tokens numbers : {document, Tokens(segment.positions)}) {
    for (const std::int32_t number : numbers) encode(text_, static_cast<std::size_t>(number));
  }
}

bool Marks::truncate(std::uint32_t length) noexcept {
  for (auto field = fields_.end(); field != fields_.begin();) {
    const std::size_t end = field == fields_.end() ? text_.size() : field->offset;
    if ((--field)->start < length) continue;
    const std::size_t size = end - field->offset;
    text_.erase(field->offset, size);
    field = fields_.erase(field);
    std::for_each(field, fields_.end(), [=](Field& later) { later.offset -= size; });
  }
  return std::ranges::any_of(fields_, [=](const Field& field) { return field.end > length; });
}

std::vector<Marks::Field>::const_iterator Marks::first_from(std::uint32_t block) const noexcept {
  return std::ranges::lower_bound(fields_, block, {}, &Field::block);
}

std::string_view Marks::at(std::uint32_t block) const noexcept {
  const auto first = first_from(block);
  if (first == fields_.end() || first->block != block) return {};
  const auto last = first_from(block + 1);
  const std::size_t end = last == fields_.end() ? text_.size() : last->offset;
  return {text_.data() + first->offset, end - first->offset};
}

std::uint32_t Marks::next_after(std::uint32_t block, std::uint32_t limit) const noexcept {
  const auto next = first_from(block + 1);
  return next == fields_.end() ? limit : std::min(next->block, limit);
}

Owner owner_of(std::string_view mark) noexcept {
  return {.salt = take_field(mark, 's'), .adapter = take_field(mark, 'a')};
}

bool begins_segment(std::string_view mark) noexcept {
  const auto [salt, adapter] = owner_of(mark);
  mark.remove_prefix(salt.size() + adapter.size());
  return mark.starts_with('g');
}

std::vector<Token> first_tokens_of(std::string_view mark) {
  const auto [salt, adapter] = owner_of(mark);
  mark.remove_prefix(salt.size() + adapter.size());
  const std::string_view field = take_field(mark, 'k');
  std::vector<Token> tokens;
  for (std::size_t at = kFieldHeader; at + 4 <= field.size(); at += 4)
    tokens.push_back(static_cast<Token>(decode_number(field.substr(at, 4))));
  return tokens;
}

void decode(std::string_view mark, Scope& scope) {
  const auto take = [&mark](std::size_t size) {
    const std::string_view bytes = mark.substr(0, size);
    mark.remove_prefix(bytes.size());
    return bytes;
  };
  const auto number = [&](std::size_t size) { return decode_number(take(size)); };
  while (!mark.empty() && mark[0] != 'g') {
    const char kind = take(1)[0];
    Media field;
    if (kind == 'm' || kind == 'n') {
      field.start = number(4);
      field.end = number(4);
    }
    field.digest.type = static_cast<Label::Type>(std::min(number(1), 3U));
    field.digest.value = take(number(4));
    if (kind == 'm') {
      scope.media.push_back(std::move(field));
    } else if (kind == 's' || kind == 'a') {
      (kind == 's' ? scope.salt : scope.adapter) = std::move(field.digest);
    }
  }
}

void copy_tokens(Tokens tokens, Token* target) {
  if (copy_and_merge(tokens.data(), tokens.size(), target) >= 0) return;
  const auto bad = std::ranges::find_if(tokens, [](Token token) { return token < 0; });
  fail(ErrorKind::kArgument, "tokens[", bad - tokens.begin(), "] is ",
       bad == tokens.end() ? -1 : *bad, " but token ids run from 0 to ", kMaxCount);
}

void check_block_size(std::uint32_t block_size) {
  if (block_size == 0 || block_size > kMaxBlockSize) {
    fail(ErrorKind::kArgument, "block_size is ", block_size, " but must be from 1 to ",
         kMaxBlockSize);
  }
}

}  // namespace kvcore

#include "capi/text.hpp"

#include <array>
#include <string_view>

#include "capi/boundary.hpp"

namespace kvcore::capi {
namespace {

static_assert(static_cast<int>(Label::Type::kBytes) == KVCORE_LABEL_BYTES &&
              static_cast<int>(Label::Type::kText) == KVCORE_LABEL_TEXT &&
              static_cast<int>(Label::Type::kInteger) == KVCORE_LABEL_INTEGER);

// Surrogates pass, as they do from Python.
bool is_utf8(std::string_view text) noexcept {
  constexpr std::array<std::uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};  // by length
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const auto length = static_cast<std::size_t>(std::countl_one(lead));
    if (length == 1 || length > 4 || length > text.size()) return false;
    std::uint32_t code = lead & (0x7FU >> length);
    for (std::size_t i = 1; i < length; ++i) {
      if ((text[i] & 0xC0) != 0x80) return false;
      code = (code << 6U) | static_cast<std::uint32_t>(text[i] & 0x3F);
    }
    if (code < kLeast[length] || code > 0x10FFFF) return false;
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return true;
}

bool is_integer(std::string_view text) noexcept {
  if (text == "0") return true;
  if (text.starts_with('-')) text.remove_prefix(1);
  return !text.empty() && text[0] != '0' && text.find_first_not_of("0123456789") == text.npos;
}

}  // namespace

std::string read_name(const char* text, const char* name) {
  std::string read(&require(text, name));
  if (!is_utf8(read)) fail(ErrorKind::kArgument, name, " is not UTF-8");
  return read;
}

Label read_label(const kvcore_label& label, const char* name) {
  if (label.type > KVCORE_LABEL_INTEGER ||
      (label.type == KVCORE_LABEL_ABSENT && (label.size > 0 || label.data != nullptr))) {
    fail(ErrorKind::kArgument, name, " has the type ", label.type,
         " but must be KVCORE_LABEL_BYTES, _TEXT or _INTEGER, or all zero");
  }
  const std::span bytes = read_array(label.data, label.size, name, kMaxLabel);
  Label read{static_cast<Label::Type>(label.type), {bytes.begin(), bytes.end()}};
  if (label.type == KVCORE_LABEL_TEXT && !is_utf8(read.value)) {
    fail(ErrorKind::kArgument, name, " is not UTF-8; give it the type KVCORE_LABEL_BYTES");
  }
  if (label.type == KVCORE_LABEL_INTEGER && !is_integer(read.value)) {
    fail(ErrorKind::kArgument, name, " is an integer, so it must be decimal digits, as in \"-12\"");
  }
  return read;
}

kvcore_label to_label(const Label& label) noexcept {
  if (label.type == Label::Type::kAbsent) return {};
  return {.type = static_cast<std::uint32_t>(label.type),
          .size = static_cast<std::uint32_t>(label.value.size()),
          .data = label.value.data()};
}

}  // namespace kvcore::capi

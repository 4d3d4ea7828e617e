// Arrays of integers as MessagePack, for the event stream, without a Python object for each.
#include <pybind11/numpy.h>

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "bindings/classes.hpp"
#include "bindings/convert.hpp"

namespace kvcore::bindings {
namespace {

// How a number is written: a tag, and then so many bytes. One below 128 is its own tag.
struct Form {
  std::uint8_t tag;
  std::uint8_t bytes;
};
constexpr std::size_t kLongestForm = 9;

// The shortest form for each bit width. A branch on that would be mispredicted for most tokens.
constexpr std::array<Form, 65> kForms = [] {
  std::array<Form, 65> forms{};
  for (std::size_t bits = 8; bits < forms.size(); ++bits) {
    const std::size_t bytes = std::bit_ceil((bits + 7) / 8);
    forms[bits] = {static_cast<std::uint8_t>(0xCC + std::countr_zero(bytes)),
                   static_cast<std::uint8_t>(bytes)};
  }
  return forms;
}();

// It needs room for the longest form, and returns where this one ends.
char* write_number(char* out, Form form, std::uint64_t number) noexcept {
  static_assert(std::endian::native == std::endian::little);
  const std::uint64_t bytes = __builtin_bswap64(std::rotr(number, form.bytes * 8));
  *out = static_cast<char>(form.tag | (form.bytes == 0 ? number : 0));
  std::memcpy(out + 1, &bytes, sizeof(bytes));
  return out + 1 + form.bytes;
}

template <class T>
pybind11::bytes pack(std::span<const T> numbers) {
  const std::size_t size = numbers.size();
  if (size > UINT32_MAX) fail(ErrorKind::kArgument, size, " numbers are too many for one array");
  // NOLINTNEXTLINE(*-avoid-c-arrays): a string or a vector would be zeroed
  const auto text =
      std::make_unique_for_overwrite<char[]>((size * (1 + sizeof(T))) + (2 * kLongestForm));
  const Form header = size < 16 ? Form{0x90, 0} : size < 65536 ? Form{0xDC, 2} : Form{0xDD, 4};
  char* out = write_number(text.get(), header, size);
  for (const T number : numbers) {
    if (std::cmp_less(number, 0)) fail(ErrorKind::kArgument, number, " is no token or hash");
    const auto wide = static_cast<std::uint64_t>(number);
    out = write_number(out, kForms[static_cast<std::size_t>(std::bit_width(wide | 1U))], wide);
  }
  return {text.get(), static_cast<std::size_t>(out - text.get())};
}

}  // namespace

void bind_packing(pybind11::module_& module) {
  module.def("_pack_tokens",
             [](pybind11::handle tokens) { return pack(Ints(tokens, "tokens").view()); });
  module.def("_pack_hashes", [](pybind11::handle source) {
    const pybind11::array hashes = read_hashes(source);
    return pack(std::span(static_cast<const std::uint64_t*>(hashes.data()),
                          static_cast<std::size_t>(hashes.size())));
  });
}

}  // namespace kvcore::bindings

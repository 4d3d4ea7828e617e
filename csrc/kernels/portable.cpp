// The path for any CPU: 128-bit vector extensions, which compile to SSE2 or plain code.
#include <bit>

#include "kernels/quantize.hpp"

namespace kvcore::kernels {
namespace {

static_assert(std::endian::native == std::endian::little, "the encoded format is little-endian");

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Ints [[gnu::vector_size(16)]] = std::int32_t;
  using Unsigned [[gnu::vector_size(16)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(16)]] = std::int16_t;
  using FourShorts [[gnu::vector_size(8)]] = std::int16_t;
  using EightBytes [[gnu::vector_size(8)]] = std::int8_t;
  using FourBytes [[gnu::vector_size(4)]] = std::int8_t;
  static constexpr bool kStreams = false;  // a path that does has stream(target, vector)

  template <class Wide, class Narrow>
  static Wide widen(const std::byte* source) {
    Narrow narrow;
    std::memcpy(&narrow, source, sizeof narrow);
    return __builtin_convertvector(narrow, Wide);
  }

  // These two extend the sign.
  static Ints from_bytes(const std::byte* source) { return widen<Ints, FourBytes>(source); }
  static Shorts shorts_from_bytes(const std::byte* source) {
    return widen<Shorts, EightBytes>(source);
  }

  // The low half of each byte comes first.
  static Ints from_nibbles(const std::byte* source) {
    const int low = std::to_integer<int>(source[0]);
    const int high = std::to_integer<int>(source[1]);
    return Ints{low, low >> 4, high, high >> 4} & 15;
  }

  static Floats from_bfloats(const std::byte* source) {
    return std::bit_cast<Floats>(widen<Ints, FourShorts>(source) << 16);
  }

  static Floats from_halves(const std::byte* source) {
    const Ints half = widen<Ints, FourShorts>(source);
    const Ints size = half & 0x7fff;
    const Ints normal = (size << 13) + (size >= 0x7c00 ? (255 - 31) << 23 : (127 - 15) << 23);
    const auto subnormal = std::bit_cast<Ints>(__builtin_convertvector(size, Floats) * 0x1p-24F);
    return std::bit_cast<Floats>((size < 0x400 ? subnormal : normal) | ((half >> 31) << 31));
  }

  // Ties to even. Only a damaged record holds what float16 cannot, which becomes infinity.
  static FourShorts to_halves(Floats x) {
    const Ints raw = std::bit_cast<Ints>(x);
    const Ints infinite = Ints{} + ((127 + 16) << 23);
    const Ints size = (raw & 0x7fffffff) < infinite ? raw & 0x7fffffff : infinite;
    const Ints normal = (size - ((127 - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    // One unit in the last place of 0.5 is the least float16.
    const Ints subnormal = std::bit_cast<Ints>(std::bit_cast<Floats>(size) + 0.5F) & 0x7ff;
    const Ints half = size < (127 - 14) << 23 ? subnormal : normal;
    return __builtin_convertvector(half | ((raw >> 31) << 15), FourShorts);
  }

  // Ties to even, for a number within +-2^22.
  static Ints round(Floats x) {
    constexpr float kUnits = 0x1.8p23F;
    return std::bit_cast<Ints>(x + kUnits) - std::bit_cast<std::int32_t>(kUnits);
  }

  // Each lane's signed low and high 16 bits, multiplied and added.
  static Ints add_halves(Ints x, std::int16_t low, std::int16_t high) {
    return ((x << 16) >> 16) * low + (x >> 16) * high;
  }

  // Saturates. A path may leave the lanes in any order, which the next three put right.
  static Shorts pack(Ints low, Ints high) {
    const auto saturate = [](Ints x) {
      x = x < -0x8000 ? -0x8000 : x;
      return std::bit_cast<Shorts>(x > 0x7fff ? 0x7fff : x);
    };
    return __builtin_shufflevector(saturate(low), saturate(high), 0, 2, 4, 6, 8, 10, 12, 14);
  }

  static Shorts shorts(Shorts packed) { return packed; }

  // The low (0) or high (1) byte of each lane.
  template <int kByte>
  static EightBytes bytes(Shorts packed) {
    return __builtin_convertvector(packed >> (8 * kByte), EightBytes);
  }

  static FourBytes nibbles(Shorts packed) {
    const Ints pairs = std::bit_cast<Ints>(packed);
    return __builtin_convertvector(pairs | (pairs >> 12), FourBytes);
  }

  // Negates the lanes in which `sign` is negative. Where `sign` is zero, so is `x`.
  template <class Vector>
  static Vector negate_where(Vector x, Vector sign) {
    return sign < 0 ? -x : x;
  }

  template <class Vector>
  static auto highest(Vector x) {
    auto result = x[0];
    for (std::size_t i = 1; i < sizeof x / sizeof result; ++i) {
      result = x[i] > result ? x[i] : result;
    }
    return result;
  }
};

}  // namespace

const PathKernels kPortableKernels = PathOf<Portable>::kKernels;

}  // namespace kvcore::kernels

// Vectors of floats, to and from the dtypes and the codes. One "step" is a Pair of them.
//
// Like quantize.hpp, this is compiled once for each instruction set, inside that set's target
// region. So it includes only what paths.hpp has already brought in outside the region: a standard
// function compiled for AVX2 could be the copy that the linker keeps for everyone.
//
// `Isa` gives vector types of one width (Floats, Ints and Unsigned of 32 bits, Shorts of 16) and
// the few operations that the compilers' vector extensions lack; portable.cpp defines all that
// are required. The others are short cuts, which are used where a path has them.
#pragma once

#include "kernels/paths.hpp"

namespace kvcore::kernels {

// Gives each row's numbers, its place among the codes, and its head. Streaming needs the rows in
// the order of the memory that it writes.
template <class Visit>
void for_each_row(const Plane& plane, bool by_head, Visit visit) {
  const std::size_t outer = by_head ? plane.heads : plane.tokens;
  const std::size_t inner = by_head ? plane.tokens : plane.heads;
  const std::ptrdiff_t data_step = by_head ? plane.token_stride : plane.head_stride;
  const std::size_t row_step = by_head ? plane.heads : 1;
  const std::size_t head_step = by_head ? 0 : 1;
  for (std::size_t i = 0; i < outer; ++i) {
    std::ptrdiff_t at = by_head ? plane.offset(0, i) : plane.offset(i, 0);
    std::size_t row = by_head ? i : i * plane.heads;
    std::size_t head = by_head ? i : 0;
    for (std::size_t j = 0; j < inner; ++j, at += data_step, row += row_step, head += head_step) {
      visit(plane.data + at, row, head);
    }
  }
}

// GCC drops the attribute from an alias in a function whose size depends on a template.
template <class Lane, std::size_t kSize>
struct VectorOf {
  using Type [[gnu::vector_size(kSize)]] = Lane;
};

template <class Isa>
struct Numbers {
  using Floats = Isa::Floats;
  using Ints = Isa::Ints;
  using Shorts = Isa::Shorts;
  static constexpr std::size_t kLanes = sizeof(Floats) / sizeof(float);
  static constexpr std::size_t kStep = 2 * kLanes;

  struct Pair {
    Floats low;
    Floats high;

    Pair operator+(Pair other) const { return {low + other.low, high + other.high}; }
    Pair operator-(Pair other) const { return {low - other.low, high - other.high}; }
    Pair operator*(Pair other) const { return {low * other.low, high * other.high}; }
  };

  template <class Vector>
  static Vector read(const void* source) {
    Vector vector;
    std::memcpy(&vector, source, sizeof vector);
    return vector;
  }

  template <bool kStream = false, class Vector>
  static void write(void* target, Vector vector) {
    if constexpr (kStream) {
      Isa::stream(target, vector);
    } else {
      std::memcpy(target, &vector, sizeof vector);
    }
  }

  static Ints bits(Floats x) { return reinterpret_cast<Ints>(x); }
  static Floats floats(Ints x) { return reinterpret_cast<Floats>(x); }
  static Floats splat(float x) { return x - Floats{}; }

  template <class Vector>
  static Vector max(Vector x, Vector y) {
    return x > y ? x : y;
  }

  static Pair magnitudes(Pair x) {
    return {floats(bits(x.low) & 0x7fffffff), floats(bits(x.high) & 0x7fffffff)};
  }

  template <Dtype kDtype>
  static Floats load_one(const std::byte* source) {
    if constexpr (kDtype == Dtype::kFloat16) return Isa::from_halves(source);
    if constexpr (kDtype == Dtype::kBfloat16) return Isa::from_bfloats(source);
    if constexpr (kDtype == Dtype::kFloat32) return read<Floats>(source);
  }

  template <Dtype kDtype>
  static Pair load(const std::byte* source) {
    return {load_one<kDtype>(source), load_one<kDtype>(source + kLanes * item_size(kDtype))};
  }

  static Pair floats_at(const float* source) {
    return {read<Floats>(source), read<Floats>(source + kLanes)};
  }

  static void store_floats(float* target, Pair x) {
    write(target, x.low);
    write(target + kLanes, x.high);
  }

  // For a path with Isa::spread(): the floats are out of order, but what is packed from them is in
  // order, and so lies beside the signs in `bfloats`.
  static Pair spread(Shorts bfloats) {
    return {Isa::template spread<0>(bfloats), Isa::template spread<1>(bfloats)};
  }

  // Rounds to nearest. Ties go to even in float16, and away from zero in bfloat16, where even
  // would take a third of a decoder's time.
  template <Dtype kDtype, bool kStream>
  static void store(std::byte* target, Pair x) {
    std::byte* const second = target + kLanes * item_size(kDtype);
    if constexpr (kDtype == Dtype::kFloat16) {
      write<kStream>(target, Isa::to_halves(x.low));
      write<kStream>(second, Isa::to_halves(x.high));
    } else if constexpr (kDtype == Dtype::kBfloat16) {
      write<kStream>(target, Isa::shorts(Isa::pack(to_bfloat(x.low), to_bfloat(x.high))));
    } else {
      write<kStream>(target, x.low);
      write<kStream>(second, x.high);
    }
  }

  static Ints to_bfloat(Floats x) {
    // Unsigned, because the NaN of a damaged record may carry into the sign.
    const auto raw = reinterpret_cast<Isa::Unsigned>(x);
    return reinterpret_cast<Ints>(raw + 0x8000) >> 16;
  }

  // 256 times the e4m3 code of a number from 0 to 480.
  static Ints to_fp8(Floats size) {
    using Halves = VectorOf<std::uint16_t, sizeof(Floats)>::Type;
    constexpr int kLeastExponent = 127 - 6;
    // Adding a 2^20th of the number to its power of two lets the FPU round, subnormals included.
    // The sum has the exponent in its high half and a count of eighths in its low half. That count
    // starts below zero, by as much as cancels the exponent's bias when the two halves are added.
    const Ints least = Ints{} + ((kLeastExponent << 23) + 0x10000 - 8 * kLeastExponent);
    const auto power = reinterpret_cast<Floats>(
        max(reinterpret_cast<Halves>(bits(size) & 0x7f800000), reinterpret_cast<Halves>(least)));
    const Floats share = splat(0x1p-20F);
    // The product is exact or too small to count, so fusing changes no bit.
    if constexpr (requires { Isa::multiply_add(size, share, power); }) {
      return Isa::add_halves(bits(Isa::multiply_add(size, share, power)), 256, 16);
    } else {
      return Isa::add_halves(bits(size * share + power), 256, 16);
    }
  }

  static Shorts to_fp8(Pair size, Shorts signs) {
    return Isa::pack(to_fp8(size.low), to_fp8(size.high)) | (signs & ~0x7fff);
  }

  // `x` is already scaled to the code's range. The result is for store_codes().
  template <Code kCode>
  static Shorts to_codes(Pair x) {
    if constexpr (kCode == Code::kFp8) {
      return to_fp8(magnitudes(x), Isa::pack(bits(x.low), bits(x.high)));
    } else {
      return Isa::pack(Isa::round(x.low), Isa::round(x.high));
    }
  }

  // The lanes are as Isa::pack() leaves them, or with kWereSpread, in order.
  template <Code kCode, bool kStream, bool kWereSpread>
  static void store_codes(std::byte* target, Shorts codes) {
    if constexpr (kWereSpread) {
      write<kStream>(target, Isa::high_bytes(codes));
    } else if constexpr (kCode == Code::kInt4) {
      write<kStream>(target, Isa::nibbles(codes));
    } else {
      write<kStream>(target, Isa::template bytes<kCode == Code::kFp8 ? 1 : 0>(codes));
    }
  }

  template <Code kCode, bool kStream, bool kWereSpread>
  static void store_codes(std::byte* target, Shorts first, Shorts second) {
    if constexpr (kCode == Code::kInt4 && requires { Isa::nibbles(first, second); }) {
      write<kStream>(target, Isa::nibbles(first, second));
    } else {
      store_codes<kCode, kStream, kWereSpread>(target, first);
      store_codes<kCode, kStream, kWereSpread>(target + code_bytes(kCode, kStep), second);
    }
  }

  // fp8 comes back divided by this: its bits are moved into a float16, whose bias is 8 higher.
  static constexpr float kFp8Shortfall = 256;

  template <Code kCode>
  static Pair load_codes(const std::byte* source) {
    if constexpr (kCode == Code::kFp8) {
      const Shorts halves = (Isa::shorts_from_bytes(source) << 7) & ~0x4000;
      return load<Dtype::kFloat16>(reinterpret_cast<const std::byte*>(&halves));
    } else {
      constexpr auto kLoad = kCode == Code::kInt8 ? Isa::from_bytes : Isa::from_nibbles;
      return {__builtin_convertvector(kLoad(source), Floats),
              __builtin_convertvector(kLoad(source + code_bytes(kCode, kLanes)), Floats)};
    }
  }
};

}  // namespace kvcore::kernels

// The AVX2 path. portable.cpp says what each operation does.
#include "kernels/paths.hpp"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c,fma")
#endif

#include "kernels/quantize.hpp"

namespace kvcore::kernels {
namespace {

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Ints [[gnu::vector_size(32)]] = std::int32_t;
  using Unsigned [[gnu::vector_size(32)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(32)]] = std::int16_t;
  static constexpr bool kStreams = true;

  template <class Vector>
  static __m256i raw(Vector x) {
    return reinterpret_cast<__m256i>(x);
  }
  static __m128i lower(__m256i x) { return _mm256_castsi256_si128(x); }
  static __m128i upper(__m256i x) { return _mm256_extracti128_si256(x, 1); }
  static __m128i read(const std::byte* source) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
  }

  static Floats from_bfloats(const std::byte* source) {
    // Broadcasting is part of the load, and a set top bit in the pattern makes a zero.
    const Ints pattern = 0x01008080 + Ints{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000;
    return reinterpret_cast<Floats>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read(source)), raw(pattern)));
  }
  static Ints from_bytes(const std::byte* source) {
    return reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
  }
  static Shorts shorts_from_bytes(const std::byte* source) {
    return reinterpret_cast<Shorts>(_mm256_cvtepi8_epi16(read(source)));
  }
  static Ints from_nibbles(const std::byte* source) {
    std::int32_t eight = 0;
    std::memcpy(&eight, source, sizeof eight);
    return ((Ints{} + eight) >> Ints{0, 4, 8, 12, 16, 20, 24, 28}) & 15;
  }
  static Floats from_halves(const std::byte* source) { return _mm256_cvtph_ps(read(source)); }
  static __m128i to_halves(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  static Ints round(Floats x) { return reinterpret_cast<Ints>(_mm256_cvtps_epi32(x)); }
  static Floats multiply_add(Floats x, Floats y, Floats z) { return _mm256_fmadd_ps(x, y, z); }

  static Ints add_halves(Ints x, std::int16_t low, std::int16_t high) {
    return reinterpret_cast<Ints>(_mm256_madd_epi16(raw(x), _mm256_set1_epi32(high << 16 | low)));
  }

  // It works within each half of a vector, and so leaves the quarters in the order 0, 2, 1, 3.
  static Shorts pack(Ints low, Ints high) {
    return reinterpret_cast<Shorts>(_mm256_packs_epi32(raw(low), raw(high)));
  }
  static __m256i shorts(Shorts packed) {
    return _mm256_permute4x64_epi64(raw(packed), 0b11'01'10'00);
  }
  template <int kByte>
  static __m128i bytes(Shorts packed) {
    const __m256i picked = _mm256_shuffle_epi8(
        raw(packed), _mm256_set1_epi64x(0x0e0c0a0806040200 + kByte * 0x0101010101010101));
    return _mm_unpacklo_epi32(lower(picked), upper(picked));
  }
  // The first (0) or the last (1) four bfloats of each half.
  template <int kPart>
  static Floats spread(Shorts x) {
    return reinterpret_cast<Floats>(kPart == 0 ? _mm256_unpacklo_epi16(__m256i{}, raw(x))
                                               : _mm256_unpackhi_epi16(__m256i{}, raw(x)));
  }
  // Of lanes that are in order.
  static __m128i high_bytes(Shorts x) {
    const __m256i picked = _mm256_shuffle_epi8(raw(x), _mm256_set1_epi64x(0x0f0d0b0907050301));
    return _mm_unpacklo_epi64(lower(picked), upper(picked));
  }
  static std::int64_t nibbles(Shorts packed) {
    const __m256i pairs = _mm256_madd_epi16(raw(packed), _mm256_set1_epi32(0x00100001));
    const __m256i picked = _mm256_shuffle_epi8(pairs, _mm256_set1_epi32(0x0c080400));
    return _mm_cvtsi128_si64(_mm_unpacklo_epi16(lower(picked), upper(picked)));
  }
  static __m128i nibbles(Shorts first, Shorts second) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_packus_epi16(raw(first), raw(second)),
                                               _mm256_set1_epi16(0x1001));
    const __m256i picked = _mm256_packus_epi16(pairs, pairs);
    return _mm_unpacklo_epi16(lower(picked), upper(picked));
  }

  static Shorts negate_where(Shorts x, Shorts sign) {
    return reinterpret_cast<Shorts>(_mm256_sign_epi16(raw(x), raw(sign)));
  }
  static Ints negate_where(Ints x, Ints sign) {
    return reinterpret_cast<Ints>(_mm256_sign_epi32(raw(x), raw(sign)));
  }

  static std::int16_t highest(Shorts x) {
    // The one horizontal instruction finds an unsigned minimum; flipping 15 bits leads to it.
    const __m128i half = _mm_max_epi16(lower(raw(x)), upper(raw(x)));
    const __m128i least = _mm_minpos_epu16(half ^ _mm_set1_epi16(0x7fff));
    return static_cast<std::int16_t>(_mm_cvtsi128_si32(least) ^ 0x7fff);
  }
  static std::int32_t highest(Ints x) {
    __m128i most = _mm_max_epi32(lower(raw(x)), upper(raw(x)));
    most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0b01'00'11'10));
    return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0b10'11'00'01)));
  }

  // In pieces, because malloc and NumPy align to only 16 bytes.
  static void stream(void* target, __m128i x) {
    _mm_stream_si128(static_cast<__m128i*>(target), x);
  }
  template <class Vector>
  static void stream(void* target, Vector x) {
    stream(target, lower(raw(x)));
    stream(static_cast<__m128i*>(target) + 1, upper(raw(x)));
  }
};

}  // namespace

const PathKernels kAvx2Kernels = PathOf<Avx2>::kKernels;

}  // namespace kvcore::kernels

#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#endif

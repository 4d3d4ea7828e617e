// The NEON path, which every 64-bit Arm CPU has. portable.cpp says what each operation does.
#include "kernels/paths.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels/quantize.hpp"

namespace kvcore::kernels {
namespace {

struct Neon {
  using Floats = float32x4_t;
  using Ints = int32x4_t;
  using Unsigned = uint32x4_t;
  using Shorts = int16x8_t;
  static constexpr bool kStreams = false;

  static int8x8_t read(const std::byte* source) {
    return vld1_s8(reinterpret_cast<const std::int8_t*>(source));
  }

  static Ints from_bytes(const std::byte* source) {
    std::int32_t four = 0;
    std::memcpy(&four, source, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
  }
  static Shorts shorts_from_bytes(const std::byte* source) { return vmovl_s8(read(source)); }
  static Ints from_nibbles(const std::byte* source) {
    std::uint16_t four = 0;
    std::memcpy(&four, source, sizeof four);
    return vshlq_s32(vdupq_n_s32(four), Ints{0, -4, -8, -12}) & 15;
  }
  static Floats from_bfloats(const std::byte* source) {
    return vreinterpretq_f32_s32(vshll_n_s16(vreinterpret_s16_s8(read(source)), 16));
  }
  static Floats from_halves(const std::byte* source) {
    return vcvt_f32_f16(vreinterpret_f16_s8(read(source)));
  }
  static int16x4_t to_halves(Floats x) { return vreinterpret_s16_f16(vcvt_f16_f32(x)); }
  static Ints round(Floats x) { return vcvtnq_s32_f32(x); }
  static Floats multiply_add(Floats x, Floats y, Floats z) { return vfmaq_f32(z, x, y); }

  static Ints add_halves(Ints x, std::int16_t low, std::int16_t high) {
    return vmlal_n_s16(vmull_n_s16(vmovn_s32(x), low), vshrn_n_s32(x, 16), high);
  }

  static Shorts pack(Ints low, Ints high) { return vqmovn_high_s32(vqmovn_s32(low), high); }
  static Shorts shorts(Shorts packed) { return packed; }
  template <int kByte>
  static int8x8_t bytes(Shorts packed) {
    return kByte == 0 ? vmovn_s16(packed) : vshrn_n_s16(packed, 8);
  }
  static std::int32_t nibbles(Shorts packed) {
    return vget_lane_s32(vreinterpret_s32_s8(nibbles(packed, packed)), 0);
  }
  static int8x8_t nibbles(Shorts first, Shorts second) {
    return vmovn_s16(vsliq_n_s16(vuzp1q_s16(first, second), vuzp2q_s16(first, second), 4));
  }

  template <class Vector>
  static Vector negate_where(Vector x, Vector sign) {
    return sign < 0 ? -x : x;
  }

  static std::int16_t highest(Shorts x) { return vmaxvq_s16(x); }
  static std::int32_t highest(Ints x) { return vmaxvq_s32(x); }
};

}  // namespace

const PathKernels kNeonKernels = PathOf<Neon>::kKernels;

}  // namespace kvcore::kernels
#endif

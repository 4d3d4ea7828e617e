// Runs the kernels on seeded numbers of every kind, and fails unless each path of this CPU gives
// the bytes of the portable one. It prints their digests, by which two CPUs can be compared.
#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "kvcore/kernels.hpp"

namespace {

using namespace kvcore::kernels;
using Bytes = std::vector<std::byte>;
using Random = std::mt19937;

template <class Value>
struct Named {
  Value value;
  const char* name;
};

constexpr Named<Path> kOtherPaths[] = {{Path::kBest, "best"},
                                       {Path::kAvx2, "AVX2"},
                                       {Path::kAvx512, "AVX-512"},
                                       {Path::kNeon, "NEON"}};
constexpr Named<Codec> kCodecs[] = {{Codec::kNone, "none"},
                                    {Codec::kFp8, "fp8"},
                                    {Codec::kInt8, "int8"},
                                    {Codec::kInt4, "int4"},
                                    {Codec::kK8v4, "k8v4"}};

enum class Kind : std::uint8_t {
  kOrdinary,
  kWide,
  kAnyBits,
  kSubnormal,
  kZeros,
  kTies,
  kSomeSpecial,
  kAllSpecial
};
constexpr Named<Kind> kKinds[] = {{Kind::kOrdinary, "ordinary"},
                                  {Kind::kWide, "wide"},
                                  {Kind::kAnyBits, "any-bits"},
                                  {Kind::kSubnormal, "subnormal"},
                                  {Kind::kZeros, "zeros"},
                                  {Kind::kTies, "ties"},
                                  {Kind::kSomeSpecial, "some-special"},
                                  {Kind::kAllSpecial, "all-special"}};

// Makes numbers by integer arithmetic alone, so that every CPU starts from the same bits.
struct Format {
  Dtype dtype;
  const char* name;
  unsigned bits;
  unsigned fraction_bits;

  [[nodiscard]] std::uint32_t sign() const { return 1U << (bits - 1); }
  [[nodiscard]] std::uint32_t binade() const { return 1U << fraction_bits; }
  [[nodiscard]] std::uint32_t infinity() const { return sign() - binade(); }
  [[nodiscard]] std::uint32_t one() const { return sign() / 2 - binade(); }

  // Exact, for a count below 256.
  [[nodiscard]] std::uint32_t halves(std::uint32_t count) const {
    if (count == 0) return 0;
    const auto power = 31 - static_cast<unsigned>(std::countl_zero(count));
    return one() + (power - 2) * binade() + (count << (fraction_bits - power));
  }

  [[nodiscard]] std::uint32_t number(Kind kind, Codec codec, Random& random) const {
    const auto any = static_cast<std::uint32_t>(random());
    const auto below = [&](std::uint32_t end) {
      return static_cast<std::uint32_t>(random() % end);
    };
    const std::uint32_t negative = any & sign();
    if (kind == Kind::kAnyBits) return any;
    if (kind == Kind::kSubnormal) return negative | below(binade());
    if (kind == Kind::kZeros) return negative;
    if (kind == Kind::kWide) return negative | (one() - 14 * binade() + below(29 * binade()));
    if (kind == Kind::kTies) {
      // Most groups hold the top code's own value, which makes their scale 1.
      const bool is_top = below(4) == 0;
      if (codec == Codec::kInt4) return halves(is_top ? 30 * below(2) : below(31));
      if (codec != Codec::kFp8) return negative | halves(is_top ? 254 : below(255));
      const std::uint32_t sixteenths = is_top ? 22 * 16 + 12 : below(22 * 16 + 12);  // up to 448
      return negative | (one() - 14 * binade() + sixteenths * (binade() / 16));
    }
    if (kind == Kind::kAllSpecial || (kind == Kind::kSomeSpecial && below(50) == 0)) {
      // Among them are a signalling and a quiet NaN.
      const std::array special{0U,
                               1U,
                               binade() - 1,
                               binade(),
                               infinity() - 1,
                               infinity(),
                               infinity() + 1,
                               infinity() + binade() / 2};
      return negative | special[below(special.size())];
    }
    return negative | (one() - 4 * binade() + below(6 * binade()));
  }

  [[nodiscard]] Bytes block(const BlockShape& shape, Kind kind, Codec codec, Random& random) const {
    Bytes block(encoded_size(shape, Codec::kNone));
    for (std::size_t at = 0; at < block.size(); at += bits / 8) {
      const std::uint32_t made = number(kind, codec, random);
      std::memcpy(&block[at], &made, bits / 8);
    }
    return block;
  }
};

constexpr Format kFormats[] = {{Dtype::kFloat16, "float16", 16, 10},
                               {Dtype::kBfloat16, "bfloat16", 16, 7},
                               {Dtype::kFloat32, "float32", 32, 23}};

// Returns the bytes that `run(path)` gives on every path.
template <class Run>
Bytes compare(const std::string& name, Run run) {
  Bytes expected = run(Path::kPortable);
  for (const auto& [path, path_name] : kOtherPaths) {
    if (!is_supported(path) || run(path) == expected) continue;
    std::fprintf(stderr, "FAILED: the %s path differs on %s\n", path_name, name.c_str());
    std::exit(1);
  }
  std::uint64_t digest = 0;
  for (const std::byte byte : expected) {
    digest = std::rotl((digest + std::to_integer<unsigned>(byte) + 1) * 0x9e3779b97f4a7c15, 29);
  }
  std::printf("%s %016" PRIx64 "\n", name.c_str(), digest);
  return expected;
}

void compare_codec(const std::string& name, const BlockShape& shape, const Bytes& block,
                   Codec codec, std::uint32_t filled, Random& random) {
  constexpr std::array<std::int64_t, 1> kStart{};
  Bytes record = compare(name + " encode", [&](Path path) {
    Bytes out(encoded_size(shape, codec));
    recode(shape, {block, kStart}, {out, kStart, codec}, {filled, path});
    return out;
  });
  const auto decode = [&](Path path) {
    Bytes out(block.size());
    recode(shape, {record, kStart, codec}, {out, kStart}, {.path = path});
    return out;
  };
  compare(name + " decode", decode);
  // The record ends with codes, and an encoder does not make all that there are.
  const std::ptrdiff_t codes = shape.block_size * shape.kv_heads * shape.head_dim / 2;
  std::generate(record.end() - codes, record.end(),
                [&] { return static_cast<std::byte>(random()); });
  compare(name + " decode-any-codes", decode);
}

void compare_rotation(const std::string& name, const BlockShape& shape, const Bytes& block) {
  std::vector<double> frequencies(shape.head_dim / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i)
    frequencies[i] = 1 / static_cast<double>(i + 1);
  std::vector<SlotMove> moves;
  for (std::int64_t slot = 0; slot < shape.block_size; ++slot)
    moves.push_back({slot, slot, 1000 * slot - 77});
  const auto plane = std::ssize(block) / 2;
  const std::ptrdiff_t token = plane / shape.block_size;
  for (const bool interleaved : {false, true}) {
    compare(name + (interleaved ? " rotate-interleaved" : " rotate"), [&](Path path) {
      Bytes out = block;
      const Pool pool{shape, 1,     {out.data(), out.data() + plane},
                      plane, token, token / shape.kv_heads};
      move_slots(pool, moves, {frequencies, interleaved}, path);
      return out;
    });
  }
}

// Every bfloat16, which includes every tie of fp8, and the floats on either side of each.
void compare_cast() {
  std::vector<float> values;
  for (std::uint32_t high = 0; high <= 0xffff; ++high) {
    for (const std::uint32_t low : {0U, 1U, 0xffffU})
      values.push_back(std::bit_cast<float>(high << 16U | low));
  }
  compare("cast", [&](Path path) {
    Bytes out(values.size());
    cast_to_fp8(values, out, path);
    return out;
  });
}

}  // namespace

int main() {
  Random random(0);
  compare_cast();
  for (const Format& format : kFormats) {
    for (const auto& [kind, kind_name] : kKinds) {
      // Rows that every path pads, and rows of an odd and an even number of each path's steps.
      for (const std::uint32_t dim : {7U, 24U, 80U, 96U, 128U}) {
        const BlockShape shape{1, 16, 3, dim, format.dtype};
        const std::string name =
            std::string(format.name) + " " + kind_name + " " + std::to_string(dim);
        for (const auto& [codec, codec_name] : kCodecs) {
          const Bytes block = format.block(shape, kind, codec, random);
          compare_codec(name + " " + codec_name, shape, block, codec, 16, random);
          compare_codec(name + " " + codec_name + " unfinished", shape, block, codec, 5, random);
        }
        // Paths may differ on keys that are not finite.
        if (kind == Kind::kAnyBits || kind == Kind::kSomeSpecial || kind == Kind::kAllSpecial)
          continue;
        compare_rotation(name, shape, format.block(shape, kind, Codec::kNone, random));
      }
    }
  }
}

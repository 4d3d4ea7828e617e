#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvcore/scope.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

// Copies 64-bit ids to `target`. Those above kMaxCount all become that one placeholder, and are
// added to `media` with the ids themselves as the digest, so nothing is lost. Throws if one is
// negative.
void narrow_tokens(std::span<const std::int64_t> tokens, Token* target, std::vector<Media>& media);

}  // namespace kvcore

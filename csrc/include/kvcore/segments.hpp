// Reuse beyond prefixes: a document's KV is cached on its own, and copied to wherever a prompt has
// that document. The result is approximate, so it is never cached or hit as a prefix.
//
// All this needs a manager with one full group of size 1, and no stripes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kvcore/scope.hpp"
#include "kvcore/types.hpp"

namespace kvcore {

// Says that some tokens are a document on its own. By default it has a slot for each token, with
// the KV that the model gives it from position 0.
//
// Its sequence has those slots, and then copies of the last up to a whole block. The engine writes
// them all. It can hit in full, its rows never sample, and its tokens cannot change.
struct Segment {
  Label extractor;                      // what made the KV, if not the model alone
  std::vector<std::int32_t> positions;  // of the extractor's slots in the document, rising
};

// Of a composed prompt.
struct Part {
  Tokens tokens;
  std::optional<Segment> segment;  // without one, the tokens are computed in place
};

// Slots [begin, end) of a composed sequence are copied from a segment, and not computed.
struct Splice {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
};

}  // namespace kvcore

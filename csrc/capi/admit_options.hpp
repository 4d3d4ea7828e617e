// What a caller of kvcore.h says about a prompt.
#pragma once

#include <optional>
#include <vector>

#include "capi/boundary.hpp"

namespace kvcore::capi {

std::vector<Media> read_media(const kvcore_media* media, std::size_t count);
// These two take null.
std::optional<Segment> read_segment(const kvcore_segment* segment);
AdmitOptions read_options(const kvcore_admit_options* options);

}  // namespace kvcore::capi

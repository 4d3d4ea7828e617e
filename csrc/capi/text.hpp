// Names and labels. They are checked, because events pass them on to readers that decode them.
#pragma once

#include <string>

#include "kvcore/kvcore.h"
#include "kvcore/scope.hpp"

namespace kvcore::capi {

std::string read_name(const char* text, const char* name);
Label read_label(const kvcore_label& label, const char* name);
kvcore_label to_label(const Label& label) noexcept;  // points into `label`

}  // namespace kvcore::capi

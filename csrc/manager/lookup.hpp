// What the cache has of a prompt that is not admitted. These are the calls of BlockManager.
#pragma once

#include "manager/block_pool.hpp"

namespace kvcore {

Match lookup(const BlockPool& pool, Tokens tokens, const AdmitOptions& options);
Prefix prefix_of(const BlockPool& pool, Tokens tokens, const AdmitOptions& options);

}  // namespace kvcore

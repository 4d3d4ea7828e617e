// The audit of every invariant, and of who owns each block. It throws at the first fault.
#pragma once

#include <functional>

#include "manager/pins.hpp"
#include "manager/steps.hpp"

namespace kvcore {

using VisitTable = std::function<void(const BlockTable&)>;

// Compares the pool's counts with the tables that `for_each_table` shows it, which must be all.
void check_pool(const BlockPool& pool,
                const std::function<void(const VisitTable&)>& for_each_table);

void check_all(const BlockPool& pool, Sequences& sequences, const Steps& steps, const Loads& loads,
               const Pins& pins);

}  // namespace kvcore

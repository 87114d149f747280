#pragma once

#include <string>

#include "core/settings.h"
#include "ringfuse/membership.h"

namespace ringfuse {

// For the tasks of an srun that has no PMIx. They meet in a folder of `settings.meetings`, which
// only their user can read, and which is gone when the result is. `name` is the same on all ranks,
// and no other meeting has it meanwhile.
Rendezvous file_rendezvous(const Settings& settings, const std::string& name, int rank, int size);

}  // namespace ringfuse

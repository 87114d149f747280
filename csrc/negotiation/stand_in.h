#pragma once

#include <string>
#include <string_view>

#include "ops/operation.h"

// A rank that has joined learns each operation from a rank that has not.
namespace ringfuse {

// Appends to `text`.
void describe(const Operation& operation, std::string& text);

// Takes one description from the front of `text`.
OperationPtr make_stand_in(std::string_view& text);

}  // namespace ringfuse

#pragma once

#include "ringfuse/communicator.h"
#include "ringfuse/errors.h"
#include "ringfuse/tensor.h"

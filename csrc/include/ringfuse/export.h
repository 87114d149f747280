#pragma once

#define RINGFUSE_API __attribute__((visibility("default")))

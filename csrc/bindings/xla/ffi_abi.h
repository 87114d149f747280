#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// What Ringfuse uses of XLA's foreign function interface, so that no build needs jaxlib.
// test_jax_interface.py compares it with the headers of the oldest and the newest.
namespace ringfuse::xla {

// The oldest version, which later jaxlibs take too.
inline constexpr int kMajorVersion = 0;
inline constexpr int kMinorVersion = 1;

// NOLINTBEGIN(performance-enum-size): C's
enum class ExtensionType : int { kMetadata = 1 };
enum class ErrorCode : int { kInvalidArgument = 3, kFailedPrecondition = 9, kAborted = 10 };
enum class DataType : int {
  kPred = 1,
  kS8,
  kS16,
  kS32,
  kS64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kF32,
  kF64,
  kC64 = 15,
  kBF16,
  kC128 = 18,
};
// NOLINTEND(performance-enum-size)

struct Error;
struct Context;

struct Extension {
  std::size_t size;
  ExtensionType type;
  Extension* next;
};

// Most structs begin with this.
struct Head {
  std::size_t size;
  Extension* extensions;
};

struct Version {
  Head head;
  int major;
  int minor;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct ErrorArguments {
  Head head;
  const char* message;
  ErrorCode code;
};

struct StreamArguments {
  Head head;
  Context* context;
  void* stream;
};

struct DeviceArguments {
  Head head;
  Context* context;
  std::int32_t ordinal;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*create_error)(ErrorArguments*);
  std::array<void*, 3> unused_1;
  Error* (*get_stream)(StreamArguments*);
  std::array<void*, 12> unused_2;
  Error* (*get_device)(DeviceArguments*);
};

struct Buffer {
  Head head;
  DataType type;
  void* data;
  std::int64_t rank;
  std::int64_t* extents;
};

struct Buffers {
  Head head;
  std::int64_t count;
  int* kinds;
  Buffer** buffers;
};

struct Text {
  const char* data;
  std::size_t length;
};

struct Scalar {
  DataType type;
  void* value;
};

struct Attributes {
  Head head;
  std::int64_t count;
  int* kinds;
  Text** names;
  void** values;
};

struct CallFrame {
  Head head;
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace ringfuse::xla

// Compiles only if cuda/module/nccl_abi.h agrees with the real nccl.h.
#include <nccl.h>

#include <type_traits>

#include "cuda/module/nccl_abi.h"

namespace ringfuse::cuda::nccl {
namespace {

// The real type for each of ours.
template <class T>
struct Real {
  using type = T;
};
template <class T>
using RealType = typename Real<T>::type;
template <>
struct Real<Result> {
  using type = ncclResult_t;
};
template <>
struct Real<Type> {
  using type = ncclDataType_t;
};
template <>
struct Real<Op> {
  using type = ncclRedOp_t;
};
template <>
struct Real<Config> {
  using type = ncclConfig_t;
};
template <>
struct Real<CommId> {
  using type = ncclUniqueId;
};
template <>
struct Real<OpaqueComm> {
  using type = ncclComm;
};
template <class T>
struct Real<T*> {
  using type = RealType<T>*;
};
template <class Returned, class... Arguments>
struct Real<Returned(Arguments...)> {
  using type = RealType<Returned>(RealType<Arguments>...);
};

#define RINGFUSE_CHECK(name, ...) \
  static_assert(std::is_same_v<RealType<__VA_ARGS__>, decltype(nccl##name)>);
RINGFUSE_NCCL_FUNCTIONS(RINGFUSE_CHECK)

template <class Ours>
constexpr bool same(Ours ours, RealType<Ours> real) {
  return sizeof ours == sizeof real && int(ours) == int(real);
}

static_assert(same(Result::kSuccess, ncclSuccess) && same(Result::kInProgress, ncclInProgress));
static_assert(same(Result::kCudaError, ncclUnhandledCudaError));
static_assert(same(Type::kInt8, ncclInt8) && same(Type::kUInt8, ncclUint8));
static_assert(same(Type::kInt32, ncclInt32) && same(Type::kUInt32, ncclUint32));
static_assert(same(Type::kInt64, ncclInt64) && same(Type::kUInt64, ncclUint64));
static_assert(same(Type::kFloat16, ncclFloat16) && same(Type::kBFloat16, ncclBfloat16));
static_assert(same(Type::kFloat32, ncclFloat32) && same(Type::kFloat64, ncclFloat64));
static_assert(same(Op::kSum, ncclSum) && same(Op::kProduct, ncclProd) &&
              same(Op::kAverage, ncclAvg));
static_assert(same(Op::kMin, ncclMin) && same(Op::kMax, ncclMax));

// NOLINTNEXTLINE(misc-redundant-expression): that the sides are equal is the point
static_assert(sizeof(CommId) == sizeof(ncclUniqueId) && alignof(CommId) == alignof(ncclUniqueId));
static_assert(std::is_trivially_copyable_v<CommId>);  // So that it is passed as a C struct is.
static_assert(kOldestVersion == NCCL_VERSION(2, 14, 0));

constexpr ncclConfig_t kRealConfig = NCCL_CONFIG_INITIALIZER;
static_assert(Config().magic == kRealConfig.magic);
static_assert(offsetof(Config, size) == offsetof(ncclConfig_t, size));
static_assert(offsetof(Config, magic) == offsetof(ncclConfig_t, magic));
static_assert(offsetof(Config, version) == offsetof(ncclConfig_t, version));
static_assert(offsetof(Config, blocking) == offsetof(ncclConfig_t, blocking));

}  // namespace
}  // namespace ringfuse::cuda::nccl

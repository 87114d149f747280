// What Ringfuse uses of MPI, in Open MPI's binary interface or, with RINGFUSE_MPICH_ABI, in the one
// that MPICH, Intel MPI and Cray's share. So a build needs no MPI, and runs with any of them.
#pragma once

#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming,performance-no-int-to-ptr,*-macro-*): MPI's own
#pragma GCC visibility push(default)
extern "C" {

struct MPI_Status;

#ifdef RINGFUSE_MPICH_ABI

using MPI_Handle = int;

inline constexpr MPI_Handle MPI_COMM_NULL = 0x04000000;
inline constexpr MPI_Handle MPI_COMM_WORLD = 0x44000000;
inline constexpr MPI_Handle MPI_COMM_SELF = 0x44000001;
inline constexpr MPI_Handle MPI_REQUEST_NULL = 0x2c000000;
inline constexpr MPI_Handle MPI_ERRORS_RETURN = 0x54000001;
inline constexpr MPI_Handle MPI_BYTE = 0x4c00010d;
inline constexpr MPI_Handle MPI_FLOAT = 0x4c00040a;
inline constexpr MPI_Handle MPI_DOUBLE = 0x4c00080b;
inline constexpr MPI_Handle MPI_MAX = 0x58000001;
inline constexpr MPI_Handle MPI_SUM = 0x58000003;
inline constexpr int MPI_TAG_UB = 0x64400001;
#define MPI_STATUS_IGNORE reinterpret_cast<MPI_Status*>(1)
#define MPI_IN_PLACE reinterpret_cast<void*>(std::intptr_t{-1})
#define MPI_Comm_f2c(communicator) (communicator)

#else

struct OpenMpiObject;
using MPI_Handle = OpenMpiObject*;

extern OpenMpiObject ompi_mpi_comm_null, ompi_mpi_comm_world, ompi_mpi_comm_self, ompi_request_null,
    ompi_mpi_errors_return, ompi_mpi_byte, ompi_mpi_float, ompi_mpi_double, ompi_mpi_op_max,
    ompi_mpi_op_sum;
#define MPI_COMM_NULL (&ompi_mpi_comm_null)
#define MPI_COMM_WORLD (&ompi_mpi_comm_world)
#define MPI_COMM_SELF (&ompi_mpi_comm_self)
#define MPI_REQUEST_NULL (&ompi_request_null)
#define MPI_ERRORS_RETURN (&ompi_mpi_errors_return)
#define MPI_BYTE (&ompi_mpi_byte)
#define MPI_FLOAT (&ompi_mpi_float)
#define MPI_DOUBLE (&ompi_mpi_double)
#define MPI_MAX (&ompi_mpi_op_max)
#define MPI_SUM (&ompi_mpi_op_sum)
inline constexpr int MPI_TAG_UB = 0;
#define MPI_STATUS_IGNORE nullptr
#define MPI_IN_PLACE reinterpret_cast<void*>(1)
MPI_Handle MPI_Comm_f2c(int communicator);

#endif

using MPI_Comm = MPI_Handle;
using MPI_Group = MPI_Handle;
using MPI_Request = MPI_Handle;

inline constexpr int MPI_SUCCESS = 0;
enum : std::uint8_t { MPI_THREAD_SINGLE = 0, MPI_THREAD_SERIALIZED = 2, MPI_THREAD_MULTIPLE = 3 };
// The larger of the two interfaces' values.
inline constexpr int MPI_MAX_ERROR_STRING = 1024;
inline constexpr int MPI_MAX_LIBRARY_VERSION_STRING = 8192;

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided);
int MPI_Initialized(int* flag);
int MPI_Finalize();
int MPI_Finalized(int* flag);
int MPI_Query_thread(int* provided);
int MPI_Is_thread_main(int* flag);
int MPI_Error_string(int code, char* text, int* length);
int MPI_Get_library_version(char* text, int* length);

int MPI_Comm_rank(MPI_Comm comm, int* rank);
int MPI_Comm_size(MPI_Comm comm, int* size);
int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* made);
int MPI_Comm_idup(MPI_Comm comm, MPI_Comm* made, MPI_Request* request);
int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm* made);
int MPI_Comm_group(MPI_Comm comm, MPI_Group* group);
int MPI_Group_incl(MPI_Group group, int count, const int* ranks, MPI_Group* made);
int MPI_Group_free(MPI_Group* group);
int MPI_Comm_set_errhandler(MPI_Comm comm, MPI_Handle handler);
int MPI_Comm_create_keyval(int (*copy)(MPI_Comm, int, void*, void*, void*, int*),
                           int (*destroy)(MPI_Comm, int, void*, void*), int* key, void* state);
int MPI_Comm_set_attr(MPI_Comm comm, int key, void* value);
int MPI_Comm_get_attr(MPI_Comm comm, int key, void* value, int* found);

int MPI_Send(const void* data, int count, MPI_Handle type, int peer, int tag, MPI_Comm comm);
int MPI_Isend(const void* data, int count, MPI_Handle type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request);
int MPI_Issend(const void* data, int count, MPI_Handle type, int peer, int tag, MPI_Comm comm,
               MPI_Request* request);
int MPI_Irecv(void* data, int count, MPI_Handle type, int peer, int tag, MPI_Comm comm,
              MPI_Request* request);
int MPI_Iprobe(int peer, int tag, MPI_Comm comm, int* found, MPI_Status* status);
int MPI_Test(MPI_Request* request, int* done, MPI_Status* status);
int MPI_Cancel(MPI_Request* request);
int MPI_Request_free(MPI_Request* request);
int MPI_Allreduce(const void* input, void* output, int count, MPI_Handle type, MPI_Handle op,
                  MPI_Comm comm);
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming,performance-no-int-to-ptr,*-macro-*)

#pragma once

#include <mpi.h>

#include <cstdint>
#include <oneapi/ccl.hpp>
#include <span>

namespace ringfuse::bench {

// oneCCL, on the ranks of MPI_COMM_WORLD.
class OneCcl {
 public:
  void sum_bfloat16(std::span<std::uint16_t> bits) {
    ccl::allreduce(bits.data(), bits.data(), bits.size(), ccl::datatype::bfloat16,
                   ccl::reduction::sum, communicator_)
        .wait();
  }

 private:
  static ccl::communicator connect() {
    int rank = 0;
    int size = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ccl::init();
    auto store = rank == 0 ? ccl::create_main_kvs() : nullptr;
    auto address = rank == 0 ? store->get_address() : ccl::kvs::address_type();
    MPI_Bcast(address.data(), int(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
    return ccl::create_communicator(size, rank, rank == 0 ? store : ccl::create_kvs(address));
  }

  ccl::communicator communicator_ = connect();
};

}  // namespace ringfuse::bench

include_directories(${PROJECT_SOURCE_DIR})

add_executable(ringfuse_growth EXCLUDE_FROM_ALL growth.cpp)
target_link_libraries(ringfuse_growth PRIVATE ringfuse_objects)

if(RINGFUSE_BUILD_TESTS AND RINGFUSE_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "The races use MPI's C interface")
  find_package(MPI COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  # `make bench` compiles it once for each MPI that it finds.
  add_executable(beside_mpi EXCLUDE_FROM_ALL beside_mpi.cpp)
  target_link_libraries(beside_mpi PRIVATE ringfuse_race MPI::MPI_CXX)
endif()

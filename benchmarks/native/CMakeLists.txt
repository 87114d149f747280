add_library(ringfuse_race STATIC race.cpp)
target_include_directories(ringfuse_race PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ringfuse_race PUBLIC ringfuse)

add_executable(ringfuse_growth EXCLUDE_FROM_ALL growth.cpp)
target_include_directories(ringfuse_growth PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(ringfuse_growth PRIVATE ringfuse_objects)

if(MPI_CXX_FOUND)
  add_library(ringfuse_bench STATIC allreduce_bench.cpp)
  target_link_libraries(ringfuse_bench PUBLIC ringfuse_race PRIVATE MPI::MPI_CXX)
  # `make bench` compiles it once for each MPI that it finds.
  add_executable(beside_mpi EXCLUDE_FROM_ALL beside_mpi.cpp)
  target_link_libraries(beside_mpi PRIVATE ringfuse_race MPI::MPI_CXX)
endif()

if(TARGET ringfuse_cuda)
  add_library(ringfuse_gpu_bench STATIC gpu_bench.cpp)
  target_include_directories(ringfuse_gpu_bench PUBLIC ${PROJECT_SOURCE_DIR}/csrc)
  target_link_libraries(ringfuse_gpu_bench PUBLIC ringfuse_race PRIVATE CUDA::cudart_static)
endif()

# What `ringfuse bench` runs.
add_library(ringfuse_race STATIC race.cpp)
target_include_directories(ringfuse_race PUBLIC ..)
target_link_libraries(ringfuse_race PUBLIC ringfuse)

if(RINGFUSE_WITH_MPI)
  add_library(ringfuse_bench STATIC allreduce_bench.cpp)
  target_link_libraries(ringfuse_bench PUBLIC ringfuse_race)
endif()

if(TARGET ringfuse_cuda)
  add_library(ringfuse_gpu_bench STATIC gpu_bench.cpp)
  target_link_libraries(ringfuse_gpu_bench PUBLIC ringfuse_race PRIVATE CUDA::cudart_static)
endif()

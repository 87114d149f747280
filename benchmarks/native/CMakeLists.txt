add_library(ringfuse_bench STATIC allreduce_bench.cpp)
target_include_directories(ringfuse_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ringfuse_bench PUBLIC ringfuse PRIVATE MPI::MPI_CXX)

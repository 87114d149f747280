add_executable(ringfuse_tests
  adasum_test.cpp
  algorithm_test.cpp
  codec_test.cpp
  collectives_test.cpp
  compression_test.cpp
  control_test.cpp
  diagnosis_test.cpp
  failure_test.cpp
  fusion_test.cpp
  gpu/aborts_test.cpp
  gpu/faults_test.cpp
  gpu/gpu_double.cpp
  gpu/kernels_test.cpp
  gpu/launches_test.cpp
  gpu/machine.cpp
  gpu/nccl_world.cpp
  gpu/streams_test.cpp
  gpu/turns_test.cpp
  hand_back_test.cpp
  join_test.cpp
  kernels_test.cpp
  limits_test.cpp
  messages_test.cpp
  mismatch_test.cpp
  numerics_test.cpp
  overlap_test.cpp
  pacing_test.cpp
  peer_memory_test.cpp
  phase_timer_test.cpp
  progress_test.cpp
  quantized_test.cpp
  rooted_test.cpp
  scatter_test.cpp
  settings_test.cpp
  small_calls_test.cpp
  stall_test.cpp
  statistics_test.cpp
  subsets_test.cpp
  support/job.cpp
  support/oracle.cpp
  support/sanitizer.cpp
  support/table.cpp
  tcp_handshake_test.cpp
  tcp_stream_test.cpp
  tcp_transport_test.cpp
  timeline_test.cpp)
target_include_directories(ringfuse_tests PRIVATE .)
target_link_libraries(ringfuse_tests PRIVATE ringfuse_objects GTest::gmock GTest::gtest_main)
target_compile_options(ringfuse_tests PRIVATE -ffp-contract=off)
set_target_properties(ringfuse_tests PROPERTIES UNITY_BUILD_BATCH_SIZE 12)
target_precompile_headers(ringfuse_tests PRIVATE ${standard_headers} <random> <gmock/gmock.h>)
add_test(NAME ringfuse_tests COMMAND ringfuse_tests)

set(core ${PROJECT_SOURCE_DIR}/csrc)
add_library(ringfuse_cuda_double MODULE gpu/double_module.cpp gpu/gpu_double.cpp gpu/machine.cpp
  gpu/nccl_world.cpp support/oracle.cpp ${core}/core/tensor.cpp ${core}/core/text.cpp)
target_include_directories(ringfuse_cuda_double PRIVATE . ${core} ${core}/include)
target_link_libraries(ringfuse_cuda_double PRIVATE GTest::gtest)

if(TARGET ringfuse_cuda)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(NCCL_INCLUDE_DIR)
  add_library(ringfuse_nccl_abi_check OBJECT gpu/nccl_abi_check.cpp)
  target_include_directories(ringfuse_nccl_abi_check SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(ringfuse_nccl_abi_check PRIVATE ringfuse_cuda_objects)
  add_custom_target(ringfuse_cuda_checks DEPENDS ringfuse_cuda_objects ringfuse_nccl_abi_check)
else()
  add_custom_target(ringfuse_cuda_checks
    COMMAND ${CMAKE_COMMAND} -E echo "Skipped the CUDA checks: they need nvcc and nccl.h.")
endif()

add_executable(ringfuse_tests
  adasum_test.cpp
  collectives_test.cpp
  compression_test.cpp
  control_test.cpp
  dealing_test.cpp
  failure_test.cpp
  fusion_test.cpp
  join_test.cpp
  kernels_test.cpp
  mismatch_test.cpp
  numerics_test.cpp
  progress_test.cpp
  settings_test.cpp
  stall_test.cpp
  subsets_test.cpp
  support/job.cpp
  support/oracle.cpp
  support/table.cpp
  tcp_handshake_test.cpp
  tcp_stream_test.cpp
  tcp_transport_test.cpp
  timeline_test.cpp)
target_include_directories(ringfuse_tests PRIVATE .)
target_link_libraries(ringfuse_tests PRIVATE ringfuse_objects GTest::gmock GTest::gtest_main)
target_compile_options(ringfuse_tests PRIVATE -ffp-contract=off)
add_test(NAME ringfuse_tests COMMAND ringfuse_tests)

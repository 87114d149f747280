# The tests link these objects directly, to reach what the shared library hides.
add_library(ringfuse_objects OBJECT
  api/communicator.cpp
  api/communicator_calls.cpp
  api/handle.cpp
  api/timeline_session.cpp
  bootstrap/group_context.cpp
  collectives/adasum.cpp
  collectives/algorithm.cpp
  collectives/allgather.cpp
  collectives/allreduce.cpp
  collectives/alltoall.cpp
  collectives/broadcast.cpp
  collectives/calibrate.cpp
  collectives/fused.cpp
  collectives/host/host_steps.cpp
  collectives/host/single_copy.cpp
  collectives/host/zero_copy.cpp
  collectives/network/butterfly_allreduce.cpp
  collectives/network/direct_allreduce.cpp
  collectives/network/link_meter.cpp
  collectives/network/pacing.cpp
  collectives/network/pipeline.cpp
  collectives/network/quantized.cpp
  collectives/network/ring_allreduce.cpp
  collectives/network/shard.cpp
  collectives/reduce.cpp
  collectives/side_channel.cpp
  collectives/topology.cpp
  control/agent_client.cpp
  control/control_plane.cpp
  control/control_thread.cpp
  control/link.cpp
  control/tree_query.cpp
  core/identity.cpp
  core/os/cgroup.cpp
  core/os/file_descriptor.cpp
  core/os/module.cpp
  core/os/process.cpp
  core/overlap.cpp
  core/settings.cpp
  core/strided.cpp
  core/tensor.cpp
  core/text.cpp
  cuda/api.cpp
  cuda/clique.cpp
  cuda/format.cpp
  cuda/gpu.cpp
  cuda/ordering.cpp
  cuda/sequence.cpp
  cuda/watchdog.cpp
  diagnostics/call.cpp
  diagnostics/diagnosis.cpp
  diagnostics/failure_record.cpp
  diagnostics/failure_snapshots.cpp
  diagnostics/inspector.cpp
  diagnostics/pending_ops.cpp
  diagnostics/rank_snapshot.cpp
  diagnostics/rank_state.cpp
  diagnostics/stall_watch.cpp
  diagnostics/stalls.cpp
  diagnostics/ticker.cpp
  engine/driver.cpp
  engine/engine.cpp
  engine/messages.cpp
  engine/progress_thread.cpp
  exec/executor.cpp
  exec/gpu/gpu_adasum.cpp
  exec/gpu/gpu_executor.cpp
  exec/gpu/gpu_rendezvous.cpp
  exec/gpu/gpu_transfer.cpp
  exec/host_transfer.cpp
  exec/quantizer.cpp
  kernels/codec.cpp
  kernels/convert.cpp
  kernels/copy.cpp
  kernels/reduce.cpp
  kernels/reduce_float.cpp
  kernels/reduce_integer.cpp
  kernels/statistics.cpp
  negotiation/host_sums.cpp
  negotiation/mismatch.cpp
  negotiation/readiness_table.cpp
  negotiation/rounds.cpp
  negotiation/stand_in.cpp
  net/local_socket.cpp
  net/secret.cpp
  net/socket.cpp
  net/tcp_handshake.cpp
  net/tcp_socket.cpp
  ops/memory_claims.cpp
  ops/operation.cpp
  ops/plan.cpp
  ops/requests.cpp
  p2p/gpu_handshake.cpp
  p2p/links.cpp
  p2p/messenger.cpp
  p2p/network_link.cpp
  p2p/protocol.cpp
  shm/heap.cpp
  shm/host_group.cpp
  shm/peer_memory.cpp
  shm/segment.cpp
  shm/waiter.cpp
  tracing/clock_sync.cpp
  tracing/phase_timer.cpp
  tracing/phase_timer_observer.cpp
  tracing/timeline_events.cpp
  tracing/timeline_observer.cpp
  tracing/timeline_recorder.cpp
  transport/file_rendezvous.cpp
  transport/in_process.cpp
  transport/launcher.cpp
  transport/mpi_library.cpp
  transport/rank_claim.cpp
  transport/socket_alarm.cpp
  transport/tcp_rendezvous.cpp
  transport/tcp_stream.cpp
  transport/tcp_transport.cpp
)
target_include_directories(ringfuse_objects PUBLIC . include)
target_compile_definitions(ringfuse_objects PRIVATE RINGFUSE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ringfuse_objects
  PUBLIC ringfuse_timeline hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})
# A unit for each folder, so a file's private names need only differ from its neighbours'.
set_target_properties(ringfuse_objects PROPERTIES UNITY_BUILD_MODE GROUP)
get_target_property(sources ringfuse_objects SOURCES)
list(FILTER sources EXCLUDE REGEX ^kernels/)  # Highway includes each of these once for each target.
foreach(source IN LISTS sources)
  string(REGEX MATCH ^[^/]+ folder ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
# Parsing these is half the work of compiling most files.
set(standard_headers <algorithm> <chrono> <complex> <condition_variable> <functional> <future> <map>
  <memory> <sstream> <thread> <unordered_map> <vector>)
set(standard_headers ${standard_headers} PARENT_SCOPE)
target_precompile_headers(ringfuse_objects PRIVATE ${standard_headers})
# A fused multiply-add would round differently from the instruction sets that have none.
set_source_files_properties(kernels/codec.cpp kernels/reduce_float.cpp kernels/reduce_integer.cpp
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off SKIP_PRECOMPILE_HEADERS ON)

# A small allreduce makes dozens of short calls, so a jump through the PLT for each would show.
target_compile_options(ringfuse_objects PRIVATE -fno-plt -fno-semantic-interposition)

add_library(ringfuse SHARED)
target_link_options(ringfuse PRIVATE LINKER:-Bsymbolic-functions)
add_library(ringfuse::ringfuse ALIAS ringfuse)
target_link_libraries(ringfuse PRIVATE ringfuse_objects)
target_compile_features(ringfuse PUBLIC cxx_std_20)
target_include_directories(ringfuse PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

if(RINGFUSE_WITH_MPI)
  # They link to no MPI: its library is chosen, and loaded first, when a job starts.
  foreach(abi open mpich)
    add_library(ringfuse_mpi_${abi} MODULE transport/mpi_module.cpp transport/mpi_process.cpp)
    target_include_directories(ringfuse_mpi_${abi} PRIVATE . include)
    target_link_libraries(ringfuse_mpi_${abi} PRIVATE Threads::Threads)
  endforeach()
  target_compile_definitions(ringfuse_mpi_mpich PRIVATE RINGFUSE_MPICH_ABI)
endif()

add_library(ringfuse_port_guard MODULE port_guard/port_guard.cpp)
target_include_directories(ringfuse_port_guard PRIVATE include)
# A preloaded libstdc++ would take the place of the one that a program brings.
target_compile_options(ringfuse_port_guard PRIVATE -fno-exceptions)
target_link_options(ringfuse_port_guard PRIVATE LINKER:--as-needed)
target_link_libraries(ringfuse_port_guard PRIVATE ${CMAKE_DL_LIBS})

if(CMAKE_CUDA_COMPILER_LOADED)
  add_subdirectory(cuda/module)
endif()

if(TARGET onednn::onednn)
  add_subdirectory(cnn)
endif()

add_subdirectory(bench)

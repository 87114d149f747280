find_package(Python 3.9 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Building Ringfuse from source needs Python 3.9 or later with its headers. "
                      "Install them: `apt install python3-dev` or `dnf install python3-devel`.")
endif()
find_package(pybind11 CONFIG REQUIRED)

function(ringfuse_add_extension name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  pybind11_add_module(${name} NO_EXTRAS ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ..)
  target_link_libraries(${name} PRIVATE ringfuse ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS ${name} DESTINATION .)
endfunction()

ringfuse_add_extension(_core
  SOURCES arrays/arrays.cpp arrays/digests.cpp arrays/dlpack.cpp arrays/pins.cpp call_site.cpp
          collectives.cpp faults.cpp interpreter.cpp joining.cpp flat_calls.cpp modules/core.cpp
          numbered.cpp operands.cpp options.cpp pending.cpp profiling.cpp refusals.cpp)
set_target_properties(_core PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(_core PRIVATE RINGFUSE_VERSION="${PROJECT_VERSION}")
ringfuse_add_extension(_xla SOURCES modules/xla.cpp xla/call.cpp)
if(TARGET ringfuse_cnn)
  ringfuse_add_extension(_cnn SOURCES modules/cnn.cpp LIBRARIES ringfuse_cnn)
endif()
if(TARGET ringfuse_bench)
  ringfuse_add_extension(_bench SOURCES modules/bench.cpp LIBRARIES ringfuse_bench)
endif()
if(TARGET ringfuse_gpu_bench)
  ringfuse_add_extension(_gpu_bench SOURCES modules/gpu_bench.cpp LIBRARIES ringfuse_gpu_bench)
endif()

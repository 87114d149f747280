# Installed copies win. What the core needs is downloaded otherwise; what is optional is left out.
include(FetchContent)

set(HWY_ENABLE_CONTRIB OFF CACHE BOOL "")
set(HWY_ENABLE_EXAMPLES OFF CACHE BOOL "")
set(HWY_ENABLE_INSTALL OFF CACHE BOOL "")
set(HWY_ENABLE_TESTS OFF CACHE BOOL "")
set(JSON_SystemInclude ON CACHE BOOL "")
set(INSTALL_GTEST OFF CACHE BOOL "")
FetchContent_Declare(hwy
  GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.2.0 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 1.0.3 CONFIG)
FetchContent_Declare(nlohmann_json
  GIT_REPOSITORY https://github.com/nlohmann/json.git GIT_TAG v3.11.3 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS 3.9 CONFIG)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS NAMES GTest)

find_package(Threads REQUIRED)
find_package(hwy 1.0.3 CONFIG QUIET)
find_package(nlohmann_json 3.9 CONFIG QUIET)
if(NOT hwy_FOUND OR NOT nlohmann_json_FOUND)
  message(WARNING "Highway or nlohmann/json is not installed, so CMake downloads it with git. If "
                  "that fails, install both: `apt install libhwy-dev nlohmann-json3-dev`.")
endif()
FetchContent_MakeAvailable(hwy nlohmann_json)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(RINGFUSE_BUILD_TESTS)
  FetchContent_MakeAvailable(googletest)
endif()

if(RINGFUSE_WITH_CUDA AND CMAKE_VERSION VERSION_LESS 3.25.2)
  message(WARNING "CUDA in C++20 needs CMake 3.25.2 or later. This build takes CPU tensors only.")
elseif(RINGFUSE_WITH_CUDA)
  find_package(CUDAToolkit 12.0 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    endif()
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      # The driver compiles the PTX, which is Turing's, for any GPU that has no code of its own.
      set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
      if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
        list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real)
      endif()
    endif()
    enable_language(CUDA)
  else()
    message(WARNING "No CUDA toolkit of 12.0 or later was found. This build takes CPU tensors only.")
  endif()
endif()

if(RINGFUSE_WITH_ONEDNN)
  # Not find_package(dnnl): Debian's package file fails without OpenCL's headers, which no CPU
  # program needs.
  find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.hpp)
  find_library(ONEDNN_LIBRARY dnnl)
  find_package(OpenMP COMPONENTS CXX)
  if(ONEDNN_INCLUDE_DIR AND ONEDNN_LIBRARY AND OpenMP_CXX_FOUND)
    add_library(onednn::onednn UNKNOWN IMPORTED)
    set_target_properties(onednn::onednn PROPERTIES
      IMPORTED_LOCATION ${ONEDNN_LIBRARY}
      INTERFACE_INCLUDE_DIRECTORIES ${ONEDNN_INCLUDE_DIR}
      INTERFACE_LINK_LIBRARIES OpenMP::OpenMP_CXX)
  else()
    message(WARNING "oneDNN or OpenMP was not found. This build has no reference model.")
  endif()
endif()

# The objects need nothing else built, so the tests can check them quickly.
add_library(ringfuse_cuda_objects OBJECT cuda_calls.cpp kernels.cu nccl_calls.cpp nccl_library.cpp)
target_include_directories(ringfuse_cuda_objects PUBLIC ../.. ../../include)
target_link_libraries(ringfuse_cuda_objects PUBLIC CUDA::cudart_static)
set(nvcc_options --expt-relaxed-constexpr --threads=0 -Xptxas=--warn-on-spills)
if(RINGFUSE_WERROR)
  list(APPEND nvcc_options --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_compile_options(ringfuse_cuda_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
set_target_properties(ringfuse_cuda_objects PROPERTIES
  CUDA_STANDARD 20
  CUDA_VISIBILITY_PRESET hidden)

# The CUDA runtime is linked in and hidden, so the module needs only the driver, and does not mind
# which runtime the framework brings.
add_library(ringfuse_cuda MODULE)
target_link_libraries(ringfuse_cuda PRIVATE ringfuse_cuda_objects ringfuse)
target_link_options(ringfuse_cuda PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(ringfuse_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/csrc
  INSTALL_RPATH_USE_LINK_PATH OFF
  # The second is where NVIDIA's wheel puts NCCL.
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../../nvidia/nccl/lib")

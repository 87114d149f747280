# Says what to install, where CMake's own error would not.
string(CONCAT no_compiler
  "Building Ringfuse from source needs a C++20 compiler: GCC 11, Clang 16, or later. Install one "
  "(`apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`), or name it in CXX. "
  "A wheel of Ringfuse needs none.")
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # Or the next run would not look again.
  message(FATAL_ERROR "${no_compiler} None was found.")
endif()
enable_language(CXX)
if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "${no_compiler} ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}.")
endif()

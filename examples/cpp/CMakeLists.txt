cmake_minimum_required(VERSION 3.16)
project(ringfuse_example CXX)

find_package(ringfuse REQUIRED)
add_executable(average average.cpp)
target_link_libraries(average PRIVATE ringfuse::ringfuse)

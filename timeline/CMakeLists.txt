add_library(ringfuse_timeline STATIC trace_file.cpp trace_writer.cpp)
target_include_directories(ringfuse_timeline PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ringfuse_timeline PUBLIC nlohmann_json::nlohmann_json Threads::Threads)

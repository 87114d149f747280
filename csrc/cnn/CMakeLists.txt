add_library(ringfuse_cnn STATIC layers.cpp model.cpp trainer.cpp unpool.cpp)
target_include_directories(ringfuse_cnn PUBLIC ..)
target_link_libraries(ringfuse_cnn PUBLIC ringfuse PRIVATE onednn::onednn)
# GCC vectorises a choice between floats only if comparing them cannot trap.
target_compile_options(ringfuse_cnn PRIVATE -fno-trapping-math)

add_library(ringfuse_cnn STATIC layers.cpp model.cpp trainer.cpp)
target_include_directories(ringfuse_cnn PUBLIC ..)
target_link_libraries(ringfuse_cnn PUBLIC ringfuse PRIVATE onednn::onednn)

// libstdc++ counts an exception's references in code that ThreadSanitizer cannot see. So a progress
// thread that drops the last one seems to race with the thread that caught the exception earlier.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): the runtime's name
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::__exception_ptr::\n";
}

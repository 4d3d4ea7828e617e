# The test of kvcore.h: part of a build with KVCORE_STRESS, or on its own against an installed kvcore.
if(NOT TARGET kvcore::shared)
  cmake_minimum_required(VERSION 3.21)
  project(kvcore_c_test LANGUAGES C CXX)
  find_package(kvcore REQUIRED)
endif()

add_executable(c_test c_test.c failing_new.cpp)
set_target_properties(c_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF NO_SYSTEM_FROM_IMPORTED ON)
# Padding in a struct would become a field of garbage when the struct grows.
target_compile_options(c_test PRIVATE -Wall -Wextra -Wpedantic -Wconversion -Wpadded -Werror)
target_link_libraries(c_test PRIVATE kvcore::shared Threads::Threads)

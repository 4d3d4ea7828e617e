cmake_minimum_required(VERSION 3.21)
project(engine LANGUAGES C)

find_package(kvcore 0.1 REQUIRED)

add_executable(engine engine.c)
target_link_libraries(engine PRIVATE kvcore::kvcore)

# The same program on libkvcore.so, which can be upgraded without building it again.
add_executable(engine_shared engine.c)
target_link_libraries(engine_shared PRIVATE kvcore::shared)

cmake_minimum_required(VERSION 3.21)
project(engine LANGUAGES CXX)

find_package(kvcore 0.1 REQUIRED)

add_executable(engine engine.cpp)
target_link_libraries(engine PRIVATE kvcore::kvcore)

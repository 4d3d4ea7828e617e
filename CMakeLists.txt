cmake_minimum_required(VERSION 3.21)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(kvcore VERSION ${version} LANGUAGES CXX)

option(KVCORE_STRESS "Build the simulation and the other native tests" OFF)
option(KVCORE_WERROR "Treat warnings as errors" OFF)
option(KVCORE_UNITY "Compile each folder as one unit; OFF rebuilds a changed file sooner" ON)
set(KVCORE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(warnings -Wall -Wextra -Wconversion -Wshadow -Wno-missing-field-initializers
             $<$<BOOL:${KVCORE_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # It reports what libstdc++ 12's own stable_sort uses.
  list(APPEND warnings -Wno-deprecated-declarations)
endif()
if(KVCORE_SANITIZE)
  add_compile_options(-fsanitize=${KVCORE_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${KVCORE_SANITIZE})
endif()
if(KVCORE_SANITIZE MATCHES address)
  set_source_files_properties(csrc/containers/heap.cpp PROPERTIES
                              COMPILE_OPTIONS "-fno-sanitize=address;-DKVCORE_POISON")
endif()

find_package(Threads REQUIRED)
# Compiling a folder as one unit reads its headers and instantiates their templates only once. The
# names in a folder's anonymous namespaces must therefore differ from file to file.
function(add_folders list_name)
  foreach(folder ${ARGN})
    file(GLOB sources CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
    list(APPEND ${list_name} ${sources})
  endforeach()
  set(${list_name} ${${list_name}} PARENT_SCOPE)
endfunction()

function(build_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${KVCORE_UNITY} UNITY_BUILD_MODE GROUP)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC takes a unit's files for headers, and in so large a unit it stops inlining too early.
    target_compile_options(${target} PRIVATE -Wno-subobject-linkage --param=inline-unit-growth=100)
  endif()
endfunction()

add_folders(core_sources containers alloc index manager router capi)
# The kernels are compiled one by one, as some are for instruction sets that a CPU may lack.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp)
add_library(kvcore STATIC ${core_sources} ${kernel_sources})
add_library(kvcore::kvcore ALIAS kvcore)
build_by_folder(kvcore)
target_compile_features(kvcore PUBLIC cxx_std_20)
# A fused multiply-add rounds differently. Codes and evictions must not depend on a CPU having one.
set(rounding -ffp-contract=off)
target_compile_options(kvcore PRIVATE ${rounding} ${warnings})
set(headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>)
target_include_directories(kvcore PUBLIC ${headers} PRIVATE csrc)
target_link_libraries(kvcore PUBLIC Threads::Threads)
# For a program that the C compiler links.
target_link_libraries(kvcore INTERFACE "$<$<LINK_LANGUAGE:C>:stdc++;m>")

# The same objects, of which it exports only kvcore.h. As that only grows, its name never changes.
add_library(kvcore_shared SHARED $<TARGET_OBJECTS:kvcore>)
add_library(kvcore::shared ALIAS kvcore_shared)
set_target_properties(kvcore_shared PROPERTIES OUTPUT_NAME kvcore EXPORT_NAME shared SOVERSION 1
                      LINKER_LANGUAGE CXX)
target_include_directories(kvcore_shared INTERFACE ${headers})
target_link_libraries(kvcore_shared PRIVATE Threads::Threads)
target_link_options(kvcore_shared PRIVATE
                    $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map>)

include(cmake/install.cmake)

if(KVCORE_STRESS)
  file(GLOB simulation_sources CONFIGURE_DEPENDS tests/core/simulation/*.cpp)
  add_executable(simulation ${simulation_sources})
  set_target_properties(simulation PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_source_files_properties(tests/core/simulation/heap.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_options(simulation PRIVATE ${warnings})
  target_link_options(simulation PRIVATE
                      LINKER:--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc,--wrap=realloc,--wrap=free)
  # The linker takes this heap, with the simulation's own chunks.hpp, in place of the library's.
  add_library(tiny_heap OBJECT csrc/containers/heap.cpp)
  target_compile_features(tiny_heap PRIVATE cxx_std_20)
  target_include_directories(tiny_heap PRIVATE tests/core/simulation csrc)
  target_link_libraries(simulation PRIVATE tiny_heap kvcore)
  add_executable(router_stress tests/core/router_stress.cpp)
  target_compile_options(router_stress PRIVATE ${warnings})
  target_link_libraries(router_stress PRIVATE kvcore)
  add_executable(components tests/core/components.cpp)
  target_compile_options(components PRIVATE ${warnings})
  target_include_directories(components PRIVATE csrc)
  target_link_libraries(components PRIVATE kvcore)
  # Without the library, so that it is quick to build for two CPUs.
  add_executable(kernel_bits EXCLUDE_FROM_ALL tests/core/kernel_bits.cpp ${kernel_sources})
  target_compile_features(kernel_bits PRIVATE cxx_std_20)
  target_compile_options(kernel_bits PRIVATE ${rounding} ${warnings})
  target_include_directories(kernel_bits PRIVATE csrc csrc/include)
  enable_language(C)
  add_subdirectory(tests/native)
endif()

# Without pip, only the libraries are built.
if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  find_package(pybind11 CONFIG REQUIRED)
  find_package(Cython MODULE REQUIRED)
  include(UseCython)

  add_folders(binding_sources bindings)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  build_by_folder(_core)
  target_compile_options(_core PRIVATE ${warnings})
  target_include_directories(_core PRIVATE csrc)
  target_link_libraries(_core PRIVATE kvcore)
  # Its copy of kvcore.h must not mix with that of a shared library in the same process.
  target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

  # The persistent tiers' data path is a module of its own, so that only they need these libraries.
  find_package(OpenSSL REQUIRED COMPONENTS Crypto)
  find_package(ZLIB REQUIRED)
  add_folders(record_sources records disk record_bindings)
  pybind11_add_module(_records NO_EXTRAS ${record_sources} csrc/kernels/streaming.cpp)
  build_by_folder(_records)
  target_compile_features(_records PRIVATE cxx_std_20)
  target_compile_options(_records PRIVATE ${warnings})
  target_include_directories(_records PRIVATE csrc)
  target_link_libraries(_records PRIVATE OpenSSL::Crypto ZLIB::ZLIB)

  # This is never built. It gives clang-tidy an entry in compile_commands.json for each file.
  add_library(each_file OBJECT EXCLUDE_FROM_ALL ${core_sources} ${kernel_sources} ${binding_sources}
              ${record_sources})
  set_target_properties(kvcore _core _records PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(each_file PRIVATE ${warnings})
  target_include_directories(each_file PRIVATE csrc)
  target_link_libraries(each_file PRIVATE kvcore pybind11::module OpenSSL::Crypto ZLIB::ZLIB)

  # _hot does not link the library: it reaches _core's copy through a capsule.
  cython_transpile(kvcore/_hot.pyx LANGUAGE CXX MODULE_NAME kvcore._hot
                   INCLUDE_DIRECTORIES . OUTPUT_VARIABLE hot_source)
  python_add_library(_hot MODULE WITH_SOABI ${hot_source})
  target_compile_features(_hot PRIVATE cxx_std_20)
  target_compile_definitions(_hot PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
  target_include_directories(_hot PRIVATE csrc csrc/include)
  target_link_libraries(_hot PRIVATE Python::NumPy)

  install(TARGETS _core _hot _records DESTINATION kvcore)
endif()

# kvcore::kvcore is the static library, for C and C++. kvcore::shared has only <kvcore/kvcore.h>.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/kvcore-targets.cmake)

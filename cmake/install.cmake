# The headers, the libraries and the CMake package: under the prefix, or inside the Python package.
include(CMakePackageConfigHelpers)
if(SKBUILD)
  set(include_dir kvcore/include)
  set(lib_dir kvcore/lib)
  set(namelink NAMELINK_SKIP)  # a wheel holds no links
else()
  include(GNUInstallDirs)
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
  set(lib_dir ${CMAKE_INSTALL_LIBDIR})
  set(namelink "")
endif()
set(package_dir ${lib_dir}/cmake/kvcore)

install(DIRECTORY csrc/include/kvcore DESTINATION ${include_dir})
install(TARGETS kvcore kvcore_shared EXPORT kvcore
        ARCHIVE DESTINATION ${lib_dir}
        LIBRARY DESTINATION ${lib_dir} ${namelink}
        INCLUDES DESTINATION ${include_dir})
install(EXPORT kvcore NAMESPACE kvcore:: FILE kvcore-targets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kvcore-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kvcore-config.cmake ${PROJECT_BINARY_DIR}/kvcore-config-version.cmake
        DESTINATION ${package_dir})

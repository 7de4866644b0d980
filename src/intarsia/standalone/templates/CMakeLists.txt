# Builds the library from its source, with gcc or clang. It is static unless BUILD_SHARED_LIBS is on.
# In your own project: add_subdirectory(THIS_FOLDER), and target_link_libraries(YOUR_PROGRAM PRIVATE ${name}).
cmake_minimum_required(VERSION 3.13)
project(${name} C)

add_library(${name} ${sources})
target_include_directories(${name} INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
# -ffast-math would change the answers.
target_compile_options(${name} PRIVATE -fno-fast-math ${flags})
# Only these files may use an instruction set, since the rest must run on a processor that lacks it.
${file_flags}

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
target_link_libraries(${name} PRIVATE Threads::Threads)
if(UNIX)
  target_link_libraries(${name} PRIVATE m)
endif()
if(BUILD_SHARED_LIBS AND UNIX AND NOT APPLE)
  # Its threads outlive a dlclose.
  target_link_options(${name} PRIVATE -Wl,-z,nodelete)
endif()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(example main.c)
  target_compile_definitions(example PRIVATE FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(example PRIVATE ${name})
${generate_example}  add_executable(self_test self_test.c)
  target_link_libraries(self_test PRIVATE ${name})
  enable_testing()
  add_test(NAME self_test COMMAND self_test ${CMAKE_CURRENT_SOURCE_DIR})
endif()

# Builds the library from its source, with your own gcc or clang and its toolchain file.
# In your own project: add_subdirectory(THIS_FOLDER), and target_link_libraries(YOUR_PROGRAM PRIVATE ${name}).
cmake_minimum_required(VERSION 3.13)
project(${name} C)

add_library(${name} STATIC ${sources})
target_include_directories(${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
# -ffast-math would change the answers.
target_compile_options(${name} PRIVATE -fno-fast-math ${flags})
target_link_libraries(${name} PRIVATE m)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  # A toolchain file may name the code that starts its board.
  add_executable(example main.c ${BOARD_SOURCES})
  target_link_libraries(example PRIVATE ${name})
  add_executable(self_test self_test.c ${BOARD_SOURCES})
  target_link_libraries(self_test PRIVATE ${name})
  enable_testing()
  add_test(NAME self_test COMMAND self_test)
endif()

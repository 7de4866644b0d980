# Builds for an emulated Cortex-M4, with arm-none-eabi-gcc and newlib, and runs the tests there:
#     cmake -B build -DCMAKE_TOOLCHAIN_FILE=qemu/mps2.cmake && cmake --build build && ctest --test-dir build -V
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_C_FLAGS_INIT "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16")
set(CMAKE_EXE_LINKER_FLAGS_INIT "--specs=rdimon.specs -Wl,--gc-sections,--undefined=vectors,--section-start=.vectors=0,-Tdata=0x20000000")
set(BOARD_SOURCES ${CMAKE_CURRENT_LIST_DIR}/mps2.c)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-system-arm -machine mps2-an386 -display none -semihosting -kernel)

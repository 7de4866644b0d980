// Starts the Cortex-M4 of QEMU's board mps2-an386. newlib's semihosting does the rest.
#include <stdint.h>

#define RAM_END 0x20400000
#define COPROCESSOR_ACCESS (*(volatile uint32_t *)0xe000ed88)

void _start(void), _exit(int);

static void reset(void) {
    // The floating-point unit starts switched off.
    COPROCESSOR_ACCESS |= 15 << 20;
    __asm__ volatile("dsb\n\tisb");
    _start();
}

static void fault(void) { _exit(70); }

__attribute__((section(".vectors"))) void (*const vectors[])(void) = {(void (*)(void))RAM_END, reset, fault, fault};

// AMX's registers and the instructions that `arch/amx.c` uses, in plain C.
#include <stdint.h>
#include <string.h>

static _Thread_local int32_t registers[8][LANES][LANES];
static const int has_matrix_unit = 1;
int square_products;

#define SQUARES_TAKE() memset(registers, 0x55, sizeof registers)
#define SQUARES_RELEASE() SQUARES_TAKE()
#define SQUARE_ZERO(to) memset(registers[to], 0, sizeof registers[to])
#define SQUARE_LOAD(to, from, row) for (int line = 0; line < LANES; line++) memcpy(registers[to][line], (from) + line * (row), 4 * LANES)
#define SQUARE_STORE(to, from) memcpy(to, registers[from], sizeof registers[from])

static __attribute__((noinline)) void SQUARE_ADD(int sum, int a, int b) {
    square_products = 1;
    for (int row = 0; row < LANES; row++)
        for (int column = 0; column < LANES; column++)
            for (int k = 0; k < 4 * LANES; k++)
                registers[sum][row][column] += ((uint8_t *)registers[a][row])[k] * ((int8_t *)&registers[b][k / 4][column])[k % 4];
}
#define MATRIX_UNIT 1
